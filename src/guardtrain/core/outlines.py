"""An optimizer's state apart from its tensors, which a snapshot keeps in one flat list.

An outline has the state's containers and plain values. A weight stays in it as itself, and any other dense tensor
becomes a `_Stored`, which has its place in that list.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from guardtrain.core import optimizers
from guardtrain.core.state import State
from guardtrain.numerics.norms import is_asynchronous, is_dense
from guardtrain.numerics.shards import local

Outlines = dict[Optimizer, tuple[dict[Any, Any] | None, dict[optimizers.Place, Any]]]
"""For each optimizer, that of its `state` and that of its extras."""
_WEIGHT, _STORED = "guardtrain.weight", "guardtrain.stored"
"""In a file, the first item of a tuple that stands for a live weight or for a `_Stored`."""


@dataclass(slots=True)
class _Stored:
    index: int
    device: torch.device
    sharding: Any


def _sharding(tensor: Any) -> Any:
    if not isinstance(tensor, DTensor):
        return None
    return tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride()


def take(state: State, tensors: list[Tensor]) -> Outlines:
    """The outlines of all optimizers. Their live tensors are appended to `tensors`."""

    def outline(value: Any) -> Any:
        if id(value) in state.names:
            return value
        if isinstance(value, Tensor) and is_dense(value):
            tensors.append(local(value))
            return _Stored(len(tensors) - 1, value.device, _sharding(value))
        if isinstance(value, dict):
            return {key: outline(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(outline, value))
        return copy.deepcopy(value)

    states = optimizers.own_states(state.all_optimizers)
    return {
        optimizer: (outline(states.get(optimizer)), outline(optimizers.extras(optimizer)))
        for optimizer in state.all_optimizers
    }


def restore(state: State, outlines: Outlines, copies: Sequence[Tensor]) -> None:
    """Give the optimizers that state back, but for their hyperparameters."""
    for optimizer, (saved, extras) in outlines.items():
        if saved is not None:
            _fill(saved, optimizer.state, copies)
        for place, value in optimizers.extras(optimizer).items():
            is_state = state.moving_numbers.is_state(optimizer, place, value)
            if is_state or optimizers.own_tensors(value, state.names):
                holder = optimizers.holder_of(optimizer, place)
                if place in extras:
                    holder[place[1]] = _fill(extras[place], value, copies)
                elif place[0] is not None:
                    del holder[place[1]]  # it came with a later update


def _fill(outline: Any, live: Any, copies: Sequence[Tensor]) -> Any:
    """The saved state, written into the live tensors wherever they still exist."""
    if isinstance(outline, dict):
        live = live if isinstance(live, dict) else {}
        filled = {key: _fill(item, live.get(key), copies) for key, item in outline.items()}
        live.clear()
        live.update(filled)
        return live
    if type(outline) in (list, tuple):
        # Its tensors may be views of another, and must stay so.
        items = live if type(live) is type(outline) and len(live) == len(outline) else [None] * len(outline)
        return type(outline)(_fill(each, item, copies) for each, item in zip(outline, items, strict=True))
    if not isinstance(outline, _Stored):
        is_weight = isinstance(outline, Tensor) and (isinstance(outline, nn.Parameter) or is_dense(outline))
        return outline if is_weight else copy.deepcopy(outline)
    host = copies[outline.index]
    if isinstance(live, Tensor) and local(live).shape == host.shape:
        local(live).copy_(host, non_blocking=is_asynchronous(live.device))
        return live
    part = host.to(outline.device, copy=True)
    if outline.sharding is None:
        return part
    mesh, placements, shape, stride = outline.sharding
    return DTensor.from_local(part, mesh, placements, shape=shape, stride=stride)


def encode(value: Any, names: Mapping[int, str]) -> Any:
    """An outline in containers that load without running code. `names` has those of the weights, by their ids."""
    if id(value) in names:
        return _WEIGHT, names[id(value)]
    if isinstance(value, _Stored):
        return _STORED, value.index, value.device, value.sharding is not None
    if isinstance(value, dict):
        return {encode(key, names): encode(item, names) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(encode(item, names) for item in value)
    return value


def decode(value: Any, weights: Mapping[str, Tensor], owner: Tensor | None = None) -> Any:
    """The inverse of `encode`. A tensor that was sharded is so like its `owner`, the weight whose state it is."""
    match value:
        case (str(tag), name) if tag == _WEIGHT:
            return weights[name]
        case (str(tag), index, device, is_sharded) if tag == _STORED:
            return _Stored(index, device, _sharding(owner) if is_sharded else None)
        case dict():
            keys = [decode(key, weights, owner) for key in value]
            return {
                key: decode(item, weights, key if isinstance(key, Tensor) else owner)
                for key, item in zip(keys, value.values(), strict=True)
            }
    if type(value) in (list, tuple):
        return type(value)(decode(item, weights, owner) for item in value)
    return value
