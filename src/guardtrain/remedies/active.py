"""Applies and removes remedies, and keeps the record of each that goes into checkpoints and the summary."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from guardtrain.core.guard import Run
from guardtrain.errors import InputError
from guardtrain.records.event import Event, Kind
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

    def __init__(self, run: Run, wording: Wording, entries: list[Entry]) -> None:
        """`entries` outlasts the run, for its checkpoints. It is kept up to date in place."""
        self._run, self._wording, self._entries, self._model = run, wording, entries, run.model
        self._items: list[tuple[Entry, Remedy]] = []
        self._undo: list[tuple[Remedy, ExitStack]] = []

    def items(self) -> list[tuple[Entry, Remedy]]:
        return list(self._items)

    @property
    def applied(self) -> list[Remedy]:
        """The remedies that act on the model right now. Inside `trying`, these differ from `items`."""
        return [remedy for remedy, _ in self._undo]

    def start(self, start_with: Sequence[str]) -> None:
        """Apply the remedies of a checkpoint, and those that the user has asked for."""
        found = [e for e in self._entries if e.step is not None and not self._wording.is_adopted(e.permanent)]
        asked = [
            Entry(spec)
            for spec in dict.fromkeys(start_with)
            if not any(e.spec == spec or from_spec(e.spec).replaces(from_spec(spec)) for e in found)
        ]
        self._set([])
        self._add_those_that_apply([*asked, *found], is_start=True)

    def follow_model(self) -> None:
        """If the model has changed, modules may have been replaced, so wrap the present ones."""
        if self._model is self._run.model:
            return
        self._model = self._run.model
        of_modules = [entry for entry, remedy in self._items if remedy.experiment]
        self._set([entry for entry, remedy in self._items if not remedy.experiment])
        self._add_those_that_apply(of_modules, is_start=False)

    def _add_those_that_apply(self, entries: Sequence[Entry], is_start: bool) -> None:
        """A remedy whose target is gone is dropped with a notice. One in `start_with` is an error at the start."""
        for entry in entries:
            try:
                self._set([*self._entries, entry])
            except InputError as error:
                if is_start and entry.step is None:
                    raise InputError(f"Remedies cannot start with {entry.spec}: {error}") from None
                self._set(self._entries)
                self._run.notice(f"The remedy {entry.spec} is no longer applied: {error}")

    def add(self, entry: Entry) -> None:
        """Put a remedy in force, in the place of any that it replaces."""
        remedy = from_spec(entry.spec)
        replaced = [old for old, other in self._items if remedy.replaces(other)]
        entry.replaced = replaced[0].spec if replaced else None
        self._set([*(old for old in self._entries if old not in replaced), entry])

    def withdraw(self, entry: Entry, kind: Kind, reason: str) -> None:
        """Undo a remedy that has not helped, with an event of that `kind`."""
        change = from_spec(entry.spec).change
        self._set([other for other in self._entries if other is not entry])
        message = f"A remedy did not help, and is undone (it was: {change}). {reason}"
        self._run.report(Event(step=self._run.step(), kind=kind, message=message, details={"undone": change}))

    def _set(self, entries: Sequence[Entry]) -> None:
        """Put exactly these remedies in force, and list them in the summary."""
        known = {id(entry): remedy for entry, remedy in self._items}
        remedies = [known.get(id(entry)) or from_spec(entry.spec, entry.step) for entry in entries]
        self._apply(remedies)
        self._items = list(zip(entries, remedies, strict=True))
        self._entries[:] = entries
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
