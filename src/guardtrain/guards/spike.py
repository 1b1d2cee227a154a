"""Finds a loss or a gradient norm far above its recent level."""

from typing import Any

from pydantic import PositiveFloat, PositiveInt

from guardtrain.engine.findings import Finding
from guardtrain.engine.measurement import Measurement
from guardtrain.guards.base import Detector, options
from guardtrain.numerics.spike import SpikeTest


@options
class SpikeGuard(Detector):
    """Finds a loss or a gradient norm far above its rolling median. One that lasts becomes the new level."""

    loss_rise: PositiveFloat = 0.5
    """How far above its median a loss must be, as a share of the median."""
    grad_norm_rise: PositiveFloat = 24.0
    """The same for the gradient norm. Healthy batches of real text reach 12 times the median."""
    spreads: PositiveFloat = 6.0
    """How far above the median either must also be, in distances from the median to the 95th percentile."""
    window: PositiveInt = 100
    """How many accepted steps the history holds."""
    warmup: PositiveInt = 20
    """How many it needs before it judges."""

    def __post_init__(self) -> None:
        self._tests = {
            name: SpikeTest(
                rise=rise, spreads=self.spreads, window=self.window, warmup=min(self.warmup, self.window)
            )
            for name, rise in (("loss", self.loss_rise), ("gradient norm", self.grad_norm_rise))
        }

    def check(self, measurement: Measurement) -> Finding | None:
        for name, value in _values(measurement).items():
            test = self._tests[name]
            if test.is_spike(value):
                sizes = measurement.by_rank["loss" if name == "loss" else "gradients"]
                return Finding(
                    f"The {name} is {value:.3g} against a usual {test.median:.3g}",
                    phase="forward" if name == "loss" else "backward",
                    ranks=[rank for rank, size in enumerate(sizes) if test.is_spike(size)] or None,
                    may_be_new_normal=True,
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
