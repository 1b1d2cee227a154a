"""GEMM, norms and activations. Like NVIDIA's kernels, each computes in fp32 and rounds once.

The signatures are those of TE's compiled extension, which TE calls by position.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from guardtrain.te_reference import quantized, sequences
from guardtrain.te_reference.enums import torch_dtype
from guardtrain.te_reference.refusals import missing_kernel

_tf32 = False
_gelu = partial(F.gelu, approximate="tanh")
_gelu_backward = partial(torch.ops.aten.gelu_backward, approximate="tanh")


@contextmanager
def emulate_tf32() -> Iterator[None]:
    """Give fp32 GEMM operands TF32's 10 bits of mantissa, as TE's GEMM does on a GPU."""
    global _tf32
    before, _tf32 = _tf32, True
    try:
        yield
    finally:
        _tf32 = before


def _operand(x: Any, by_rows: bool) -> Tensor:
    """An operand of a GEMM in fp32, decoded from FP8 or rounded to TF32 where that applies."""
    wide = quantized.widen(x, by_rows=by_rows)
    if _tf32 and wide is x:
        wide = ((wide.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
    return wide


def _emit(y: Tensor, dtype: torch.dtype, quantizer: Any, out: Any = None) -> Any:
    """Round an fp32 result to its output format, which is FP8 if there is a `quantizer`."""
    if quantizer is not None:
        return quantized.quantize(y.to(dtype), quantizer, out)
    return y.to(dtype) if out is None else out.copy_(y.view_as(out))


def generic_gemm(
    a: Any,
    transpose_a: bool,
    b: Any,
    transpose_b: bool,
    out: Any,
    quantizer: Any,
    otype: int | None,
    bias: Tensor | None,
    bias_type: int,
    gelu: bool,
    gelu_in: Tensor | None,
    grad: bool,
    workspace: Tensor,
    workspace_size: int,
    accumulate: bool,
    use_split_accumulator: bool,
    comm_overlap: Any = None,
    comm_type: Any = None,
    extra_output: Tensor | None = None,
    bulk_overlap: bool = False,
    alpha: float = 1.0,
    beta: float | None = None,
) -> tuple[Any, Tensor | None, Tensor | None, Tensor | None]:
    """cuBLAS is column-major, so in torch's terms this is op(b) @ op(a)."""
    if comm_overlap is not None:
        raise missing_kernel("GEMM with overlapped communication")
    right, left = _operand(a, transpose_a).flatten(0, -2), _operand(b, not transpose_b)
    rows = left.flatten(0, -2)
    right, left = right.T if transpose_a else right, rows.T if transpose_b else left
    if quantized.is_in_blocks(a) or quantized.is_in_blocks(b):
        quantized.check_block_gemm(a, b, m=right.shape[1], n=left.shape[:-1].numel(), k=len(right))
    y = left @ right
    if alpha != 1.0:
        y = alpha * y
    bias_grad = None
    if bias is not None and bias.numel():
        if grad:
            bias_grad = rows.sum(0).to(bias.dtype)
        else:
            y = y + bias.float()
    if accumulate:
        y = y + (1.0 if beta is None else beta) * out.float()
    dtype = a.dtype if otype is None else torch_dtype(otype)
    before_gelu = y.to(dtype) if gelu and not grad else None
    if before_gelu is not None:
        y = _gelu(y)
    elif gelu and gelu_in is not None:
        y = _gelu_backward(y, gelu_in.float().view_as(y))
    return _emit(y, dtype, quantizer, out), bias_grad, before_gelu, extra_output


def _gain(weight: Tensor, zero_centered: bool) -> Tensor:
    return weight.float() + 1 if zero_centered else weight.float()


def rmsnorm_fwd(
    x: Tensor, weight: Tensor, eps: float, out: Any, quantizer: Any, otype: int, margin: int, centered: bool
) -> tuple[Any, None, Tensor]:
    wide = x.float()
    rsigma = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    y = wide * rsigma * _gain(weight, centered)
    return _emit(y, torch_dtype(otype), quantizer, out), None, rsigma.flatten()


def rmsnorm_bwd(
    dy: Tensor, x: Tensor, rsigma: Tensor, weight: Tensor, margin: int, centered: bool
) -> tuple[Tensor, Tensor]:
    rsigma = rsigma.view(-1, 1)
    grad, normed = dy.float().reshape(len(rsigma), -1), x.float().reshape(len(rsigma), -1) * rsigma
    scaled = grad * _gain(weight, centered)
    dx = rsigma * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
    return dx.view(x.shape).to(x.dtype), (grad * normed).sum(0).to(weight.dtype)


