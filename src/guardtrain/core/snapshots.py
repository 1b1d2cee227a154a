"""The one owner of saved states: two copies in memory, any on disk, and the loop's last checkpoint.

Each is known by the step that it was taken before. All ranks call these methods together.
"""

from concurrent.futures import wait
from dataclasses import dataclass

from torch import Tensor

from guardtrain.core.averages import Key, OutOfReach, averages_in
from guardtrain.core.copies import Contents, Frozen, Snapshot, host_bytes
from guardtrain.core.disk import Disk, DiskPlan
from guardtrain.core.loop import Loop
from guardtrain.core.recorder import Recorder
from guardtrain.core.state import State
from guardtrain.errors import cause_of
from guardtrain.hardware import spare_host_bytes
from guardtrain.numerics import shards

_SLOTS = 2


@dataclass(frozen=True)
class SnapshotPlan:
    every_n_steps: int
    budget_gb: float | None
    spare_bytes: float
    """A cap on the default budget, from a trainer that knows what the rest of its run will need."""


class Snapshots:
    def __init__(self, plan: SnapshotPlan, loop: Loop, state: State, recorder: Recorder) -> None:
        self._plan, self._loop, self._state, self._recorder = plan, loop, state, recorder
        self._slots = [Snapshot(state) for _ in range(_SLOTS)]
        self._taken: dict[int, Snapshot] = {}
        self._frozen = Frozen(state)
        self.disk_plan: DiskPlan | None = None
        """A guard that wants snapshots on disk sets this as it is attached."""
        self._disk: Disk | None = None
        self._generation, self._next, self._is_reserved = state.generation, 0, False
        self.held: int | None = None
        """Trouble may have begun after this step, so one of the copies stays from before it."""
        self._start_of_step: Snapshot | None = None
        self._has_start = self._has_moved = False
        self._restored: set[Key] = set()
        """The averages that the last rollback has put back."""
        self.out_of_reach = OutOfReach(state, recorder, self._own_tensors)

    def open(self) -> None:
        plan, recorder = self._plan, self._recorder
        share = min(spare_host_bytes() / 2 / shards.ranks_on_node(), plan.spare_bytes)
        self._budget = share if plan.budget_gb is None else plan.budget_gb * 1e9
        self._generation = self._state.generation
        if self.disk_plan:
            self._disk = Disk(self.disk_plan, self._state, recorder.folder.snapshots, recorder.shield)
            self._disk.open(self._loop.step())

    def release(self, is_over: bool) -> None:
        """It does not talk to other ranks. The files stay unless the run `is_over`, for a resume."""
        self.out_of_reach.look(None)
        if self._disk:
            self._disk.close(is_over)
        self._slots, self._taken, self._disk, self._start_of_step = [], {}, None, None
        self._frozen = Frozen(self._state)

    def _own_tensors(self) -> list[Tensor]:
        averages = averages_in(self._loop.callbacks(), self._state)
        slots = filter(None, [*self._slots, self._start_of_step])
        return [
            *(averages[key] for key in self._restored & averages.keys()),
            *(tensor for slot in slots for tensor in slot.tensors),
        ]

    def after_step(self, step: int) -> None:
        for snapshot in self._taken.values():
            snapshot.after_step()
        self.out_of_reach.look(step)

    def finish_writing(self) -> None:
        """Before a checkpoint, so that a run that resumes from it finds the same files."""
        if self._disk:
            self._disk.settle()

    def bytes_held(self) -> int:
        tensors = {id(tensor): tensor for slot in self._slots for tensor in slot.tensors}
        return sum(host_bytes(tensor, tensor.is_pinned()) for tensor in tensors.values())

    # Saving

    def is_due(self, step: int) -> bool:
        return self._is_due_in_memory(step) or bool(self._disk and self._disk.is_due(step))

    def _is_due_in_memory(self, step: int) -> bool:
        is_outdated = self._generation != self._state.generation
        return bool(self._slots) and (is_outdated or step >= self._next or step in self._taken)

    def keep(self, step: int) -> None:
        """Save the state wherever that is due. It must have just measured sound."""
        if self._has_moved:
            return
        disk = self._disk if self._disk and self._disk.is_due(step) else None
        if self._is_due_in_memory(step) or (disk and self._slots):
            self._copy(step)
        if disk:
            disk.keep(step, self._taken.get(step))

    def _copy(self, step: int) -> None:
        if self._generation != self._state.generation:  # the older ones lack a part of today's state
            self._generation, self._taken = self._state.generation, {}
        contents, frozen = Contents.of(self._state), self._frozen.find()
        self._fit_budget(*self._room(contents, frozen))
        self._next = step + self._plan.every_n_steps
        if not self._slots:
            return
        self._taken[step] = slot = self._free_slot(step)
        slot.take(self._sharing(contents, frozen))

    def _free_slot(self, step: int) -> Snapshot:
        others = sorted(self._taken.keys() - {step})
        held = [kept for kept in others if self.held is not None and kept <= self.held]
        staying = (held or others)[-1:] if len(self._slots) > 1 else []
        self._taken = {kept: self._taken[kept] for kept in staying}
        return next(slot for slot in self._slots if slot not in self._taken.values())

    def reserve(self) -> None:
        """The optimizer's state exists only after the first update. Claim its memory then, and not hours later."""
        if not self._is_reserved and self._state.parts("optimizer"):
            self._is_reserved = True
            contents, frozen = Contents.of(self._state), self._frozen.find()
            if self._room(contents, frozen)[0] >= len(self._slots):
                for slot in self._slots:
                    slot.reserve(self._sharing(contents, frozen))

    def _sharing(self, contents: Contents, frozen: dict[int, Tensor]) -> Contents:
        """This copies the frozen weights, so call it only once they are known to fit."""
        shared = {place: self._frozen.copy_of(each) for place, each in frozen.items()}
        return Contents(contents.tensors, contents.optimizers, contents.averages, shared)

    def _room(self, contents: Contents, frozen: dict[int, Tensor]) -> tuple[float, int]:
        """How many snapshots fit in the budget, and the bytes of the first."""
        once = sum(host_bytes(shards.local(weight), is_pinned=False) for weight in frozen.values())
        each = contents.host_bytes(without=frozen)
        return min(max(self._budget - once, 0) / max(each, 1), _SLOTS), once + each

    def _fit_budget(self, room: float, needed: int) -> None:
        room, needed = min(shards.gather((room, needed)))
        if room >= len(self._slots):
            return
        self._slots, self._taken = self._slots[: int(room)], {}
        fallback = "will load the last checkpoint instead" if self._has_checkpoints else "will become a halt"
        self._recorder.notice(
            f"A snapshot takes {needed / 1e9:.3g} GB, and {_SLOTS} do not fit in snapshot_budget_gb "
            f"({self._budget / 1e9:.3g}). {'Only one is kept.' if self._slots else f'A rollback {fallback}.'}"
        )

    # Going back

    @property
    def _has_checkpoints(self) -> bool:
        """Only its own framework can load a checkpoint of master weights or of flat shards, along with its counters."""
        return self._loop.loads_checkpoints and self._state.is_whole and not self._state.stacks

    def steps(self, up_to: int | None = None, far: bool = False) -> list[int]:
        """The steps that can be restored, oldest first, from the first place that has any `up_to` that step.

        Memory comes before the checkpoint. To go `far`, the disk comes first: trouble starts before it shows, and
        the files are the same in a resumed run.
        """

        def early(steps: list[int]) -> list[int]:
            return [step for step in sorted(steps) if up_to is None or step <= up_to]

        found = early(self._disk.readable() if self._disk and far else []) or early(list(self._taken))
        if found:
            return found
        checkpoint = self._loop.checkpoints.latest_step() if self._has_checkpoints else None
        return early([] if checkpoint is None else [checkpoint])

    def get(self, step: int) -> Snapshot | None:
        """None for a checkpoint."""
        wait([reader for slot in self._slots for reader in slot.readers])  # it may be swapped in
        self._forget_fetched()
        if step in self._taken:
            return self._taken[step]
        return self._disk.load(step) if self._disk and step in self._disk.steps else None

    def restore(self, step: int) -> str | None:
        """Go back, and give up all that is newer. Returns what went wrong on any rank, as with a damaged file."""
        shards.reshard(self._loop.model)
        problem, self._restored = None, set()
        try:
            if snapshot := self.get(step):
                self._restored = snapshot.restore()
            else:
                self._loop.checkpoints.restore_latest()
        except Exception as error:
            problem = cause_of(error)
        self.forget_after(step)
        # The older one stays until this one has held.
        self._next = self._loop.step() + self._plan.every_n_steps
        return next(filter(None, shards.gather(problem)), None)

    def forget_after(self, step: int) -> None:
        self._taken = {kept: slot for kept, slot in self._taken.items() if kept <= step}
        if self._disk:
            self._disk.forget_after(step)

    def start_over(self, step: int) -> None:
        """A remedy has gone back to `step`, perhaps to a file. The next rollback must find that state in memory."""
        self.held, self._next = None, 0
        self.keep(step)

    # Undoing one step. Its passes have changed only buffers, unless the optimizer moves the weights between two
    # evaluations, as SAM does. Once an optimizer has been seen to evaluate twice, each step's start is copied.

    def begin_step(self, step: int) -> None:
        self._has_moved, self._has_start = False, self._start_of_step is not None
        self._forget_fetched()
        if self._start_of_step:
            self._start_of_step.take(Contents.of(self._state))
        # The slot's older copy is given up before this step is known to be sound, so a newer one must stay.
        is_next = step == self._next and step not in self._taken and self.held is None
        if is_next and len(self._slots) > 1 and self._state.device.type == "cuda":
            self._free_slot(step).fetch(Contents.of(self._state))

    def _forget_fetched(self) -> None:
        """Call it whenever the state is about to change in ways that tensors do not count."""
        for slot in self._slots:
            slot.fetched = {}

    def weights_may_have_moved(self) -> None:
        self._has_moved, self._start_of_step = True, self._start_of_step or Snapshot(self._state)

    def can_undo(self, step: int) -> bool:
        return not self._has_moved or self._has_start or step in self._taken

    def undo(self, step: int) -> None:
        self._forget_fetched()
        self._state.buffers.restore()
        start = self._start_of_step if self._has_start else self._taken.get(step)
        if self._has_moved and start:
            shards.reshard(self._loop.model)
            start.restore()
