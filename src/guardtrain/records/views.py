"""Where records are shown beside the run folder: a framework's loggers, and W&B with its table and alerts."""

import atexit
import html
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

from guardtrain.compat.wandb import intercept
from guardtrain.records.destination import Destination
from guardtrain.records.event import EVENTS_TABLE, STEP_KEY, VERDICT_PANEL, label, pointers, quotations
from guardtrain.records.journal import Record
from guardtrain.records.story import as_text, colour_of, story_of

_COLUMNS = ["step", "kind", "action", "phase", "where", "ranks", "cause", "restored_step", "message"]
_SECONDS_BETWEEN_ALERTS = _SECONDS_BETWEEN_TABLES = 300
_SHORT_TABLE = 100


class View:
    """Sends scalars to anything with `log_metrics(metrics, step)`, as Lightning's and Fabric's loggers have."""

    def __init__(self, logger: Any) -> None:
        self._logger, self.name = logger, type(logger).__name__

    def metrics(self, row: Mapping[str, float], step: int) -> None:
        self._logger.log_metrics(row, step)

    def before_end(self, conclude: Callable[[], None]) -> None:
        """A view that the user may close before the guards have finished calls this first."""

    def recall(self, earlier: list[Record]) -> None:
        """Called after a resume, with the events from before it."""

    def event(self, record: Record, is_first_divergence: bool) -> None:
        pass

    def worry(self, summary: Record) -> None:
        """The run has turned `suspect` or `degraded`."""

    def summarise(self, outcome: Record) -> None:
        pass


class WandbView(View):
    """Adds the table of events, alerts and the outcome. Its logger has a W&B run as its `experiment`."""

    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        self.name = "W&B"
        self._events: list[Record] = []
        self._sent, self._sent_at = 0, 0.0
        self._alerted: dict[str, float] = {}

    def metrics(self, row: Mapping[str, float], step: int) -> None:
        self._log(row, step)
        self._send_table()

    def recall(self, earlier: list[Record]) -> None:
        self._events += earlier
        self._send_table(now=True)

    def _send_table(self, now: bool = False) -> None:
        """The table goes whole, since W&B shows only the last 100 increments of one. So a long one goes less often."""
        import wandb

        count = len(self._events)
        is_due = count <= _SHORT_TABLE or time.monotonic() - self._sent_at > _SECONDS_BETWEEN_TABLES
        if count == self._sent or not (now or is_due):
            return
        self._sent, self._sent_at = count, time.monotonic()
        table = wandb.Table(columns=_COLUMNS, data=list(map(_row, self._events)))
        self._log_table(table, self._events[-1]["step"])

    def event(self, record: Record, is_first_divergence: bool) -> None:
        import wandb

        run = self._logger.experiment
        self._events.append(record)
        self._send_table()

        if is_first_divergence or record["action"] in ("rollback", "remedy", "halt"):
            self._alert(
                label(record),
                "\n".join([f"Step {record['step']}: {_with_quotations(record)}", *pointers(record)]),
            )
        if record.get("upload_bundle"):
            artifact, bundle = (
                wandb.Artifact(f"incident-{run.id}-{record['step']}", type="incident"),
                Destination(record["bundle"]),
            )
            for file in bundle.fetch_all().iterdir():
                artifact.add_file(str(file))
            run.log_artifact(artifact)

    def _alert(self, what: str, text: str) -> None:
        now, last = time.monotonic(), self._alerted.get(what, -_SECONDS_BETWEEN_ALERTS)
        if now - last >= _SECONDS_BETWEEN_ALERTS:
            self._alerted[what] = now
            level = "ERROR" if what in ("halted", "degraded") else "WARN"
            self._logger.experiment.alert(title=f"guardtrain: {what}", text=text[:4000], level=level)

    def _log(self, row: Mapping[str, Any], step: int) -> None:
        self._logger.log_metrics(row, step)

    def _log_table(self, table: Any, step: int) -> None:
        # No `step=`: W&B drops rows whose step is lower than the last one.
        self._logger.experiment.log({EVENTS_TABLE: table, STEP_KEY: step})

    def worry(self, summary: Record) -> None:
        self._alert(summary["health"], as_text(story_of(summary, "The run")[1:]))
        self._logger.experiment.summary.update(
            {key: summary[key] for key in ("health", "ailments", "first_cause")}
        )

    def summarise(self, outcome: Record) -> None:
        import wandb

        self._logger.experiment.summary.update(outcome)
        self._send_table(now=True)
        story = story_of(outcome, "The run")
        first, *others = (f"<b>{html.escape(name)}</b> {html.escape(text)}" for name, text in story)
        page = f'<h3 style="color: {colour_of(story[0][0])}">{first}</h3>{"<br>".join(others)}'
        self._logger.experiment.summary[VERDICT_PANEL] = wandb.Html(page, data_is_not_path=True)


