"""Copies of this rank's weights, optimizer state and buffers in host memory."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from guardtrain.hardware import pinned_bytes
from guardtrain.numerics.buffers import Buffers, Saved
from guardtrain.numerics.norms import is_asynchronous, is_dense
from guardtrain.numerics.shards import local


@dataclass
class _Stored:
    """Stands for a tensor in the saved layout of an optimizer's state."""

    index: int
    device: torch.device
    sharding: Any


def _host_bytes(tensor: Tensor, is_pinned: bool) -> int:
    return pinned_bytes(tensor.nbytes) if is_pinned else tensor.nbytes


class Snapshot:
    """One slot. Its memory is allocated once, and again only if the state changes shape."""

    def __init__(
        self, parameters: Sequence[Tensor], optimizers: Sequence[Optimizer], buffers: Buffers
    ) -> None:
        self._parameters, self._optimizers, self._buffers = parameters, optimizers, buffers
        self._host: list[Tensor] = []
        self._states: list[dict[Tensor, Any]] = []
        self._saved_buffers: dict[str, Saved] = {}

    def bytes_needed(self) -> int:
        return sum(_host_bytes(t, is_asynchronous(t.device)) for t in self._collect()[0])

    def bytes_held(self) -> int:
        return sum(_host_bytes(tensor, tensor.is_pinned()) for tensor in self._host)

    def reserve(self) -> None:
        """Allocate an empty slot, and touch its pages so that the memory is really there."""
        if not self._states:
            self._allocate(self._collect()[0])

    @torch.no_grad()
    def take(self) -> None:
        """Copy the state, with the buffers as they were last saved.

        On a GPU the copies are queued on the current stream: the host does not wait, and the update
        that follows cannot overtake them.
        """
        tensors, self._states = self._collect()
        self._allocate(tensors)
        for host, tensor in zip(self._host, tensors, strict=True):
            host.copy_(tensor, non_blocking=is_asynchronous(tensor.device))
        saved = self._buffers.saved
        values = self._host[len(self._host) - len(saved) :]
        self._saved_buffers = {n: Saved(v, s.source) for (n, s), v in zip(saved.items(), values, strict=True)}

    @torch.no_grad()
    def restore(self) -> None:
        """Hyperparameters are left as they are: the learning-rate schedule only goes forward."""
        for parameter, host in zip(self._parameters, self._host, strict=False):
            local(parameter).copy_(host, non_blocking=is_asynchronous(parameter.device))
        for optimizer, states in zip(self._optimizers, self._states, strict=True):
            restored = self._fill(states, optimizer.state)
            optimizer.state.clear()
            optimizer.state.update(restored)
        self._buffers.restore(self._saved_buffers)

    def _collect(self) -> tuple[list[Tensor], list[dict[Tensor, Any]]]:
        tensors = [local(parameter) for parameter in self._parameters]

        def layout(value: Any) -> Any:
            if isinstance(value, Tensor) and is_dense(value):
                tensors.append(local(value))
                return _Stored(
                    len(tensors) - 1, value.device, value._spec if isinstance(value, DTensor) else None
                )
            if isinstance(value, dict):
                return {key: layout(item) for key, item in value.items()}
            if type(value) in (list, tuple):
                return type(value)(layout(item) for item in value)
            return copy.deepcopy(value)

        states = [layout(optimizer.state) for optimizer in self._optimizers]
        return tensors + [saved.value for saved in self._buffers.saved.values()], states

    def _allocate(self, tensors: list[Tensor]) -> None:
        if [(t.shape, t.dtype) for t in tensors] != [(h.shape, h.dtype) for h in self._host]:
            self._host, self._saved_buffers = [], {}
            self._host = [
                torch.zeros_like(t, device="cpu", pin_memory=is_asynchronous(t.device)) for t in tensors
            ]

    def _fill(self, layout: Any, live: Any) -> Any:
        """The saved state, written into the live tensors wherever they still exist."""
        if isinstance(layout, dict):
            return {
                k: self._fill(v, live.get(k) if isinstance(live, dict) else None) for k, v in layout.items()
            }
        if type(layout) in (list, tuple):
            return type(layout)(self._fill(item, None) for item in layout)
        if not isinstance(layout, _Stored):
            return copy.deepcopy(layout)
        host, spec = self._host[layout.index], layout.sharding
        if isinstance(live, Tensor) and local(live).shape == host.shape:
            local(live).copy_(host, non_blocking=is_asynchronous(live.device))
            return live
        part = host.to(layout.device, copy=True)
        if spec is None:
            return part
        return DTensor.from_local(part, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride)
