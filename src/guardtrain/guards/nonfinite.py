"""Finds NaN and infinity in the loss, the gradients and everything that is state."""

import math
from collections.abc import Mapping

from guardtrain.guards.base import Detector, Finding
from guardtrain.guards.measurement import CATEGORIES, Measurement
from guardtrain.guards.policy import Scope
from guardtrain.guards.wording import listed
from guardtrain.numerics.norms import spell
from guardtrain.records.event import Kind, Phase

_MEANING: dict[str, tuple[Scope, Phase | None, str]] = {
    "weights": ("state", "optimizer", "{}"),
    "optimizer": ("state", "optimizer", "the optimizer state of {}"),
    "buffers": ("state", None, "the buffer {}"),
    "settings": ("settings", "optimizer", "{}"),
    "touched buffers": ("pass", "forward", "the buffer {}"),
    "gradients": ("pass", "backward", "the gradient of {}"),
}


class NonFiniteGuard(Detector):
    """Every guard that recovers brings this one along, since it is what verifies a snapshot."""

    checks_state = True

    def check(self, measurement: Measurement) -> Finding | None:
        return first_beyond(measurement, math.inf)


def first_beyond(measurement: Measurement, limit: float) -> Finding | None:
    """The earliest link in the chain from state to gradients whose norm reaches `limit`."""
    for category in CATEGORIES:
        # Optimizers keep squares of gradients.
        bound = limit**2 if category == "optimizer" else limit
        if not (ranks := measurement.ranks_beyond(category, bound)):
            continue
        if category == "loss":
            value = measurement.by_rank["loss"][ranks[0]]
            return Finding(f"{spell(value)} in the loss", _kind(value), phase="forward", ranks=ranks)
        return describe(measurement, category, bound) or Finding(
            f"The norm of the {category} is out of range", "blowup", *_MEANING[category][:2], ranks=ranks
        )
    return None


def describe(measurement: Measurement, category: str, limit: float | Mapping[str, float]) -> Finding | None:
    suspects = measurement.meter.inspect(category, limit)
    if not suspects:
        return None
    # Backward runs from the last parameter to the first, and spoils all that come after the fault.
    chosen = suspects[-1] if category == "gradients" else suspects[0]
    scope, phase, place = _MEANING[category]
    states = [s for s in suspects if category == "optimizer"]
    if category == "weights" and measurement.ranks_beyond("optimizer", math.inf):
        states = measurement.meter.inspect("optimizer", math.inf)
    parts = [s.part for s in states if s.name == chosen.name]
    message = f"{spell(chosen.value)} in {place.format(chosen.name)}"
    if category == "settings":
        message += f".{chosen.part}"
    elif category != "gradients":
        message += f", {listed('row', chosen.rows)}" if chosen.rows else ""
    if parts:
        message += f", {'and in its' if category == 'weights' else 'in'} {' and '.join(map(str, parts))}"
    details = {"rows": chosen.rows, "optimizer_states": parts, "tensors": len({s.name for s in suspects})}
    return Finding(
        message,
        _kind(chosen.value),
        scope,
        phase,
        f"{chosen.name}.{chosen.part}" if category == "settings" else chosen.name,
        sorted({rank for suspect in suspects for rank in suspect.ranks}),
        details={key: value for key, value in details.items() if value},
    )


def _kind(value: float) -> Kind:
    return "blowup" if math.isfinite(value) else "nonfinite"
