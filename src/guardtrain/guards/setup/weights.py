"""Trainable weights that do not train."""

import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from guardtrain.core.measurement import Measurement
from guardtrain.core.optimizers import is_foreign
from guardtrain.core.state import Model
from guardtrain.numerics import shards
from guardtrain.numerics.norms import is_dense, is_readable, sample
from guardtrain.records.mistake import Mistake, some

_SWALLOWED = 1 / 20
"""The share of Adam's usual update below which its epsilon counts as swallowing it."""
_SQUARES = {"exp_avg_sq", "square_avg", "sum"}
"""Where Adam, RMSprop and Adagrad keep the gradient's squares."""
STILL = 1e-5
"""A model that moves by less than this share of its weights in the first steps will learn nothing."""
ORDINARY_RATE = 1e-6
"""From this learning rate up, rounding to fp32 is an unlikely reason for weights that never move."""


class Survey(NamedTuple):
    moved: set[str]
    has_learned: bool
    """Whether any weight has moved by more than a trace."""
    sizes: dict[str, float]
    """Of each matrix's gradient, as its optimizer has averaged it."""


class Progress:
    """Follows which of this rank's trainable weights have had a gradient, and which have moved, since it was made."""

    def __init__(self, model: Model, first: Measurement, is_in_doubt: bool) -> None:
        """Unless it `is_in_doubt`, any move counts, since a resumed run may be at the end of its schedule."""
        self.since, self._least = first.step, STILL * is_in_doubt
        self._weights = {name: weight for name, weight in model.parameters.items() if weight.requires_grad}
        self._first_norms = first.weight_norms
        self._idle = self._idle_before_this_step = set(self._weights)
        self._start = {name: _sample(weight) for name, weight in self._weights.items()}

    def note(self, measurement: Measurement) -> None:
        self._idle_before_this_step = self._idle
        self._idle = {name for name in self._idle if not measurement.grad_norms[name]}

    def may_be_stuck(self, now: Measurement, optimizers: Sequence[Optimizer]) -> bool:
        """Judged from the norms, so that a healthy run is spared a look at each weight."""
        groups, first, norms = _groups_by_weight(optimizers), self._first_norms, now.weight_norms
        start, current = ([each[name] for name in self._weights] for each in (first, norms))
        if math.dist(start, current) < self._least * math.hypot(*start):
            return True
        for name, weight in self._weights.items():
            group, size = groups.get(id(weight)), now.grad_norms[name] / (weight.numel() or 1) ** 0.5
            if group and name in self._idle:
                continue
            eps = (group or {}).get("eps")
            if isinstance(eps, float) and weight.ndim > 1 and 0 < size < eps:
                return True
            if norms[name] == first[name]:
                return True
        return False

    def survey(self, optimizers: Sequence[Optimizer]) -> Survey:
        """For `without_updates`, which needs that of every rank, since each may see only a shard."""
        sizes = {name: _mean(old) for name, old in self._start.items()}
        moves = {name: _mean(_sample(self._weights[name]) - old) for name, old in self._start.items()}
        usual = statistics.median(sizes.values() or [0])  # for those that start at zero
        return Survey(
            {name for name, move in moves.items() if move},
            any(move > self._least * max(sizes[name], usual) for name, move in moves.items()),
            _sizes_of_gradients(self._active(optimizers), optimizers),
        )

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
        sizes = {name: max(survey.sizes.get(name, 0) for survey in surveys) for name in active}
        names = [n for n, size in sizes.items() if size and size < _SWALLOWED * groups[id(weights[n])]["eps"]]
        if names:
            message = (
                f"The optimizer's eps of {groups[id(weights[names[0]])]['eps']:.3g} swallows the updates of "
                f"{some(names)}: the gradient is at most {sizes[names[0]]:.1g}, so they almost never move. Lower eps "
                "below that, or scale the loss up."
            )
            yield Mistake("updates", "optimizer", names[0], message)

        stuck = list(active)
        # In fp32 a weight or two may rest, such as a bias that a norm cancels. A rate of zero freezes on purpose.
        if any(survey.has_learned for survey in surveys):
            stuck = [n for n in stuck if n in unmoved and weights[n].element_size() == 2]
            stuck = [n for n in stuck if groups[id(weights[n])].get("lr")]
        if stuck:
            first = weights[stuck[0]]
            why = _why_unmoved(first, float(groups[id(first)].get("lr", 0)))
            message = f"{some(stuck)} {'hardly' if stuck[0] in moved else 'never'} moved, in spite of a gradient. {why}"
            yield Mistake("updates", "optimizer", stuck[0], message)


def _why_unmoved(weight: Tensor, rate: float) -> str:
    if not rate:
        return "The learning rate is zero. Check its schedule."
    if weight.element_size() == 2:
        rounding = f"Rounding to {str(weight.dtype)[6:]} erases updates at a rate of {rate:.3g}."
        return f"{rounding} Keep the weights in fp32, with mixed precision."
    if rate < ORDINARY_RATE:
        return f"Raise the learning rate, which at this point is {rate:.3g}."
    return (
        "Check that optimizer.step() is called, and that no zero_grad() comes between it and the backward pass. "
        "If both hold, the updates are too small to survive rounding."
    )


def _mean(values: Tensor) -> float:
    return values.abs().float().mean().nan_to_num().item()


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
