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
    """The loss that a run which went back for it has to get below. None once it has."""
    permanent: str = ""


class Chart:
    def __init__(self, run: Context, wording: Wording) -> None:
        self._run, self._wording = run, wording
        self._applied = ExitStack()
        self.entries: list[Entry] = []
        self._of_entries: list[Remedy] = []
        self.applied: list[Remedy] = []
        """Those of the entries, or others while they are tried."""

    def items(self) -> list[tuple[Entry, Remedy]]:
        return list(zip(self.entries, self._of_entries, strict=True))

    def set(self, entries: Sequence[Entry]) -> None:
        remedies = [from_spec(entry.spec, entry.step) for entry in entries]
        self._apply(remedies)
        self.entries, self._of_entries = list(entries), remedies
        for entry, remedy in self.items():
            entry.permanent = self._wording.permanent(remedy, remedies)
        self._run.health.remedies = [
            {"name": remedy.spec, "step": entry.step, "remedy": remedy.change, "permanent": entry.permanent}
            for entry, remedy in self.items()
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
        """All come off and go on again, since two may stand in front of the same method."""
        self._applied.close()
        self.applied = []
        for remedy in remedies:
            remedy.apply(self._run, self._applied)
        self.applied = list(remedies)

    def close(self) -> None:
        """A module stays cured when the run is over, or its evaluation would meet the fault again."""
        self._applied.close()
        for remedy in self._of_entries:
            if remedy.proof:
                remedy.apply(self._run, ExitStack())
