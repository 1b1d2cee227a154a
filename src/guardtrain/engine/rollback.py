"""Putting state back: undoing a failed step, and going back to a snapshot, in memory or on disk, or a checkpoint."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import nn

from guardtrain.engine.archive import Archive, ArchivePlan
from guardtrain.engine.findings import Outcome
from guardtrain.engine.loop import Loop
from guardtrain.engine.passes import Passes
from guardtrain.engine.policy import Policy
from guardtrain.engine.snapshot import Contents, Snapshot
from guardtrain.engine.state import TrainingState
from guardtrain.errors import cause_of
from guardtrain.hardware import spare_host_bytes
from guardtrain.numerics import shards
from guardtrain.shield import Shield

_SLOTS = 2


@dataclass
class SavedStates:
    """What the `Recovery` guard owns. The policy says when a snapshot is due, and which to go back to."""

    policy: Policy
    budget_gb: float | None
    spare_bytes: float = math.inf
    """A cap on the default budget, from a trainer that knows what the rest of its run will need."""
    slots: list[Snapshot] = field(default_factory=list)
    taken: dict[int, Snapshot] = field(default_factory=dict)
    archive: Archive | None = None
    """Snapshots on disk, if a guard has asked for them. Only remedies go back to them."""

    @property
    def on_disk(self) -> list[int]:
        return self.archive.steps if self.archive else []


class Rollbacks:
    """All ranks call its methods together."""

    def __init__(
        self,
        saved: SavedStates,
        loop: Loop,
        state: TrainingState,
        passes: Passes,
        notice: Callable[[str], None],
    ) -> None:
        self._saved, self._policy = saved, saved.policy
        self._loop, self._state, self._passes, self._notice = loop, state, passes, notice
        saved.slots = [Snapshot(state) for _ in range(_SLOTS)]
        share = min(spare_host_bytes() / 2 / shards.ranks_on_node(), saved.spare_bytes)
        self._budget = share if saved.budget_gb is None else saved.budget_gb * 1e9
        self._generation: int | None = None
        self._sized_with_state = False
        self._start_of_step: Snapshot | None = None
        self._start_is_kept = self._is_repeat = False

    def release(self) -> None:
        self._saved.slots, self._saved.taken, self._policy.snapshots, self._start_of_step = [], {}, [], None
        self._saved.archive = None

    # Snapshots

    def will_keep(self, step: int) -> bool:
        """Whether a snapshot is due, in memory or on disk."""
        return self._is_due(step) or bool(self._saved.archive and self._saved.archive.is_due(step))

    def keep(self, step: int) -> None:
        """Take a snapshot if one is due. The state must have just measured healthy."""
        saved, state = self._saved, self._state
        if self._is_repeat:
            return
        if saved.archive and (saved.on_disk or not self._is_lazy()):
            saved.archive.keep(step, self._policy.last_well)
        if self._is_due(step):
            if self._is_lazy():
                return
            if self._generation != state.generation:  # the older ones lack a part of today's state
                self._generation, self._policy.snapshots = state.generation, []
            contents = Contents.of(state)
            self._fit_budget(contents.host_bytes)
            self._policy.trust(step, len(saved.slots))
            saved.taken = {
                s: slot for s, slot in saved.taken.items() if s in self._policy.snapshots and s != step
            }
            if saved.slots:
                saved.taken[step] = next(slot for slot in saved.slots if slot not in saved.taken.values())
                saved.taken[step].take(contents)
        if saved.slots and not self._sized_with_state and any(state.optimizer_state()):
            # The optimizer's state exists only after the first update. Claim its memory now, not later.
            self._sized_with_state = True
            contents = Contents.of(state)
            if contents.host_bytes * len(saved.slots) <= self._budget:
                for slot in saved.slots:
                    slot.reserve(contents)

    def _is_lazy(self) -> bool:
        return any(map(nn.parameter.is_lazy, self._state.model.parameters.values()))

    def _is_due(self, step: int) -> bool:
        is_outdated = self._generation != self._state.generation
        return bool(self._saved.slots) and (is_outdated or self._policy.snapshot_is_due(step))

    def _fit_budget(self, needed: int) -> None:
        saved = self._saved
        room, needed = min(shards.gather((int(self._budget // max(needed, 1)), needed)))
        if room >= len(saved.slots):
            return
        saved.slots, saved.taken, self._policy.snapshots = saved.slots[:room], {}, []
        fallback = (
            "will load the last checkpoint instead" if self._loop.loads_checkpoints else "will become a halt"
        )
        self._notice(
            f"A snapshot takes {needed / 1e9:.3g} GB, and {_SLOTS} do not fit in snapshot_budget_gb "
            f"({self._budget / 1e9:.3g}). {'Only one is kept.' if room else f'A rollback {fallback}.'}"
        )

    def state_before(self, sound_step: int | None) -> int | None:
        """The step of the state that a remedy goes back to: the newest up to `sound_step`, or else the oldest.

        Those on disk come first. Trouble starts before it shows, and they are the same in a resumed run.
        """
        in_memory, archive = self._policy.snapshots, self._saved.archive
        if sound_step is None and in_memory:
            return in_memory[-1]
        on_disk = archive.readable() if archive else []
        for steps in (on_disk, in_memory):
            if early := [step for step in steps if sound_step is None or step <= sound_step]:
                return early[-1]
        checkpoint = self._loop.checkpoints.latest_step()
        return min([*on_disk, *in_memory, *([] if checkpoint is None else [checkpoint])], default=None)

    def open_archive(self, plan: ArchivePlan, folder: Path, shield: Shield) -> None:
        self._saved.archive = Archive(plan, self._state, folder, shield)
        self._saved.archive.open(self._loop.step())

    def close_archive(self) -> None:
        if self._saved.archive:
            self._saved.archive.close()

    def go_back(self, step: int, outcome: Outcome) -> Outcome:
        """Go back to `step`, or further if what comes back does not measure healthy."""
        while True:
            if problems := list(filter(None, shards.gather(self._restore(step)))):
                reason = f"The state before step {step} could not be loaded: {problems[0]}."
                return replace(outcome, action="halt", restored_step=None, reason=reason)
            finding = self._passes.check_new_state()
            if finding is None or finding.scope != "state":
                if self._saved.archive:
                    self._saved.archive.forget_after(step)
                if outcome.action == "remedy":  # or the next rollback might find only what has been given up
                    self.keep(step)
                return replace(outcome, restored_step=step)
            self._policy.snapshots = [kept for kept in self._policy.snapshots if kept < step]
            if not self._policy.snapshots:
                reason = "The saved state to go back to is damaged too."
                return replace(outcome, action="halt", restored_step=step, reason=reason)
            step = self._policy.snapshots[-1]

    def _restore(self, step: int) -> str | None:
        """Returns what went wrong, as with a checkpoint that is damaged or of another shape."""
        shards.reshard(self._loop.model)
        try:
            if step in self._saved.taken:
                self._saved.taken[step].restore()
            elif self._saved.archive and step in self._saved.archive.steps:
                self._saved.archive.load(step).restore()
            else:
                self._loop.checkpoints.restore_latest()
        except Exception as error:
            return cause_of(error)
        return None

    # Undoing one step. Its passes have changed only buffers, unless the optimizer moves the weights between two
    # evaluations, as SAM does. Once an optimizer has been seen to evaluate twice, each step's start is copied.

    def begin_step(self, secure_state: Callable[[], object]) -> None:
        """`secure_state` checks the state, and may roll back or halt. Its result is true if the state is healthy."""
        self._is_repeat = self._start_is_kept = False
        if self._start_of_step:
            self._state.buffers.save()
            if self.will_keep(self._loop.step()) and secure_state():
                self.keep(self._loop.step())
            self._start_of_step.take(Contents.of(self._state))
            self._start_is_kept = True

    def step_repeats(self) -> None:
        self._is_repeat, self._start_of_step = True, self._start_of_step or Snapshot(self._state)

    def end_step(self) -> None:
        self._is_repeat = False

    def can_undo(self, step: int) -> bool:
        return not self._is_repeat or self._start_is_kept or step in self._policy.snapshots

    def undo(self, step: int) -> None:
        self._state.buffers.restore()
        start = self._start_of_step if self._start_is_kept else self._saved.taken.get(step)
        if self._is_repeat and start:
            shards.reshard(self._loop.model)
            start.restore()
