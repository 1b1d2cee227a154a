"""The arithmetic of FP8: choosing scales, for a whole tensor or for its blocks, and casting with them.

Block scaling gives each 1 x 128 strip of an activation, or each 128 x 128 tile of a weight, a scale of its own, so
that an outlier costs only its neighbours their precision. A `quantizer` is one of TE's, and holds the settings.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from guardtrain.te_reference.enums import torch_dtype

BLOCK = 128
_EXPONENT_BITS = 0x7F800000


def magnitudes(x: Tensor) -> Tensor:
    """Their maximum is what CUDA's `fmaxf` finds: it drops NaN and keeps infinity."""
    return x.float().abs().nan_to_num(nan=0.0, posinf=torch.inf)


def scale_for(amax: Tensor, quantizer: Any, ceiling: float = torch.finfo(torch.float32).max) -> Tensor:
    """The scale that takes `amax` to the top of the format. `ceiling` replaces one that overflows."""
    amax = amax.clamp_min(quantizer.amax_epsilon)
    largest = torch.finfo(torch_dtype(quantizer.dtype)).max
    # torch divides a number by a tensor through the reciprocal, which can miss the last bit and so halve a power of
    # two. Blocks divide exactly. A lone scale does not, so that saved runs with current scaling resume bit for bit.
    scale = ((torch.full_like(amax, largest) if amax.ndim else largest) / amax).nan_to_num(posinf=ceiling)
    if quantizer.force_pow_2_scales:
        scale = (scale.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    return scale.where((amax > 0) & amax.isfinite(), 1.0)


def encode(scaled: Tensor, te_dtype: int) -> Tensor:
    """FP8 as TE stores it, in bytes. What is too large saturates."""
    fp8 = torch_dtype(te_dtype)
    largest = torch.finfo(fp8).max
    return scaled.clamp(-largest, largest).to(fp8).view(torch.uint8)


def decode(data: Tensor, te_dtype: int) -> Tensor:
    return data.view(torch_dtype(te_dtype)).float()


def _blocks(matrix: Tensor, tiled: bool) -> Tensor:
    """Padded with zeros, as (blocks down, rows of a block, blocks across, columns of a block)."""
    height = BLOCK if tiled else 1
    padded = F.pad(matrix, (0, -matrix.shape[1] % BLOCK, 0, -matrix.shape[0] % height))
    return padded.reshape(padded.shape[0] // height, height, padded.shape[1] // BLOCK, BLOCK)


def _unblocked(blocks: Tensor, like: Tensor) -> Tensor:
    return blocks.flatten(2).flatten(0, 1)[: like.shape[0], : like.shape[1]].contiguous()


def encode_blocks(matrix: Tensor, quantizer: Any) -> tuple[Tensor, Tensor]:
    """The bytes, and the inverse scales as cuBLAS reads them.

    The scales of strips are transposed, and each row of scales is padded to a multiple of four.
    """
    tiled = quantizer.block_scaling_dim == 2
    blocks = _blocks(matrix.float(), tiled)
    scale = scale_for(magnitudes(blocks).amax((1, 3)), quantizer, torch.finfo(matrix.dtype).max)
    data = encode(_unblocked(blocks * scale[:, None, :, None], matrix), quantizer.dtype)
    scale_inv = scale.reciprocal() if tiled else scale.reciprocal().T
    return data, F.pad(scale_inv, (0, -scale_inv.shape[1] % 4)).contiguous()


def decode_blocks(data: Tensor, scale_inv: Tensor, te_dtype: int, tiled: bool) -> Tensor:
    blocks = _blocks(decode(data, te_dtype), tiled)
    scale_inv = (scale_inv if tiled else scale_inv.T)[: blocks.shape[0], : blocks.shape[2]]
    return _unblocked(blocks * scale_inv[:, None, :, None], data)
