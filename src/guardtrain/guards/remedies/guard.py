"""Finds the cure for a failing run by experiment, keeps it on probation, and says what it changed."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from guardtrain.engine.archive import ArchivePlan
from guardtrain.engine.events import build_event
from guardtrain.engine.findings import Cure, Finding, Incident, Outcome
from guardtrain.engine.loop import Purpose
from guardtrain.engine.measurement import Measurement
from guardtrain.engine.watcher import Clinic, Trials
from guardtrain.errors import InputError
from guardtrain.guards.base import Guard, options
from guardtrain.guards.remedies.catalogue import candidates, from_spec, kind_named
from guardtrain.guards.remedies.chart import Chart, Entry
from guardtrain.guards.remedies.instability import Instabilities
from guardtrain.guards.remedies.modules import with_siblings
from guardtrain.guards.remedies.rate import LowerRate
from guardtrain.guards.remedies.remedy import Case, Remedy
from guardtrain.guards.remedies.search import Search
from guardtrain.guards.remedies.wording import Wording
from guardtrain.records.event import Event, Kind


@options
class Remedies(Guard):
    """Changes the run where that is shown to cure it: the rung of the ladder before a halt.

    A module may run uncompiled, without FP8, in fp32 or on its reference. Rows that keep blowing up lose their bad
    updates. An unstable run goes back to before it began to be so, and on with a lower learning rate.
    """

    max_remedies: NonNegativeInt = 8
    """For the whole run, with those that were undone."""
    probation: PositiveInt = 100
    """For this many steps a remedy is undone if its fault comes back. So long, too, a failure counts as a repeat."""
    reach: NonNegativeInt = 100
    """The steps between snapshots on disk, and so the least that a run can go back. With 0 none is written."""
    attention_logit: PositiveFloat = 100.0
    """Attention logits are running away if they grow fast, to above this."""
    exclude: list[str] = Field(default_factory=list)
    """Never try these: `uncompiled`, `no_fp8`, `fp32`, `reference`, `rows` or `rate`."""
    start_with: list[str] = Field(default_factory=list)
    """Remedies that are in force from the first step, by the names that the summary gives them."""

    needs_recovery = True

    def __post_init__(self) -> None:
        for name in self.exclude:
            kind_named(name)
        if sum(isinstance(from_spec(spec), LowerRate) for spec in self.start_with) > 1:
            raise InputError("start_with has several rates. Keep one: it is the whole factor.")
        self.wording = Wording()
        self.forget()

    def forget(self) -> None:
        self._entries: list[Entry] = []
        self._used = 0
        self._failed_at: dict[str, int] = {}
        """When each place last failed."""
        self._hopeless: dict[str, int] = {}
        """When a search for each place last found nothing."""
        self._sound_at: int | None = None
        """How far back the run would go if it proved unstable now."""
        self._signs = Instabilities(self.attention_logit, self.probation)
        self.archive = ArchivePlan(self.reach) if self.reach and LowerRate.name not in self.exclude else None

    @contextmanager
    def attached(self) -> Iterator[None]:
        self._chart, self._tried = Chart(self.run, self.wording), list[Remedy]()
        self._going_back: Entry | None = None
        self._signs.join(self.run)
        try:
            self._take_up()
            yield
        finally:
            self._signs.leave()
            self._chart.close()

    def _take_up(self) -> None:
        """Apply the remedies of a checkpoint, and those that the user has asked for."""
        found = [e for e in self._entries if e.step is not None and not self.wording.is_adopted(e.permanent)]
        asked = [
            Entry(spec)
            for spec in dict.fromkeys(self.start_with)
            if not any(e.spec == spec or from_spec(e.spec).replaces(from_spec(spec)) for e in found)
        ]
        self._set([])
        self._add_those_that_apply([*asked, *found], is_start=True)

    def model_changed(self) -> None:
        of_modules = [entry for entry, remedy in self._chart.items() if remedy.proof]
        self._set([entry for entry in self._entries if entry not in of_modules])
        self._add_those_that_apply(of_modules, is_start=False)

    def _add_those_that_apply(self, entries: Sequence[Entry], is_start: bool) -> None:
        for entry in entries:
            try:
                self._set([*self._entries, entry])
            except InputError as error:
                if is_start and entry.step is None:
                    raise InputError(f"Remedies cannot start with {entry.spec}: {error}") from None
                self._set(self._entries)
                self.run.notice(f"The remedy {entry.spec} is no longer applied: {error}")

    def _set(self, entries: Sequence[Entry]) -> None:
        self._chart.set(entries)
        self._entries = list(entries)

    # Each step

    @contextmanager
    def watching(self, micro_batch: int, purpose: Purpose) -> Iterator[None]:
        with ExitStack() as stack:
            for remedy in self._chart.applied:
                stack.enter_context(remedy.watching())
            if purpose == "training" and micro_batch == 0 and self._may_lower_rate():
                stack.enter_context(self._signs.watching())
            yield

    def signals(self, pl_module: Any) -> Mapping[str, Tensor | float]:
        return {key: value for _, remedy in self._chart.items() for key, value in remedy.signals().items()}

    def review(self, measurement: Measurement, trials: Trials) -> Finding | None:
        self.run.log({key: measurement.signals[key] for key in self.signals(None)})
        self._signs.follow(measurement)
        for entry, remedy in self._chart.items():
            if reason := remedy.failure(measurement):
                self._undo(entry, "blowup", reason)
            elif entry.level is not None:
                self._check_precaution(entry, measurement.step)
        is_prone = self._is_prone()
        if self.archive:
            self.archive.held = self._signs.calm_at
            self._sound_at = self._signs.onset(measurement.step)
            self.archive.outlasts_run = is_prone
        return self._signs.find(measurement, trials, is_prone) if self._may_lower_rate() else None

    def _is_prone(self) -> bool:
        """Whether the rate has been lowered not long ago. Instability takes its time to come back."""
        return any(
            isinstance(remedy, LowerRate) and self.run.step() < entry.on_probation_until + self.probation
            for entry, remedy in self._chart.items()
            if entry.step is not None
        )

    def _may_lower_rate(self) -> bool:
        """If not, instability is left to the guards that only report it."""
        if self._used >= self.max_remedies or LowerRate.name in self.exclude:
            return False
        return LowerRate.after(self._chart.applied, self.run) is not None

    def _check_precaution(self, entry: Entry, step: int) -> None:
        """A run that went back because of its logits alone must at least get to where it was."""
        assert entry.level is not None
        if self._signs.has_reached(entry.level):
            entry.level = None
        elif step >= entry.on_probation_until:
            self._signs.ignore_logits()
            self._undo(entry, "drift", f"The loss is still above the {entry.level:.3g} that it was before.")
            if entry.replaced:
                self._set([*self._entries, Entry(entry.replaced, entry.step)])

    def _undo(self, entry: Entry, kind: Kind, reason: str) -> None:
        change = from_spec(entry.spec).change
        self._set([other for other in self._entries if other is not entry])
        message = f"A remedy did not help, and is undone: {change}. {reason}"
        self.run.report(Event(step=self.run.step(), kind=kind, message=message, details={"undone": change}))

    def rolled_back(self, step: int) -> None:
        for remedy in self._chart.applied:
            remedy.rolled_back()
        self._signs.rolled_back(step, is_for_remedy=self._going_back is not None)
        if self._going_back:  # it has that much to make up for
            self._going_back.on_probation_until += self.run.step() - step
        self._going_back = None

    # An incident

    def treat(self, incident: Incident, halts: bool, clinic: Clinic) -> Incident:
        case, self._tried = self._case(incident, halts, clinic), []
        suspect = [
            entry
            for entry, remedy in self._chart.items()
            if incident.step < entry.on_probation_until and remedy.should_have_prevented(case)
        ]
        if self._used < self.max_remedies:
            incident = (
                self._cure_step(case, suspect, clinic)
                or self._cure_updates(case, suspect, clinic)
                or incident
            )
        if halts and not incident.cure:
            for entry in suspect:
                self._undo(entry, incident.finding.kind, "Its fault has come back.")
        return incident

    def _case(self, incident: Incident, halts: bool, clinic: Clinic) -> Case:
        step = incident.step
        self._failed_at = {place: at for place, at in self._failed_at.items() if at > step - self.probation}
        is_repeat, self._failed_at[_place(incident)] = _place(incident) in self._failed_at, step
        is_unstable = self._signs.explain(incident, halts, self._is_prone(), clinic)
        return Case(incident, halts, is_repeat, is_unstable, tuple(self._chart.applied))

    def _cure_step(self, case: Case, suspect: list[Entry], clinic: Clinic) -> Incident | None:
        """Remedies that can be tried on the step itself. Those that have failed it make way for them."""
        step, place = case.incident.step, _place(case.incident)
        is_known = self._hopeless.get(place, -self.probation) > step - self.probation
        if not clinic.can_replay or (is_known and not case.halts):
            return None
        staying = [
            remedy for entry, remedy in self._chart.items() if entry not in suspect or not remedy.proof
        ]
        search = Search(
            clinic,
            lambda case: candidates(case, self.run, self.exclude),
            lambda remedies: self._chart.instead([*staying, *remedies]),
            self._signs.noise,
            self._tried,
        )
        if (found := search.run(case, most=self.max_remedies - self._used)) is None:
            self._hopeless |= {place: step} if self._tried else {}
            return None
        plan, measurement = found
        for entry in (entry for entry in suspect if from_spec(entry.spec).proof):
            self._undo(entry, case.incident.finding.kind, "Its fault has come back.")
        cured = [
            self._prescribe(remedy, incident.tried(remedy.proof or "", True)) for remedy, incident in plan
        ]
        for incident in cured[:-1]:
            self.run.report(build_event(incident, Outcome("remedy")))
        return replace(cured[-1], cured=measurement)

    def _cure_updates(self, case: Case, suspect: list[Entry], clinic: Clinic) -> Incident | None:
        """Remedies that only the steps to come can try."""
        remedy = next((each for each in candidates(case, self.run, self.exclude) if not each.proof), None)
        if remedy is None or not clinic.can_go_back():
            return None
        for entry in (entry for entry in suspect if not remedy.replaces(from_spec(entry.spec))):
            self._undo(entry, case.incident.finding.kind, "Its fault has come back.")
        incident = self._prescribe(remedy, case.incident)
        if not case.is_unstable or incident.cure is None:
            return incident
        self._going_back = self._entries[-1]
        if incident.finding.kind == "drift":
            self._going_back.level = self._signs.level_with_margin()
        return replace(
            incident,
            cure=replace(incident.cure, sound_step=self._signs.onset(incident.step, incident.finding)),
        )

    def _prescribe(self, remedy: Remedy, incident: Incident) -> Incident:
        replaced = next((old.spec for old, other in self._chart.items() if remedy.replaces(other)), None)
        entry = Entry(remedy.spec, incident.step, incident.step + self.probation, replaced=replaced)
        self._set([*(old for old, other in self._chart.items() if not remedy.replaces(other)), entry])
        self._used += 1
        self._failed_at = {}
        return replace(incident, cure=Cure(remedy.change, entry.permanent))

    def advise(self, incident: Incident, clinic: Clinic) -> str | None:
        if self._used >= self.max_remedies:
            return f"The budget of remedies is spent (max_remedies={self.max_remedies})."
        if self._tried:
            return (
                f"No remedy cures it. Tried: {', '.join(dict.fromkeys(each.spec for each in self._tried))}."
            )
        return "No remedy fits."

    def state_dict(self) -> dict[str, Any]:
        if self.archive:  # a checkpoint is being saved
            self.archive.held_for_resume = self._sound_at
        return {
            "entries": list(map(asdict, self._entries)),
            "used": self._used,
            "failed_at": dict(self._failed_at),
            "hopeless": dict(self._hopeless),
            "signs": self._signs.state_dict(),
            "archive": self.archive.key if self.archive else "",
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = copy.deepcopy(state_dict)
        self._entries, self._used = [Entry(**entry) for entry in state["entries"]], state["used"]
        self._failed_at, self._hopeless = state["failed_at"], state["hopeless"]
        self._signs.load_state_dict(state["signs"])
        if self.archive:
            self.archive.key = state["archive"]


def _place(incident: Incident) -> str:
    """All layers run the same code, and each has state of its own."""
    scope, where = incident.finding.scope, incident.where or ""
    return f"{scope} in {with_siblings(where) if scope == 'pass' else where}"
