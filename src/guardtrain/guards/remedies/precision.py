"""For a step that fails in low precision and passes in a higher one."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from guardtrain.compat import pytorch
from guardtrain.compat.pytorch import tree_leaves, tree_map_only
from guardtrain.engine.findings import Divergence, Incident
from guardtrain.engine.state import Model
from guardtrain.engine.watcher import Context
from guardtrain.errors import InputError
from guardtrain.guards.remedies.modules import Forward, ModuleRemedy, around
from guardtrain.numerics.blocks import matches, named_modules

_NARROW = (torch.float16, torch.bfloat16)


class InFp32(ModuleRemedy):
    name, proof = "fp32", "fp32"

    @property
    def change(self) -> str:
        return f"{self.subject} runs in fp32"

    @classmethod
    def targets(cls, incident: Incident, run: Context) -> list[str]:
        if isinstance(incident.finding, Divergence) and not incident.finding.agrees_in_fp32:
            return []
        model = run.model()
        named = named_modules(model.module).items()
        targets = around(incident.where, model)
        return [*(t for t in targets if not any(matches(t, n) and _holds_unit(m) for n, m in named)), ""]

    def modules(self, model: Model) -> dict[str, nn.Module]:
        found = super().modules(model)
        if self.target and any(map(_holds_unit, found.values())):
            raise InputError(f"FSDP casts the inputs of modules inside {self.target}. Name those instead.")
        return {name: module for name, module in found.items() if not _holds_unit(module)}

    def forward_for(self, name: str, module: nn.Module, run: Context) -> Forward:
        device_type = run.device.type
        return lambda own, forward, *args, **kwargs: _in_fp32(device_type, own, forward, args, kwargs)


class WithoutFp8(ModuleRemedy):
    name, proof = "no_fp8", "no FP8"

    @property
    def change(self) -> str:
        return f"{self.subject} runs without FP8"

    @classmethod
    def targets(cls, incident: Incident, run: Context) -> list[str]:
        model = run.model()
        uses_fp8 = any(vars(module).get("fp8") is True for module in model.module.modules())
        return InFp32.targets(incident, run) if uses_fp8 else []

    def forward_for(self, name: str, module: nn.Module, run: Context) -> Forward:
        return _without_fp8


def _holds_unit(module: nn.Module) -> bool:
    """FSDP casts the inputs of a unit itself, so a module that holds one cannot be widened as a whole."""
    return any(isinstance(part, FSDPModule) and part is not module for part in module.modules())


def _fp8_off(module: nn.Module) -> AbstractContextManager[object]:
    has_te = any(hasattr(part, "fp8_meta") for part in module.modules())
    return sys.modules["transformer_engine.pytorch"].autocast(enabled=False) if has_te else nullcontext()


def _without_fp8(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _fp8_off(module):
        return forward(*args, **kwargs)


def _in_fp32(device_type: str, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A compiler may trace this, so that a compiled module stays compiled."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    given = [tensor.dtype for tensor in (*tensors, *module.parameters()) if tensor.is_floating_point()]
    is_mixed, copies, buffers = torch.is_autocast_enabled(device_type), _WideCopies(), _WideCopies()
    try:
        for part in module.modules():
            copies.of(pytorch.own_parameters(part))
            buffers.of(pytorch.own_buffers(part))
        with torch.autocast(device_type, enabled=False), _fp8_off(module):
            output = forward(*copies.of(args), **copies.of(kwargs))
    finally:
        copies.put_back()
        buffers.put_back()
    buffers.write_back()
    if is_mixed or not given or given[0] not in _NARROW:
        return output  # autocast casts it where that is needed, and it may not fit in fp16
    # What follows expects the narrow type, unless this is a loss: one number, or one for each label.
    losses = [(), *(tensor.shape for tensor in tensors if tensor.dtype == torch.long)]
    return tree_map_only(
        Tensor, lambda t: t.to(given[0]) if t.dtype == torch.float32 and t.shape not in losses else t, output
    )


class _WideCopies:
    """Copies in fp32 that stand in for 16-bit tensors for a while. Gradients flow back through them."""

    def __init__(self) -> None:
        self._swapped: list[tuple[Any, Any, Any, Any]] = []

    def of(self, value: Any) -> Any:
        """A list or a dictionary stays the same object, since a module may hand results back in it."""
        if isinstance(value, Tensor):
            return value.float() if value.dtype in _NARROW else value
        if type(value) is tuple:
            return tuple(self.of(item) for item in value)
        if isinstance(value, (list, dict)):
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if (wide := self.of(item)) is not item:
                    self._swapped.append((value, key, item, wide))
                    value[key] = wide
        return value

    def put_back(self) -> None:
        for holder, key, narrow, wide in self._swapped:
            is_there = key in holder if isinstance(holder, dict) else key < len(holder)
            if is_there and holder[key] is wide:  # or else the module has made a new one, as it does a cache
                holder[key] = narrow

    def write_back(self) -> None:
        """The pass may have updated the copies, as it does running statistics."""
        for _, _, narrow, wide in self._swapped:
            narrow.data.copy_(wide.detach())
