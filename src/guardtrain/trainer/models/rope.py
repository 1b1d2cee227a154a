"""Rotary position tables.

They are cached here and never passed to a block or kept as buffers: FSDP casts a block's inputs to
bf16, which puts the angles 4 rad off at length 2048, and buffers do not survive the meta device.
"""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from guardtrain.trainer.models.config import ModelConfig


class Rope:
    def __init__(self, config: ModelConfig) -> None:
        scaling = config.rope_scaling and tuple(config.rope_scaling.model_dump().values())
        self.settings = (config.head_size, config.rope_base, scaling)

    def angles(self, length: int, device: torch.device) -> Tensor:
        """[length, head_size], in fp32."""
        return _tables(*self.settings, length, device)[0]

    def cos_sin(self, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """[length, head_size] each, in fp32. The first half of the sines is negated."""
        return _table(1, *self.settings, length, device), _table(2, *self.settings, length, device)


@torch.compiler.assume_constant_result  # or a compiled block would work out a cosine for every head
def _table(index: int, *arguments: Any) -> Tensor:
    return _tables(*arguments)[index]


@lru_cache(maxsize=16)
def _tables(
    head_size: int, base: float, scaling: tuple[float, ...] | None, length: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    frequencies = 1.0 / base ** (torch.arange(0, head_size, 2, device=device).float() / head_size)
    if scaling is not None:
        factor, low, high, trained_length = scaling
        kept = (trained_length * frequencies / (2 * math.pi) - low) / (high - low)
        frequencies = torch.lerp(frequencies / factor, frequencies, kept.clamp(0, 1))
    half = torch.arange(length, device=device).float()[:, None] * frequencies
    angles = torch.cat([half, half], -1)
    return angles, angles.cos(), torch.cat([-half.sin(), half.sin()], -1)
