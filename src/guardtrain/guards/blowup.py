"""Finds values that are finite but absurd, long before the loss would show them."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, PositiveFloat

from guardtrain.engine.detection import OutOfRange, first_beyond
from guardtrain.engine.findings import Finding, Surprise
from guardtrain.engine.measurement import Measurement
from guardtrain.guards.base import Detector, options
from guardtrain.numerics.norms import ABSURD

_GROWTH = 100.0
_HAVE_UNITS = ("loss", "gradients", "buffers")
_HEADROOM = 1e6
"""How many times their first size those may reach."""


@options
class BlowupGuard(Detector):
    """Finds values that are finite but far too large to be real, and a weight whose norm jumps in one step.

    A flipped bit or a division by almost zero can leave 1e37 in a weight, and the loss may not show it for
    hundreds of steps. This guard treats such a value like a NaN. A bad loss or gradient is retried and then
    skipped, and bad weights, optimizer state or buffers are rolled back. Its events have the kind `blowup`.

    The default limits allow for the units of your problem, which its first step shows: a loss on unscaled
    prices starts in the trillions. A limit that you pass is used as it stands.

    Example:
        blowup = guardtrain.BlowupGuard(limit=1e6, growth=20)
        L.Trainer(max_steps=10, callbacks=guardtrain.default_guards(blowup)).fit(model, loader)

    Args:
        limit: The norm that no loss, gradient, weight or buffer may reach. Optimizer state may reach its square.
            By default it is 1e12. For the loss, gradients and buffers it is then a million times their size in
            the first step, if that is more.
        growth: The factor by which a weight's norm may not grow in one step. A norm below 1 counts as 1. By
            default it is 100, and a norm also counts as at least the size of an ordinary first update.
    """

    limit: PositiveFloat | None = None
    growth: Annotated[float, Field(gt=1)] | None = None

    checks_state = True

    def __post_init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._last: Mapping[str, float] = {}
        self._first: dict[str, float] = {}

    def check(self, measurement: Measurement) -> Finding | None:
        weights, growth = measurement.weight_norms, self.growth or _GROWTH
        limits = {
            name: limit
            for name, old in self._last.items()
            if (norm := weights.get(name, 0)) > growth and norm > growth * old
            if norm > (limit := growth * max(old, self._least_norm(name)))
        }
        if limits and all(map(math.isfinite, weights.values())):
            name = next(iter(limits))
            message = (
                f"The norm of {name} has grown from {self._last[name]:.3g} to {weights[name]:.3g} in one step"
            )
            return OutOfRange(message, "blowup", "state", "optimizer", name, category="weights", limit=limits)
        if self.limit is not None:
            return first_beyond(measurement, self.limit)
        if self._first:
            own = {name: max(ABSURD, _HEADROOM * self._first[name]) for name in _HAVE_UNITS}
            return first_beyond(measurement, ABSURD, **own)
        if (finding := first_beyond(measurement, ABSURD)) is None or finding.scope != "pass":
            return finding
        return first_beyond(
            measurement, ABSURD, **dict.fromkeys(_HAVE_UNITS, _HEADROOM * ABSURD)
        ) or Surprise(
            f"The first step has huge values, and a loss of {measurement.loss:.3g}",
            phase=finding.phase,
        )

    def _least_norm(self, name: str) -> float:
        if self.growth is not None or not self._first:
            return 1.0
        # SGD moves a weight by the rate times its gradient, and Adam moves each element by the rate.
        elements = self.run.model().parameters[name].numel()
        return max(1.0, self._first["rate"] * max(self._first["gradients"], math.sqrt(elements)))

    def accept(self, measurement: Measurement) -> None:
        self._last = measurement.weight_norms
        if not self._first and measurement.loss is not None:
            groups = (group for optimizer in self.run.optimizers() for group in optimizer.param_groups)
            rate = max((float(group.get("lr") or 0) for group in groups), default=0.0)
            self._first = {
                "loss": abs(measurement.loss),
                "gradients": measurement.grad_norm,
                "buffers": max(measurement.by_rank["touched buffers"]),
                "rate": rate,
            }

    def rewind(self) -> None:
        self._last = {}

    def state_dict(self) -> dict[str, Any]:
        """No weight has the empty name."""
        return {**self._last, "": dict(self._first)} if self._first else dict(self._last)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._first = dict(state_dict.get("", {}))
        self._last = {name: norm for name, norm in state_dict.items() if name}
