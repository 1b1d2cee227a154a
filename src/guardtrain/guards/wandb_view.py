"""What W&B gets beyond scalars: the table of events, alerts and the outcome."""

import time
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import WandbLogger

from guardtrain.records.event import EVENTS_TABLE, label

_COLUMNS = ["step", "kind", "action", "phase", "where", "ranks", "cause", "restored_step", "message"]
_SECONDS_BETWEEN_ALERTS = 300


class WandbView:
    def __init__(self, logger: WandbLogger) -> None:
        self._logger = logger
        self._table: Any = None
        self._alerted: dict[str, float] = {}

    def event(self, record: dict[str, Any], is_first_divergence: bool) -> None:
        import wandb

        run = self._logger.experiment
        if self._table is None:
            self._table = wandb.Table(columns=_COLUMNS, log_mode="INCREMENTAL")
        cells = record | {"ranks": " ".join(map(str, record["ranks"] or []))}
        self._table.add_data(*(cells[column] for column in _COLUMNS))
        # No `step=`: W&B drops rows whose step is lower than the last one.
        run.log({EVENTS_TABLE: self._table, "trainer/global_step": record["step"]})

        title, now = f"guardtrain: {label(record)}", time.monotonic()
        is_quiet = now - self._alerted.get(title, -_SECONDS_BETWEEN_ALERTS) >= _SECONDS_BETWEEN_ALERTS
        if is_quiet and (is_first_divergence or record["action"] in ("rollback", "halt")):
            self._alerted[title] = now
            level = "ERROR" if record["action"] == "halt" else "WARN"
            run.alert(title=title, text=f"Step {record['step']}: {record['message']}"[:4000], level=level)
        if record.get("upload_bundle"):
            artifact = wandb.Artifact(f"incident-{run.id}-{record['step']}", type="incident")
            for file in Path(record["bundle"]).iterdir():
                artifact.add_file(str(file))
            run.log_artifact(artifact)

    def summarise(self, outcome: dict[str, Any]) -> None:
        self._logger.experiment.summary.update(outcome)
