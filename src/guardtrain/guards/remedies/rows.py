"""For rows of a weight, or of its optimizer state, that blow up again after a rollback."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Self

import torch
from torch import Tensor

from guardtrain.engine.findings import BadValue
from guardtrain.engine.measurement import Measurement
from guardtrain.engine.optimizers import own_states
from guardtrain.engine.watcher import Context
from guardtrain.errors import InputError, choices
from guardtrain.guards.remedies.remedy import Case, Remedy, is_widespread
from guardtrain.guards.remedies.updates import around_updates
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import matches
from guardtrain.numerics.norms import ABSURD, floats

_GROWTH = 10
"""No sound update makes one row this many times as large as the whole weight was, taken as at least 1."""
_FROZEN = 20
"""After this many steps in a row with no sound update at all, the weights are no longer training."""


class MendRows(Remedy):
    """It covers every row of its weights, since the next rare token will do the same, and keeps a copy of them.

    Each rank mends its own shard, with no collective and no read by the host.
    """

    name = "rows"

    @property
    def change(self) -> str:
        return f"a row of {self.target} that blows up keeps its last value, and its optimizer state is reset"

    @classmethod
    def candidates(cls, case: Case, run: Context) -> Iterator[Self]:
        finding, weights = case.incident.finding, run.model().parameters
        if not isinstance(finding, BadValue) or finding.scope != "state" or finding.where not in weights:
            return
        is_known = case.is_repeat or any(isinstance(remedy, cls) for remedy in case.in_force)
        if (is_known or case.halts) and not (case.is_unstable or is_widespread(case.incident)):
            yield cls(str(finding.where))

    def should_have_prevented(self, case: Case) -> bool:
        finding = case.incident.finding
        return (
            isinstance(finding, BadValue)
            and finding.scope == "state"
            and matches(self.target, finding.where or "")
        )

    def apply(self, run: Context, undo: ExitStack) -> None:
        weights = run.model().parameters
        self._run, self._names = run, [name for name in weights if matches(self.target, name)]
        if not self._names:
            raise InputError(f"no weight matches {self.target!r}. {choices(self.target, list(weights)[:40])}")
        self.rolled_back()
        self._share = torch.zeros((), device=run.device)
        self._frozen_for = 0
        undo.enter_context(around_updates(run, after=self._mend))

    def rolled_back(self) -> None:
        weights = self._run.model().parameters
        self._kept = {n: shards.local(weights[n]).detach().clone() for n in self._names if n in weights}

    def watching(self) -> AbstractContextManager[object]:
        """Something other than the optimizer may have written to them since."""
        self._mend()
        return nullcontext()

    @torch.no_grad()
    def _mend(self) -> None:
        weights, states = self._run.model().parameters, own_states(self._run.optimizers()).values()
        for name in (name for name in self._kept if name in weights):
            part = shards.local(weights[name]).data
            if self._kept[name].shape != part.shape:
                self._kept[name] = part.clone()
            if not part.numel():
                continue
            kept, limit = self._kept[name], _GROWTH * self._kept[name].float().norm().clamp(min=1)
            tensors = [shards.local(t) for state in states for t in floats(state.get(weights[name], ()))]
            bad = _rows_beyond(part, limit)
            for tensor in tensors:
                if tensor.shape == part.shape:
                    bad |= _rows_beyond(tensor, ABSURD)
            torch.where(bad, kept, part, out=kept)
            part.copy_(kept)
            for tensor in tensors:  # factored state has no rows of ours, so it loses only what is bad in it
                tensor.masked_fill_(bad if tensor.shape == part.shape else ~(tensor.abs() < ABSURD), 0)
            self._share = self._share + bad.float().mean().to(self._share.device) / len(self._names)

    def signals(self) -> Mapping[str, Tensor]:
        return {self._key: self._share}

    @property
    def _key(self) -> str:
        return f"guards/rows_left_out/{self.target}"

    def failure(self, measurement: Measurement) -> str | None:
        self._share = torch.zeros_like(self._share)
        self._frozen_for = self._frozen_for + 1 if measurement.signals.get(self._key, 0) > 0.999 else 0
        return f"Every row has been left out for {_FROZEN} steps." if self._frozen_for >= _FROZEN else None


def _rows_beyond(tensor: Tensor, limit: Tensor | float) -> Tensor:
    """A mask that broadcasts over `tensor`. Each element of a vector is a row."""
    sizes = tensor.abs().amax(tuple(range(1, tensor.ndim)), keepdim=True) if tensor.ndim > 1 else tensor.abs()
    return ~(sizes.float() < limit)
