"""Trainable weights that do not train, and gradients that a few rows have taken over."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from guardtrain.core.guard import Run
from guardtrain.core.measurement import Measurement
from guardtrain.core.optimizers import is_foreign
from guardtrain.core.state import Model
from guardtrain.numerics import shards
from guardtrain.numerics.norms import LISTED, is_dense, is_readable, sample
from guardtrain.records.mistake import Mistake, some

_SWALLOWED = 1 / 20
"""The share of Adam's usual update below which its epsilon counts as swallowing it."""
_SQUARES = {"exp_avg_sq", "square_avg", "sum"}
"""Where Adam, RMSprop and Adagrad keep the gradient's squares."""
_ALMOST_ALL = 0.99
"""Of the gradient's squared norm."""
_ORDINARY_RATE = 1e-6
"""From this learning rate up, rounding to fp32 is an unlikely reason for weights that never move."""
_MANY_ROWS, _HITS, _LOOKS = 32, 3, 10


class Survey(NamedTuple):
    moved: set[str]
    sizes: dict[str, float]
    """Of each matrix's gradient, as its optimizer has averaged it."""


class Progress:
    """Follows which of this rank's trainable weights have had a gradient, and which have moved, since it was made."""

    def __init__(self, model: Model, first: Measurement) -> None:
        self._weights = {name: weight for name, weight in model.parameters.items() if weight.requires_grad}
        self._first_norms = first.weight_norms
        self._idle = self._idle_before_this_step = set(self._weights)
        self._start = {name: _sample(weight) for name, weight in self._weights.items()}

    def note(self, measurement: Measurement) -> None:
        self._idle_before_this_step = self._idle
        self._idle = {name for name in self._idle if not measurement.grad_norms[name]}

    def may_be_stuck(self, now: Measurement, optimizers: Sequence[Optimizer]) -> bool:
        """Judged from the norms, so that a healthy run is spared a look at each weight."""
        groups = _groups_by_weight(optimizers)
        for name, weight in self._weights.items():
            group, size = groups.get(id(weight)), now.grad_norms[name] / (weight.numel() or 1) ** 0.5
            if group and name in self._idle:
                continue
            eps = (group or {}).get("eps")
            if isinstance(eps, float) and weight.ndim > 1 and 0 < size < eps:
                return True
            if now.weight_norms[name] == self._first_norms[name]:
                return True
        return False

    def survey(self, optimizers: Sequence[Optimizer]) -> Survey:
        """For `without_updates`, which needs that of every rank, since each may see only a shard."""
        weights = self._weights
        moved = {name for name, old in self._start.items() if not torch.equal(_sample(weights[name]), old)}
        return Survey(moved, _sizes_of_gradients(self._active(optimizers), optimizers))

    def _active(self, optimizers: Sequence[Optimizer]) -> dict[str, Tensor]:
        """Those with a gradient that has been applied. Other optimizers may collect small updates in wider copies."""
        groups = _groups_by_weight([each for each in optimizers if not is_foreign(each)])
        return {
            n: w for n, w in self._weights.items() if n not in self._idle_before_this_step and id(w) in groups
        }

    def without_updates(
        self, optimizers: Sequence[Optimizer], surveys: Collection[Survey]
    ) -> Iterator[Mistake]:
        weights, groups = self._weights, _groups_by_weight(optimizers)
        moved = {name for survey in surveys for name in survey.moved}
        unmoved = [name for name, weight in weights.items() if name not in moved and weight.requires_grad]
        left_out = [n for n in unmoved if id(weights[n]) not in groups and weights[n].grad is not None]
        # An optimizer with a small part of the model, as for a linear probe, was surely meant so.
        if 0 < sum(weights[n].numel() for n in left_out) < sum(weights[n].numel() for n in self._start) / 2:
            message = (
                f"No optimizer holds {some(left_out)}, so their gradients are never used. Make the optimizer "
                "after the model is complete, or set requires_grad=False."
            )
            yield Mistake("not optimized", "optimizer", left_out[0], message)

        active = self._active(optimizers)
        stuck = [name for name in unmoved if name in active]
        # In fp32 a weight or two may rest, such as a bias that a norm cancels. A rate of zero freezes on purpose.
        if len(stuck) < len(active):
            stuck = [n for n in stuck if weights[n].element_size() == 2 and groups[id(weights[n])].get("lr")]
        if stuck:
            first = weights[stuck[0]]
            why = _why_unmoved(first, float(groups[id(first)].get("lr", 0)))
            message = f"{some(stuck)} never moved, in spite of a gradient. {why}"
            yield Mistake("updates", "optimizer", stuck[0], message)

        sizes = {name: max(survey.sizes.get(name, 0) for survey in surveys) for name in active}
        names = [n for n, size in sizes.items() if size and size < _SWALLOWED * groups[id(weights[n])]["eps"]]
        if names:
            message = (
                f"The optimizer's eps of {groups[id(weights[names[0]])]['eps']:.3g} swallows the updates of "
                f"{some(names)}: the gradient is at most {sizes[names[0]]:.1g}, so they almost never move. Lower eps "
                "below that, or scale the loss up."
            )
            yield Mistake("updates", "optimizer", names[0], message)


