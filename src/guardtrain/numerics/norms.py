"""Norms of many tensors in one sweep, and a closer look at one that is out of range."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from guardtrain.compat import pytorch
from guardtrain.compat.pytorch import tree_leaves

ABSURD = 1e12
"""No weight, gradient or activation of a working model comes near this."""
LISTED = 8
"""How many rows, samples or positions a diagnosis lists."""

_WIDE = (torch.float32, torch.float64)


def is_asynchronous(device: torch.device) -> bool:
    """Whether the host can queue copies to and from `device`, and go on. With Apple's MPS that is unsafe."""
    return device.type not in ("cpu", "mps")


def norms(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The L2 norm of each tensor, as one fp32 vector on `device`, with no wait for the device.

    Squares overflow above 1.8e19, so an infinite norm means values that are infinite or merely huge.
    """
    if not tensors:
        return torch.zeros(0, device=device)
    dense = [t.coalesce().values() if t.is_sparse else t for t in tensors]
    groups = pytorch.indices_by_kind(dense)
    with torch.no_grad():
        parts = [
            _norms_of_one_kind(dense if len(groups) == 1 else [dense[i] for i in each]) for each in groups
        ]
    parts = [part.to(device, torch.float32, non_blocking=is_asynchronous(device)) for part in parts]
    if len(parts) == 1:
        return parts[0]
    found = dict(zip((i for indices in groups for i in indices), torch.cat(parts), strict=True))
    return torch.stack([found[i] for i in range(len(dense))])


def _norms_of_one_kind(tensors: list[Tensor]) -> Tensor:
    first = tensors[0]
    if first.dtype in _WIDE or first.is_complex():
        return torch.stack(pytorch.foreach_norm(tensors))
    if first.dtype not in (torch.bfloat16, torch.float16):
        tensors = [tensor.float() for tensor in tensors]
    return torch.stack(pytorch.foreach_norm(tensors, torch.float32))


def floats(tree: Any) -> list[Tensor]:
    """The dense floating-point tensors in a tree of containers."""
    leaves = [tree] if isinstance(tree, Tensor) else tree_leaves(tree)
    return [t for t in leaves if isinstance(t, Tensor) and t.is_floating_point() and is_dense(t)]


def is_dense(tensor: Tensor) -> bool:
    """Neither sparse, nor nested, nor the wrapper that `vmap` shows to a function."""
    return tensor.layout == torch.strided and not tensor.is_nested and not pytorch.is_wrapped_by_vmap(tensor)


def is_readable(tensor: Tensor) -> bool:
    """Whether it has values to look at. FSDP frees the memory under a weight that it is not using."""
    is_ordinary = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta
    return is_ordinary and not pytorch.is_symbolic_zero(tensor) and tensor.untyped_storage().nbytes() > 0


def peak(tensor: Tensor) -> float:
    """The element of largest magnitude, or NaN if there is one."""
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if tensor.numel() == 0:
        return 0.0
    if tensor.is_complex() or tensor.element_size() == 1:
        tensor = tensor.abs() if tensor.is_complex() else tensor.float()
    low, high = (value.item() for value in torch.aminmax(tensor.detach()))
    return low if -low > high else high


def sample(tensor: Tensor) -> Tensor:
    """A few thousand elements, spread over the whole. The stride is odd, so that it meets most columns."""
    return tensor.detach().flatten()[:: tensor.numel() // 4096 | 1]


def magnitude(tree: Any, device: torch.device) -> Tensor:
    """The largest magnitude among the floats in `tree`, or NaN if there is one, with no wait for `device`."""
    ends = [torch.zeros((), device=device)]
    for tensor in (t.detach() for t in floats(tree) if t.numel()):
        pair = torch.aminmax(tensor.float() if tensor.element_size() == 1 else tensor)
        ends += [end.float().to(device) for end in pair]
    return torch.stack(ends).abs().max()


def all_sound(tree: Any) -> bool:
    tensors = floats(tree)
    return not tensors or magnitude(tensors, tensors[0].device).item() < ABSURD


def out_of_range(tensor: Tensor, limit: float = ABSURD) -> Tensor:
    return ~(tensor.detach().abs().float() < limit)


def indices_along(mask: Tensor, dim: int) -> list[int]:
    """The first few indices along `dim` at which `mask` has anything set."""
    return mask.movedim(dim, 0).reshape(mask.shape[dim], -1).any(1).nonzero().flatten()[:LISTED].tolist()


def spell(value: float) -> str:
    return "NaN" if math.isnan(value) else f"{value:.3g}"
