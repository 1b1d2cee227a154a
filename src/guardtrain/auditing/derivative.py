"""Checks the gradient against finite differences.

One backward pass gives the slope of the loss along a random direction at each *site*: a weight, or a tensor that
enters or leaves a module. Two forward passes measure the sum of the slopes of any set of sites. A wrong backward
spoils only the sites before it, so bisection finds the last one that is wrong, and the fault lies just after it.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from guardtrain.auditing import batches, changes, constants
from guardtrain.auditing.changes import Pass
from guardtrain.auditing.subject import Subject
from guardtrain.auditing.trace import Key, Trace
from guardtrain.compat import pytorch
from guardtrain.numerics import shards
from guardtrain.records.audit import CannotTell, Finding

_LEAST_ERROR = 1e-4
"""As a share of the gradient. Kernels approximate functions, and less than this harms no training."""
_CLOSE = 0.01
"""A share that is good enough where kinks keep the measurements themselves from agreeing."""
_MOST_FACTOR = 8
"""How much further than the others a site with a small slope is pushed."""


def _measuring(run: Pass, has_edges: bool) -> None:
    means, weights, summed_ranks = run.trace.means, run.weights, pytorch.summed_ranks(run.model)

    def add(site: Key, gradient: Tensor | None, move: Tensor, share: float = 1.0) -> None:
        if gradient is not None:
            with pytorch.without_any_modes():
                slope = (gradient.to_dense() * move.conj()).real.sum(dtype=torch.float64).item()
            means[site] = means.get(site, 0.0) + share * slope

    def at_weight(name: str, gradient: Tensor) -> None:
        weight = weights[name]
        share = shards.shard_count(weight) / (summed_ranks if shards.place(weight) else 1)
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


def _pushed(run: Pass, sizes: Mapping[Key, float]) -> None:
    def at_edge(key: Key, tensor: Tensor) -> Tensor:
        return tensor + sizes[key] * changes.random_like(tensor.detach(), key) if key in sizes else tensor

    for name, weight in run.weights.items():
        if (site := Key("weight", name)) in sizes:
            shards.local(weight).data.add_(changes.direction(run, name, weight, 0), alpha=sizes[site])
    run.tracer.at_edge = at_edge if any(site.kind != "weight" for site in sizes) else None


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

    def are_wrong(self, sites: Sequence[Key], witnesses: int = 3) -> bool | None:
        """They are if that many sizes of a step agree with each other, and not with the slopes. None if none agree.

        Each site is pushed uphill, and so far that it counts as much as the others. Adam does not care how small a
        gradient is, so neither can this.
        """
        slopes = torch.tensor([self.trace.means[site] for site in sites], dtype=torch.float64)
        factors = (slopes.abs().median() / slopes).nan_to_num(1).clamp(-_MOST_FACTOR, _MOST_FACTOR)
        expected, scale = (factors @ slopes).item(), (factors * slopes).norm().item()
        noise = self._wide.noise_of_loss() / 4 + 2 * self._eps * abs(self.trace.loss)
        measured: list[float] = []
        for size in (self._eps ** (1 / 3) / 2.5**power for power in range(4)):
            try:
                ahead, behind = (
                    self._loss(dict(zip(sites, (each * factors).tolist(), strict=True)))
                    for each in (size, -size)
                )
            except constants.OtherPath:
                continue
            measured.append((ahead - behind) / (2 * size))
            error, last = abs(measured[-1] - expected), measured[-witnesses:]
            if len(last) == witnesses and error > 4 * (max(last) - min(last)) + noise / size / 2:
                return error > _LEAST_ERROR * scale
            if error <= _LEAST_ERROR * scale + noise / size:
                return False
        return False if any(abs(each - expected) < _CLOSE * expected for each in measured) else None

    def _loss(self, sizes: Mapping[Key, float]) -> float:
        replaying = partial(constants.recording, estimators=self._estimators, replays=True)
        return self._wide.run(*self._changes, replaying, partial(_pushed, sizes=sizes)).loss


def _in_order(trace: Trace) -> list[Key]:
    """The sites as the forward pass meets them. A weight comes as the nearest module around it is first entered."""
    order = {key: place for place, key in enumerate(trace.crossings)}

    def place(site: Key) -> float:
        name = site.name
        while site.kind == "weight" and name:
            name = name.rpartition(".")[0]
            if Key("in", name) in order:
                return order[Key("in", name)] + 0.5
        return order.get(site.crossing, -1)

    return sorted((key for key in trace.means if isinstance(key, Key) and key.kind != "gradient"), key=place)


def derivative(subject: Subject) -> Finding | None:
    has_narrow_shards = subject.is_sharded and any(weight.itemsize < 4 for weight in subject.weights.values())
    if has_narrow_shards or not subject.precision.is_wide:
        raise CannotTell("16 bits are too coarse for finite differences")
    slopes = _Slopes(subject)
    estimators = sorted(set().union(*slopes.trace.extras["constants"].estimators.values()))
    is_wrong = slopes.are_wrong(slopes.sites)
    if is_wrong is not False and estimators:
        names = ", ".join(name.rpartition(".")[2] for name in estimators)
        subject.notes.append(f"The gradient through {names} is not the derivative, which looks deliberate.")
        slopes = _Slopes(subject, estimators)
        is_wrong = slopes.are_wrong(slopes.sites)
    if is_wrong is None:
        raise CannotTell("the loss is too rough for finite differences")
    if not is_wrong:
        return None
    if subject.plain.has_collectives and not subject.is_sharded:
        raise CannotTell("the ranks exchange values during a pass")

    slopes = _Slopes(subject, estimators, has_edges=True)
    wrong, right = 0, len(slopes.sites)
    while right - wrong > 1:
        middle = (wrong + right) // 2
        if slopes.are_wrong(slopes.sites[middle:], witnesses=2):
            wrong = middle
        else:
            right = middle
    site = slopes.sites[wrong]
    where = site.name.rpartition(".")[0] if site.kind == "weight" else slopes.trace.crossings[site.crossing]
    return Finding(
        where,
        "The gradient from the backward pass is not the derivative of the forward pass. Check each custom autograd "
        "Function, kernel and gradient hook there with torch.autograd.gradcheck.",
    )
