"""The kernels that make and read TE's FP8 tensors. Signatures are those of TE's extension.

Such a tensor can hold its values twice: by rows, and transposed ("columnwise") for the products of the backward
pass. With one scale for the tensor, the two agree. With a scale for each strip of 128, each is rounded on its own.
"""

import math
from typing import Any

import torch
from torch import Tensor

from guardtrain.errors import InputError
from guardtrain.te_reference import fp8
from guardtrain.te_reference.enums import DType, torch_dtype
from guardtrain.te_reference.refusals import missing_kernel


def quantize(x: Tensor, quantizer: Any, out: Any = None, noop: Tensor | None = None) -> Any:
    from transformer_engine.pytorch.tensor import float8_blockwise_tensor, float8_tensor

    if quantizer is None:
        return x
    if isinstance(quantizer, float8_tensor.Float8Quantizer | float8_tensor.Float8CurrentScalingQuantizer):
        return _with_one_scale(float8_tensor, x, quantizer, out)
    if isinstance(quantizer, float8_blockwise_tensor.Float8BlockQuantizer):
        return _in_blocks(float8_blockwise_tensor, x, quantizer, out)
    raise missing_kernel(type(quantizer).__name__)


def is_delayed(quantizer: Any) -> bool:
    """Delayed scaling knows its scale in advance, so NVIDIA's kernels can cast as they compute."""
    from transformer_engine.pytorch.tensor.float8_tensor import Float8Quantizer

    return isinstance(quantizer, Float8Quantizer)


def _with_one_scale(te: Any, x: Tensor, quantizer: Any, out: Any) -> Any:
    amax = fp8.magnitudes(x).max() if x.numel() else torch.zeros(())
    if is_delayed(quantizer):
        scale = quantizer.scale.reshape(())
        quantizer.amax.copy_(torch.maximum(quantizer.amax, amax))
    else:
        scale = fp8.scale_for(amax, quantizer)
    data = fp8.encode(x.float() * scale, quantizer.dtype).contiguous()
    transposed = fp8_transpose(data, None) if quantizer.columnwise_usage else None
    scale_inv = scale.reciprocal().view(1)
    if out is not None:
        out._transpose_invalid = transposed is None
        return _refill(out, {"data": data, "transpose": transposed, "scale_inv": scale_inv})
    fields = {"data": data, "data_transpose": transposed, "fp8_scale_inv": scale_inv}
    return _build(te.Float8TensorStorage, te.Float8Tensor, x, quantizer, fields)


def _in_blocks(te: Any, x: Tensor, quantizer: Any, out: Any) -> Any:
    if getattr(quantizer, "all_gather_usage", False):
        raise missing_kernel("block-scaled FP8 for sequence parallelism")
    matrix = x.reshape(math.prod(x.shape[:-1]), math.prod(x.shape[-1:]))
    fields: dict[str, Any] = {}
    for side, wanted, source, shape in (
        ("rowwise", quantizer.rowwise_usage, matrix, x.shape),
        ("columnwise", quantizer.columnwise_usage, matrix.T, x.shape[-1:] + x.shape[:-1]),
    ):
        data, scale_inv = fp8.encode_blocks(source, quantizer) if wanted else (None, None)
        fields |= {f"{side}_data": None if data is None else data.view(shape), f"{side}_scale_inv": scale_inv}
    if out is not None:
        return _refill(out, fields)
    fields["is_2D_scaled"] = quantizer.block_scaling_dim == 2
    return _build(te.Float8BlockwiseQTensorStorage, te.Float8BlockwiseQTensor, x, quantizer, fields)


def _build(
    storage_class: Any, tensor_class: Any, like: Tensor, quantizer: Any, fields: dict[str, Any]
) -> Any:
    """What stays inside TE is a bare storage, and what its users see is a tensor."""
    fields = fields | {"fp8_dtype": quantizer.dtype, "quantizer": quantizer}
    if not quantizer.internal:
        return tensor_class(shape=like.shape, dtype=like.dtype, **fields)
    storage = storage_class(**fields)
    storage._dtype = like.dtype
    return storage


def _refill(out: Any, buffers: dict[str, Tensor | None]) -> Any:
    """Writes into the buffers that `out` has, since its views and detached copies share them."""
    for name, new in buffers.items():
        old = getattr(out, f"_{name}")
        if new is not None and old is not None and old.numel() == new.numel():
            old.data.copy_(new.view_as(old))  # a kernel does not move autograd's version counter
        else:
            setattr(out, f"_{name}", new)
    return out


def create_empty_quantized_tensor(
    quantizer: Any, shape: list[int], dtype: torch.dtype, device: torch.device, pin_memory: bool
) -> Any:
    if device.type != "cpu":
        raise missing_kernel(f"empty FP8 tensor on the {device.type} device")
    return quantize(torch.zeros(shape, dtype=dtype, device=device), quantizer)


def dequantize(x: Any, otype: int) -> Tensor:
    """For one scale. TE dequantizes blocks in Python."""
    data = x._data if x._data is not None else x._transpose.movedim(0, -1)
    return (fp8.decode(data, x._fp8_dtype) * x._scale_inv).to(torch_dtype(otype))


def fp8_transpose(data: Tensor, dtype: int | None, out: Tensor | None = None) -> Tensor:
    return data.movedim(-1, 0).contiguous()


def bgrad_quantize(grad: Tensor, quantizer: Any) -> tuple[Tensor, Any]:
    return grad.float().flatten(0, -2).sum(0).to(grad.dtype), quantize(grad, quantizer)


def is_in_blocks(x: Any) -> bool:
    return hasattr(x, "_is_2D_scaled")


def widen(x: Any, *, by_rows: bool) -> Tensor:
    """Any operand of a GEMM in fp32. Blocks must run along the sum, which is `by_rows` or down the columns."""
    if not is_in_blocks(x):
        if hasattr(x, "_rowwise_data"):
            raise missing_kernel(f"GEMM of a {type(x).__name__}")
        return dequantize(x, DType.kFloat32) if hasattr(x, "_scale_inv") else x.float()
    side = "rowwise" if by_rows else "columnwise"
    data, scale_inv = getattr(x, f"_{side}_data"), getattr(x, f"_{side}_scale_inv")
    if data is None:
        raise InputError(f"This GEMM needs an operand's {side} FP8 blocks. Quantize it with {side}=True.")
    matrix = data.flatten(0, -2) if by_rows else data.flatten(1)
    wide = fp8.decode_blocks(matrix, scale_inv, x._fp8_dtype, x._is_2D_scaled).view(data.shape)
    return wide if by_rows else wide.movedim(0, -1)


def check_block_gemm(a: Any, b: Any, m: int, n: int, k: int) -> None:
    """Refuses what TE refuses on a GPU, for a product of n x k by k x m."""
    if not (is_in_blocks(a) and is_in_blocks(b)):
        raise InputError("Only one operand of this GEMM is in FP8 blocks. Quantize both in blocks.")
    if a._is_2D_scaled and b._is_2D_scaled:
        raise InputError("Both operands of this GEMM are in FP8 tiles. Give one block_scaling_dim=1.")
    if k % 16 or m % 8 or (n % 8 and not b._is_2D_scaled):
        raise InputError(
            f"A GEMM in FP8 blocks cannot multiply {n} x {k} by {k} x {m}. "
            "Pad the inner size to a multiple of 16, and the outer sizes to multiples of 8."
        )


KERNELS = [quantize, create_empty_quantized_tensor, dequantize, fp8_transpose, bgrad_quantize]
