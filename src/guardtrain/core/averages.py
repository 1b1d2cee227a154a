"""Averages of the weights, which take in every update and so also those that a rollback gives up.

No class is recognised. A copy of the weights is any module, list or dictionary of tensors with their shapes. Those
that a loop's callbacks keep go into the snapshots. Any other is out of reach, and can only be reported.
"""

import gc
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain, takewhile
from typing import Any

import torch
from torch import Tensor, nn

from guardtrain.core.recorder import Recorder
from guardtrain.core.state import State
from guardtrain.numerics.norms import is_dense, is_readable, sample
from guardtrain.numerics.shards import gather, local

_SHARE = 1 / 3
"""Of the trained elements, for a copy. It may be of one part of the model, such as a GAN's generator."""
_DEPTH = 2
"""A callback may hold a copy, or a helper that holds it."""
_FIRST_LOOK, _COMPARED = 20, 3
_FAR = 0.1
"""An average has forgotten the damage once it is within this share of the weight that had it."""
_MOMENTS, _ELEMENTS = 10_000, 128
"""The most steps since a snapshot that are remembered, and the elements of each."""
_WORK, _KEY = "Looking for averages of the weights", "spoiled average"

Key = tuple[int, Any]
"""Of one tensor: the identity of what holds it, and its name there."""


def _trained(state: State) -> list[Tensor]:
    return [part.tensor for part in state.parts("weights") if part.name not in state.masters]


class _Copies:
    def __init__(self, state: State, ours: Iterable[Tensor] = ()) -> None:
        weights = _trained(state)
        self._shapes = Counter(weight.shape for weight in weights)
        self._enough = _SHARE * sum(map(Tensor.numel, weights))
        self._vectors = {
            (sum(map(Tensor.numel, each)),) for each in (weights, state.model.parameters.values())
        }
        self._frozen = {part.tensor.shape for part in state.parts("frozen")} - self._shapes.keys()
        self._state, self._ours = state, ours

    @cached_property
    def _known(self) -> set[int]:
        """The memory that is the run's own, of which a state dict is only a view."""
        state = self._state
        live = [*state.parts("weights"), *state.parts("frozen"), *state.parts("optimizer")]
        live += state.gradients(state.parts("weights"))
        known = [*(part.tensor for part in live), *state.buffers.live().values(), *self._ours]
        return {local(tensor).data_ptr() for tensor in known if _has_values(tensor)}

    def tensors_of(self, holder: Any) -> dict[Any, Tensor]:
        """Empty unless it is a copy of the weights. It asks `holder` only for its type, which runs no code."""
        items: Iterable[tuple[Any, Any]] = ()
        if issubclass(type(holder), nn.Module) and "training" in vars(holder):
            items = chain(holder.named_parameters(), holder.named_buffers())
        elif issubclass(type(holder), dict):
            items = dict.items(holder)
        elif type(holder) in (list, tuple):
            items = enumerate(holder)
        found = {
            key: tensor
            for key, tensor in takewhile(lambda item: issubclass(type(item[1]), Tensor), items)
            if _has_values(tensor) and local(tensor).data_ptr() not in self._known
        }
        shared = Counter(tensor.shape for tensor in found.values()) & self._shapes
        if not shared or sum(map(math.prod, shared.elements())) < self._enough:
            return {}
        if any(not tensor.is_leaf or tensor.grad is not None for tensor in found.values()):
            return {}  # it trains by itself
        return {key: tensor for key, tensor in found.items() if tensor.shape not in self._frozen}

    def within(self, owner: Any, depth: int) -> Iterator[tuple[Key, Tensor]]:
        """A key stays the same while its tensor is updated or replaced, and changes with a whole new copy."""
        attributes, has_copy = dict[str, Any](), False
        with suppress(AttributeError):  # a proxy's own `__getattr__` could do anything
            attributes.update(object.__getattribute__(owner, "__dict__"))
        for value in attributes.values():
            tensors = self.tensors_of(value)
            has_copy |= bool(tensors)
            yield from (((id(value), key), tensor) for key, tensor in tensors.items())
            if depth > 1 and not issubclass(type(value), nn.Module):
                yield from self.within(value, depth - 1)
        # All weights as one vector, and the count of what an average has taken in
        own = {name: each for name, each in attributes.items() if type(each) is Tensor and _has_values(each)}
        has_copy |= any(each.shape in self._vectors for each in own.values())
        for name, each in own.items() if has_copy else ():
            if each.shape in self._vectors or not each.ndim:
                yield (id(owner), name), each


def _has_values(tensor: Tensor) -> bool:
    """One that was made in inference mode cannot be written to, and so is no average."""
    is_plain = not nn.parameter.is_lazy(tensor) and is_dense(tensor)
    return is_plain and is_readable(local(tensor)) and not tensor.is_inference()


def averages_in(callbacks: list[Any], state: State) -> dict[Key, Tensor]:
    copies = _Copies(state) if callbacks else None
    return {key: local(t) for each in callbacks if copies for key, t in copies.within(each, _DEPTH)}


