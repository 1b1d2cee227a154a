"""The kernels that know where a token stands in its sequence: RoPE, and packing and unpacking.

TE's layouts are `bshd`, `sbhd` and `thd`: batch, sequence, head and a head's width, or all the tokens of a batch end
to end. For `thd`, `cu_seqlens` holds the token at which each sequence starts, and then the end of the last.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from guardtrain.te_reference.refusals import missing_kernel


def _places(cu_seqlens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each packed token: its index, its sequence, and its position in that."""
    starts = cu_seqlens.long()
    sequence = torch.repeat_interleave(starts.diff())
    token = starts[0] + torch.arange(len(sequence), device=starts.device)
    return token, sequence, token - starts[sequence]


def convert_thd_to_bshd(packed: Tensor, cu_seqlens: Tensor, batch_size: int, max_seqlen: int) -> Tensor:
    token, sequence, position = _places(cu_seqlens[: batch_size + 1])
    padded = packed.new_zeros(batch_size, int(max_seqlen), *packed.shape[1:])
    padded[sequence, position] = packed[token]
    return padded


def convert_bshd_to_thd(padded: Tensor, cu_seqlens: Tensor, tokens: int) -> Tensor:
    token, sequence, position = _places(cu_seqlens[: len(padded) + 1])
    packed = padded.new_zeros(int(tokens), *padded.shape[2:])
    packed[token] = padded[sequence, position]
    return packed


def _angles_of_tokens(
    x: Tensor, angles: Tensor, layout: str, cu_seqlens: Tensor, start_positions: Tensor | None
) -> Tensor:
    """The rows of `angles` that the tokens of `x` turn by, in a shape that broadcasts against it."""
    if layout == "NVTE_THD":
        token, sequence, position = _places(cu_seqlens)
        if start_positions is not None:
            position = position + start_positions[sequence]
        return angles[position.new_zeros(len(x)).index_copy(0, token, position), 0]
    length = x.shape[1] if layout == "NVTE_BSHD" else x.shape[0]
    if start_positions is None:
        angles = angles[:length]
    else:
        angles = angles[torch.arange(length, device=x.device)[:, None] + start_positions, 0]
    return angles.transpose(0, 1) if layout == "NVTE_BSHD" else angles


def _rope(
    x: Tensor,
    angles: Tensor,
    start_positions: Tensor | None,
    layout: Any,
    interleaved: bool,
    cu_seqlens: Any,
    cp_size: int,
    cp_rank: int,
    *,
    direction: int,
) -> Tensor:
    if cp_size != 1:
        raise missing_kernel("RoPE for context-parallel sequences")
    angles = _angles_of_tokens(x, angles, layout.name, cu_seqlens, start_positions)

    def quarter_turn(v: Tensor) -> Tensor:
        if interleaved:
            return torch.stack([-v[..., 1::2], v[..., ::2]], -1).flatten(-2)
        first, second = v.chunk(2, -1)
        return torch.cat([-second, first], -1)

    turned, rest = x.float().tensor_split([angles.shape[-1]], -1)
    sine_part = quarter_turn(turned) * angles.sin() if direction > 0 else -quarter_turn(turned * angles.sin())
    return torch.cat([turned * angles.cos() + sine_part, rest], -1).to(x.dtype)


KERNELS: dict[str, Callable[..., Any]] = {
    "convert_thd_to_bshd": convert_thd_to_bshd,
    "convert_bshd_to_thd": convert_bshd_to_thd,
    "fused_rope_forward": partial(_rope, direction=1),
    "fused_rope_backward": partial(_rope, direction=-1),
}
