"""Whether a resume has brought back what was saved. A checkpoint holds checksums of the state beside the state."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from guardtrain.compat import pytorch
from guardtrain.core.state import State
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import named_modules
from guardtrain.numerics.norms import is_dense, is_readable, sample
from guardtrain.records.mistake import Mistake, some

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksums(state: State) -> dict[str, Any]:
    """Of this rank's part alone, because often only one rank saves."""
    found: dict[str, Any] = {
        name: {
            "kind": f"{weight.dtype} {list(shards.local(weight).shape)}",
            "weight": _checksum(weight),
            "state": {},
        }
        for name, weight in (_saved_buffers(state.model.module) | dict(state.model.parameters)).items()
        if _can_read(weight)
    }
    for name, tensor, entry in state.parts("optimizer"):
        if name in found and _can_read(tensor):  # a step count may come back as another type of number
            found[name]["state"][entry] = _checksum(tensor) if tensor.ndim else f"{tensor.item():g}"
    return {"rank": [shards.rank(), shards.world_size()], "weights": found}


def _saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Several ranks may each have their own, and get one rank's back."""
    if shards.world_size() > 1:
        return {}
    return {
        f"{prefix}.{name}".lstrip("."): pytorch.own_buffers(module)[name]
        for prefix, module in named_modules(model).items()
        for name in sorted(pytorch.persistent_buffer_names(module))
    }


def _can_read(value: Any) -> bool:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return False
    return is_dense(value) and is_readable(shards.local(value)) and value.element_size() in _INTEGERS


def _checksum(tensor: Tensor) -> str:
    """Sums of integers are the same on any device. The second sees elements that have changed places."""
    bits = shards.local(tensor).detach().view(_INTEGERS[tensor.element_size()])
    some_bits = sample(bits)
    places = torch.arange(len(some_bits), device=bits.device)
    return "{:x} {:x}".format(*torch.stack([bits.sum(), (some_bits * places).sum()]).tolist())


def differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[Mistake]:
    """A weight with another name, shape or dtype, as after a change of layout or precision, is left out."""
    if saved["rank"] != now["rank"]:
        return
    pairs = {
        name: (old, new)
        for name, old in saved["weights"].items()
        if (new := now["weights"].get(name)) and new["kind"] == old["kind"]
    }
    if names := [name for name, (old, new) in pairs.items() if old["weight"] != new["weight"]]:
        message = (
            f"After the resume, the values of {some(names)} are not those that were saved. Check that loading "
            "is strict, and that nothing initialises, casts or ties the weights afterwards."
        )
        yield Mistake("resumed weights", "init", names[0], message)
    lost = {name: dict(old["state"].items() - new["state"].items()) for name, (old, new) in pairs.items()}
    if names := [name for name in lost if lost[name]]:
        keys = sorted(lost[names[0]])
        how = "is not what was saved" if keys[0] in pairs[names[0]][1]["state"] else "is missing"
        message = (
            f"After the resume, the optimizer state of {some(names)} {how} ({', '.join(keys)}). Load the "
            "optimizer's state too, into an optimizer that lists its weights in the same order."
        )
        yield Mistake("resumed optimizer", "init", names[0], message)
