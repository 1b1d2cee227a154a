"""Trainable weights that do not train, and gradients that a few rows have taken over."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from guardtrain.engine.measurement import Measurement
from guardtrain.engine.optimizers import is_foreign
from guardtrain.engine.state import Model
from guardtrain.engine.watcher import Trials
from guardtrain.guards.setup.mistake import Mistake, some
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import named_modules
from guardtrain.numerics.norms import LISTED, is_dense, is_readable, sample

_SWALLOWED = 1 / 20
"""The share of Adam's usual update below which its epsilon counts as swallowing it."""
_SQUARES = {"exp_avg_sq", "square_avg", "sum"}
"""Where Adam, RMSprop and Adagrad keep the gradient's squares."""
_ALMOST_ALL = 0.99
"""Of the gradient's squared norm."""
_ORDINARY_RATE = 1e-6
"""From this learning rate up, rounding to fp32 is an unlikely reason for weights that never move."""
_MANY_ROWS, _HITS, _LOOKS = 32, 3, 10


class Progress:
    """Follows which trainable weights have had a gradient, and which have moved, since it was made."""

    def __init__(self, model: Model, first: Measurement) -> None:
        self._model, self._first = model, first
        trainable = {
            n: w for n, w in model.parameters.items() if w.requires_grad and not nn.parameter.is_lazy(w)
        }
        self._idle = self._idle_before_this_step = list(trainable)
        self._start = {name: _sample(weight) for name, weight in trainable.items()}

    def note(self, measurement: Measurement) -> None:
        self._idle_before_this_step = self._idle
        self._idle = [name for name in self._idle if not measurement.grad_norms.get(name)]

    def may_be_stuck(self, now: Measurement, optimizers: Sequence[Optimizer]) -> bool:
        """Judged from the norms, so that a healthy run is spared a look at each weight."""
        weights, groups = self._model.parameters, _groups_by_weight(optimizers)
        for name in self._start.keys() - set(self._idle):
            eps = groups.get(id(weights[name]), {}).get("eps")
            size = now.grad_norms[name] / (weights[name].numel() or 1) ** 0.5
            if isinstance(eps, float) and weights[name].ndim > 1 and 0 < size < eps:
                return True
        names = [name for name in self._start if name not in self._idle or id(weights[name]) not in groups]
        return any(now.weight_norms[name] == self._first.weight_norms[name] for name in names)

    def _unmoved(self) -> list[str]:
        weights = self._model.parameters
        moved = {name for name, old in self._start.items() if not torch.equal(_sample(weights[name]), old)}
        moved = moved.union(*shards.gather(moved))
        return [name for name in self._start if name not in moved and weights[name].requires_grad]

    def without_gradient(self, optimizers: Sequence[Optimizer], trials: Trials) -> Mistake | None:
        """Only a weight that the loss depends on counts, so an unused head is no mistake."""
        weights, modules = self._model.parameters, named_modules(self._model.module)
        if not self._idle or len(self._idle) == len(self._start):
            return None
        optimized = _groups_by_weight(optimizers)
        # A copy of a weight that does train is a target or a teacher.
        originals = {
            (weights[n].shape, self._first.weight_norms[n]) for n in self._start.keys() - set(self._idle)
        }
        suspects = [
            name
            for name in self._idle
            if id(weights[name]) in optimized and weights[name].requires_grad
            if (weights[name].shape, self._first.weight_norms[name]) not in originals
            if getattr(modules.get(name.rpartition(".")[0]), "training", False)
        ]
        if not suspects or not (plain := trials.run(trials.batch[:1])):
            return None

        def matter(names: Sequence[str]) -> bool:
            nudged = trials.run(trials.batch[:1], nudged=[weights[name] for name in names])
            return nudged is not None and nudged.loss != plain.loss

        def first_to_matter(names: Sequence[str]) -> str | None:
            """By itself. Two factors that are both zero matter together, and their true gradient is zero."""
            if not matter(names):
                return None
            half = len(names) // 2
            return (first_to_matter(names[:half]) or first_to_matter(names[half:])) if half else names[0]

        if matter([]) or not (found := first_to_matter(suspects)):
            return None
        others = f" (trainable weights without one: {len(suspects)})" if suspects[1:] else ""
        message = (
            f"The loss depends on {found}, but it gets no gradient{others}. Look for detach, no_grad or rounding "
            "on the way, or for reentrant checkpointing of a block whose input needs no gradient. If it is meant "
            "to be frozen, set requires_grad=False."
        )
        return Mistake("no gradient", "backward", found, message)

    def without_updates(self, optimizers: Sequence[Optimizer]) -> Iterator[Mistake]:
        weights, groups, unmoved = self._model.parameters, _groups_by_weight(optimizers), self._unmoved()
        left_out = [n for n in unmoved if id(weights[n]) not in groups and weights[n].grad is not None]
        # An optimizer with a small part of the model, as for a linear probe, was surely meant so.
        if 0 < sum(weights[n].numel() for n in left_out) < sum(weights[n].numel() for n in self._start) / 2:
            message = (
                f"No optimizer holds {some(left_out)}, so their gradients are never used. Make the optimizer "
                "after the model is complete, or set requires_grad=False."
            )
            yield Mistake("not optimized", "optimizer", left_out[0], message)

        # Other optimizers may collect small updates in wider copies of their own.
        groups = _groups_by_weight([each for each in optimizers if not is_foreign(each)])
        waiting = set(self._idle_before_this_step)  # this step's gradient has not been applied yet
        active = [name for name in self._start if name not in waiting and id(weights[name]) in groups]
        stuck = [name for name in unmoved if name in active]
        # In fp32 a weight or two may rest, such as a bias that a norm cancels. A rate of zero freezes on purpose.
        if len(stuck) < len(active):
            stuck = [n for n in stuck if weights[n].element_size() == 2 and groups[id(weights[n])].get("lr")]
        if stuck:
            first = weights[stuck[0]]
            why = _why_unmoved(first, float(groups[id(first)].get("lr", 0)))
            message = f"{some(stuck)} never moved, in spite of a gradient. {why}"
            yield Mistake("updates", "optimizer", stuck[0], message)
        yield from _swallowed_by_epsilon({name: weights[name] for name in active}, optimizers)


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


