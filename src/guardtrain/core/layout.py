"""Which ranks hold the same elements of a weight, so that norms count each element once.

A framework's own mark settles that. Without one, the values do: replicas begin equal, and slices, experts and
pipeline stages do not. Slices of a constant, such as a bias of zeros, begin equal too, but their gradients differ.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from guardtrain.numerics import shards
from guardtrain.numerics.norms import is_dense, norms, sample

Checksum = tuple[float, float] | None


@dataclass(frozen=True)
class Held:
    """What a rank tells the others of one of its weights."""

    shape: tuple[int, ...]
    is_trained: bool
    mark: Hashable
    """Which part of the weight a framework says that this is."""
    is_sharded: bool
    """Whether it is a DTensor, whose parts can be put together again."""
    gradient_shares: int
    values: Checksum = None
    gradient: Checksum = None


class Weight(NamedTuple):
    """A weight as all ranks know it, whether they hold it or not."""

    shape: tuple[int, ...]
    is_trained: bool
    parts: Mapping[int, int]
    """For each rank that holds it, the number of its part. Ranks with the same number hold the same elements."""
    gradient_shares: int
    is_whole: bool
    """Whether all ranks hold it, as replicas or as one DTensor."""

    @property
    def copies(self) -> float:
        """How many ranks hold each of its elements."""
        return len(self.parts) / len(set(self.parts.values()))


def checksums(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Checksum]:
    """Large tensors of random numbers have almost the same norm, so each also gets the sum of a sample."""
    parts = {name: shards.local(tensor) for name, tensor in tensors.items() if is_dense(tensor)}
    if shards.world_size() == 1 or not parts:
        return {}
    sums = torch.stack([sample(part).real.float().sum().to(device) for part in parts.values()])
    pairs = torch.stack([norms(list(parts.values()), device), sums], 1).tolist()
    return {
        name: (size, total) for name, (size, total) in zip(parts, pairs, strict=True) if 0 < size < math.inf
    }


def lay_out(ranks: Sequence[Mapping[str, Held]]) -> dict[str, Weight]:
    holders: dict[str, dict[int, Held]] = defaultdict(dict)
    for rank, weights in enumerate(ranks):
        for name, held in weights.items():
            holders[name][rank] = held

    # Data-parallel replicas that fail to average their gradients are still replicas, and will be seen to drift.
    are_replicas = all(
        len({(held.mark, held.values) for held in each.values()})
        == len({held.mark for held in each.values()})
        for each in holders.values()
    )
    laid_out = {}
    for name, each in holders.items():
        by_gradient = not are_replicas and any(held.gradient for held in each.values())
        keys = {
            rank: (held.mark, held.shape, held.gradient if by_gradient else held.values)
            for rank, held in each.items()
        }
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys.values()))}
        first, marks = next(iter(each.values())), {held.mark for held in each.values()}
        laid_out[name] = Weight(
            first.shape,
            first.is_trained,
            {rank: numbers[key] for rank, key in keys.items()},
            first.gradient_shares,
            len(each) == len(ranks) and len(numbers) == (len(marks) if first.is_sharded else 1),
        )
    return laid_out
