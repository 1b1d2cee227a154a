"""Finds the block in which a pass went wrong, from the norms that the hooks on the blocks have taken."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from guardtrain.core.origin import Origin
from guardtrain.numerics.norms import ABSURD, out_of_range, peak

_JUMP = 5.0
"""A finite reading is suspect at this many times its size in a recent healthy step."""
Side = Literal["input", "output", "gradient", "weight"]
"""A block's input or output, the gradient of that output, or the gradient of a weight."""


class Reading(NamedTuple):
    micro_batch: int
    side: Side
    name: str
    size: Tensor


def size_of(side: Side, tensor: Tensor) -> Tensor:
    """An output gets one norm for each token of [sample, position, width], or else for each sample."""
    dims = None
    if side == "output" and tensor.ndim > 1:
        dims = [2] if tensor.ndim == 3 else [*range(1, tensor.ndim)]
    dtype = torch.float32 if tensor.dtype == torch.float16 else None
    return torch.linalg.vector_norm(tensor.detach(), dim=dims, dtype=dtype)


def has_bad_output(readings: Sequence[Reading], healthy: Sequence[Reading]) -> bool:
    infinite = {r.name for r in healthy if r.side == "output" and not math.isfinite(peak(r.size))}
    sizes = (peak(r.size) for r in readings if r.side == "output" and r.name not in infinite)
    return any(math.isnan(size) or (bool(healthy) and math.isinf(size)) for size in sizes)


def first_bad(
    readings: Sequence[Reading], healthy: Sequence[Reading] | None, loss_is_bad: bool
) -> Origin | None:
    """The first reading that is absurd or, given `healthy` ones to compare with, far larger than it was."""
    usual = {(r.side, r.name): peak(r.size) for r in healthy or ()}
    for micro_batch in sorted({reading.micro_batch for reading in readings}):
        of_pass = [r for r in readings if r.micro_batch == micro_batch]
        limits = [min(ABSURD, _JUMP * usual.get((r.side, r.name), ABSURD) or ABSURD) for r in of_pass]
        bad = [not abs(peak(r.size)) < limit for r, limit in zip(of_pass, limits, strict=True)]
        blames_size = loss_is_bad or healthy is not None
        found = _in_forward(of_pass, bad, blames_size, loss_is_bad) or _in_backward(of_pass, bad, loss_is_bad)
        if found:
            index, phase, where = found
            origin = Origin(phase, where, peak(of_pass[index].size), micro_batch, is_norm=True)
            origin.order = (
                phase != "loss" and _was_sent(of_pass, bad, index),
                _PHASES.index(phase),
                micro_batch,
                index,
            )
            if of_pass[index].side == "output":
                origin.locate(out_of_range(of_pass[index].size, limits[index]))
            return origin
    return None


def _was_sent(readings: list[Reading], bad: list[bool], index: int) -> bool:
    """Whether the bad values were there when they reached this rank's blocks."""
    if readings[index].side == "output":
        return any(is_bad and r.side == "input" for r, is_bad in zip(readings[:index], bad, strict=False))
    return readings[index].side == "gradient" and all(r.side != "gradient" for r in readings[:index])


_PHASES = ("forward", "loss", "backward")
_Cause = tuple[int, str, str | None]
"""The index of a reading, the phase and the block or weight to blame."""


def _in_forward(
    readings: list[Reading], bad: list[bool], blames_size: bool, loss_is_bad: bool
) -> _Cause | None:
    """NaN is always to blame. Other values only if they spread: an infinite mask that the next block absorbs is not."""
    outputs = [index for index, reading in enumerate(readings) if reading.side == "output"]
    for position, index in enumerate(outputs):
        spreads = bad[outputs[position + 1]] if position + 1 < len(outputs) else loss_is_bad
        if bad[index] and (math.isnan(peak(readings[index].size)) or (blames_size and spreads)):
            return index, "forward", readings[index].name
    return None


def _in_backward(readings: list[Reading], bad: list[bool], loss_is_bad: bool) -> _Cause | None:
    """A bad gradient at one block's output was made by the block whose backward pass ran just before."""
    running = None
    for index, reading in enumerate(readings):
        if reading.side in ("input", "output"):
            continue
        if bad[index] and loss_is_bad:
            return index, "loss", None
        if bad[index]:
            return index, "backward", reading.name if reading.side == "weight" else running or reading.name
        if reading.side == "gradient":
            running = reading.name
    return None
