"""Logs each step's loss, learning rate, speed and gradient norms, global and per block."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from guardtrain.engine.findings import Incident
from guardtrain.engine.measurement import Measurement
from guardtrain.guards.base import Guard
from guardtrain.numerics.blocks import block_of


class GradNormMonitor(Guard):
    """Logs each step's loss, learning rate and time, and the gradient norm of the model and of each block.

    The keys are `train/loss`, `train/lr`, `train/step_seconds`, `grad_norm/total` and `grad_norm/BLOCK`. The
    norms are those before clipping. Every step goes to `metrics.jsonl` in the run folder. Your loggers get one
    step in `log_every_n_steps`, and each step that has an event. It has no options, and never changes the run.

    Example:
        L.Trainer(max_steps=10, callbacks=[guardtrain.GradNormMonitor()]).fit(model, loader)
    """

    @contextmanager
    def attached(self) -> Iterator[None]:
        self.model_changed()
        self._clock = time.perf_counter()
        yield

    def model_changed(self) -> None:
        model = self.run.model()
        self._members: dict[str, list[str]] = {}
        for name in model.parameters:
            self._members.setdefault(f"grad_norm/{block_of(name, model.blocks) or name}", []).append(name)

    def after_passes(self, measurement: Measurement, incident: Incident | None) -> None:
        self._log_results(measurement)
        if isinstance(rate := self.run.learning_rate(), int | float):
            self.run.log({"train/lr": rate})
        before, self._clock = self._clock, time.perf_counter()
        self.run.log({"train/step_seconds": self._clock - before})

    def after_cure(self, measurement: Measurement) -> None:
        self._log_results(measurement)

    def _log_results(self, measurement: Measurement) -> None:
        row, norms = {}, measurement.grad_norms
        if measurement.loss is not None:
            row["train/loss"] = measurement.loss
        row["grad_norm/total"] = measurement.grad_norm
        for key, names in self._members.items():
            row[key] = math.hypot(*map(norms.__getitem__, names))
        self.run.log(row)

    def after_validation(self, metrics: Mapping[str, float]) -> None:
        """The loop sends these to its loggers itself."""
        if metrics:
            self.run.log_validation(metrics)
        self._clock = time.perf_counter()
