"""The remedies that are in force, with what is known of each."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from guardtrain.engine.watcher import Context
from guardtrain.guards.remedies.catalogue import from_spec
from guardtrain.guards.remedies.remedy import Remedy
from guardtrain.guards.remedies.wording import Wording


@dataclass
class Entry:
    """What a checkpoint keeps of a remedy."""

    spec: str
    step: int | None = None
    """When it was found. None if the user asked for it."""
    on_probation_until: int = 0
    level: float | None = None
    """For one that was applied before any harm showed: the loss that the run must get back to. None once it has."""
    replaced: str | None = None
    """The `spec` of the one whose place it took."""
    permanent: str = ""


class Chart:
    def __init__(self, run: Context, wording: Wording) -> None:
        self._run, self._wording = run, wording
        self._items: list[tuple[Entry, Remedy]] = []
        self._undo: list[tuple[Remedy, ExitStack]] = []

    def items(self) -> list[tuple[Entry, Remedy]]:
        return list(self._items)

    @property
    def applied(self) -> list[Remedy]:
        """Those of the entries, or others while they are tried."""
        return [remedy for remedy, _ in self._undo]

    def set(self, entries: Sequence[Entry]) -> None:
        known = {id(entry): remedy for entry, remedy in self._items}
        remedies = [known.get(id(entry)) or from_spec(entry.spec, entry.step) for entry in entries]
        self._apply(remedies)
        self._items = list(zip(entries, remedies, strict=True))
        for entry, remedy in self._items:
            entry.permanent = self._wording.permanent(remedy, remedies)
        self._run.health.remedies = [
            {"name": remedy.spec, "step": entry.step, "remedy": remedy.change, "permanent": entry.permanent}
            for entry, remedy in self._items
        ]

    @contextmanager
    def instead(self, remedies: Sequence[Remedy]) -> Iterator[None]:
        before = self.applied
        try:
            self._apply(remedies)
            yield
        finally:
            self._apply(before)

    def _apply(self, remedies: Sequence[Remedy]) -> None:
        """Those for modules all come off and go on again, since two may stand in front of the same method.

        Those for updates stay on, since the optimizer's step may have begun.
        """
        staying = {id(remedy) for remedy in remedies if not remedy.proof} & set(map(id, self.applied))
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
            remedy.leave_on(self._run)