def layernorm_fwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    out: Any,
    quantizer: Any,
    otype: int,
    margin: int,
    centered: bool,
) -> tuple[Any, Tensor, Tensor]:
    y, mean, rsigma = torch.native_layer_norm(
        x.float(), weight.shape, _gain(weight, centered), bias.float(), eps
    )
    return _emit(y, torch_dtype(otype), quantizer, out), mean.flatten(), rsigma.flatten()


def layernorm_bwd(
    dy: Tensor, x: Tensor, mean: Tensor, rsigma: Tensor, weight: Tensor, margin: int, centered: bool
) -> tuple[Tensor, Tensor, Tensor]:
    shifted = x.float().reshape(len(mean), -1) - mean[:, None]
    dx, weight_grad = rmsnorm_bwd(dy, shifted, rsigma, weight, margin, centered)
    dx = dx - dx.mean(-1, keepdim=True)
    bias_grad = dy.float().reshape(len(mean), -1).sum(0)
    return dx.view(x.shape).to(x.dtype), weight_grad, bias_grad.to(weight.dtype)


def _quick_gelu_backward(grad: Tensor, x: Tensor) -> Tensor:
    return torch.ops.aten.silu_backward(grad, 1.702 * x)


# (plain name, gated name): the function, and its backward given the gradient and the input
_ACTIVATIONS: dict[tuple[str | None, str], tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    ("silu", "swiglu"): (F.silu, torch.ops.aten.silu_backward),
    ("gelu", "geglu"): (_gelu, _gelu_backward),
    ("qgelu", "qgeglu"): (lambda x: x * torch.sigmoid(1.702 * x), _quick_gelu_backward),
    ("relu", "reglu"): (F.relu, lambda grad, x: grad * (x > 0)),
    ("srelu", "sreglu"): (lambda x: F.relu(x).square(), lambda grad, x: grad * 2 * F.relu(x)),
    (None, "glu"): (torch.sigmoid, lambda grad, x: torch.ops.aten.sigmoid_backward(grad, x.sigmoid())),
}


def _plain_kernels(
    name: str, forward: Callable[..., Tensor], backward: Callable[..., Tensor]
) -> dict[str, Callable[..., Any]]:
    def plain(x: Tensor, quantizer: Any) -> Any:
        return _emit(forward(x.float()), x.dtype, quantizer)

    def plain_backward(dy: Tensor, x: Tensor, quantizer: Any) -> Any:
        return _emit(backward(dy.float().reshape(x.shape), x.float()), x.dtype, quantizer)

    def backward_with_bias(dy: Tensor, x: Tensor, quantizer: Any) -> tuple[Tensor, Any]:
        """Also the gradient of a bias that was added to `x`, which is summed before the cast to FP8."""
        dx = backward(dy.float().reshape(x.shape), x.float())
        terms = dx if quantized.is_delayed(quantizer) else dx.to(dy.dtype).float()
        return terms.reshape(-1, x.shape[-1]).sum(0).to(dy.dtype), _emit(dx, dy.dtype, quantizer)

    return {name: plain, f"d{name}": plain_backward, f"dbias_d{name}": backward_with_bias}


def _gated_kernels(
    name: str, forward: Callable[..., Tensor], backward: Callable[..., Tensor]
) -> dict[str, Callable[..., Any]]:
    def gated(x: Tensor, quantizer: Any) -> Any:
        gate, up = x.float().chunk(2, -1)
        return _emit(forward(gate) * up, x.dtype, quantizer)

    def gated_backward(dy: Tensor, x: Tensor, quantizer: Any) -> Any:
        gate, up = x.float().chunk(2, -1)
        grad = dy.float().reshape(gate.shape)
        return _emit(torch.cat([backward(grad * up, gate), grad * forward(gate)], -1), x.dtype, quantizer)

    return {name: gated, f"d{name}": gated_backward}


_NAMED: list[Any] = [generic_gemm, rmsnorm_fwd, rmsnorm_bwd, layernorm_fwd, layernorm_bwd, *quantized.KERNELS]
KERNELS: dict[str, Callable[..., Any]] = {kernel.__name__: kernel for kernel in _NAMED} | sequences.KERNELS
for (_plain, _gated), _functions in _ACTIVATIONS.items():
    KERNELS |= _gated_kernels(_gated, *_functions) | (_plain_kernels(_plain, *_functions) if _plain else {})
