"""Where records are shown beside the run folder: a framework's loggers, and W&B with its table and alerts."""

import html
import sys
import time
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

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


class SharedWandbView(WandbView):
    """Logs to a run that the user's own code logs to as well.

    Each `log` that commits moves W&B's own step on, and W&B then drops the user's rows that name a lower step.
    So our values join the user's next row, and get a row of their own only if none has come by our next step.
    """

    def __init__(self, run: Any) -> None:
        super().__init__(SimpleNamespace(experiment=run))
        self._open_row: tuple[int, int] | None = None
        """Our step and W&B's, when we last logged."""

    @classmethod
    def of_active_run(cls) -> list[View]:
        run = getattr(sys.modules.get("wandb"), "run", None)
        return [cls(run)] if run is not None else []

    def _log(self, row: Mapping[str, Any], step: int) -> None:
        run = self._logger.experiment
        has_steps = run.settings.mode != "shared"  # in that mode W&B's server numbers the rows
        if self._open_row is None:
            for group in ("guards", "grad_norm", "divergence", "drift"):
                run.define_metric(f"{group}/*", step_metric=STEP_KEY)
        elif has_steps and self._open_row[0] != step and self._open_row[1] == run.step:
            run.log({})
        run.log({**row, STEP_KEY: step}, commit=not has_steps)
        self._open_row = step, run.step if has_steps else 0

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
