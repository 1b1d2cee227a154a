"""The loss and the gradient norms of a script's step, which are gone or changed by the time of its update.

The loss is the sum of what backward ran on. The norms are taken as torch's clipping starts. A script that does not use
that is measured after backward and at the update, and the two tell whether it has clipped by hand.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from guardtrain.compat import pytorch
from guardtrain.core.loop import Loop
from guardtrain.core.optimizers import identity
from guardtrain.core.state import OUTSIDE, Part, State
from guardtrain.numerics import shards
from guardtrain.numerics.norms import norms

_ROUNDING = 3e-3
"""How far from proportional two sets of norms may be if 16-bit gradients were scaled between them."""


class _Norms(NamedTuple):
    names: list[str]
    sizes: Tensor


class Tally:
    """It stays on the device, and waits for no other stage of a pipeline."""

    def __init__(self, loop: Loop, state: State) -> None:
        self._loop, self._state = loop, state
        self._model: object = None
        self._was_clipped = self._is_clipped = False
        self.clear()

    def clear(self) -> None:
        self._terms: list[Tensor] = []
        self._divisor = 1
        self._earlier: dict[int, _Norms] = {}
        """For each optimizer, by its `identity`."""
        self.unscaled: set[int] = set()

    def begin_step(self) -> None:
        self._was_clipped, self._is_clipped = self._is_clipped, False
        self.clear()

    def _follow_model(self) -> None:
        if self._model is not self._state.model:
            self._model = self._state.model
            self._weights = {identity(each): self._state.trained_by(each) for each in self._loop.optimizers()}
            self._ranks_summed = pytorch.summed_ranks(self._state.model.outermost)

    def weights_of(self, optimizers: Sequence[int]) -> list[Part]:
        self._follow_model()
        return [part for each in optimizers for part in self._weights.get(each, ())]

    # The loss

    def add_loss(self, term: Tensor) -> None:
        scale = self._state.stacks[0].loss_scale() if self._state.stacks else self._scale()
        self._terms.append(
            shards.local(term).detach().real.reshape(1).to(self._state.device, torch.float32) / scale
        )

    def _scale(self) -> Tensor | float:
        return pytorch.scale_of(self._loop.scaler) if self._loop.scaler else 1.0

    def divided_by(self, count: int) -> None:
        """A pipeline's schedule has made a mean of its micro-batches' gradients."""
        self._divisor = count
        self.after_backward()

    def loss(self) -> Tensor | None:
        """Such that its mean over the ranks is the loss whose gradient is applied."""
        self._follow_model()
        return torch.cat(self._terms).sum() * (self._ranks_summed / self._divisor) if self._terms else None

    # The gradients

    def after_backward(self) -> None:
        self._is_clipped, self.unscaled = False, set()
        self._earlier = {} if self._was_clipped or self._state.stacks else self._measure_all()

    def before_clipping(self) -> None:
        if not self._is_clipped and not self._state.stacks:
            self._is_clipped, self._earlier = True, self._measure_all()

    def _measure_all(self) -> dict[int, _Norms]:
        if not self._state.is_shared:  # the first pass makes the weights of lazy modules
            self._state.follow()
        self._follow_model()
        return {each: self._measure(each) for each in self._weights}

    def _measure(self, optimizer: int) -> _Norms:
        parts = self._state.gradients(self.weights_of([optimizer]))
        if self._state.trains_copies:  # whose gradients are the model's over again
            parts = [part for part in parts if part.name.startswith(OUTSIDE)] or parts
        sizes = norms(self._state.local_gradients(parts), self._state.device)
        is_scaled = self._loop.scaler and optimizer not in self.unscaled and not self._state.stacks
        return _Norms([part.name for part in parts], sizes / self._scale() if is_scaled else sizes)

    def norms(self, optimizers: Sequence[int], as_applied: bool = False) -> list[Part]:
        """Each gradient's norm from before any clipping, or else `as_applied`."""
        found: dict[str, Any] = {}
        for each in optimizers:
            earlier = None if as_applied else self._earlier.get(each)
            chosen = (
                earlier if earlier and self._is_clipped else _before_scaling(earlier, self._measure(each))
            )
            found.update(zip(chosen.names, chosen.sizes.unbind(), strict=True))
        return [Part(*pair) for pair in found.items()]


def _before_scaling(earlier: _Norms | None, now: _Norms) -> _Norms:
    """Clipping scales all gradients alike, and spreads a NaN. Any other change, as by an all-reduce, completes them."""
    if earlier is None or earlier.names != now.names:
        return now
    before, after = earlier.sizes.norm(), now.sizes.norm()
    is_scaled = (earlier.sizes / before - now.sizes / after).norm() < _ROUNDING
    are_both_bad = ~(before.isfinite() | after.isfinite())
    return _Norms(now.names, torch.where(is_scaled | are_both_bad, earlier.sizes, now.sizes))
