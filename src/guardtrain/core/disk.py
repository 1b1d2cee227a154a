"""Snapshots on disk, which reach further back than the two in memory and take none of it.

A thread writes them from a copy in memory while training goes on, and they are read through a memory map. A tensor
that several ranks hold is written by one of them, if they see the same folder. The files outlast a kill, so that a
resumed run can go back as far as the run that was killed.
"""

import os
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch

from guardtrain.core.copies import Contents, Snapshot
from guardtrain.core.state import State
from guardtrain.files import atomic, write_text
from guardtrain.numerics import shards
from guardtrain.numerics.norms import checksums
from guardtrain.shield import Shield

_WRITING = "Writing a snapshot to disk"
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
    """All ranks call its methods together."""

    plan: DiskPlan
    state: State
    folder: Path
    shield: Shield
    steps: list[int] = field(default_factory=list)
    _writing: Future[bool] | None = None
    """That of the last of the `steps`."""

    def open(self, step: int) -> None:
        """Take over what this run had written before it was stopped at `step`, and delete the rest."""
        # A script may end its process group before we close.
        self._rank, self._ranks = shards.rank(), shards.world_size()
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
        self._has_failed, self._neighbours = False, self._ranks_in_folder()

    def _ranks_in_folder(self) -> list[int]:
        """Those whose files this rank sees. Machines may each have a folder of this name."""
        if self._ranks == 1:
            return [0]
        marks = [self.folder / f"{self.plan.key}.{rank}.here" for rank in range(self._ranks)]
        with self.shield(_WRITING):
            write_text(marks[self._rank], "")
        shards.gather(None)
        seen = shards.gather([rank for rank, mark in enumerate(marks) if os.path.exists(mark)])
        with suppress(OSError):
            marks[self._rank].unlink()
        mine = seen[self._rank]
        return mine if self._rank in mine and all(seen[rank] == mine for rank in mine) else [self._rank]

    def is_due(self, step: int) -> bool:
        if self._generation != self.state.generation:
            return True
        is_first = not self.steps and not self._has_failed
        return step not in self.steps and (step % self.plan.every_n_steps == 0 or is_first)

    def keep(self, step: int, copy: Snapshot | None) -> None:
        """Begin to write the state, which must have just measured healthy. Without a `copy`, wait for the end too."""
        self.settle()
        if self._generation != self.state.generation:  # the older ones lack a part of today's state
            self._generation = self.state.generation
            self._keep_only([])
        writers, exported = self._writers(), None
        with self.shield(_WRITING):
            exported = (copy or Snapshot(self.state)).export()
        if self.state.device.type != "cpu":
            torch.accelerator.synchronize(self.state.device)  # the copy may only be queued
        thread = ThreadPoolExecutor(1)
        self._writing = thread.submit(self._write, step, exported, writers)
        thread.shutdown(wait=False)
        self._marks = self.plan.held, self.plan.held_for_resume
        self.steps.append(step)
        if copy:
            copy.readers = [self._writing]
        else:
            self.settle()

    def _writers(self) -> dict[int, int]:
        """By its place, the other rank that writes each of this rank's tensors. Replicas share the work."""
        if self._ranks == 1:
            return {}
        sums, writers = shards.gather(checksums(Contents.of(self.state).tensors)), {}
        for place, mine in enumerate(sums[self._rank]):
            holders = [rank for rank in self._neighbours if mine and sums[rank][place : place + 1] == [mine]]
            if holders and (writer := holders[place % len(holders)]) != self._rank:
                writers[place] = writer
        return writers

    def _write(self, step: int, exported: dict[str, Any] | None, writers: dict[int, int]) -> bool:
        if exported is None:
            return False
        exported["tensors"] = [writers.get(place, tensor) for place, tensor in enumerate(exported["tensors"])]
        with atomic(self._path(step)) as scratch:
            torch.save(exported, scratch)
        return True

    def _wait(self) -> bool:
        """Whether this rank's file is whole."""
        writing, self._writing = self._writing, None
        with self.shield(_WRITING):
            return writing is not None and writing.result()
        return False

    def settle(self) -> None:
        """Wait until all ranks have written the last snapshot, and delete those that it replaces."""
        if not self._writing:
            return
        written, for_resume = zip(*shards.gather((self._wait(), self._marks[1])), strict=True)
        self._has_failed = not all(written)
        steps = self.steps[:-1] if self._has_failed else self.steps
        kept = [*_before(steps, self._marks[0]), *_before(steps, *for_resume)]
        self._keep_only([*kept, *steps[-_NEWEST:]])

    def readable(self) -> list[int]:
        """The steps whose files all ranks can load. The others are deleted."""
        self.settle()
        mine = set()
        for step in self.steps:
            with self.shield("Reading a snapshot from disk"):
                self.load(step)
                mine.add(step)
        self._keep_only(list(set.intersection(*shards.gather(mine))))
        return self.steps

    def load(self, step: int) -> Snapshot:
        @cache
        def file_of(rank: int) -> dict[str, Any]:
            return torch.load(self._path(step, rank), "cpu", weights_only=True, mmap=True)

        mine = file_of(self._rank)
        tensors = [
            file_of(t)["tensors"][i] if isinstance(t, int) else t for i, t in enumerate(mine["tensors"])
        ]
        return Snapshot(self.state).adopt(mine | {"tensors": tensors})

    def forget_after(self, step: int) -> None:
        self.settle()
        self._keep_only([kept for kept in self.steps if kept <= step])

    def close(self, is_over: bool) -> None:
        """It does not talk to other ranks. The files stay unless the run `is_over`, for a resume."""
        self._wait()
        if is_over and not self.plan.outlasts_run:
            self._keep_only([])
            with suppress(OSError):  # the last rank to get here finds it empty
                self.folder.rmdir()

    def _keep_only(self, steps: list[int]) -> None:
        with self.shield("Deleting a snapshot from disk"):
            for step in set(self.steps) - set(steps):
                self._path(step).unlink(missing_ok=True)
        self.steps = sorted(set(steps))

    def _path(self, step: int, rank: int | None = None) -> Path:
        return (
            self.folder
            / f"{step}.{self.plan.key}.rank-{self._rank if rank is None else rank}-of-{self._ranks}.pt"
        )


def _before(steps: list[int], *marks: int | None) -> list[int]:
    """The newest step up to the earliest mark, or else the oldest. None if there is no mark."""
    known = [mark for mark in marks if mark is not None]
    return [step for step in steps if step <= min(known)][-1:] or steps[:1] if known else []
