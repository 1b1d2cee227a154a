"""Checks a device's arithmetic against float64 on the CPU."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_ROUNDINGS = {torch.float32: 64, torch.bfloat16: 4}
"""The error allowed, in units of the dtype's epsilon times the largest result. Sums in fp32 round often."""
_REPEATS = 5


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


def _cross_entropy(logits: Tensor) -> Tensor:
    return F.cross_entropy(logits * 4, torch.arange(len(logits), device=logits.device), reduction="none")


# name: the function and the shapes of its inputs
_OPERATIONS: dict[str, tuple[Callable[..., Tensor], list[tuple[int, ...]]]] = {
    "matmul": (torch.matmul, [(192, 320), (320, 160)]),
    "rms norm": (lambda x, gain: F.rms_norm(x, gain.shape, gain, 1e-5), [(96, 512), (512,)]),
    "layer norm": (lambda x, gain: F.layer_norm(x, gain.shape, gain), [(96, 512), (512,)]),
    "attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        [(2, 4, 96, 64)] * 3,
    ),
    "cross-entropy": (_cross_entropy, [(96, 2048)]),
}


def check_device(device: torch.device) -> list[Check]:
    generator = torch.Generator().manual_seed(0)
    checks, unsteady = [_check_conversion(device, generator)], []
    for name, (function, shapes) in _OPERATIONS.items():
        # Multiples of 1/32, which every dtype holds, so that only the operation is on trial.
        inputs = [
            (torch.randn(shape, generator=generator) * 32).round().clamp(-127, 127) / 32 for shape in shapes
        ]
        expected = _with_gradient(function, [x.double() for x in inputs])
        for dtype, roundings in _ROUNDINGS.items():
            label = f"{name} {'fp32' if dtype == torch.float32 else 'bf16'}"
            runs = [_with_gradient(function, [x.to(device, dtype) for x in inputs]) for _ in range(_REPEATS)]
            errors = [
                (got - want).abs().max() / want.abs().max()
                for got, want in zip(runs[0], expected, strict=True)
            ]
            error, limit = torch.stack(errors).max().item(), roundings * torch.finfo(dtype).eps
            checks.append(Check(label, error <= limit, f"error {error:.1e}, limit {limit:.1e}"))
            # Outputs only: some backward kernels add in a free order by design.
            if not all(run[0].allclose(runs[0][0], rtol=0, atol=0, equal_nan=True) for run in runs):
                unsteady.append(label)
    detail = f"differ in {', '.join(unsteady)}" if unsteady else f"{_REPEATS} runs of each agree bit for bit"
    return [*checks, Check("repeats", not unsteady, detail)]


def _with_gradient(function: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
    first = inputs[0].detach().requires_grad_()
    output = function(first, *inputs[1:])
    (grad,) = torch.autograd.grad(output, first, torch.ones_like(output))
    return [output.detach().cpu().double(), grad.cpu().double()]


def _check_conversion(device: torch.device, generator: torch.Generator) -> Check:
    """Every normal bf16 value, with ties and other low bits, against rounding done in integers."""
    high = torch.arange(2**16)
    exponent = (high >> 7) & 0xFF
    high = high[(exponent > 0) & (exponent < 0xFF)]
    lows = (0, 0x7FFF, 0x8000, 0x8001, torch.randint(2**16, high.shape, generator=generator))
    bits = torch.cat([(high << 16) | low for low in lows])
    expected = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16  # to nearest, ties to even
    values = bits.to(torch.int32).view(torch.float32)
    converted = values.to(device).to(torch.bfloat16).cpu()
    wrong = ((converted.view(torch.int16).long() & 0xFFFF) != expected).nonzero().flatten()
    if not len(wrong):
        return Check("bf16 conversion", True, f"{len(values):,} values exact")
    example = f"{values[wrong[0]].item():.6g} becomes {converted[wrong[0]].item():.6g}"
    return Check("bf16 conversion", False, f"{len(wrong):,} of {len(values):,} values wrong: {example}")
