"""Rotary position tables.

They are cached here and never passed to a block or kept as buffers: FSDP casts a block's inputs to
bf16, which puts the angles 4 rad off at length 2048, and buffers do not survive the meta device.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from guardtrain.models.config import ModelConfig, RopeScaling


class Rope:
    def __init__(self, config: ModelConfig) -> None:
        self.settings = (config.head_size, config.rope_base, config.rope_scaling)

    def angles(self, length: int, device: torch.device) -> Tensor:
        """[length, head_size], in fp32."""
        return _tables(*self.settings, length, device)[0]

    def cos_sin(self, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """[length, head_size] each, in fp32. The first half of the sines is negated."""
        build = _tables.__wrapped__ if torch.compiler.is_compiling() else _tables
        return build(*self.settings, length, device)[1:]


@lru_cache(maxsize=16)
def _tables(
    head_size: int, base: float, scaling: RopeScaling | None, length: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    frequencies = 1.0 / base ** (torch.arange(0, head_size, 2, device=device).float() / head_size)
    if scaling is not None:
        turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))
    half = torch.arange(length, device=device).float()[:, None] * frequencies
    angles = torch.cat([half, half], -1)
    return angles, angles.cos(), torch.cat([-half.sin(), half.sin()], -1)
