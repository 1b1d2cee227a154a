"""Decides whether running a step again has cured it. `passes.py` does the running.

All ranks call these functions together.
"""

import math
from dataclasses import replace

from guardtrain.engine.findings import BadValue, Incident
from guardtrain.engine.measurement import Measurement
from guardtrain.engine.passes import Passes
from guardtrain.numerics import shards
from guardtrain.shield import Shield


def retry(passes: Passes, incident: Incident) -> Incident:
    """If the step passes, its new gradients are in place. A faulty device can spoil the first retry too."""
    for _ in range(2 if isinstance(incident.finding, BadValue) else 1):
        passed, measurement = passes.attempt(passes.current, "retry")
        if passed is None:
            break
        incident = incident.tried("same batch", passed)
        if passed:
            return replace(incident, cured=measurement)
    return incident


def retry_surprise(passes: Passes, shield: Shield, incident: Incident, thorough: bool) -> Incident:
    """Cure a step only if two replays agree that it was a fault. Otherwise leave it just as it was.

    One replay is not enough, since a step that keeps state of its own gives other numbers each time. And one
    that repeats the surprise is not enough to blame the batch, when the verdict is to be `thorough`.
    """
    first = incident.measurement
    with shield("Running an unusual step again"), passes.aside() as aside:
        passed, second = passes.attempt(passes.current, "experiment", strict=True)
        if passed is False and second and (thorough or not _agree(first, second)):
            passed, second = passes.attempt(passes.current, "retry", strict=True)
        if second is None or any(shards.gather(aside.has_drawn_privately())):
            return incident
        if not passed:
            return incident.tried("same batch", False)
        passed, third = passes.attempt(passes.current, "retry", strict=True)
        # No gradient twice is what a sparse reward gives whenever it is sampled anew.
        if passed and third and third.grad_norm and _agree(second, third) and not _agree(first, third):
            aside.undo.pop_all()
            return replace(incident.tried("same batch", True), cured=third)
    return incident


def _agree(one: Measurement, other: Measurement) -> bool:
    """A GPU's forward pass repeats itself almost exactly, and its backward pass less so."""
    return math.isclose(one.loss or 0, other.loss or 0, rel_tol=1e-5) and math.isclose(
        one.grad_norm, other.grad_norm, rel_tol=1e-2
    )
