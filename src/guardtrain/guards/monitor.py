"""Logs each step's loss, learning rate, speed and gradient norms, global and per block."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from guardtrain.core.guard import Guard
from guardtrain.core.measurement import Measurement
from guardtrain.core.state import MASTER
from guardtrain.numerics import shards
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
        self._clock = time.perf_counter()
        self._logged: Measurement | None = None
        self._weights: object = None
        self._members: dict[str, list[str]] = {}
        """The weights under each key."""
        yield

    def after_passes(self, measurement: Measurement, has_failed: bool) -> None:
        self.accept(measurement)
        rates = [group.get("lr") for group in self.run.state.groups()[:1]]
        if rates and isinstance(rates[0], int | float):
            self.run.log({"train/lr": rates[0]})
        before, self._clock = self._clock, time.perf_counter()
        self.run.log({"train/step_seconds": self._clock - before})

    def accept(self, measurement: Measurement) -> None:
        """If a remedy has cured the step, its results take the place of those that failed."""
        if measurement is self._logged:
            return
        if self._weights is not self.run.state.weights:
            self._weights, self._members = self.run.state.weights, {}
            blocks = dict.fromkeys(
                name for each in shards.gather(list(self.run.model.blocks)) for name in each
            )
            for name in self.run.state.weights:
                if not name.startswith(MASTER):
                    self._members.setdefault(f"grad_norm/{block_of(name, blocks) or name}", []).append(name)
        row = {} if measurement.loss is None else {"train/loss": measurement.loss}
        row["grad_norm/total"] = measurement.grad_norm
        for key, names in self._members.items():
            row[key] = math.hypot(*map(measurement.grad_norms.__getitem__, names))
        self.run.log(row)
        self._logged = measurement

    def after_validation(self, metrics: Mapping[str, float]) -> None:
        """The loop sends these to its loggers itself."""
        if metrics:
            self.run.recorder.write_row(self.run.step(), {**metrics, "phase": "validation"})
        self._clock = time.perf_counter()
