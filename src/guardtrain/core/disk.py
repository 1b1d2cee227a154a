"""Snapshots on disk, which reach further back than the two in memory and take none of it.

They are written from the live tensors and read through a memory map. They outlast a kill, so that a resumed run
can go back as far as the run that was killed.
"""

import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

from guardtrain.core.copies import Snapshot
from guardtrain.core.state import State
from guardtrain.files import atomic
from guardtrain.numerics import shards
from guardtrain.shield import Shield

_NEWEST = 2
"""So many are kept, so that one is always at least `every_n_steps` old."""


@dataclass
class DiskPlan:
    """What the guard that wants snapshots on disk owns."""

    every_n_steps: int
    key: str = ""
    """Names the files of one run and its resumptions, since other runs may have used the folder."""
    held: int | None = None
    """Trouble may have begun at this step, so a snapshot from before it is kept too."""
    held_for_resume: int | None = None
    """The same for a run that resumes from the last checkpoint. One rank alone may know of it."""
    outlasts_run: bool = False


@dataclass
class Disk:
    """All ranks call its methods together, and each keeps its own shards."""

    plan: DiskPlan
    state: State
    folder: Path
    shield: Shield
    steps: list[int] = field(default_factory=list)

    def open(self, step: int) -> None:
        """Take over what this run had written before it was stopped at `step`, and delete the rest."""
        # A script may end its process group before we close.
        self._rank = f"rank-{shards.rank()}-of-{shards.world_size()}"
        self.plan.key = shards.gather(self.plan.key or uuid.uuid4().hex[:12])[0]
        mine = set()
        with self.shield("Reading the snapshots on disk"):
            for path in list(self.folder.glob("*.rank-*-of-*.pt*")):
                number = path.name.partition(".")[0]
                is_ours = f".{self.plan.key}." in path.name and path.name.endswith(
                    f"-{shards.world_size()}.pt"
                )
                if not (is_ours and number.isdecimal() and int(number) < step):
                    path.unlink(missing_ok=True)
                elif path == self._path(int(number)):
                    mine.add(int(number))
        self.steps = sorted(set.intersection(*shards.gather(mine)))
        self._generation = self.state.generation
        self._has_failed = False

    def is_due(self, step: int) -> bool:
        if self._generation != self.state.generation:
            return True
        is_first = not self.steps and not self._has_failed
        return step not in self.steps and (step % self.plan.every_n_steps == 0 or is_first)

    def keep(self, step: int) -> None:
        """Write the state if that is due. It must have just measured healthy."""
        if self._generation != self.state.generation:  # the older ones lack a part of today's state
            self._generation = self.state.generation
            self._keep_only([])
        if not self.is_due(step):
            return
        is_written = False
        with self.shield("Writing a snapshot to disk"):
            with atomic(self._path(step)) as scratch:
                torch.save(Snapshot(self.state).export(), scratch)
            is_written = True
        written, for_resume = zip(*shards.gather((is_written, self.plan.held_for_resume)), strict=True)
        self._has_failed = not all(written)
        self.steps.append(step)
        steps = self.steps[:-1] if self._has_failed else self.steps
        kept = [*_before(steps, self.plan.held), *_before(steps, *for_resume)]
        self._keep_only([*kept, *steps[-_NEWEST:]])

    def readable(self) -> list[int]:
        """The steps whose files all ranks can load. The others are deleted."""
        mine = set()
        for step in self.steps:
            with self.shield("Reading a snapshot from disk"):
                self.load(step)
                mine.add(step)
        self._keep_only(list(set.intersection(*shards.gather(mine))))
        return self.steps

    def load(self, step: int) -> Snapshot:
        exported = torch.load(self._path(step), "cpu", weights_only=True, mmap=True)
        return Snapshot(self.state).adopt(exported)

    def forget_after(self, step: int) -> None:
        self._keep_only([kept for kept in self.steps if kept <= step])

    def close(self) -> None:
        """Call this when the run has come to its end. It does not talk to other ranks."""
        if not self.plan.outlasts_run:
            self._keep_only([])
            with suppress(OSError):  # the last rank to get here finds it empty
                self.folder.rmdir()

    def _keep_only(self, steps: list[int]) -> None:
        with self.shield("Deleting a snapshot from disk"):
            for step in set(self.steps) - set(steps):
                self._path(step).unlink(missing_ok=True)
        self.steps = sorted(set(steps))

    def _path(self, step: int) -> Path:
        return self.folder / f"{step}.{self.plan.key}.{self._rank}.pt"


def _before(steps: list[int], *marks: int | None) -> list[int]:
    """The newest step up to the earliest mark, or else the oldest. None if there is no mark."""
    known = [mark for mark in marks if mark is not None]
    return [step for step in steps if step <= min(known)][-1:] or steps[:1] if known else []
