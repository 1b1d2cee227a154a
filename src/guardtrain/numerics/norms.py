"""Norms of many tensors in one sweep, and a closer look at one that is out of range."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from guardtrain.compat import pytorch
from guardtrain.compat.pytorch import tree_leaves

ABSURD = 1e12
"""No weight, gradient or activation of a working model comes near this."""
LISTED = 8
"""How many rows, samples or positions a diagnosis lists."""
_WORDS, _ODD = 2**20, 0x5851F42D4C957F2D
"""A checksum takes so many words at a time, and scatters their bits by multiplying with this."""

_ORDINARY = (torch.float32, torch.bfloat16, torch.float16)
_OPAQUE_KINDS: dict[tuple[type, torch.dtype], bool] = {
    (kind, dtype): False for kind in (Tensor, nn.Parameter) for dtype in (*_ORDINARY, torch.int64, torch.bool)
}
"""What `is_opaque` has found out. The common kinds are known, since a try waits for the device."""


def is_asynchronous(device: torch.device) -> bool:
    """Whether the host can queue copies to and from `device`, and go on. With Apple's MPS that is unsafe."""
    return device.type not in ("cpu", "mps")


@torch.no_grad()
def norms(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The L2 norm of each tensor, as one fp32 vector on `device`, with no wait for it.

    Squares overflow above 1.8e19, so an infinite norm means values that are infinite or merely huge.
    """
    if not tensors:
        return torch.zeros(0, device=device)
    alike: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for index, kind in enumerate(map(attrgetter("__class__", "dtype", "layout", "device"), tensors)):
        alike[kind].append(index)
    parts = []
    for (kind, dtype, layout, _), members in alike.items():
        group = [tensors[index] for index in members]
        if kind in (Tensor, nn.Parameter) and dtype in _ORDINARY and layout == torch.strided:
            parts.append(send(torch.stack(pytorch.foreach_norm(group, torch.float32)), device))
        else:
            parts.append(send(_norms_of_any_kind(group), device))
    if len(parts) == 1:
        return parts[0]
    places = np.concatenate(list(alike.values())).argsort()
    return torch.cat(parts).index_select(0, send(torch.from_numpy(places), device))


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Unlike a plain `to`, it does not wait for the device."""
    return tensor.to(device, non_blocking=is_asynchronous(device))


def _norms_of_any_kind(tensors: list[Tensor]) -> Tensor:
    """Sparse, complex, fp64, 8-bit and integer tensors, and subclasses."""
    values = [t.coalesce().values() if t.is_sparse else t for t in tensors]
    wide = [t if t.dtype == torch.float64 or t.is_complex() else t.float() for t in values]
    return torch.stack(pytorch.foreach_norm(wide)).float()


def floats(tree: Any) -> list[Tensor]:
    """The dense floating-point tensors in a tree of containers."""
    leaves = [tree] if isinstance(tree, Tensor) else tree_leaves(tree)
    return [t for t in leaves if isinstance(t, Tensor) and t.is_floating_point() and is_dense(t)]


def is_dense(tensor: Tensor) -> bool:
    """Neither sparse, nor nested, nor the wrapper that `vmap` shows to a function."""
    return tensor.layout == torch.strided and not tensor.is_nested and not pytorch.is_wrapped_by_vmap(tensor)


def is_opaque(tensor: Tensor) -> bool:
    """Whether it is stored in a way that the guards cannot read: quantized, sparse, or offloaded to the meta device.

    Libraries keep adding packed dtypes and subclasses that know only a few operations. So each is tried once.
    """
    if nn.parameter.is_lazy(tensor):
        return False
    if not is_dense(tensor) or tensor.is_meta:
        return True
    part = pytorch.local(tensor)
    if (kind := (type(part), part.dtype)) not in _OPAQUE_KINDS:
        try:
            norms([part], part.device), peak(part)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            _OPAQUE_KINDS[kind] = True
        else:
            if not part.numel():  # there was nothing to try it on
                return False
            _OPAQUE_KINDS[kind] = False
    return _OPAQUE_KINDS[kind]


def is_alike(one: Tensor, other: Tensor) -> bool:
    return one.dtype is other.dtype and one.shape == other.shape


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


def checksums(tensors: Iterable[Tensor]) -> list[object]:
    """For each, a value that changes with its bits or their order, or None if they are not 8-byte words in a row.

    It reads each tensor once, where it is, and then waits for the device.
    """
    tensors = [each.detach() for each in tensors]
    sums: dict[int, Tensor] = {}
    factors: dict[torch.device, Tensor] = {}
    for place, tensor in enumerate(tensors):
        if (words := _as_words(tensor)) is None:
            continue
        if tensor.device not in factors:
            mixed = torch.arange(1, _WORDS + 1, device=tensor.device) * _ODD
            factors[tensor.device] = (mixed ^ (mixed >> 29)) * _ODD | 1
        for part in words.split(_WORDS):
            sums[place] = sums.get(place, 0) * _ODD + (part * factors[tensor.device][: len(part)]).sum()
    device = next((each for each in factors if each.type != "cpu"), None)
    values = torch.stack([each.to(device) for each in sums.values()]).tolist() if sums else []
    found = {i: (value, tensors[i].shape, tensors[i].dtype) for i, value in zip(sums, values, strict=True)}
    return [found.get(place) for place in range(len(tensors))]


def _as_words(tensor: Tensor) -> Tensor | None:
    is_plain = type(tensor) is Tensor and is_dense(tensor) and not (tensor.is_meta or tensor.is_quantized)
    with suppress(RuntimeError):
        if is_plain and tensor.numel() and tensor.data_ptr() % 8 == 0:
            return tensor.view(-1).view(torch.int64)
    return None
