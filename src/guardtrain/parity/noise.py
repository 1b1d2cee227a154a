"""Measures the error of one tensor in units of its rounding noise.

A relative error of the whole tensor will not do: transformers have a few huge channels and tokens, whose
noise would hide a real error everywhere else. Nor will each element's own noise, which is a single draw and
may be zero. So the noise expected of an element is modelled as a factor for its row times a factor for its
column.
"""

import math
from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

THRESHOLD = 16.0
"""The ratio above which two results count as different."""
ENOUGH = 16
"""Fewer elements than this say too little about the noise of a row or a column."""
_ALLOWANCES = {False: (2.0, 8.0), True: (5.0, 16.0)}
"""By `is_activation`, the factors by which the ratios of the worst row or column and of the worst element are
divided. Even in a healthy tensor, those are several times the mean. Activations get more room: a token with
sharp attention is noisy by itself, whereas a weight's gradient averages over all tokens."""


def nudged(tensor: Tensor, eps: float) -> Tensor:
    """Changed by one rounding error, which makes every later rounding fall differently."""
    factors = torch.rand(tensor.shape, device=tensor.device).sub_(0.5).mul_(2 * eps)
    return torch.addcmul(tensor, tensor, factors).to(tensor.dtype)


def noise_ratio(
    subject: Tensor,
    reference: Tensor,
    noise: Tensor,
    eps: float,
    is_activation: bool,
    at_once: int = 2**22,
    slack: float = 1,
) -> Tensor:
    """How far `subject` is from `reference`, where about 1 is the level of `noise`.

    The noise of an element is modelled from its row and its column. A few huge channels or tokens
    therefore excuse errors only in themselves. The result is the worst of the whole tensor, any row,
    any column and any element, so that no average hides a local error. `slack` divides the last three.

    It works on about `at_once` elements at a time, and never waits for the device.
    """
    if subject.shape != reference.shape or reference.numel() == 0:
        return torch.full((), 0.0 if subject.shape == reference.shape else math.inf, device=reference.device)
    dtype = torch.promote_types(reference.dtype, torch.float32)
    columns = reference.shape[-1] if reference.ndim else 1
    tables = [t.reshape(-1, columns) for t in (subject, reference, noise)]
    rows, step = len(tables[0]), max(at_once // columns, 1)
    blocks = range(0, rows, step)
    whole = [t.to(reference.device) for t in tables]
    scale = torch.stack([t.nan_to_num(0, 0, 0).abs_().amax() for t in whole[1:]]).amax().to(dtype)
    scale = scale.clamp_min(torch.finfo(dtype).tiny).view(1, 1)

    def scaled(table: Tensor, start: int) -> Tensor:
        return (table[start : start + step] / scale).to(dtype)

    def one_rounding(start: int) -> Tensor:
        return scaled(whole[1], start).square_().mul_((eps / 4) ** 2)

    def variance(start: int) -> Tensor:
        level = scaled(whole[2], start)
        return one_rounding(start).addcmul_(level, level).nan_to_num_(0, 0, 0)

    by_row, by_column = _sums(blocks, variance)[:2]
    row_factors, column_factors = (
        (line + 0.25 * line.median()) / line.mean().clamp_min(1e-37) + 1e-6
        if count >= ENOUGH
        else line * 0 + 1
        for line, count in ((by_row, columns), (by_column, rows))
    )
    column_factors = column_factors * by_row.sum() / (rows * columns)

    def excess(start: int) -> Tensor:
        ours, theirs, level = (table[start : start + step] for table in whole)
        model = one_rounding(start).addcmul_(row_factors[start : start + step, None], column_factors)
        error = ours.to(dtype, copy=True).sub_(theirs).div_(scale).square_().div_(model.clamp_min_(1e-37))
        # Where the reference is not finite, nothing is expected of the subject.
        return error.masked_fill_((theirs * 0 + level * 0).isnan(), 0)

    by_row, by_column, largest = _sums(blocks, excess)
    per_line, per_element = (slack * each for each in _ALLOWANCES[is_activation])
    worst = [by_row.sum() / (rows * columns), largest / per_element**2]
    worst += [
        line.max() / (n * per_line**2) for line, n in ((by_row, columns), (by_column, rows)) if n >= ENOUGH
    ]
    return torch.stack(worst).max().sqrt().float().nan_to_num(math.inf, math.inf)


def _sums(blocks: range, values: Callable[[int], Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The sum of each row, the sum of each column, and the largest element."""
    of_rows, of_columns, largest = zip(
        *((t.sum(1), t.sum(0), t.amax()) for t in map(values, blocks)), strict=True
    )
    return torch.cat(of_rows), reduce(torch.add, of_columns), reduce(torch.maximum, largest)
