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
    """Finds values that are finite but absurd, and a weight whose norm jumps in one step.

    By default both limits allow for the units of the problem, which its first step shows: the loss on unscaled
    prices starts in the trillions. A limit that you pass holds as it stands.
    """

    limit: PositiveFloat | None = None
    """The norm that no loss, gradient, weight or buffer may reach. Optimizer state may reach its square.
    By default it is 1e12, or for the loss, gradients and buffers a million times their first size if that is more."""
    growth: Annotated[float, Field(gt=1)] | None = None
    """The factor by which a weight's norm, taken as at least 1, may not grow in one step.
    By default it is 100, and the norm is also taken as at least the size of an ordinary first update."""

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
            message = f"The norm of {name} has grown from {self._last[name]:.3g} to {weights[name]:.3g}"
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
