"""Keeps a comparison within a memory budget.

`Footprint` estimates what the comparison takes, and makes a `Plan` that saves memory in up to three ways:

- It does without the pass in a higher precision.
- A rerun takes fewer samples, and then fewer tokens. That is a `Cut`.
- A module that is mostly one tall matrix, as a head or an embedding is, is compared in slices of its rows.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from guardtrain.compat.pytorch import tree_leaves
from guardtrain.numerics.norms import floats
from guardtrain.parity.capture import Call, Results, map_tensors

_ROWS = 32
"""A part has a multiple of this many rows: FP8 needs that, and fewer say too little about the noise."""


def indices_in(inputs: Any) -> list[Tensor]:
    tensors = [each for each in tree_leaves(inputs) if isinstance(each, Tensor)]
    return [each for each in tensors if each.dtype in (torch.int32, torch.int64) and each.numel()]


@dataclass(frozen=True)
class Cut:
    """The first `samples` samples and `tokens` positions of inputs shaped like [batch, length, ...]."""

    batch: int
    length: int | None
    samples: int
    tokens: int | None

    def __call__(self, tensor: Tensor) -> Tensor:
        if self._is_by_sample(tensor):
            tensor = tensor[: self.samples]
        elif tensor.shape[:1] == (self.length,):
            tensor = tensor[: self.tokens]
            if tensor.ndim > 2:  # a table by position, as TE's RoPE angles are
                return tensor.contiguous()
        for dim in range(1, tensor.ndim):
            is_width = tensor.ndim == 3 and dim == 2
            if tensor.shape[dim] == self.length and not is_width:
                tensor = tensor[(*[slice(None)] * dim, slice(self.tokens))]
        return tensor.contiguous()

    def is_safe_for(self, inputs: Any) -> bool:
        """An index beyond what is left would read out of range, which on a GPU ends the process."""
        return all(self(each).max() < (self.tokens or self.samples) for each in indices_in(inputs))

    def _is_by_sample(self, tensor: Tensor) -> bool:
        """Whether the tensor's first axis is the batch.

        A table by position may happen to be as long as the batch is large. In doubt, a tensor keeps all its
        rows. If that is wrong, the module raises an error, whereas a table that was cut to one row would be
        broadcast silently.
        """
        if tensor.shape[:1] != (self.batch,) or self.length is None or self.batch < self.length:
            return tensor.shape[:1] == (self.batch,)
        if tensor.ndim > 2:
            return (
                tensor.dtype == torch.bool
                or tensor.shape[1] == self.length
                or tensor.shape[2:] == (self.length,) * 2
            )
        return tensor.shape[1:] == (self.length,) != (self.batch,)


@dataclass(frozen=True)
class Plan:
    higher: torch.dtype | None
    """The higher precision that gives the rounding noise, if there is room for it."""
    cut: Cut | None = None
    bounds: tuple[int, ...] = ()
    """The rows of the largest weight at which its parts begin and end."""
    need: int | None = None
    """The bytes that the weights take, if that is more than the budget."""

    def calls(self, call: Call) -> Iterator[Call]:
        """The smaller calls to make in place of `call`."""
        if self.cut:
            inputs, grads = map_tensors(self.cut, (call.inputs, call.output_grads))
            call = replace(call, inputs=inputs, output_grads=grads)
        if not self.bounds:
            yield call
        for start, stop in pairwise(self.bounds):
            yield part_of(call, self.bounds[-1], slice(start, stop))


def part_of(call: Call, total: int, rows: slice) -> Call:
    """The call of a head with some `rows` of a vocabulary of `total`. Token ids wrap around to fit it."""

    def of_weights(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: t[rows] if t.shape[:1] == (total,) else t for name, t in tensors.items()}

    def of_output(tensor: Tensor) -> Tensor:
        return tensor[..., rows] if tensor.shape[-1:] == (total,) else tensor

    def wrapped(ids: Tensor) -> Tensor:
        is_ids = ids.dtype in (torch.int32, torch.int64)
        return ids.where(ids < 0, ids % (rows.stop - rows.start)) if is_ids else ids

    results = call.results
    return replace(
        call,
        inputs=map_tensors(wrapped, call.inputs),
        weights=of_weights(call.weights),
        output_grads=map_tensors(of_output, call.output_grads),
        results=Results(
            [*map(of_output, results.outputs)], results.input_grads, of_weights(results.weight_grads)
        ),
    )


class Footprint:
    """Estimates the memory that a comparison takes, in `dtype` or else in the call's own precision."""

    def __init__(self, call: Call, dtype: torch.dtype | None, budget: int) -> None:
        self._may_cut, self._budget, self._inputs = dtype is not None, budget, call.inputs
        own = dtype or call.dtype
        self._higher = torch.float32 if own.itemsize < 4 else torch.float64
        weights = sorted(call.weights.values(), key=torch.numel) or [torch.zeros(0)]
        self._largest, self._count = weights[-1], sum(map(torch.numel, weights))
        self._widest = max(max(weight.shape, default=0) for weight in weights)
        self._stored, self._computed = (dtype or self._largest.dtype).itemsize, own.itemsize
        first = next(iter(floats(call.inputs)), torch.zeros(1, 1))
        first = first if first.ndim > 1 else first.reshape(1, -1)
        self._batch, self._length = len(first), first.shape[1] if first.ndim == 3 else None
        self._width = math.prod(first.shape[2 if self._length else 1 :])
        record = sum(t.nbytes for t in floats((call.inputs, call.output_grads, call.results.outputs)))
        self._room = 0.8 * max(budget - record, budget / 4)  # `noise_ratio` takes some of the rest

    def plan(self, may_split: bool = True) -> Plan:
        """The recorded pass is compared on its whole input. Only a rerun in `dtype` can take less."""
        whole = self._batch, self._length or 1
        least = (1, min(whole[1], 16)) if self._may_cut else whole
        share = 0.5 if self._may_cut else 1
        may_split = may_split and self._is_tall
        for higher in [self._higher] if may_split and self._may_cut else [self._higher, None]:
            if self._weights(higher) <= share * self._room and self._total(higher, *least) <= self._room:
                return Plan(higher, self._cut(higher))
        if may_split:
            total = len(self._largest)
            rows = total * share * self._room / self._total(self._higher, *least)
            rows = max(int(rows) // _ROWS, 1) * _ROWS
            bounds = (*range(0, total - _ROWS + 1, rows), total)
            return Plan(self._higher, self._cut(self._higher, (rows + _ROWS) / total), bounds)
        need = int(self._weights(None))
        return Plan(None, self._cut(None), need=need if need > self._budget else None)

    @property
    def tokens(self) -> int:
        """The longest sequence for which there is room."""
        cut = self._cut(None)
        return (cut and cut.tokens) or max(self._length or 1, self._batch)

    @property
    def _is_tall(self) -> bool:
        """Whether it is mostly one matrix with many rows, as a head or an embedding is."""
        shape = self._largest.shape
        return len(shape) == 2 and shape[0] > max(shape[1], 2 * _ROWS) and 2 * shape.numel() > self._count

    def _weights(self, higher: torch.dtype | None) -> float:
        """Bytes for a copy and two gradients, a copy and a gradient for the noise pass, and the noise of one weight."""
        other = higher.itemsize if higher else self._stored
        return self._count * (3 * self._stored + 2 * other) + self._largest.numel() * other

    def _total(self, higher: torch.dtype | None, samples: int, tokens: int, share: float = 1) -> float:
        """Bytes for weights and activations, with a `share` of the tall matrix's rows."""
        scores = 3 * max(4, self._width // 64) * tokens if self._length and not self._is_tall else 0
        # A head makes a loss of its logits in fp32, and each pass keeps them.
        wide = 8 * share * self._widest if self._is_tall else 4 * self._widest
        size = higher.itemsize if higher else max(self._computed, 4 * self._is_tall)
        return share * self._weights(higher) + size * samples * tokens * (16 * self._width + wide + scores)

    def _cut(self, higher: torch.dtype | None, share: float = 1) -> Cut | None:
        """Halve the samples, and then the tokens, until the comparison fits."""
        limit = max(self._room, share * self._weights(higher) + self._room / 4)
        samples, tokens = whole = self._batch, self._length or 1
        while self._may_cut and self._total(higher, samples, tokens, share) > limit:
            if samples == 1 and tokens < 32:
                break
            samples, tokens = (samples // 2, tokens) if samples > 1 else (1, tokens // 2)
        cut = Cut(self._batch, self._length, samples, self._length and tokens)
        # The integers of a head or an embedding are words, and not places.
        return (
            cut if (samples, tokens) != whole and (self._is_tall or cut.is_safe_for(self._inputs)) else None
        )
