"""Applies and removes remedies, and keeps the record of each that goes into checkpoints and the summary."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from guardtrain.core.guard import Run
from guardtrain.remedies.catalogue import from_spec
from guardtrain.remedies.remedy import Remedy
from guardtrain.remedies.wording import Wording


@dataclass
class Entry:
    """The record of one remedy. Its fields are part of the checkpoint format."""

    spec: str
    step: int | None = None
    """The step at which it was found. None if the user asked for it in `start_with`."""
    on_probation_until: int = 0
    """Before this step, it is undone if its fault comes back."""
    level: float | None = None
    """For a rate that was lowered as a precaution, before the loss got worse: the loss that the run must get
    back to during probation. None once it has, and for all other remedies."""
    replaced: str | None = None
    """The `spec` of the remedy whose place it took."""
    permanent: str = ""
    """The advice on how to make it permanent."""


class ActiveRemedies:
    """The remedies that are in force."""

    def __init__(self, run: Run, wording: Wording) -> None:
        self._run, self._wording = run, wording
        self._items: list[tuple[Entry, Remedy]] = []
        self._undo: list[tuple[Remedy, ExitStack]] = []

    def items(self) -> list[tuple[Entry, Remedy]]:
        return list(self._items)

    @property
    def applied(self) -> list[Remedy]:
        """The remedies that act on the model right now. Inside `trying`, these differ from `items`."""
        return [remedy for remedy, _ in self._undo]

    def set(self, entries: Sequence[Entry]) -> None:
        """Put exactly these remedies in force, and list them in the summary."""
        known = {id(entry): remedy for entry, remedy in self._items}
        remedies = [known.get(id(entry)) or from_spec(entry.spec, entry.step) for entry in entries]
        self._apply(remedies)
        self._items = list(zip(entries, remedies, strict=True))
        for entry, remedy in self._items:
            entry.permanent = self._wording.permanent(remedy, remedies)
        self._run.recorder.remedies = [
            {"name": remedy.spec, "step": entry.step, "remedy": remedy.change, "permanent": entry.permanent}
            for entry, remedy in self._items
        ]

    @contextmanager
    def trying(self, remedies: Sequence[Remedy]) -> Iterator[None]:
        """Apply these in place of the present ones for a while, with no record."""
        before = self.applied
        try:
            self._apply(remedies)
            yield
        finally:
            self._apply(before)

    def _apply(self, remedies: Sequence[Remedy]) -> None:
        """Make `remedies` the applied ones.

        Remedies for modules are all removed and applied again, because two may wrap the same `forward` and
        must come off in order. Remedies for updates stay in place, because `optimizer.step` may have begun.
        """
        staying = {id(remedy) for remedy in remedies if not remedy.experiment} & set(map(id, self.applied))
        for remedy, undo in reversed(self._undo):
            if id(remedy) not in staying:
                undo.close()
        self._undo = [(remedy, undo) for remedy, undo in self._undo if id(remedy) in staying]
        for remedy in (remedy for remedy in remedies if id(remedy) not in staying):
            with ExitStack() as undo:
                remedy.apply(self._run, undo)
                self._undo.append((remedy, undo.pop_all()))

    def close(self) -> None:
        remedies = self.applied
        self._apply([])
        for remedy in remedies:
            remedy.keep_after_run(self._run)
