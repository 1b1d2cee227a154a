"""A model's buffers and FP8 scaling state: everything but weights that a pass can change."""

import weakref
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor, nn

from guardtrain.compat import kernels, pytorch
from guardtrain.numerics.blocks import plain_name
from guardtrain.numerics.norms import is_alike, is_opaque
from guardtrain.numerics.shards import local

_FP8_START = {"scale": 1.0, "amax_history": 0.0}


def fp8_state(module: nn.Module) -> dict[str, Tensor]:
    """The delayed-scaling state of a Transformer Engine module, which TE keeps outside its buffers."""
    meta = vars(module).get("fp8_meta", {})
    return {
        f"fp8_meta.{direction}.{field}": getattr(meta[direction], field)
        for direction in ("scaling_fwd", "scaling_bwd")
        if hasattr(meta.get(direction), "amax_history")
        for field in _FP8_START
    }


@dataclass
class Saved:
    value: Tensor
    source: "weakref.ref[Tensor]"
    """The buffer itself, to tell a change in place from a new tensor under the same name."""


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        self.saved: dict[str, Saved] = {}
        self.find_in(model)

    def find_in(self, model: nn.Module) -> None:
        """List the modules that may hold buffers. Call it again when the model gains or loses one."""
        self._modules = [
            (f"{plain_name(name)}.".lstrip("."), module) for name, module in model.named_modules()
        ]
        self._registries = [pytorch.own_buffers(module) for _, module in self._modules]
        self._norms = [pair for pair in self._modules if isinstance(pair[1], pytorch.NormWithStatistics)]
        self._fp8_modules = [
            (prefix, module) for prefix, module in self._modules if kernels.can_use_fp8(module)
        ]

    def statistics(self) -> dict[str, Tensor]:
        """Those that a library updates in each pass: the statistics of norm layers that train, and FP8 scales."""
        tensors = {
            prefix + name: buffer
            for prefix, module in self._norms
            if module.training
            for name, buffer in pytorch.own_buffers(module).items()
            if buffer is not None and not nn.parameter.is_lazy(buffer) and buffer.is_floating_point()
        }
        return {name: tensor for name, tensor in tensors.items() if not is_opaque(tensor)} | self._fp8_state()

    def _fp8_state(self) -> dict[str, Tensor]:
        return {
            prefix + name: tensor
            for prefix, module in self._fp8_modules
            for name, tensor in fp8_state(module).items()
        }

    def live(self) -> dict[str, Tensor]:
        tensors = {
            prefix + name: buffer
            for prefix, module in compress(self._modules, self._registries)  # most have none
            for name, buffer in pytorch.own_buffers(module).items()
            if buffer is not None and not nn.parameter.is_lazy(buffer) and not is_opaque(buffer)
        }
        return tensors | self._fp8_state()

    @torch.no_grad()
    def save(self) -> None:
        """Keep a copy of every buffer. Versions cannot spare this: batch norm does not count its writes."""
        live, before = self.live(), self.saved
        self.saved, parts = {}, [local(buffer) for buffer in live.values()]
        for (name, buffer), part in zip(live.items(), parts, strict=True):
            old = before.get(name)
            if old is None or not is_alike(old.value, part):
                old = Saved(torch.empty_like(part), weakref.ref(buffer))
            self.saved[name] = old if old.source() is buffer else Saved(old.value, weakref.ref(buffer))
        pytorch.foreach_copy([saved.value for saved in self.saved.values()], parts)

    @torch.no_grad()
    def restore(self, saved: dict[str, Saved] | None = None) -> None:
        """Put back the saved values.

        A buffer that is new or has changed shape is taken for a cache and left alone, because its owner
        probably keeps its size in a Python attribute, which does not go back.
        """
        saved = self.saved if saved is None else saved
        owners = dict(self._modules)
        for name, buffer in self.live().items():
            path, _, field = name.rpartition(".")
            old = saved.get(name)
            if old is None:
                if "fp8_meta." in name:
                    buffer.fill_(_FP8_START[field])
            elif old.value.shape != local(buffer).shape:
                continue
            elif old.source() is buffer or "fp8_meta." in name:
                if not torch.equal(local(buffer), value := old.value.to(buffer.device)):
                    pytorch.put_back(local(buffer), value)
            else:
                owner = owners[f"{path}.".lstrip(".")]
                pytorch.own_buffers(owner)[field] = old.value.to(buffer.device, copy=True)
