"""Finds an optimizer's state wherever it is kept.

torch's own optimizers keep all of it in `state`. ZeRO and wrappers such as Lookahead hold other optimizers,
and many outside torch keep counters and tensors in attributes or in their parameter groups.
"""

import copy
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from guardtrain.compat.pytorch import tree_leaves
from guardtrain.numerics.blocks import Hook

HYPERPARAMETERS = {"lr", "betas", "eps", "weight_decay", "momentum"}
_NOT_EXTRAS = {*HYPERPARAMETERS, "initial_lr", "params", "state", "param_groups", "defaults"}
_PLAIN = Tensor | int | float | str | None

Place = tuple[int | None, str]
"""The index of a parameter group, or None for the optimizer's attributes, and a key in it."""


def identity(optimizer: object) -> int:
    """The same for an optimizer and for a twin that shares its attributes, as `attach` holds."""
    return id(vars(optimizer))


def held_by(optimizers: Iterable[Any]) -> list[Tensor]:
    return [weight for each in optimizers for group in each.param_groups for weight in group["params"]]


def with_inner(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    """The optimizers, and then all that they hold at any depth."""
    found = list(optimizers)
    for optimizer in found:
        found += [inner for inner in _inner(optimizer) if inner not in found]
    return found


def _inner(optimizer: Optimizer) -> Iterator[Optimizer]:
    for value in vars(optimizer).values():
        if isinstance(value, dict):
            value = list(value.values())
        members = value if isinstance(value, list | tuple) else [value]
        yield from (m for m in members if hasattr(m, "param_groups") and hasattr(m, "step"))


def own_states(optimizers: Sequence[Optimizer]) -> dict[Optimizer, dict[Any, Any]]:
    """Each `state` once, although a wrapper often shows its inner optimizer's as its own."""
    states: dict[int, tuple[Optimizer, dict[Any, Any]]] = {}
    for optimizer in optimizers:
        if isinstance(state := vars(optimizer).get("state"), dict):
            states[id(state)] = optimizer, state
    return dict(states.values())


def is_foreign(optimizer: Optimizer) -> bool:
    return not type(optimizer).__module__.startswith("torch.")


def extras(optimizer: Optimizer) -> dict[Place, Any]:
    """The numbers, tensors and empty places outside `state`, but for the well-known hyperparameters."""
    if not is_foreign(optimizer):
        return {}
    return {
        (index, key): value
        for index, holder in [(None, vars(optimizer)), *enumerate(optimizer.param_groups)]
        for key, value in holder.items()
        if key not in _NOT_EXTRAS and all(isinstance(leaf, _PLAIN) for leaf in tree_leaves(value))
    }


def own_tensors(value: Any, weights: Container[int]) -> list[Tensor]:
    """Those in an extra that are not among the ids in `weights`."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and id(leaf) not in weights]


class MovingNumbers:
    """Tells a counter from a hyperparameter: the first changes inside `optimizer.step`, and goes back in a rollback.

    The second belongs to the user's schedule, which only goes forward.
    """

    def __init__(self) -> None:
        self._hooks: list[RemovableHandle] = []
        self._before: dict[int, dict[Place, Any]] = {}
        self._moving: dict[int, set[Place]] = {}

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """torch's own optimizers have no such numbers, so a run with only those gets no hooks."""
        if not self._hooks and any(map(is_foreign, optimizers)):
            self._hooks = [
                register_optimizer_step_pre_hook(Hook(self._note_before)),
                register_optimizer_step_post_hook(Hook(self._note_after)),
            ]

    def release(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def is_state(self, optimizer: Optimizer, place: Place, value: Any) -> bool:
        """A wrapper that calls no hooks is never seen to step. Its integers are taken for counters."""
        moving = self._moving.get(identity(optimizer))
        return type(value) is int if moving is None else place in moving

    def _note_before(self, optimizer: Optimizer, *_: Any) -> None:
        self._before[identity(optimizer)] = _numbers(optimizer)

    def _note_after(self, optimizer: Optimizer, *_: Any) -> None:
        before = self._before.get(identity(optimizer), {})
        moving = self._moving.setdefault(identity(optimizer), set())
        moving.update(place for place, value in _numbers(optimizer).items() if before.get(place) != value)


def _numbers(optimizer: Optimizer) -> dict[Place, Any]:
    return {place: value for place, value in extras(optimizer).items() if isinstance(value, int | float)}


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
        for (index, key), value in extras(optimizer).items():
            if index is not None:
                live[index][key] = value
    finally:
        optimizer.param_groups = live
