"""Extra passes that tell a change in the data from a change in the model. See `Trials` for each method."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from guardtrain.engine.loop import Loop
from guardtrain.engine.measurement import Measurement
from guardtrain.engine.passes import MicroBatch, Passes
from guardtrain.engine.rollback import SavedStates
from guardtrain.engine.snapshot import Snapshot
from guardtrain.engine.watcher import Earlier
from guardtrain.numerics import shards


class StepTrials:
    def __init__(self, loop: Loop, passes: Passes, saved: SavedStates | None) -> None:
        self._loop, self._passes, self._saved = loop, passes, saved

    @property
    def batch(self) -> Sequence[MicroBatch]:
        passes = self._passes
        return passes.current if passes.can_replay and passes.recovers else ()

    def run(
        self,
        batch: Sequence[MicroBatch],
        nudged: Sequence[Tensor] = (),
        inside: AbstractContextManager[Any] | None = None,
    ) -> Measurement | None:
        if not self.batch:
            return None
        with self._passes.aside(), self._nudging(nudged), inside or nullcontext():
            return self._passes.attempt(batch, "trial")[1]

    @contextmanager
    def _nudging(self, weights: Sequence[Tensor]) -> Iterator[None]:
        parts = [shards.local(weight).data for weight in weights]
        saved, generator = [part.to("cpu", copy=True) for part in parts], torch.Generator().manual_seed(0)
        try:
            shards.reshard(self._loop.model)
            for part, old in zip(parts, saved, strict=True):
                size = old.abs().float().mean().item() / 10 or 0.01
                part.copy_(old + size * torch.randn(old.shape, generator=generator))
            yield
        finally:
            shards.reshard(self._loop.model)
            for part, old in zip(parts, saved, strict=True):
                part.copy_(old)

    def hold(self, step: int | None) -> None:
        if self._saved:
            self._saved.policy.last_well = step

    def can_go_back(self, step: int, from_disk: bool = False) -> bool:
        if from_disk and self._saved and any(kept <= step for kept in self._saved.on_disk):
            return True
        if not self._saved or self._saved.policy.snapshots:
            return self._snapshot_before(step) is not None
        checkpoint = self._loop.checkpoints.latest_step()
        return checkpoint is not None and checkpoint <= step

    def earlier(
        self, step: int, measurement: Measurement, everything: bool, from_disk: bool = False
    ) -> Earlier | None:
        snapshot = self._snapshot_before(step) or (self._archived_before(step) if from_disk else None)
        if not self.batch or snapshot is None:
            return None
        along, squares, pruned = map(sum, zip(*shards.gather(_compare(snapshot)), strict=True))
        with self._passes.aside(), snapshot.swapped_in(everything):
            then = self.run(self.batch)
        if then is None or then.loss is None:
            return None
        # The gradients may still carry a GradScaler's factor, and the measured norm does not.
        return Earlier(
            (measurement.loss or 0) - then.loss,
            along * measurement.grad_norm / (math.sqrt(squares) or 1),
            bool(pruned),
        )

    def _snapshot_before(self, step: int) -> Snapshot | None:
        kept = self._saved.policy.snapshot_before(step) if self._saved else None
        return self._saved.taken[kept] if self._saved and kept is not None else None

    def _archived_before(self, step: int) -> Snapshot | None:
        archive = self._saved.archive if self._saved else None
        early = [kept for kept in archive.readable() if kept <= step] if archive else []
        return archive.load(early[-1]) if archive and early else None


@torch.no_grad()
def _compare(snapshot: Snapshot) -> tuple[float, float, bool]:
    """This rank's share of the gradient times the weights' change, and of its square. And whether zeros appeared."""
    along, squares, pruned = 0.0, 0.0, False
    for weight, host in snapshot.weights():
        now = shards.local(weight)
        then = host.to(now.device)
        pruned |= bool(then.count_nonzero() - now.count_nonzero() > now.numel() / 100)
        if weight.grad is not None and weight.is_floating_point():
            grad = shards.local(weight.grad).to_dense().float()
            share = shards.shard_count(weight) / shards.world_size()
            along += share * (grad * (now.float() - then.float())).sum().item()
            squares += share * grad.square().sum().item()
    return along, squares, pruned
