"""Finds a loss or a gradient norm far above its recent level. The test itself is in `numerics/curves.py`."""

from typing import Any

from pydantic import PositiveFloat, PositiveInt

from guardtrain.engine.findings import Finding, Surprise
from guardtrain.engine.measurement import Measurement
from guardtrain.guards.base import Detector, options
from guardtrain.numerics.curves import GRAD_NORM_RISE, LOSS_RISE, SPIKE_WINDOW, SPREADS, WARMUP, SpikeTest


@options
class SpikeGuard(Detector):
    """Finds a step whose loss or gradient norm is far above its rolling median, and tells a fault from a hard batch.

    The step is run again. If the spike is gone, it was a fault such as a flipped bit, and the retry takes the
    step's place. If it repeats, the batch is hard, and the step is applied. It is not skipped, because what
    is skipped is never learned: a rare kind of data would stay a spike for ever. Lasting harm is left to
    `RegressionGuard`, which is added to any run that has this guard.

    Its events have the kind `spike`. The first three hard batches are logged, and `hard_batches` in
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
        skip: Skip a spike that repeats, instead of applying it. If spikes keep coming and the weights are not
            to blame, they are taken as the new level.

    Limits:
        - A slow climb moves the median along with it, and is no spike. `RegressionGuard` finds that.
        - With `Recovery(replay=False)`, a fault cannot be told from a hard batch.
    """

    loss_rise: PositiveFloat = LOSS_RISE
    grad_norm_rise: PositiveFloat = GRAD_NORM_RISE
    spreads: PositiveFloat = SPREADS
    window: PositiveInt = SPIKE_WINDOW
    warmup: PositiveInt = WARMUP
    skip: bool = False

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
