"""Finds the norm that is out of range, and then the tensor behind it.

A guard's check is a pure function of numbers that all ranks share. Naming the tensor and its rows takes another
read and a collective, so a check only says where to look, and `locate` does the looking afterwards.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from guardtrain.core.events import listed
from guardtrain.core.findings import Finding, Scope
from guardtrain.core.measurement import Measurement
from guardtrain.core.state import Part, Role, State
from guardtrain.numerics import shards
from guardtrain.numerics.norms import indices_along, norms, out_of_range, peak, spell
from guardtrain.records.event import Kind, Phase

Category = Role | Literal["settings"]
_CHAIN: dict[Category, tuple[Scope, Phase | None, str]] = {
    "weights": ("state", "optimizer", "{}"),
    "optimizer": ("state", "optimizer", "the optimizer state of {}"),
    "earlier statistics": ("state", None, "the buffer {}"),
    "settings": ("settings", "optimizer", "{}"),
    "statistics": ("pass", "forward", "the buffer {}"),
    "gradients": ("pass", "backward", "the gradient of {}"),
}
"""All that an update would take in or leave behind, in the order in which damage spreads. The loss is not among
them: only its gradient is applied."""


@dataclass(frozen=True, kw_only=True)
class OutOfRange(Finding):
    """Some tensor of `category` has a norm of `limit` or more, which may be given for each name."""

    category: Category
    limit: float | Mapping[str, float]


@dataclass
class Suspect:
    name: str
    entry: str | None
    value: float
    rows: list[int]
    ranks: list[int]


def first_beyond(measurement: Measurement, limits: Mapping[Category, float] | None = None) -> Finding | None:
    """The earliest link in the chain whose norm reaches its limit. By default, the first that is not finite."""
    if limits is None:
        limits = dict.fromkeys(_CHAIN, math.inf)
    for category, (scope, phase, _) in _CHAIN.items():
        ranks = measurement.ranks_beyond(category, limits[category]) if category in limits else []
        if not ranks:
            continue
        if not measurement.has_gradients and scope == "pass":  # no pass has made these statistics
            scope, phase = "state", None
        if scope == "pass" and (in_loss := bad_loss(measurement, limits[category])):
            # It began before the backward pass, so no one gradient is to blame. The hooks can name the block.
            return in_loss
        message, limit = f"The norm of the {category} is out of range", limits[category]
        return OutOfRange(message, kind_of(limit), scope, phase, ranks=ranks, category=category, limit=limit)
    return None


def bad_loss(measurement: Measurement, limit: float = math.inf) -> Finding | None:
    ranks = measurement.ranks_beyond("loss", limit)
    if not ranks:
        return None
    value = measurement.by_rank["loss"][ranks[0]]
    return Finding(f"{spell(value)} in the loss", kind_of(value), phase="forward", ranks=ranks)


def locate(finding: Finding, state: State) -> Finding:
    """Name the tensor, its rows and its ranks. All ranks call this together."""
    if not isinstance(finding, OutOfRange):
        return finding
    category = finding.category
    suspects = inspect(_parts(state, category), finding.limit)
    if not suspects:
        return finding
    # Backward runs from the last parameter to the first, and spoils all that come after the fault.
    chosen = suspects[-1] if category == "gradients" else suspects[0]
    in_optimizer = suspects if category == "optimizer" else []
    if category == "weights":
        in_optimizer = inspect(state.parts("optimizer"), math.inf)
    entries = [str(each.entry) for each in in_optimizer if each.name == chosen.name]

    message = f"{spell(chosen.value)} in {_CHAIN[category][2].format(chosen.name)}"
    if chosen.rows and category not in ("gradients", "settings"):
        message += f", {listed('row', chosen.rows)}"
    if entries:
        message += f", {'and in its' if category == 'weights' else 'in'} {' and '.join(entries)}"
    if isinstance(finding.limit, Mapping):  # the value may look ordinary, so say what is wrong with it
        message = f"{finding.message}, with {message}"
    details = {"rows": chosen.rows, "optimizer_states": entries, "tensors": len({s.name for s in suspects})}
    return Finding(
        message,
        kind_of(chosen.value),  # a norm is also infinite when the values are only huge
        finding.scope,
        finding.phase,
        chosen.name,
        sorted({rank for suspect in suspects for rank in suspect.ranks}),
        details={key: value for key, value in details.items() if value},
    )


def inspect(parts: Iterable[Part], limit: float | Mapping[str, float]) -> list[Suspect]:
    """Those of the ranks' tensors whose norm reaches `limit`. All ranks call this together."""
    mine = []
    for name, tensor, entry in parts:
        part = shards.local(tensor).detach()
        if isinstance(limit, Mapping) and name not in limit:
            continue
        if norms([part], part.device).item() < (limit[name] if isinstance(limit, Mapping) else limit):
            continue
        value = peak(part)
        bad = out_of_range(part.to_dense(), abs(value) / 1e3 if math.isfinite(value) else math.inf)
        rows = [row + shards.offset(tensor)[0] for row in indices_along(bad, 0)] if part.ndim else []
        mine.append(Suspect(name, entry, value, rows, [shards.rank()]))
    merged: dict[tuple[str, str | None], Suspect] = {}
    for suspect in (suspect for each in shards.gather(mine) for suspect in each):
        first = merged.setdefault((suspect.name, suspect.entry), suspect)
        first.ranks = sorted({*first.ranks, *suspect.ranks})
        first.rows = sorted({*first.rows, *suspect.rows})
    return list(merged.values())


def _parts(state: State, category: Category) -> list[Part]:
    if category != "settings":
        return state.parts(category)
    settings = state.settings().items()
    return [Part(name, torch.as_tensor(v, dtype=torch.float64)) for name, values in settings for v in values]


def kind_of(value: float) -> Kind:
    return "blowup" if math.isfinite(value) else "nonfinite"
