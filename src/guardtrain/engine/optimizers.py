"""Finds an optimizer's state wherever it is kept.

torch's own optimizers keep all of it in `state`. ZeRO and wrappers such as Lookahead hold other optimizers,
and many outside torch keep counters and tensors in attributes or in their parameter groups.
"""

import copy
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from guardtrain.compat.pytorch import tree_leaves

HYPERPARAMETERS = {"lr", "betas", "eps", "weight_decay", "momentum"}
_NOT_EXTRAS = {*HYPERPARAMETERS, "initial_lr", "params", "state", "param_groups", "defaults"}

Place = tuple[int | None, str]
"""The index of a parameter group, or None for the optimizer's attributes, and a key in it."""


def with_inner(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    """The optimizers, and then all that they hold at any depth."""
    found = list(optimizers)
    for optimizer in found:
        found += [inner for inner in _inner(optimizer) if inner not in found]
    return found


def _inner(optimizer: Optimizer) -> Iterator[Optimizer]:
    for value in vars(optimizer).values():
        members = (
            value.values()
            if isinstance(value, dict)
            else value
            if isinstance(value, list | tuple)
            else [value]
        )
        yield from (m for m in members if hasattr(m, "param_groups") and hasattr(m, "step"))


def own_states(optimizers: Sequence[Optimizer]) -> dict[Optimizer, dict[Any, Any]]:
    """Each `state` once, although a wrapper often shows its inner optimizer's as its own."""
    states: dict[int, tuple[Optimizer, dict[Any, Any]]] = {}
    for optimizer in optimizers:
        if isinstance(state := vars(optimizer).get("state"), dict):
            states[id(state)] = optimizer, state
    return dict(states.values())


def extras(optimizer: Optimizer, weights: Container[int], or_empty: bool = False) -> dict[Place, Any]:
    """The counters and tensors outside `state`. `weights` holds the ids of the tensors that are trained.

    Floats and flags are taken for hyperparameters, which belong to the user's schedule and never go back.
    `or_empty` adds the places that are empty now, where the first update may put state.
    """
    if type(optimizer).__module__.startswith("torch."):
        return {}

    def is_state(value: Any) -> bool:
        leaves = tree_leaves(value)
        return (
            type(value) is int
            or (or_empty and all(leaf is None for leaf in leaves))
            or (
                any(isinstance(leaf, Tensor) and id(leaf) not in weights for leaf in leaves)
                and all(leaf is None or isinstance(leaf, Tensor | int | float | str) for leaf in leaves)
            )
        )

    return {
        (index, key): value
        for index, holder in [(None, vars(optimizer)), *enumerate(optimizer.param_groups)]
        for key, value in holder.items()
        if key not in _NOT_EXTRAS and is_state(value)
    }


def holder_of(optimizer: Optimizer, place: Place) -> dict[str, Any]:
    return vars(optimizer) if place[0] is None else optimizer.param_groups[place[0]]


@contextmanager
def loading_state_only(
    optimizer: Optimizer, saved_groups: Sequence[list[Tensor]] | None = None
) -> Iterator[None]:
    """Surrounds `load_state_dict`, and keeps today's hyperparameters and groups.

    `saved_groups` are the weights of each group when the state was saved, if groups may have been added since.
    """
    live = optimizer.param_groups
    members = saved_groups or [group["params"] for group in live]
    optimizer.param_groups = [
        {key: params if key == "params" else copy.deepcopy(value) for key, value in group.items()}
        for group, params in zip(live, members, strict=False)
    ]
    try:
        yield
    finally:
        optimizer.param_groups = live
