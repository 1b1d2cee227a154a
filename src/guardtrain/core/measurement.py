"""One look at a step: the norms of its tensors, in one collective and one read by the host."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import get_args

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from guardtrain.core.state import Role, State
from guardtrain.numerics import shards
from guardtrain.numerics.norms import norms, send

ROLES: tuple[Role, ...] = get_args(Role)
_NUMBERS = ("settings", "loss", "passes", "scale", "raised", "broke", "repeatable", "has_changed")
"""Beside its norms, each rank sends: the size of its hyperparameters, the sum and the count of its losses, the
factor that a GradScaler has left in its gradients, and whether a pass raised on a NaN, whether a rerun broke,
how many passes it could run again, and whether its list of weights has changed."""
_COLUMNS = {name: index for index, name in enumerate((*ROLES, *_NUMBERS))}


@dataclass(frozen=True)
class Measurement:
    """What a look at a step has shown. It holds plain numbers, which are the same on every rank."""

    step: int
    loss: float | None = None
    """The mean over micro-batches and ranks. None if the loop has not shown one."""
    grad_norm: float = 0.0
    """Before clipping, and without a GradScaler's scale."""
    grad_norms: Mapping[str, float] = field(default_factory=dict)
    """By parameter name, as is `weight_norms`."""
    weight_norms: Mapping[str, float] = field(default_factory=dict)
    """Unless the look `has_state`, they are those that the last update left."""
    signals: Mapping[str, float] = field(default_factory=dict)
    by_rank: Mapping[str, Sequence[float]] = field(default_factory=dict, repr=False)
    """For each role of tensor that was measured, and for the loss and the settings, its size on each rank."""
    scaler_overflowed: bool = False
    """Whether a GradScaler is only finding its scale, and will leave out this update on all ranks."""

    @property
    def has_gradients(self) -> bool:
        return "gradients" in self.by_rank

    @property
    def has_state(self) -> bool:
        return "weights" in self.by_rank

    def ranks_beyond(self, category: str, limit: float) -> list[int]:
        """The ranks on which the size of `category` is NaN, or at least `limit`."""
        return [rank for rank, size in enumerate(self.by_rank.get(category, ())) if not abs(size) < limit]


class Meter:
    """Each rank adds its numbers into one vector, which is then summed over the ranks. The vector has the squared
    norm of each weight, that of each gradient, a row of totals for each rank, and the guards' signals.

    A maximum over the ranks would be simpler than a row for each, but gloo's can drop a NaN.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._weight_norms: dict[str, float] = {}
        self._saw_gradients = False

    def measure(
        self,
        step: int,
        roles: Sequence[Role],
        numbers: Mapping[str, Sequence[Tensor | float]],
        signals: Mapping[str, Tensor | float],
    ) -> Measurement:
        """All ranks call this together, with the same `roles` and `signals`. Each of `numbers` is summed."""
        state = self._state
        state.follow()
        numbers = {**numbers, "has_changed": [not state.is_shared]}
        totals = self._sum_over_ranks(roles, numbers, signals)
        count, world, end = len(state.weights), shards.world_size(), len(totals) - len(signals)
        by_rank = dict(zip(_COLUMNS, totals[2 * count : end].reshape(world, -1).T.tolist(), strict=True))
        if any(by_rank["has_changed"]):  # the vector had no place for the new weights
            state.share()
            return self.measure(step, sorted({*roles, "weights", "frozen", "optimizer"}), numbers, signals)

        # Gradients tell slices that began equal from replicas, so a split model is laid out again from its first ones.
        if "gradients" in roles and not self._saw_gradients and 0 < sum(by_rank["gradients"]) < math.inf:
            self._saw_gradients = True
            if not state.is_whole:
                state.share()

        weights, gradients = np.sqrt(totals[: 2 * count].reshape(2, -1) / state.copies).tolist()
        sizes: dict[str, list[float]] = {role: list(map(math.sqrt, by_rank[role])) for role in roles}
        sizes |= {name: by_rank[name] for name in numbers}
        if "weights" in roles:
            self._weight_norms = dict(zip(state.weights, weights, strict=True))
        if "gradients" not in roles:
            return Measurement(step, weight_norms=self._weight_norms, by_rank=sizes)

        if scale := by_rank["scale"][0]:
            gradients = [size / scale for size in gradients]
            sizes["gradients"] = [size / scale for size in sizes["gradients"]]
        passes = by_rank["passes"]
        sizes["loss"] = [total / max(count, 1) for total, count in zip(by_rank["loss"], passes, strict=True)]
        return Measurement(
            step=step,
            loss=sum(sizes["loss"]) / sum(map(bool, passes)) if any(passes) else None,
            grad_norm=math.sqrt(sum(size * size for size in gradients)),
            grad_norms=dict(zip(state.weights, gradients, strict=True)),
            weight_norms=self._weight_norms,
            signals=dict(zip(signals, (totals[end:] / world).tolist(), strict=True)),
            by_rank=sizes,
        )

    def _sum_over_ranks(
        self,
        roles: Sequence[Role],
        numbers: Mapping[str, Sequence[Tensor | float]],
        signals: Mapping[str, Tensor | float],
    ) -> np.ndarray:
        state, count, world = self._state, len(self._state.weights), shards.world_size()
        row, end = 2 * count + shards.rank() * len(_COLUMNS), 2 * count + world * len(_COLUMNS)
        vector = np.zeros(end + len(signals))
        tensors: list[Tensor] = []
        scalars: list[Tensor] = []
        sources: list[int] = []
        slots: list[int] = []
        """The squared norms of `tensors`, and then `scalars`, are picked by `sources` and added at `slots`."""

        for role in roles:
            parts, first = state.parts(role), len(tensors)
            if role == "gradients":
                tensors += state.local_gradients(parts)
            else:
                tensors += [shards.local(part.tensor) for part in parts]
            sources += range(first, len(tensors))
            slots += [row + _COLUMNS[role]] * len(parts)
            if role in ("weights", "frozen", "gradients") and state.is_shared:
                sources += range(first, len(tensors))
                slots += [count * (role == "gradients") + state.places[part.name] for part in parts]

        named = [(row + _COLUMNS[name], each) for name, group in numbers.items() for each in group]
        for slot, number in [*named, *enumerate(signals.values(), end)]:
            if isinstance(number, Tensor):
                sources.append(len(tensors) + len(scalars))
                slots.append(slot)
                scalars.append(shards.local(number).detach().reshape(1).to(state.device, torch.float32))
            else:
                vector[slot] += number

        # In float64, sums of fp32 numbers are exact, in whatever order the ranks are added.
        mine = torch.cat([norms(tensors, state.device), *scalars])
        if world == 1:  # the host does the sums, since not every device has float64
            values = mine.numpy(force=True).astype(np.float64)
            values[: len(tensors)] **= 2
            return vector + np.bincount(np.array(slots, np.int64), values[sources], len(vector))
        mine = mine.double()
        mine[: len(tensors)].square_()
        picked, places = send(torch.from_numpy(np.array([sources, slots], np.int64)), state.device)
        summed = send(torch.from_numpy(vector), state.device).index_add_(0, places, mine[picked])
        dist.all_reduce(summed)
        return summed.numpy(force=True)