def _swallowed_by_epsilon(
    weights: Mapping[str, Tensor], optimizers: Sequence[Optimizer]
) -> Iterator[Mistake]:
    """Adam divides by the gradient's size plus epsilon. Vectors are left out, since some have no true gradient."""
    groups, sizes = _groups_by_weight(optimizers), {}
    states = {id(w): state for each in optimizers for w, state in getattr(each, "state", {}).items()}
    for name, weight in weights.items():
        state, group = states.get(id(weight), {}), groups[id(weight)]
        for key in _SQUARES & state.keys() if weight.ndim > 1 and shards.local(weight).numel() else ():
            decay = group["betas"][1] if key == "exp_avg_sq" else 0
            correction = 1 - float(decay) ** float(state["step"])
            sizes[name] = (shards.local(state[key]).abs().max().item() / correction) ** 0.5
    largest: dict[str, float] = {}
    for name, size in (item for each in shards.gather(sizes) for item in each.items()):
        largest[name] = max(size, largest.get(name, 0))
    if names := [n for n, size in largest.items() if 0 < size < _SWALLOWED * groups[id(weights[n])]["eps"]]:
        size, eps = largest[names[0]], groups[id(weights[names[0]])]["eps"]
        message = (
            f"The optimizer's eps of {eps:.3g} swallows the updates of {some(names)}: the gradient is at most "
            f"{size:.1g}, so they almost never move. Lower eps below that, or scale the loss up."
        )
        yield Mistake("updates", "optimizer", names[0], message)


class FewRows:
    """Clipping scales all gradients by the same factor, so a few huge rows leave the other weights no update.

    A look at the rows costs a read of the tensor, so it is taken only when one tensor has almost the whole norm.
    """

    def __init__(self) -> None:
        self._looks = 0
        self._hits: dict[tuple[str, int], int] = {}

    def check(self, measurement: Measurement, weights: Mapping[str, Tensor]) -> Mistake | None:
        norms, whole = measurement.grad_norms, measurement.grad_norm**2
        if self._looks >= _LOOKS or not _ALMOST_ALL * whole < max(norms.values()) ** 2 < whole:
            return None
        name = max(norms, key=norms.__getitem__)
        weight = weights[name]
        if weight.ndim < 2 or len(weight) < _MANY_ROWS:
            return None
        self._looks += 1
        shares = _shares_of_rows(weight)
        of_whole = norms[name] ** 2 / whole
        if sum(shares.values()) * of_whole < _ALMOST_ALL or len(shares) > len(weight) / 10:
            return None
        empty = _empty_rows(weight, shares)  # its first update fills such a row, and the harm is done by then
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


def _empty_rows(weight: Tensor, rows: Iterable[int]) -> set[int]:
    sizes, first = shards.local(weight).detach().flatten(1).float().norm(dim=1), shards.offset(weight)[0]
    mine = {
        row for row in rows if 0 <= row - first < len(sizes) and sizes[row - first] < sizes.median() / 1e3
    }
    return mine.union(*shards.gather(mine))


def _shares_of_rows(weight: Tensor) -> dict[int, float]:
    """The few rows that each have a real share of the gradient's squared norm."""
    mine: tuple[int, float, dict[int, float]] = 0, 0.0, {}
    if weight.grad is not None and (grad := shards.local(weight.grad)).numel():
        squares = torch.linalg.vector_norm(grad.to_dense().flatten(1), dim=1, dtype=torch.float64).square()
        values, rows = squares.topk(min(LISTED, len(squares)))
        first = shards.offset(weight)[0]
        mine = first, squares.sum().item(), dict(zip((rows + first).tolist(), values.tolist(), strict=True))
    parts = {
        first: (total, rows) for first, total, rows in shards.gather(mine) if total
    }  # replicas count once
    total = sum(total for total, _ in parts.values())
    shares = {row: value / total for _, rows in parts.values() for row, value in rows.items()}
    return {row: share for row, share in shares.items() if share > (1 - _ALMOST_ALL) / LISTED}