class _WaitingRows:
    """Our rows for a W&B run that the user's own code logs to as well.

    A row of our own would move W&B's step on, and W&B then drops the user's rows that name a lower one. So our
    newest values join the user's next row. They get rows of their own only when the run ends without one of theirs.
    """

    def __init__(self, run: Any) -> None:
        self._rows: list[dict[str, Any]] = []
        self._their_keys: set[str] = set()
        self.before_end: list[Callable[[], None]] = []
        self._send = intercept(run, self._join, self._end)
        atexit.register(self._end)
        for group in ("guards", "grad_norm", "divergence", "drift"):
            run.define_metric(f"{group}/*", step_metric=STEP_KEY)

    def add(self, row: Mapping[str, Any], step: int) -> None:
        if not self._rows or self._rows[-1][STEP_KEY] != step:
            self._rows.append({STEP_KEY: step})
        self._rows[-1].update(row)

    def _join(self, data: Any, step: int | None = None, commit: bool | None = None) -> None:
        if isinstance(data, Mapping):  # W&B has its own error for anything else
            self._their_keys.update(data)
            rows, self._rows = self._rows, []
            data = {**{k: v for row in rows for k, v in row.items() if k not in self._their_keys}, **data}
        self._send(data, step, commit)

    def _end(self) -> None:
        while self.before_end:
            self.before_end.pop()()
        if self._rows and self._their_keys:
            self._join({}, commit=False)
        rows, self._rows = self._rows, []
        for row in rows:
            self._send(row)


_rows_of = cache(_WaitingRows)


class SharedWandbView(WandbView):
    """Logs to the user's own run, and leaves their rows and their steps as they are."""

    def __init__(self, run: Any) -> None:
        super().__init__(SimpleNamespace(experiment=run))
        self._waiting = _rows_of(run)

    @classmethod
    def of_active_run(cls) -> list[View]:
        run = getattr(sys.modules.get("wandb"), "run", None)
        return [cls(run)] if run is not None else []

    def _log(self, row: Mapping[str, Any], step: int) -> None:
        self._waiting.add(row, step)

    def before_end(self, conclude: Callable[[], None]) -> None:
        self._waiting.before_end.append(conclude)

    def _log_table(self, table: Any, step: int) -> None:
        self._log({EVENTS_TABLE: table}, step)


def views_for(loggers: Sequence[Any] | None) -> list[View]:
    """Those of the user's loggers, or with None, that of the active W&B run."""
    if loggers is None:
        return SharedWandbView.of_active_run()
    # By name, since a script may have no Lightning.
    is_wandb = [any(kind.__name__ == "WandbLogger" for kind in type(each).__mro__) for each in loggers]
    return [(WandbView if wandb else View)(each) for each, wandb in zip(loggers, is_wandb, strict=True)]


def _row(record: Record) -> list[Any]:
    cells = record | {"ranks": " ".join(map(str, record["ranks"] or [])), "message": _with_quotations(record)}
    return [cells[column] for column in _COLUMNS]


def _with_quotations(record: Record) -> str:
    return "\n".join([record["message"], *quotations(record)])
