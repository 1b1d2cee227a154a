"""Cross-entropy over a real vocabulary, in the memory of the logits alone.

The plain formula makes four more tensors of that size in fp32, and moving them takes longer than the head's matrix
products. Here a few rows at a time are widened to fp32, in memory that stays in the cache, and their gradient takes
their place. The arithmetic is the same, and each result is rounded once.

Shape suffixes: N tokens, V vocabulary, R rows of a slab.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from guardtrain.compat import pytorch
from guardtrain.trainer.models.layers import at_least_fp32
from guardtrain.trainer.models.sizes import slab_rows

IGNORED = -100


def capped(logits: Tensor, cap: float | None) -> Tensor:
    wide = at_least_fp32(logits)
    return wide if cap is None else cap * torch.tanh(wide / cap)


def token_losses(logits_NV: Tensor, targets_N: Tensor, cap: float | None, may_overwrite: bool) -> Tensor:
    """The loss of each token, which is 0 for an `IGNORED` target. Backward `may_overwrite` the logits."""
    is_small = len(logits_NV) <= slab_rows(logits_NV.shape[1], logits_NV.is_cpu)
    # A compiler for GPUs fuses the plain formula better than we can.
    if is_small or (not logits_NV.is_cpu if torch.compiler.is_compiling() else pytorch.is_transforming()):
        return _plain(logits_NV, targets_N, cap)
    return _in_slabs(logits_NV, targets_N, cap, may_overwrite)


@torch.compiler.disable
def _in_slabs(*arguments: Any) -> Tensor:
    return _InSlabs.apply(*arguments)


def _plain(logits_NV: Tensor, targets_N: Tensor, cap: float | None) -> Tensor:
    return F.cross_entropy(capped(logits_NV, cap), targets_N, ignore_index=IGNORED, reduction="none")


def _slabs(logits_NV: Tensor, cap: float | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each slab: its rows, their capped logits in fp32, and spare memory of that size."""
    count, vocabulary = logits_NV.shape
    size = slab_rows(vocabulary, logits_NV.is_cpu)
    memory = logits_NV.new_zeros(
        2, size, vocabulary, dtype=torch.promote_types(logits_NV.dtype, torch.float32)
    )
    for start in range(0, count, size):
        rows, (wide_RV, spare_RV) = slice(start, start + size), memory[:, : count - start]
        wide_RV.copy_(logits_NV[rows])
        yield rows, wide_RV if cap is None else wide_RV.div_(cap).tanh_().mul_(cap), spare_RV


class _InSlabs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits_NV: Tensor, targets_N: Tensor, cap: float | None, may_overwrite: bool
    ) -> Tensor:
        ctx.save_for_backward(logits_NV, targets_N)
        ctx.cap, ctx.may_overwrite = cap, may_overwrite
        losses = [
            F.nll_loss(
                torch.log_softmax(wide, -1, out=spare),
                targets_N[rows],
                ignore_index=IGNORED,
                reduction="none",
            )
            for rows, wide, spare in _slabs(logits_NV, cap)
        ]
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, grad_N: Tensor) -> tuple[Tensor | None, ...]:
        (logits_NV, targets_N), cap = ctx.saved_tensors, ctx.cap
        if torch.is_grad_enabled():  # for a second derivative
            return (
                *torch.func.vjp(lambda x: _plain(x, targets_N, cap), logits_NV)[1](grad_N),
                None,
                None,
                None,
            )
        is_free = ctx.may_overwrite and not pytorch.keeps_graph()
        result_NV = logits_NV.detach() if is_free else torch.empty_like(logits_NV)
        factors_N1, places_N1 = (
            grad_N.where(targets_N != IGNORED, 0)[:, None],
            targets_N.clamp_min(0)[:, None],
        )
        minus_ones_N1 = torch.full_like(factors_N1, -1)
        for rows, wide, spare in _slabs(logits_NV, cap):
            errors_RV = torch.softmax(wide, -1, out=spare).scatter_add_(
                1, places_N1[rows], minus_ones_N1[rows]
            )
            if cap is not None:
                errors_RV.addcmul_(errors_RV, wide.div_(cap).square_(), value=-1)
            result_NV[rows] = errors_RV.mul_(factors_N1[rows])
        return result_NV, None, None, None
