"""Finds a loss or a gradient norm far above its recent level. The test itself is in `numerics/curves.py`."""

import math
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from guardtrain.core.findings import Finding
from guardtrain.core.guard import Guard, options
from guardtrain.core.measurement import Measurement
from guardtrain.numerics.curves import GRAD_NORM_RISE, LOSS_RISE, SPIKE_WINDOW, SPREADS, WARMUP, Recent


@options
class SpikeGuard(Guard):
    """Logs a step whose loss or gradient norm is far above its rolling median.

    The step is applied. It is not skipped, because what is skipped is never learned: a rare kind of data would
    stay a spike for ever. Lasting harm is left to `RegressionGuard`, which is added to any run that has this guard.

    Its events have the kind `spike`. The first three are logged, and `hard_batches` in
    `summary.json` counts all of them.

    Example:
        spikes = guardtrain.SpikeGuard(window=200, skip=True)
        L.Trainer(max_steps=10, callbacks=guardtrain.default_guards(spikes)).fit(model, loader)

    Args:
        loss_rise: How far above its median the loss must be, as a share of the median. 0.08 means 8% above.
        grad_norm_rise: The same for the gradient norm, where 24 means 25 times the median. Healthy batches of
            real text reach 12 times.
        spreads: A spike must also be this many times the curve's noise above the median. The noise is the
            upper quartile of the changes from one step to the next.
        window: The number of recent applied steps from which the median and the noise are taken.
        warmup: No step is judged until this many have been applied.
        skip: Treat a spike as a failure: run the step again, and skip it if the spike repeats. If spikes keep
            coming and the weights are not to blame, they are taken as the new level.

    Limits:
        - A slow climb moves the median along with it, and is no spike. `RegressionGuard` finds that.
    """

    loss_rise: PositiveFloat = LOSS_RISE
    grad_norm_rise: PositiveFloat = GRAD_NORM_RISE
    spreads: PositiveFloat = SPREADS
    window: PositiveInt = SPIKE_WINDOW
    warmup: PositiveInt = WARMUP
    skip: bool = False

    needs_recovery = True

    def __post_init__(self) -> None:
        self._curves = {"loss": Recent(self.window), "gradient norm": Recent(self.window)}

    def check(self, measurement: Measurement) -> Finding | None:
        for name, value in _values(measurement).items():
            if self._is_spike(name, value):
                sizes = measurement.by_rank["loss" if name == "loss" else "gradients"]
                return Finding(
                    f"The {name} is {value:.3g} against a usual {self._curves[name].median:.3g}",
                    kind="spike",
                    scope="pass" if self.skip else "log",
                    phase="forward" if name == "loss" else "backward",
                    ranks=[rank for rank, size in enumerate(sizes) if self._is_spike(name, size)] or None,
                    may_be_new_normal=self.skip,
                )
        return None

    def _is_spike(self, name: str, value: float) -> bool:
        rise = self.loss_rise if name == "loss" else self.grad_norm_rise
        return self._curves[name].is_spike(value, rise, self.spreads, self.warmup)

    def accept(self, measurement: Measurement) -> None:
        for name, value in _values(measurement).items():
            self._curves[name].append(value)

    def adapt(self) -> None:
        for curve in self._curves.values():
            curve.fill()

    def forget(self) -> None:
        self.adapt()

    def state_dict(self) -> dict[str, Any]:
        return {name: list(curve.history) for name, curve in self._curves.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, curve in self._curves.items():
            curve.fill(state_dict[name])


def _values(measurement: Measurement) -> dict[str, float]:
    """A step with neither a loss nor a gradient has trained on nothing."""
    if measurement.loss is None and not measurement.grad_norm:
        return {}
    values = {"loss": measurement.loss, "gradient norm": measurement.grad_norm}
    return {name: value for name, value in values.items() if value is not None and math.isfinite(value)}
