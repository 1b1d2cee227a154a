"""Finds a loss or a gradient norm far above its recent level."""

from typing import Any

from pydantic import PositiveFloat, PositiveInt

from guardtrain.engine.findings import Finding, Surprise
from guardtrain.engine.measurement import Measurement
from guardtrain.guards.base import Detector, options
from guardtrain.numerics.curves import GRAD_NORM_RISE, LOSS_RISE, SPIKE_WINDOW, SPREADS, WARMUP, SpikeTest


@options
class SpikeGuard(Detector):
    """Finds a loss or a gradient norm far above its rolling median.

    Such a step is run again. If the spike does not repeat, it was a fault, and the retry takes its place. If it
    does, it is the data, and it is applied: what is skipped is never learned. Whether the model itself has got
    worse is for `RegressionGuard` to say, which this guard brings along.
    """

    loss_rise: PositiveFloat = LOSS_RISE
    """How far above its median a loss must be, as a share of the median."""
    grad_norm_rise: PositiveFloat = GRAD_NORM_RISE
    """The same for the gradient norm. Healthy batches of real text reach 12 times the median."""
    spreads: PositiveFloat = SPREADS
    """How far above the median either must also be, in upper quartiles of its changes from step to step."""
    window: PositiveInt = SPIKE_WINDOW
    """How many accepted steps the history holds."""
    warmup: PositiveInt = WARMUP
    """How many it needs before it judges."""
    skip: bool = False
    """Whether to skip a spike that repeats, as a NaN is. After several in a row it is taken as the new level."""

    def __post_init__(self) -> None:
        self._tests = {
            name: SpikeTest(rise, self.spreads, self.window, self.warmup)
            for name, rise in (("loss", self.loss_rise), ("gradient norm", self.grad_norm_rise))
        }

    def check(self, measurement: Measurement) -> Finding | None:
        for name, value in _values(measurement).items():
            test = self._tests[name]
            if test.is_spike(value):
                sizes = measurement.by_rank["loss" if name == "loss" else "gradients"]
                return (Finding if self.skip else Surprise)(
                    f"The {name} is {value:.3g} against a usual {test.median:.3g}",
                    phase="forward" if name == "loss" else "backward",
                    ranks=[rank for rank, size in enumerate(sizes) if test.is_spike(size)] or None,
                    may_be_new_normal=self.skip,
                )
        return None

    def accept(self, measurement: Measurement) -> None:
        for name, value in _values(measurement).items():
            self._tests[name].accept(value)

    def adapt(self) -> None:
        for test in self._tests.values():
            test.reset()

    def state_dict(self) -> dict[str, Any]:
        return {name: list(test.history) for name, test in self._tests.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, test in self._tests.items():
            test.reset(state_dict[name])


def _values(measurement: Measurement) -> dict[str, float]:
    if measurement.loss is None:
        return {}
    return {"loss": measurement.loss, "gradient norm": measurement.grad_norm}
