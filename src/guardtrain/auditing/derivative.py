"""Checks the gradient against finite differences.

One backward pass gives the slope of the loss along a random direction at each *site*: a weight, or a tensor that
enters or leaves a module. Two forward passes measure the sum of the slopes of any set of sites. A wrong backward
spoils only the sites before it, so bisection finds the last one that is wrong, and the fault lies just after it.
"""

import math
from collections.abc import Collection, Sequence
from functools import partial

import torch
from torch import Tensor

from guardtrain.auditing import batches, changes, constants
from guardtrain.auditing.changes import Pass
from guardtrain.auditing.subject import CannotTell, Finding, Subject
from guardtrain.auditing.trace import Key, Trace
from guardtrain.compat import pytorch
from guardtrain.numerics import shards

_LEAST_ERROR = 1e-4
"""As a share of the gradient. Kernels approximate functions, and less than this harms no training."""
_SUMS = ("add", "add_", "__add__", "__radd__", "__iadd__", "stack")


def _measuring(run: Pass, has_edges: bool) -> None:
    means, weights = run.trace.means, run.weights

    def add(site: Key, gradient: Tensor | None, move: Tensor, share: float = 1.0) -> None:
        if gradient is not None:
            with pytorch.without_any_modes():
                slope = (gradient.to_dense() * move.conj()).real.sum(dtype=torch.float64).item()
            means[site] = means.get(site, 0.0) + share * slope

    def at_weight(name: str, gradient: Tensor) -> None:
        weight = weights[name]
        share = shards.shard_count(weight) / (pytorch.summed_ranks(run.model) if shards.place(weight) else 1)
        add(
            Key("weight", name),
            shards.local_gradient(gradient, weight),
            changes.direction(run, name, weight, 0),
            share,
        )

    def at_edge(key: Key, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad or tensor.numel() == 1 or type(tensor) is not Tensor:
            return tensor
        copy = tensor.clone()  # whose gradient is only that of its use from here on
        copy.register_hook(lambda gradient: add(key, gradient, changes.random_like(tensor.detach(), key)))
        return copy

    run.on_gradient.append(at_weight)
    run.tracer.at_edge = at_edge if has_edges else None


def _pushed(run: Pass, sites: Collection[Key], size: float) -> None:
    def at_edge(key: Key, tensor: Tensor) -> Tensor:
        return tensor + size * changes.random_like(tensor.detach(), key) if key in sites else tensor

    changes.moved(run, size, {site.name for site in sites if site.kind == "weight"})
    run.tracer.at_edge = at_edge if any(site.kind != "weight" for site in sites) else None


class _Slopes:
    def __init__(self, subject: Subject, estimators: Collection[str] = (), has_edges: bool = False) -> None:
        self._wide, self._eps = subject.wide(), subject.precision.eps
        self._estimators, self._changes = estimators, batches.without_first_guesses(subject)
        measuring = partial(_measuring, has_edges=has_edges)
        self.trace = subject.run(
            *self._wide.changes,
            *self._changes,
            partial(constants.recording, estimators=estimators),
            measuring,
            backward=True,
        )
        self.sites = _in_order(self.trace)

    def are_wrong(self, sites: Sequence[Key]) -> bool | None:
        """None if no step is small enough for the curvature and large enough for the rounding."""
        slopes = [self.trace.means[site] for site in sites]
        step = self._eps ** (1 / 3) / 2
        tolerance = max(_LEAST_ERROR, 4 * step) * math.hypot(*slopes)
        earlier = math.nan
        for size in (step, step / 3, step / 9):
            try:
                ahead, behind = self._loss(sites, size), self._loss(sites, -size)
            except constants.OtherPath:
                continue
            measured, rounding = (ahead - behind) / (2 * size), 2 * self._eps * abs(ahead) / size
            error = abs(measured - sum(slopes))
            if error <= tolerance + rounding:
                return False if size == step or rounding < 4 * tolerance else None
            if abs(measured - earlier) < error / 8:
                return True
            earlier = measured
        return None

    def _loss(self, sites: Sequence[Key], size: float) -> float:
        replaying = partial(constants.recording, estimators=self._estimators, replays=True)
        return self._wide.run(*self._changes, replaying, partial(_pushed, sites={*sites}, size=size)).loss


def _in_order(trace: Trace) -> list[Key]:
    """The sites as the forward pass meets them. A weight comes as the nearest module around it is first entered."""
    order = {key: place for place, key in enumerate(trace.crossings)}

    def place(site: Key) -> float:
        name = site.name
        while site.kind == "weight" and name:
            name = name.rpartition(".")[0]
            if Key("in", name) in order:
                return order[Key("in", name)] + 0.5
        return order.get(site._replace(index=0), -1)

    return sorted((key for key in trace.means if isinstance(key, Key) and key.kind != "gradient"), key=place)


def derivative(subject: Subject) -> Finding | None:
    if not subject.precision.is_wide or (
        subject.is_sharded and min(w.itemsize for w in subject.weights.values()) < 4
    ):
        raise CannotTell("16 bits are too coarse for finite differences")
    slopes = _Slopes(subject)
    estimators = slopes.trace.extras["constants"].estimators
    is_wrong = slopes.are_wrong(slopes.sites)
    if is_wrong is not False and estimators:
        names = ", ".join(name.rpartition(".")[2] for name in estimators)
        subject.notes.append(f"The gradient through {names} is not the derivative, which looks deliberate.")
        slopes = _Slopes(subject, [*estimators])
        is_wrong = slopes.are_wrong(slopes.sites)
    if is_wrong is None:
        raise CannotTell("the loss is too rough for finite differences")
    if not is_wrong:
        return None
    if subject.plain.has_collectives and not subject.is_sharded:
        raise CannotTell("the ranks exchange values during a pass")

    slopes = _Slopes(subject, [*estimators], has_edges=True)
    wrong, right = 0, len(slopes.sites)
    while right - wrong > 1:
        middle = (wrong + right) // 2
        wrong, right = (middle, right) if slopes.are_wrong(slopes.sites[middle:]) else (wrong, middle)
    site = slopes.sites[wrong]
    where = (
        site.name.rpartition(".")[0]
        if site.kind == "weight"
        else slopes.trace.crossings[site._replace(index=0)]
    )
    return Finding(
        where,
        "The gradient from the backward pass is not the derivative of the forward pass. Check each custom autograd "
        "Function, kernel and gradient hook there with torch.autograd.gradcheck.",
    )


def detached_term(subject: Subject) -> Finding | None:
    """A constant that is added to the loss, and changes with the weights, was meant to train them."""
    wide, trained = (
        subject.wide(),
        [name for name in subject.weights if subject.precision.trace.has_gradient(name)],
    )

    def terms(*more: changes.Change) -> list[tuple[str | None, float]]:
        record = wide.run(*more, partial(constants.recording, keeps_checkpoints=True)).extras["constants"]
        sums = [call for call in record.calls if call.is_scalar and call.function in _SUMS]
        return [(call.owner, float(value)) for call in sums for value in call.constants]

    first = terms()
    second = terms(partial(changes.moved, size=0.1, names=trained)) if first else []
    for (owner, one), (other_owner, other) in zip(first, second, strict=False):
        if owner == other_owner and len(first) == len(second) and one != other:
            return Finding(
                owner,
                f"A term of the loss (about {one:.2g}) depends on the weights, and sends them no gradient. Look for "
                "detach or item, and for a value that is collected inside a reentrant checkpoint.",
            )
    return None
