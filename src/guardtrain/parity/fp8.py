"""What FP8 does to a pass: the rounding of the recipe that ran, and what its scales have cost the gradients.

The rounding is modelled with the best scale for each tensor. A delayed scale cannot fit its first tensor, nor one
that has outgrown it, so what that costs is noise too. But then it must follow. One that is stuck or stale is no part
of the noise, and stands out from it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from guardtrain.numerics.norms import floats

Direction = Literal["forward", "backward"]
_SCALES: dict[Direction, str] = {"forward": "scaling_fwd", "backward": "scaling_bwd"}
_DTYPES = {448: torch.float8_e4m3fn, 57344: torch.float8_e5m2}
"""By their largest value, which is how TE's formats name them."""
_FITS = 2.0**-8, 1.0
"""A scale fits a tensor if it takes the largest value to between these shares of the format's largest."""
_HALFWAY = (17 / 28, 9 / 14), (21 / 28, 11 / 14), (25 / 28, 13 / 14)
"""Such shares that lie halfway between two values of E4M3 and of E5M2. The best scale keeps a tensor's largest value
exact, and these round it by the most."""


@dataclass(frozen=True)
class Fp8Format:
    """By default, TE's hybrid format with one scale for each tensor."""

    forward: torch.dtype = torch.float8_e4m3fn
    backward: torch.dtype = torch.float8_e5m2
    block: int | None = None
    """So many values along a product's sum share a scale."""
    reaches: tuple[float, float] = 1.0, 1.0
    """Forward and backward, the share of the format's largest value to which a scale takes its tensor's largest."""

    def round(self, x: Tensor, is_gradient: bool, dim: int = -1) -> Tensor:
        dtype = self.backward if is_gradient else self.forward
        scale, largest = self.best_scale(x, dtype, dim) * self.reaches[is_gradient], torch.finfo(dtype).max
        return ((x * scale).clamp_(-largest, largest).to(dtype).float() / scale).to(x.dtype)

    def best_scale(self, x: Tensor, dtype: torch.dtype, dim: int = -1) -> Tensor:
        sizes = x.abs().movedim(dim, -1)
        if self.block:
            blocks = F.pad(sizes, (0, -x.shape[dim] % self.block)).unflatten(-1, (-1, self.block))
            amax = blocks.amax(-1).repeat_interleave(self.block, -1)[..., : x.shape[dim]].movedim(-1, dim)
        else:
            amax = sizes.amax(tuple(range(x.ndim)), keepdim=True)
        return torch.finfo(dtype).max / amax.float().clamp_min(1e-30)


def format_of(recipe: Any) -> Fp8Format | None:
    """None for a recipe of TE's whose rounding is not modelled, such as NVFP4, or with attention in FP8."""
    block = 128 if recipe.float8_block_scaling() else 32 if recipe.mxfp8() else None
    if not (block or recipe.float8_per_tensor_scaling()) or recipe.fp8_dpa or recipe.fp8_mha:
        return None
    return Fp8Format(
        _DTYPES[recipe.fp8_format.value.max_fwd], _DTYPES[recipe.fp8_format.value.max_bwd], block
    )


class Misfit(NamedTuple):
    """A delayed scale that was far from what its tensor needed."""

    layer: str
    direction: Direction
    slot: int
    too_high: float
    """The scale, if it was. A tensor may outgrow its scale twice in a row, but not the same scale."""


@dataclass
class Fp8Pass:
    """The FP8 layers of one recorded call."""

    recipe: str
    format: Fp8Format | None
    shares: list[Tensor] = field(default_factory=list)
    """For each layer, the shares of its output's gradient that became zero and that were clipped."""
    _delayed: list[tuple[str, Direction, Any, Tensor]] = field(default_factory=list)

    def add(self, name: str, layer: nn.Module, output: Any) -> None:
        """Call it after the layer's forward pass. TE replaces the scales once they have been used."""
        meta, scale = vars(layer)["fp8_meta"], None
        for direction, key in _SCALES.items():
            if meta["recipe"].delayed():
                self._delayed.append((name, direction, meta[key], scales := meta[key].scale.clone()))
                # Each product has two, and the last one's first is for the output's gradient.
                scale = scales[-2]
        if self.format and (y := floats(output)[0]).requires_grad:
            y.register_hook(partial(self._count, self.format, scale))

    def _count(self, format: Fp8Format, scale: Tensor | None, grad: Tensor | None) -> None:
        if grad is None or not grad.numel():
            return
        info = torch.finfo(format.backward)
        sizes = grad.detach().abs().float() * (
            format.best_scale(grad, format.backward) if scale is None else scale
        )
        zeros, lost = (sizes == 0).sum(), (sizes <= info.smallest_normal * info.eps / 2).sum()
        clipped = (sizes > info.max * (1 + info.eps / 2)).sum()
        self.shares.append(torch.stack([lost - zeros, clipped]) / (sizes.numel() - zeros).clamp_min(1))

    def worst_shares(self) -> list[float]:
        return torch.stack(self.shares).amax(0).tolist() if self.shares else []

    def misfits(self) -> dict[Misfit, float]:
        """Each with the share of the format's largest value that its tensor reached."""
        found = {}
        for name, direction, state, used in self._delayed if self.format else ():
            largest = torch.finfo(getattr(self.format, direction)).max
            # Once TE has updated a scale, only the new one tells how large the tensor was.
            amax = state.amax_history[0].where(state.amax_history[0] > 0, largest / state.scale)
            for slot, (reach, scale) in enumerate(torch.stack([amax * used / largest, used], 1).tolist()):
                if not _FITS[0] < reach < _FITS[1] + 1e-3:
                    found[Misfit(name, direction, slot, scale * (reach > 1))] = reach
        return found

    def other_draws(self, misfits: Mapping[Misfit, float]) -> dict[Fp8Format, float]:
        """Other scales than the best, each with a factor on the error that it causes.

        One scale's noise may be small by luck, since tokens that are alike round alike. A scale that is too high is
        modelled for all tensors at once, and so only roughly.
        """
        forward, backward = (
            [1.0, *(reach for each, reach in misfits.items() if each.direction == direction)]
            for direction in ("forward", "backward")
        )
        extremes = {(max(forward), max(backward)), (min(forward), min(backward))} - {(1.0, 1.0)}
        draws = dict.fromkeys(_HALFWAY, 1.0) | {each: min(max(1, *each), 2) for each in sorted(extremes)}
        return {replace(self.format, reaches=each): factor for each, factor in draws.items() if self.format}
