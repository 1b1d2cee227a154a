"""Finds values that are finite but absurd, long before the loss would show them."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, PositiveFloat

from guardtrain.engine.detection import OutOfRange, first_beyond
from guardtrain.engine.findings import Finding
from guardtrain.engine.measurement import Measurement
from guardtrain.guards.base import Detector, options
from guardtrain.numerics.norms import ABSURD


@options
class BlowupGuard(Detector):
    """Finds values that are finite but absurd, and a weight whose norm jumps in one step."""

    limit: PositiveFloat = ABSURD
    """The norm that no loss, gradient, weight or buffer may reach. Optimizer state may reach its square."""
    growth: Annotated[float, Field(gt=1)] = 100.0
    """The factor by which a weight's norm, taken as at least 1, may not grow in one step."""

    checks_state = True

    def __post_init__(self) -> None:
        self._last: Mapping[str, float] = {}

    def check(self, measurement: Measurement) -> Finding | None:
        weights = measurement.weight_norms
        limits = {
            n: self.growth * max(old, 1.0)
            for n, old in self._last.items()
            if (norm := weights.get(n, 0)) > self.growth and norm > self.growth * old
        }
        if limits and all(map(math.isfinite, weights.values())):
            name = next(iter(limits))
            message = f"The norm of {name} has grown from {self._last[name]:.3g} to {weights[name]:.3g}"
            return OutOfRange(message, "blowup", "state", "optimizer", name, category="weights", limit=limits)
        return first_beyond(measurement, self.limit)

    def accept(self, measurement: Measurement) -> None:
        self._last = measurement.weight_norms

    def rewind(self) -> None:
        self._last = {}

    def state_dict(self) -> dict[str, Any]:
        return dict(self._last)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._last = state_dict
