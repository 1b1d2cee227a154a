"""For a step that fails in low precision and passes in a higher one."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from guardtrain.compat import pytorch
from guardtrain.compat.pytorch import tree_leaves
from guardtrain.engine.findings import Divergence, Incident
from guardtrain.engine.state import Model
from guardtrain.engine.watcher import Context
from guardtrain.guards.remedies.modules import Forward, ModuleRemedy, around
from guardtrain.numerics.norms import floats
from guardtrain.parity.capture import map_tensors

_NARROW = (torch.float16, torch.bfloat16)


class InFp32(ModuleRemedy):
    name, proof = "fp32", "fp32"

    @property
    def change(self) -> str:
        return f"{self.subject} runs in fp32"

    @classmethod
    def targets(cls, incident: Incident, run: Context) -> list[str]:
        is_wrong = isinstance(incident.finding, Divergence) and not incident.finding.agrees_in_fp32
        # The module would leave its compiled graph too, and that would be the real cure.
        if is_wrong or incident.experiments.get("uncompiled"):
            return []
        return [*around(incident.where, run.model()), ""]

    def modules(self, model: Model) -> dict[str, nn.Module]:
        """FSDP casts the inputs of a unit itself, so a module that holds one cannot be widened as a whole."""
        found = super().modules(model)
        return {
            name: module
            for name, module in found.items()
            if not any(isinstance(part, FSDPModule) and part is not module for part in module.modules())
        }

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


def _fp8_off() -> AbstractContextManager[object]:
    te = sys.modules.get("transformer_engine.pytorch")
    return te.autocast(enabled=False) if te else nullcontext()


def _without_fp8(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _fp8_off():
        return forward(*args, **kwargs)


def _in_fp32(device_type: str, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    given = floats((args, kwargs)) or floats(list(module.parameters()))
    is_mixed = torch.is_autocast_enabled(device_type)
    with torch.autocast(device_type, enabled=False), _fp8_off(), _widened(module):
        wide_args, wide_kwargs = map_tensors(lambda t: t.float() if t.dtype in _NARROW else t, (args, kwargs))
        output = forward(*wide_args, **wide_kwargs)
    if is_mixed or not given or given[0].dtype not in _NARROW:
        return output  # autocast casts it where that is needed, and it may not fit in fp16
    # What follows expects the narrow type, unless this is a loss: one number, or one for each label.
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    losses = {(), *(tensor.shape for tensor in tensors if tensor.dtype == torch.long)}
    return map_tensors(
        lambda t: t.to(given[0].dtype) if t.dtype == torch.float32 and t.shape not in losses else t, output
    )


@contextmanager
def _widened(module: nn.Module) -> Iterator[None]:
    """For a while, fp32 copies stand in for 16-bit weights and buffers. Gradients flow back through them."""
    with ExitStack() as stack:
        for part in module.modules():
            for own in (pytorch.own_parameters(part), pytorch.own_buffers(part)):
                for name, tensor in list(own.items()):
                    if tensor is not None and tensor.dtype in _NARROW:
                        own[name] = tensor.float()
                        stack.callback(_put_back, own, name, tensor, own[name])
        yield


@torch.no_grad()
def _put_back(own: dict[str, Any], name: str, tensor: Tensor, copy: Tensor) -> None:
    if own[name] is not copy:  # the module has made a new one, as it does a cache
        return
    if not isinstance(tensor, nn.Parameter):  # a buffer, which the pass may have updated
        tensor.data.copy_(copy)
    own[name] = tensor
