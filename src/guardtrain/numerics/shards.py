"""Tensors that may be sharded over ranks, and talking to the other ranks."""

import math
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from guardtrain.compat.pytorch import local as local
from guardtrain.compat.pytorch import shard_offset

T = TypeVar("T")
_gpu: int | None = None
_is_alone = False


def full(tensor: Tensor) -> Tensor:
    """The whole tensor. For a sharded one, all ranks call this."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def offset(tensor: Tensor) -> tuple[int, ...]:
    """Where this rank's part starts in the whole."""
    return shard_offset(tensor) if isinstance(tensor, DTensor) else (0,) * tensor.ndim


def window(start: tuple[int, ...], shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(first, first + size) for first, size in zip(start, shape, strict=True))


@torch.no_grad()
def copy_shard(tensor: Tensor, whole: Tensor) -> None:
    local(tensor).copy_(whole[window(offset(tensor), local(tensor).shape)])


def shard_count(tensor: Tensor) -> int:
    """How many different parts the ranks hold."""
    if not isinstance(tensor, DTensor):
        return 1
    return math.prod(
        tensor.device_mesh.size(i) for i, p in enumerate(tensor.placements) if not p.is_replicate()
    )


def local_gradient(gradient: Tensor, weight: Any) -> Tensor:
    """The part for this rank's elements of `weight`. Tensor parallelism leaves some whole, or as a term of a sum."""
    if isinstance(gradient, DTensor) and gradient.placements != weight.placements:
        return local(gradient.redistribute(placements=weight.placements))
    return local(gradient)


def place(tensor: Tensor) -> tuple[int, ...]:
    """Which of those parts this rank holds."""
    if not isinstance(tensor, DTensor):
        return ()
    along = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=False)
    return tuple(index for index, placement in along if not placement.is_replicate())


def reshard(model: nn.Module) -> None:
    """Drop gathered weights. FSDP keeps the root's after validation, and they would hide a change."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def abandon_pass(module: nn.Module) -> None:
    """Let FSDP start afresh after a pass that raised."""
    for unit in outermost_sharded(module):
        unit.reset_iter_state()


def outermost_sharded(module: nn.Module) -> Iterator[Any]:
    if isinstance(module, FSDPModule):
        yield module
    else:
        for child in module.children():
            yield from outermost_sharded(child)


@contextmanager
def alone() -> Iterator[None]:
    """Act as a single process, in a job whose ranks each train a model of their own."""
    global _is_alone
    before, _is_alone = _is_alone, True
    try:
        yield
    finally:
        _is_alone = before


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() and not _is_alone else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() and not _is_alone else 1


def ranks_on_node() -> int:
    """All ranks call this together. Launchers do not agree on a variable that tells it."""
    return gather(socket.gethostname()).count(socket.gethostname())


def device_of(model: nn.Module, held: Iterable[Tensor]) -> torch.device:
    """Where this rank computes. Some weights may be offloaded. `held` are those of the optimizers."""
    device = next((w.device for w in chain(model.parameters(), held) if not w.is_meta), torch.device("cpu"))
    if device.type == "cpu" and dist.is_initialized() and dist.get_backend() == "nccl":
        return torch.device("cuda", torch.cuda.current_device())
    return device


def gather_on(device: torch.device) -> None:
    """NCCL sends objects through the current GPU, which is GPU 0 on every rank if the script has set none."""
    global _gpu
    _gpu = device.index if device.type == "cuda" else None


def wait_for_all() -> None:
    """Unlike `gather`, it is safe just before the exit, where a gloo thread that frees a tensor aborts Python."""
    if world_size() > 1:
        dist.barrier()


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    with torch.accelerator.device_index(_gpu):
        dist.all_gather_object(values, value)
    return values