class Moments:
    """A few elements of one weight, and of its twin in each copy, as each step since a snapshot has left them.

    A copy that has come to equal one of these is no average. It keeps the weights or their average of one moment, such
    as the best so far, and a rollback must leave it alone.
    """

    def __init__(self, state: State, copies: dict[Key, Tensor]) -> None:
        shapes = {each.shape for each in copies.values()}
        self._state = state
        self._weight = max(_trained(state), key=lambda w: (local(w).shape in shapes, w.numel()))
        twins = {key[0]: t for key, t in reversed(copies.items()) if t.shape == local(self._weight).shape}
        self._seen = [(each, deque[Tensor](maxlen=_MOMENTS)) for each in (self._weight, *twins.values())]

    def add(self) -> None:
        for tensor, seen in self._seen:
            if _has_values(tensor):
                seen.append(_few(local(tensor)).clone())

    def averages(self, now: dict[Key, Tensor], then: dict[Key, Tensor]) -> dict[Key, Tensor]:
        """One callback's tensors, without the copies that it has made since `then` and the numbers beside them."""
        kept = {key[0] for key in now if self._is_moment(now[key], then[key])}
        others = {key: each for key, each in now.items() if key[0] not in kept}
        return others if any(each.ndim for each in others.values()) else {}

    def _is_moment(self, now: Tensor, then: Tensor) -> bool:
        one, before = self._elements_in(now), self._elements_in(then)
        if one is None or before is None or torch.equal(one, before):
            return False  # a weight that stands still tells nothing
        for tensor, seen in self._seen:
            matches = [torch.equal(each.to(one), one) for each in seen]
            if any(matches) and (tensor is self._weight or not matches[-1]):  # an average equals itself
                return True
        return False

    def _elements_in(self, copy: Tensor) -> Tensor | None:
        """The watched elements, if this has the weight's shape or is all weights as one vector."""
        for weights in (_trained(self._state), self._state.model.parameters.values()):
            if copy.shape == (sum(map(Tensor.numel, weights)),):
                start = sum(map(Tensor.numel, takewhile(lambda each: each is not self._weight, weights)))
                copy = copy[start : start + self._weight.numel()].reshape(self._weight.shape)
        return _few(copy).cpu() if copy.shape == local(self._weight).shape else None


def _few(tensor: Tensor) -> Tensor:
    spread = sample(tensor)
    return spread[:: len(spread) // _ELEMENTS | 1]


class OutOfReach:
    """After damage has been rolled back, it tells of a copy that was not, and that goes on following the weights."""

    def __init__(self, state: State, recorder: Recorder, restored: Callable[[], list[Tensor]]) -> None:
        """`restored` gives the snapshots' own tensors, and the averages that the last rollback has put back."""
        self._state, self._recorder, self._restored = state, recorder, restored
        self._next: float = math.inf

    def rolled_back(self, given_up: range, where: str | None) -> None:
        self._given_up, self._where, self._next = given_up, where, given_up.stop + _FIRST_LOOK
        self._before = set(self._recorder.shield.wrap(_WORK, self._copies)() or ())

    def look(self, step: int | None) -> None:
        """All ranks call this after each `step`, and ever more rarely it looks. At the end, each is given None."""
        if self._next == math.inf or (step is not None and step < self._next):
            return
        steps, shield, health = self._given_up, self._recorder.shield, self._recorder.health
        now = shield.wrap(_WORK, self._copies)() or {}
        far = {checksum for checksum, is_far in now.items() if is_far}
        mine = bool(far), bool(far - self._before and self._before - now.keys())
        is_far, follows = map(any, zip(*([mine] if step is None else gather(mine)), strict=True))
        self._next = 2 * self._next - steps.stop if is_far else math.inf
        if not follows:
            health.close(_KEY)
        else:
            message = (
                f"An average of the weights has taken in the damage of steps {steps.start} to {steps[-1]}, and the "
                "rollback could not reach it. Start that average again, or load it from before those steps."
            )
            health.open(_KEY, message, steps.start)

    def _copies(self) -> dict[str, bool]:
        """Whether each is far from the weights, by its checksum. That of a frozen model stays the same."""
        copies, sums = _Copies(self._state, self._restored()), {}
        weights = {part.name: part.tensor for part in self._state.parts("weights")}
        damaged = weights.get(self._where or "", max(weights.values(), key=Tensor.numel))
        seen: set[int] = set()
        for tensors in sorted(filter(None, map(copies.tensors_of, gc.get_objects())), key=len, reverse=True):
            largest = sorted(tensors.values(), key=Tensor.numel)[-_COMPARED:]
            pairs = [pair for each in tensors.values() if (pair := _samples(each, damaged))]
            is_part = id(largest[-1]) in seen  # as a layer is of its model
            seen.update(map(id, tensors.values()))
            if pairs and not is_part and any(_are_related(a, b) for a in largest for b in weights.values()):
                is_near = any((one - other).norm() < _FAR * other.norm() for one, other in pairs)
                sums[repr(sample(local(largest[-1])).float().sum().item())] = not is_near
        return sums


def _samples(one: Tensor, other: Tensor) -> tuple[Tensor, Tensor] | None:
    if one.shape != other.shape or local(one).shape != local(other).shape or not _has_values(other):
        return None
    return sample(local(one)).float().cpu(), sample(local(other)).float().cpu()


def _are_related(one: Tensor, other: Tensor) -> bool:
    """By far more than chance. A batch may have the shape of a weight too."""
    if (pair := _samples(one, other)) is None:
        return False
    return abs(torch.cosine_similarity(*pair, 0).item()) > max(0.1, 5 / math.sqrt(len(pair[0]) or 1))
