"""The states that a run can go back to: two snapshots in host memory, or else its last checkpoint."""

import math
from collections.abc import Callable

from torch import nn

from guardtrain.engine.loop import Loop
from guardtrain.engine.policy import Policy
from guardtrain.engine.snapshot import Snapshot
from guardtrain.engine.state import TrainingState
from guardtrain.hardware import spare_host_bytes
from guardtrain.numerics import shards

_SLOTS = 2


class SavedStates:
    """Holds the copies. The policy knows their steps, and says when one is due and which to go back to."""

    def __init__(self, policy: Policy, budget_gb: float | None) -> None:
        self.policy, self._budget_gb = policy, budget_gb
        self.spare_bytes = math.inf
        """A cap on the default budget, from a trainer that knows what the rest of its run will need."""
        self.release()

    def attach(self, loop: Loop, state: TrainingState, notice: Callable[[str], None]) -> None:
        self._run: tuple[Loop, TrainingState, Callable[[str], None]] | None = loop, state, notice
        self._slots = [Snapshot(state) for _ in range(_SLOTS)]
        share = min(spare_host_bytes() / 2 / loop.ranks_on_node, self.spare_bytes)
        self._budget = share if self._budget_gb is None else self._budget_gb * 1e9

    def release(self) -> None:
        self._run, self._slots, self.policy.snapshots = None, [], []
        self.taken: dict[int, Snapshot] = {}
        self._generation: int | None = None
        self._sized_with_state = False

    def is_due(self, step: int) -> bool:
        assert self._run is not None
        is_outdated = self._generation != self._run[1].generation
        return bool(self._slots) and (is_outdated or self.policy.snapshot_is_due(step))

    def keep(self, step: int) -> None:
        """Take a snapshot if one is due. The state must have just measured healthy."""
        assert self._run is not None
        state = self._run[1]
        if self.is_due(step):
            if any(map(nn.parameter.is_lazy, state.model.parameters.values())):
                return
            if self._generation != state.generation:  # the older ones lack a part of today's state
                self._generation, self.policy.snapshots = state.generation, []
            self._fit_budget()
            self.policy.trust(step, len(self._slots))
            self.taken = {
                s: slot for s, slot in self.taken.items() if s in self.policy.snapshots and s != step
            }
            if self._slots:
                self.taken[step] = next(slot for slot in self._slots if slot not in self.taken.values())
                self.taken[step].take()
        if self._slots and not self._sized_with_state and any(state.optimizer_state()):
            # The optimizer's state exists only after the first update. Claim its memory now, not later.
            self._sized_with_state = True
            if self._slots[0].bytes_needed() * len(self._slots) <= self._budget:
                for slot in self._slots:
                    slot.reserve()

    def restore(self, step: int) -> None:
        assert self._run is not None
        loop = self._run[0]
        shards.reshard(loop.model)
        if step in self.taken:
            self.taken[step].restore()
        else:
            loop.checkpoints.restore_latest()

    def bytes_held(self) -> int:
        return sum(slot.bytes_held() for slot in self._slots)

    def _fit_budget(self) -> None:
        assert self._run is not None
        needed = self._slots[0].bytes_needed()
        room, needed = min(shards.gather((int(self._budget // max(needed, 1)), needed)))
        if room >= len(self._slots):
            return
        self._slots, self.taken, self.policy.snapshots = self._slots[:room], {}, []
        loop, _, notice = self._run
        fallback = "will load the last checkpoint instead" if loop.loads_checkpoints else "will become a halt"
        notice(
            f"A snapshot takes {needed / 1e9:.3g} GB, and {_SLOTS} do not fit in snapshot_budget_gb "
            f"({self._budget / 1e9:.3g}). {'Only one is kept.' if room else f'A rollback {fallback}.'}"
        )
