"""Logs each step's loss, learning rate, speed and gradient norms, global and per block."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch import LightningModule, Trainer

from guardtrain.guards.base import Guard, Incident
from guardtrain.guards.measurement import Measurement
from guardtrain.numerics.blocks import block_of

_SUFFIXES = re.compile(r"(_epoch)?(/dataloader_idx_\d+)?$")  # which Lightning adds to a logged name


class GradNormMonitor(Guard):
    """Every step goes to `metrics.jsonl`. The loggers get one in `log_every_n_steps`, and each with an event."""

    @contextmanager
    def attached(self) -> Iterator[None]:
        self._members: dict[str, list[str]] = {}
        for name in self.supervisor.meter.parameters:
            self._members.setdefault(
                f"grad_norm/{block_of(name, self.supervisor.blocks) or name}", []
            ).append(name)
        self._clock = time.perf_counter()
        yield

    def after_passes(self, measurement: Measurement, incident: Incident | None) -> None:
        row, norms = self.supervisor.recorder.row, measurement.grad_norms
        if measurement.loss is not None:
            row["train/loss"] = measurement.loss
        if isinstance(rate := self.supervisor.trainer.optimizers[0].param_groups[0].get("lr"), int | float):
            row["train/lr"] = rate
        before, self._clock = self._clock, time.perf_counter()
        row["train/step_seconds"] = self._clock - before
        row["grad_norm/total"] = measurement.grad_norm
        for key, names in self._members.items():
            row[key] = math.hypot(*(norms[name] for name in names))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Lightning sends these to the loggers itself."""
        if trainer.state.fn != "fit" or trainer.sanity_checking or trainer._results is None:
            return
        logged = {metric.meta.name for metric in trainer._results.values()} - {"step"}
        values = {
            name: float(v)
            for name, v in trainer.callback_metrics.items()
            if logged & {name, _SUFFIXES.sub("", name)}
        }
        if values:
            self.supervisor.recorder.write_row(trainer.global_step, values | {"phase": "validation"})
        self._clock = time.perf_counter()