def _why_unmoved(weight: Tensor, rate: float) -> str:
    if not rate:
        return "The learning rate is zero. Check its schedule."
    rounding = f"Rounding to {str(weight.dtype)[6:]} erases updates at a rate of {rate:.3g}."
    if weight.element_size() == 2:
        return f"{rounding} Keep the weights in fp32, with mixed precision."
    if rate < _ORDINARY_RATE:
        return f"{rounding} Raise it."
    return (
        "Check that optimizer.step() is called, and that no zero_grad() comes between it and the backward pass. "
        "If both hold, the updates are too small to survive rounding."
    )


def _sample(weight: Tensor) -> Tensor:
    part = shards.local(weight)
    return sample(part).clone() if is_dense(part) and is_readable(part) else torch.zeros(0)


def _groups_by_weight(optimizers: Sequence[Optimizer]) -> dict[int, dict]:
    return {id(w): group for each in optimizers for group in each.param_groups for w in group["params"]}


def _sizes_of_gradients(weights: Mapping[str, Tensor], optimizers: Sequence[Optimizer]) -> dict[str, float]:
    """Adam divides by the gradient's size plus epsilon. Vectors are left out, since some have no true gradient."""
    groups, sizes = _groups_by_weight(optimizers), {}
    states = {id(w): state for each in optimizers for w, state in getattr(each, "state", {}).items()}
    for name, weight in weights.items():
        state, group = states.get(id(weight), {}), groups[id(weight)]
        for key in _SQUARES & state.keys() if weight.ndim > 1 and shards.local(weight).numel() else ():
            decay = group["betas"][1] if key == "exp_avg_sq" else 0
            correction = 1 - float(decay) ** float(state["step"])
            sizes[name] = (shards.local(state[key]).abs().max().item() / correction) ** 0.5
    return sizes


class FewRows:
    """Clipping scales all gradients by the same factor, so a few huge rows leave the other weights no update.

    A look at the rows costs a read of the tensor, so it is taken only when one tensor has almost the whole norm.
    """

    def __init__(self) -> None:
        self._looks = 0
        self._hits: dict[tuple[str, int], int] = {}

    def check(self, measurement: Measurement, run: Run) -> Mistake | None:
        norms, whole = measurement.grad_norms, measurement.grad_norm**2
        if self._looks >= _LOOKS or not _ALMOST_ALL * whole < max(norms.values(), default=0) ** 2 < whole:
            return None
        name = max(norms, key=norms.__getitem__)
        shape = run.state.weights[name].shape
        if len(shape) < 2 or shape[0] < _MANY_ROWS:
            return None
        self._looks += 1
        by_rank = run.gather(
            "Reading a gradient's rows", lambda: _largest_rows(run.model.parameters.get(name))
        )
        parts = {rows.first: rows for rows in by_rank.values()}.values()  # replicas count once
        total = sum(rows.total for rows in parts)
        shares = {
            row: square / total
            for rows in parts
            for row, square in rows.squares.items()
            if square > total * (1 - _ALMOST_ALL) / LISTED
        }
        of_whole = norms[name] ** 2 / whole
        if sum(shares.values()) * of_whole < _ALMOST_ALL or len(shares) > shape[0] / 10:
            return None
        # Its first update fills an empty row, and the harm is done by then.
        empty = {row for rows in parts for row in rows.empty}
        for row in shares:
            self._hits[name, row] = self._hits.get((name, row), 0) + (_HITS if row in empty else 1)
        if max(self._hits.values()) < _HITS:
            return None
        self._looks, rows = _LOOKS, sorted(shares)
        message = (
            f"{sum(shares.values()) * of_whole:.1%} of the gradient's squared norm comes from row"
            f"{'s' * (len(rows) > 1)} {', '.join(map(str, rows))} of {name}, so clipping leaves the other weights "
            "little. Look for rows that are near zero before a norm layer, or for padding that is not masked."
        )
        return Mistake("few rows", "backward", name, message, {"rows": rows})


class _Rows(NamedTuple):
    """The rows with the largest gradients in one rank's part of a weight."""

    first: int
    total: float
    squares: dict[int, float]
    empty: list[int]
    """Those of them whose weights are near zero."""


def _largest_rows(weight: Tensor | None) -> _Rows | None:
    if weight is None or weight.grad is None or not shards.local(weight).numel():
        return None
    grad, first = shards.local(weight.grad).to_dense(), shards.offset(weight)[0]
    squares = torch.linalg.vector_norm(grad.flatten(1), dim=1, dtype=torch.float64).square()
    values, rows = squares.topk(min(LISTED, len(squares)))
    sizes = shards.local(weight).detach().flatten(1).float().norm(dim=1)
    empty = rows[sizes[rows] < sizes.median() / 1e3]
    largest = dict(zip((rows + first).tolist(), values.tolist(), strict=True))
    return _Rows(first, squares.sum().item(), largest, (empty + first).tolist())
