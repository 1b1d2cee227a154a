"""Per-tensor FP8 kernels, for current and delayed scaling. Signatures are those of TE's extension."""

from typing import Any

import torch
from torch import Tensor

from guardtrain.errors import InputError
from guardtrain.te_reference.enums import DType, torch_dtype


def missing_kernel(what: str) -> InputError:
    return InputError(
        f"Transformer Engine's {what} has no CPU reference kernel. "
        "Run on a GPU, or drop the TE option that needs it."
    )


def quantize(x: Tensor, quantizer: Any, out: Any = None, noop: Tensor | None = None) -> Any:
    from transformer_engine.pytorch.tensor import float8_tensor as te

    if quantizer is None:
        return x
    if not isinstance(quantizer, te.Float8Quantizer | te.Float8CurrentScalingQuantizer):
        raise missing_kernel(type(quantizer).__name__)
    fp8 = torch_dtype(quantizer.dtype)
    largest = torch.finfo(fp8).max
    values = x.float()
    amax = values.abs().nan_to_num(nan=0.0, posinf=torch.inf).max()  # like fmaxf: drops NaN, keeps inf
    if isinstance(quantizer, te.Float8Quantizer):
        scale = quantizer.scale.reshape(())
        quantizer.amax.copy_(torch.maximum(quantizer.amax, amax))
    else:
        amax = amax.clamp_min(quantizer.amax_epsilon)
        scale = (largest / amax).clamp_max(torch.finfo().max) if 0 < amax < torch.inf else torch.tensor(1.0)
        if quantizer.force_pow_2_scales:
            scale = scale.log2().floor().exp2()
    data = (values * scale).clamp(-largest, largest).to(fp8).view(torch.uint8)
    transposed = fp8_transpose(data, None) if quantizer.columnwise_usage else None
    scale_inv = scale.reciprocal().view(1)
    if out is not None:
        out._data, out._transpose, out._scale_inv = data, transposed, scale_inv
        out._transpose_invalid = transposed is None
        return out
    fields = {
        "data": data,
        "data_transpose": transposed,
        "fp8_scale_inv": scale_inv,
        "fp8_dtype": quantizer.dtype,
        "quantizer": quantizer,
    }
    if quantizer.internal:
        storage = te.Float8TensorStorage(**fields)
        storage._dtype = x.dtype
        return storage
    return te.Float8Tensor(shape=x.shape, dtype=x.dtype, **fields)


def dequantize(x: Any, otype: int) -> Tensor:
    data = x._data if x._data is not None else x._transpose.movedim(0, -1)
    return (data.view(torch_dtype(x._fp8_dtype)).float() * x._scale_inv).to(torch_dtype(otype))


def fp8_transpose(data: Tensor, dtype: int | None, out: Tensor | None = None) -> Tensor:
    return data.movedim(-1, 0).contiguous()


def bgrad_quantize(grad: Tensor, quantizer: Any) -> tuple[Tensor, Any]:
    return grad.float().flatten(0, -2).sum(0).to(grad.dtype), quantize(grad, quantizer)


def widen(x: Any) -> Tensor:
    """Any operand, FP8 or not, in fp32."""
    return dequantize(x, DType.kFloat32) if hasattr(x, "_scale_inv") else x.float()


KERNELS = [quantize, dequantize, fp8_transpose, bgrad_quantize]
