"""The ladder's options, and the snapshots and checkpoints that it goes back to."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from lightning.pytorch import Trainer
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import nn

from guardtrain.guards.base import Guard, options
from guardtrain.guards.policy import Policy
from guardtrain.hardware import spare_host_bytes
from guardtrain.numerics import shards
from guardtrain.numerics.snapshot import Snapshot

_SLOTS = 2


@runtime_checkable
class Checkpoints(Protocol):
    """The checkpoints of a run. All ranks call these together."""

    def latest_step(self) -> int | None: ...

    def restore_latest(self) -> None:
        """Load the weights, optimizer state and buffers, and nothing else."""

    def save_now(self) -> Path: ...


class LightningCheckpoints:
    """Whatever `Trainer.save_checkpoint` wrote last, or the run was resumed from."""

    def __init__(self, trainer: Trainer, folder: Path) -> None:
        self._trainer, self._folder = trainer, folder
        self.known: list[tuple[int, str]] = []
        if trainer.ckpt_path:
            self.known.append((trainer.global_step, str(trainer.ckpt_path)))

    def saved(self, path: Any) -> None:
        self.known = [(step, old) for step, old in self.known[-7:] if old != str(path)]
        self.known.append((self._trainer.global_step, str(path)))

    def latest_step(self) -> int | None:
        existing = [(step, path) for step, path in self.known if Path(path).exists()]
        self.known = self._trainer.strategy.broadcast(existing)
        return self.known[-1][0] if self.known else None

    def restore_latest(self) -> None:
        strategy, optimizers = self._trainer.strategy, self._trainer.optimizers
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        settings = [{k: copy.deepcopy(v) for k, v in group.items() if k != "params"} for group in groups]
        checkpoint = strategy.load_checkpoint(self.known[-1][1])
        strategy.load_model_state_dict(checkpoint)
        strategy.load_optimizer_state_dict(checkpoint)
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        for group, kept in zip(groups, settings, strict=True):
            group.update(kept)

    def save_now(self) -> Path:
        path = self._folder / f"halted-step={self._trainer.global_step}.ckpt"
        self._trainer.save_checkpoint(path, weights_only=False)
        return path


@options
class Recovery(Guard):
    """Detectors get one with these defaults unless you add your own."""

    replay: bool = True
    """Whether `training_step` may run again, for retries and experiments. Its side effects repeat."""
    window: PositiveInt = 300
    """The number of steps over which the budgets slide."""
    max_retries: NonNegativeInt = 60
    max_skips: NonNegativeInt = 30
    max_rollbacks: NonNegativeInt = 5
    skips_in_a_row: PositiveInt = 3
    """After this many, the next failure is blamed on the state."""
    snapshot_every_n_steps: PositiveInt = 20
    snapshot_budget_gb: NonNegativeFloat | None = None
    """Host memory for each rank's two snapshots. By default, its share of half of what is free."""

    needs_recovery = True

    def __post_init__(self) -> None:
        budgets = {"retry": self.max_retries, "skip": self.max_skips, "rollback": self.max_rollbacks}
        self.policy = Policy(self.window, budgets, self.skips_in_a_row, self.snapshot_every_n_steps)
        self.spare_bytes = math.inf
        """A cap on the default budget, from a trainer that knows what the rest of its run will need."""
        self._slots: list[Snapshot] = []
        self._taken: dict[int, Snapshot] = {}

    @contextmanager
    def attached(self) -> Iterator[None]:
        meter, trainer = self.supervisor.meter, self.supervisor.trainer
        self._parameters = list(meter.parameters.values())
        self._slots = [Snapshot(self._parameters, meter.optimizers, meter.buffers) for _ in range(_SLOTS)]
        share = min(spare_host_bytes() / 2 / trainer.num_devices, self.spare_bytes)
        self._budget = share if self.snapshot_budget_gb is None else self.snapshot_budget_gb * 1e9
        self._sized_with_state = False
        try:
            yield
        finally:
            self._slots, self._taken, self.policy.snapshots = [], {}, []

    def keep(self, step: int, force: bool = False) -> None:
        """Take a snapshot if one is due. The state must have just measured healthy."""
        due = force or self.policy.snapshot_is_due(step)
        if not self._slots or any(map(nn.parameter.is_lazy, self._parameters if due else ())):
            return
        if due:
            self._fit_budget()
            self.policy.trust(step, len(self._slots))
            self._taken = {
                s: slot for s, slot in self._taken.items() if s in self.policy.snapshots and s != step
            }
            if self._slots:
                self._taken[step] = next(slot for slot in self._slots if slot not in self._taken.values())
                self._taken[step].take()
        if not self._sized_with_state and any(o.state for o in self.supervisor.meter.optimizers):
            # The optimizer's state exists only after the first update. Claim its memory now, not later.
            self._sized_with_state = True
            if self._slots and self._slots[0].bytes_needed() * len(self._slots) <= self._budget:
                for slot in self._slots:
                    slot.reserve()

    def restore(self, step: int) -> None:
        shards.reshard(self.supervisor.trainer.lightning_module)
        if step in self._taken:
            self._taken[step].restore()
        else:
            self.supervisor.checkpoints.restore_latest()

    def bytes_held(self) -> int:
        return sum(slot.bytes_held() for slot in self._slots)

    def _fit_budget(self) -> None:
        needed = self._slots[0].bytes_needed()
        room, needed = min(shards.gather((int(self._budget // max(needed, 1)), needed)))
        if room >= len(self._slots):
            return
        self._slots, self._taken, self.policy.snapshots = self._slots[:room], {}, []
        outcome = "Only one is kept." if room else "A rollback will load the last checkpoint instead."
        self.supervisor.recorder.notice(
            f"A snapshot takes {needed / 1e9:.3g} GB, and {_SLOTS} do not fit in snapshot_budget_gb "
            f"({self._budget / 1e9:.3g}). {outcome}"
        )

    def state_dict(self) -> dict[str, Any]:
        return self.policy.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.policy.load_state_dict(state_dict)
