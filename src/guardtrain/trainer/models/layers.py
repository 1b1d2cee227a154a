"""Layers that compute in the dtype of their input, whatever the dtype of their weights."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from guardtrain.compat import pytorch
from guardtrain.trainer.models.fused import rms_norm

_CPU_HAS_FAST_BF16 = pytorch.cpu_has_fast_bf16()


def at_least_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _for_matmul(x: Tensor) -> Tensor:
    """Without bf16 instructions torch's bf16 matmul is 9 times slower than widening to fp32.

    The result is the same but for summation order: bf16 operands, fp32 sums, one rounding.
    """
    return x.float() if x.dtype == torch.bfloat16 and x.is_cpu and not _CPU_HAS_FAST_BF16 else x


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias=bias)

    def reset_parameters(self) -> None:
        """NaN marks them as unset. They come from `models.weights`, so that the order of building does not matter."""
        for weight in self.parameters():
            nn.init.constant_(weight, torch.nan)

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else _for_matmul(self.bias.to(x.dtype))
        return F.linear(_for_matmul(x), _for_matmul(self.weight.to(x.dtype)), bias).to(x.dtype)


class RMSNorm(nn.RMSNorm):
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        wide = at_least_fp32(x)
        return rms_norm(wide, self.weight.to(wide.dtype), self.eps).to(x.dtype)
