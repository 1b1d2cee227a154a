"""SwiGLU and RMSNorm with backward passes of their own, which go over the activations less often than autograd's.

The forward results are those of the plain formulas, bit for bit. The plain formulas themselves serve the compiler,
which fuses them better than we can, the transforms of `torch.func`, and second derivatives.

Shape suffixes: N tokens of all sequences, D model width.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from guardtrain.compat import pytorch


def swiglu(gate_up: Tensor) -> Tensor:
    """`silu(gate) * up`, from the two side by side in the last dimension."""
    return _plain_swiglu(gate_up) if _needs_plain_formula() else SwiGLU.apply(gate_up)


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Over the last dimension, in fp32 or wider. Off the CPU, torch has a fused kernel of its own."""
    return (
        _plain_rms_norm(x, gain, eps)
        if _needs_plain_formula() or not x.is_cpu
        else RMSNorm.apply(x, gain, eps)
    )


def _needs_plain_formula() -> bool:
    return torch.compiler.is_compiling() or pytorch.is_transforming()


def _plain_swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def _plain_rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, gain.shape, gain, eps)


class SwiGLU(torch.autograd.Function):
    """Autograd would make the two halves of the gradient apart, and then copy them together."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        activated = F.silu(gate)
        ctx.save_for_backward(gate_up, activated)
        return activated * up

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        gate_up, activated = ctx.saved_tensors
        if torch.is_grad_enabled():
            return torch.func.vjp(_plain_swiglu, gate_up)[1](grad)[0]
        result = torch.empty_like(gate_up)
        (gate, up), (of_gate, of_up) = gate_up.chunk(2, -1), result.chunk(2, -1)
        torch.mul(torch.ops.aten.silu_backward(grad, gate), up, out=of_gate)
        torch.mul(grad, activated, out=of_up)
        return result


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain_D: Tensor, eps: float) -> Tensor:
        scale = x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
        normed = x * scale
        ctx.save_for_backward(x, normed, scale, gain_D)
        ctx.eps = eps
        return normed * gain_D

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, normed, scale, gain_D = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *torch.func.vjp(partial(_plain_rms_norm, eps=ctx.eps), x, gain_D)[1](grad), None
        product_ND = (grad * normed).reshape(-1, len(gain_D))
        # A change along the input's own direction is normalised away, so that part of the gradient is taken out.
        along = torch.mv(product_ND, gain_D).view_as(scale)
        of_x = (grad * gain_D).addcmul_(normed, along, value=-1 / len(gain_D)).mul_(scale)
        return of_x, product_ND.sum(0), None
