"""Asks the detectors about a measurement, and finds the tensors behind a norm that is out of range.

A detector is a pure function of numbers that all ranks share. Naming the tensor and its rows takes a second
look and a collective, so a detector only says where to look, and `locate` does the looking afterwards.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from guardtrain.engine.events import listed
from guardtrain.engine.findings import BadValue, Finding, Surprise
from guardtrain.engine.inventory import Inventory
from guardtrain.engine.measurement import CATEGORIES, Measurement
from guardtrain.engine.policy import SCOPES, Scope
from guardtrain.engine.watcher import Detecting
from guardtrain.errors import InputError
from guardtrain.numerics.norms import spell
from guardtrain.records.event import Kind, Phase

_KINDS = ("nonfinite", "blowup", "spike", "drift", "divergence")
_MEANING: dict[str, tuple[Scope, Phase | None, str]] = {
    "weights": ("state", "optimizer", "{}"),
    "optimizer": ("state", "optimizer", "the optimizer state of {}"),
    "buffers": ("state", None, "the buffer {}"),
    "settings": ("settings", "optimizer", "{}"),
    "touched buffers": ("pass", "forward", "the buffer {}"),
    "gradients": ("pass", "backward", "the gradient of {}"),
}


@dataclass(frozen=True, kw_only=True)
class OutOfRange(BadValue):
    """Some tensor of `category` has a norm of `limit` or more, which may be given for each name."""

    category: str
    limit: float | Mapping[str, float]


def detect(detectors: Iterable[Detecting], measurement: Measurement) -> Finding | None:
    """The gravest finding. The order of the detectors does not matter."""
    overflowed = measurement.scaler_overflowed
    has_passes = measurement.loss is not None and not overflowed
    findings = [d.check(measurement) for d in detectors if has_passes or d.checks_state]
    for each in findings:
        if each and not isinstance(each, Finding):
            raise InputError(f"A detector's check returned {each!r}. Return a guardtrain.Finding, or None.")
    return min(
        (f for f in findings if f and not (overflowed and f.scope == "pass")), key=_gravity, default=None
    )


def _gravity(finding: Finding) -> tuple[bool, int, int, str]:
    kind = _KINDS.index(finding.kind) if finding.kind in _KINDS else len(_KINDS)
    return isinstance(finding, Surprise), SCOPES.index(finding.scope), kind, finding.message


def first_beyond(measurement: Measurement, limit: float, **own: float) -> Finding | None:
    """The earliest link in the chain from state to gradients whose norm reaches `limit`.

    `loss`, `gradients` and `buffers` may have limits of their `own`.
    """
    kind = _kind(limit)
    for category in CATEGORIES:
        # Optimizers keep squares of gradients.
        bound = own.get(
            {"optimizer": "gradients", "touched buffers": "buffers"}.get(category, category), limit
        )
        bound = bound * bound if category == "optimizer" else bound
        if not (ranks := measurement.ranks_beyond(category, bound)):
            continue
        if category == "loss":
            value = measurement.by_rank["loss"][ranks[0]]
            return BadValue(f"{spell(value)} in the loss", kind, phase="forward", ranks=ranks)
        message = f"The norm of the {category} is out of range"
        return OutOfRange(message, kind, *_MEANING[category][:2], ranks=ranks, category=category, limit=bound)
    return None


def locate(finding: Finding, measurement: Measurement, inventory: Inventory) -> Finding:
    """Name the tensor, its rows and its ranks. All ranks call this together."""
    if not isinstance(finding, OutOfRange) or not (
        suspects := inventory.inspect(finding.category, finding.limit)
    ):
        return finding
    category = finding.category
    # Backward runs from the last parameter to the first, and spoils all that come after the fault.
    chosen = suspects[-1] if category == "gradients" else suspects[0]
    scope, phase, place = _MEANING[category]
    states = suspects if category == "optimizer" else []
    if category == "weights" and measurement.ranks_beyond("optimizer", math.inf):
        states = inventory.inspect("optimizer", math.inf)
    parts = [s.part for s in states if s.name == chosen.name]
    message = f"{spell(chosen.value)} in {place.format(chosen.name)}"
    if category == "settings":
        message += f".{chosen.part}"
    elif category != "gradients":
        message += f", {listed('row', chosen.rows)}" if chosen.rows else ""
    if parts:
        message += f", {'and in its' if category == 'weights' else 'in'} {' and '.join(map(str, parts))}"
    if isinstance(finding.limit, Mapping):  # the value may look ordinary, so say what is wrong with it
        message += f". {finding.message}"
    details = {"rows": chosen.rows, "optimizer_states": parts, "tensors": len({s.name for s in suspects})}
    return BadValue(
        message,
        _kind(chosen.value),  # a norm is also infinite when the values are only huge
        scope,
        phase,
        f"{chosen.name}.{chosen.part}" if category == "settings" else chosen.name,
        sorted({rank for suspect in suspects for rank in suspect.ranks}),
        details={key: value for key, value in details.items() if value},
    )


def _kind(value: float) -> Kind:
    return "blowup" if math.isfinite(value) else "nonfinite"
