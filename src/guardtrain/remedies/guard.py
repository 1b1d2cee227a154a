"""The `Remedies` guard: finds a remedy for a failing run, keeps it on probation, and says what it changed.

The core calls `seek` for each incident before it decides what to do, and `review` for each step that passes.
`review` checks on the remedies in force, and may raise an incident of its own if the run is unstable.
"""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from guardtrain.core.disk import DiskPlan
from guardtrain.core.events import build_event
from guardtrain.core.findings import Experiment, Incident
from guardtrain.core.guard import Guard, options
from guardtrain.core.incidents import Handler
from guardtrain.core.loop import Pass
from guardtrain.core.measurement import Measurement
from guardtrain.core.policy import Decision
from guardtrain.errors import InputError
from guardtrain.remedies.active import ActiveRemedies, Entry
from guardtrain.remedies.catalogue import candidates, from_spec, kind_named
from guardtrain.remedies.instability import Instabilities
from guardtrain.remedies.modules import with_siblings
from guardtrain.remedies.remedy import Case, Remedy
from guardtrain.remedies.search import Search
from guardtrain.remedies.trials import Trials, divergence_in, probes_of
from guardtrain.remedies.updates import LowerRate
from guardtrain.remedies.wording import Wording


@dataclass
class _Memory:
    entries: list[Entry] = field(default_factory=list)
    used: int = 0
    """How much of `max_remedies` is spent."""
    failed_at: dict[str, int] = field(default_factory=dict)
    """For each `_place`, the step at which it last failed."""
    hopeless: dict[str, int] = field(default_factory=dict)
    """For each `_place`, the step at which a search last found nothing. Searches are costly, so it is not
    repeated soon."""

    def __post_init__(self) -> None:
        self.entries = [Entry(**each) if isinstance(each, dict) else each for each in self.entries]


@options
class Remedies(Guard):
    """Changes the run to cure a fault that keeps coming back, where the other guards would halt.

    The default guards never change your model or your settings. With this guard added, these may change,
    under these names:

        uncompiled  a module runs uncompiled
        no_fp8      a module runs without FP8
        fp32        a module computes in fp32
        reference   a module is computed by the reference of a `DivergenceProbe`
        rows        rows of a weight that keep blowing up lose their bad updates
        rate        an unstable run goes back, and continues with a quarter of the learning rate

    The first four are tested on the step that failed, on the smallest module first. One is kept only if the
    step passes with it and fails without it.

    Each remedy is logged as an event with the action `remedy`. Its field `remedy` says what changed, and
    `permanent` says how to have that from the start. Those in force are listed under `remedies` in
    `summary.json`, and a resumed run keeps them.

    Example:
        guards = guardtrain.default_guards(guardtrain.Remedies(exclude=["rate"]))
        L.Trainer(max_steps=10, callbacks=guards).fit(model, loader)

    Args:
        max_remedies: How many remedies the whole run may apply. Each lowering of the rate counts, and so do
            remedies that were undone.
        probation: For this many steps, a new remedy is undone if its fault comes back. A second failure in
            the same place within this many steps counts as a repeat.
        reach: The steps between the snapshots that are written to `remedy_snapshots/` in the run folder, so
            that an unstable run can go back further than the snapshots in memory allow. Each is as large as a
            checkpoint. With 0, none is written.
        attention_logit: Attention logits count as running away if they grow fast to above this.
        exclude: The names of remedies that are never tried.
        start_with: Remedies to apply from the first step, such as `["fp32:layers.*.norm", "rate:0.25"]`.
            After the colon comes a glob over modules or weights, or the factor. A bare name means the whole
            model.

    Limits:
        - A lower rate stays for the rest of the run, and going back costs the steps since then. In a run of
          under about 200 steps, or near its end, that can be worse than no remedy.
        - Remedies for modules need reruns, which `Recovery(replay=False)`, manual optimisation, DeepSpeed
          and pipelines rule out.
        - If a module and its reference are different functions, nothing is changed: only you know which was
          meant.
        - A rate that is too high is left alone if it shows none of the signs, as when the model never learns. The
          lowering stops when the signs do, which may be well above the best rate.
        - `uncompiled` applies to the whole process if the model is compiled as a whole. `fp32` cannot cure a module
          with 16-bit weights that is checkpointed inside. `rows` keeps a copy of its weight on the device.
        - `reference` needs weights whose names match, or a `mapping` of yours.
    """

    max_remedies: NonNegativeInt = 8
    probation: PositiveInt = 100
    reach: NonNegativeInt = 100
    attention_logit: PositiveFloat = 100.0
    exclude: list[str] = Field(default_factory=list)
    start_with: list[str] = Field(default_factory=list)

    needs_recovery = True

    def __post_init__(self) -> None:
        for name in self.exclude:
            kind_named(name)
        if sum(isinstance(from_spec(spec), LowerRate) for spec in self.start_with) > 1:
            raise InputError("start_with has several rates. Keep one: it is the whole factor.")
        self.wording = Wording()
        self.forget()

    def forget(self) -> None:
        self.memory = _Memory()
        self._sound_at: int | None = None
        """The step that the run would go back to if it proved unstable now."""
        self._signs = Instabilities(self.attention_logit, self.probation)
        self._disk = DiskPlan(self.reach) if self.reach and LowerRate.name not in self.exclude else None

    @contextmanager
    def attached(self) -> Iterator[None]:
        self._active = ActiveRemedies(self.run, self.wording, self.memory.entries)
        self._tried: list[Remedy] = []
        self._awaiting_rollback: Entry | None = None
        """A remedy that was just put in force, and whose rollback is still to come."""
        self._signs.join(self.run)
        if self._disk and self.run.snapshots:
            self.run.snapshots.disk_plan = self._disk
        try:
            self._active.start(self.start_with)
            yield
        finally:
            self._signs.leave()
            self._active.close()

    # In each step

    @contextmanager
    def watching(self, current: Pass) -> Iterator[None]:
        self._active.follow_model()
        with ExitStack() as stack:
            if current.purpose == "training":  # a trial may run on a snapshot's weights
                for remedy in self._active.applied:
                    remedy.before_pass()
                if current.is_first_forward and self._may_lower_rate():
                    stack.enter_context(self._signs.watching())
            yield

    def signals(self, pl_module: Any) -> Mapping[str, Tensor | float]:
        return {key: value for _, remedy in self._active.items() for key, value in remedy.signals().items()}

    def after_update(self) -> None:
        for remedy in self._active.applied:
            remedy.after_update()

    def review(self, measurement: Measurement, handler: Handler) -> Incident | None:
        trials = Trials(self.run, handler)
        if cured := self._remedy_divergence(measurement, trials):
            return cured
        self.run.log(
            {key: measurement.signals[key] for key in self.signals(None) if key in measurement.signals}
        )
        if measurement.loss is None or not math.isfinite(measurement.loss):
            return None
        self._signs.follow(measurement)
        for entry, remedy in self._active.items():
            if reason := remedy.failure(measurement):
                self._active.withdraw(entry, "blowup", reason)
            elif entry.level is not None:
                self._check_precaution(entry, measurement.step)
        rate_is_new = self._rate_is_new()
        if self._disk:  # keep the snapshots on disk that going back would need
            marks = (self._signs.calm_at, self.run.health.well_at)
            self._disk.held = min((step for step in marks if step is not None), default=None)
            self._sound_at = self._signs.onset(measurement.step)
            self._disk.outlasts_run = rate_is_new
        finding = self._signs.find(measurement, trials, rate_is_new) if self._may_lower_rate() else None
        return Incident(measurement.step, finding, measurement) if finding else None

    def _remedy_divergence(self, measurement: Measurement, trials: Trials) -> Incident | None:
        """A step that passes the checks may still be computed wrongly. Without a remedy it is left as it is."""
        incident, halt = divergence_in(self.run, measurement), self.run.halt
        if incident is None:
            return None
        with trials.keeping_step() as undo:
            if not halt.is_asked or halt.is_about("divergence"):
                incident = self._find_remedy(incident, halt.is_asked, trials)
            if incident.is_remedied:
                undo.pop_all()
                return incident
        halt.add(self._advice())
        return None

    def _rate_is_new(self) -> bool:
        """Whether the rate was lowered recently. That lasts beyond its probation, as instability is slow to return."""
        return any(
            isinstance(remedy, LowerRate) and self.run.step() < entry.on_probation_until + self.probation
            for entry, remedy in self._active.items()
            if entry.step is not None
        )

    def _may_lower_rate(self) -> bool:
        """Whether a lower rate is still possible. If not, there is no point in looking for instability."""
        if self.memory.used >= self.max_remedies or LowerRate.name in self.exclude:
            return False
        return LowerRate.after(self._active.applied, self.run) is not None

    def _check_precaution(self, entry: Entry, step: int) -> None:
        """Undo a rate that was lowered for the attention logits alone, if the loss does not get back to where
        it was."""
        assert entry.level is not None
        if self._signs.has_reached(entry.level):
            entry.level = None
        elif step >= entry.on_probation_until:
            self._signs.ignore_logits()
            self._active.withdraw(
                entry, "drift", f"The loss has not got back to its earlier {entry.level:.3g}."
            )
            if entry.replaced:
                self._active.add(Entry(entry.replaced, entry.step))

    def _undo_failed(self, entries: Sequence[Entry], case: Case) -> None:
        reason = "The fault that it was meant to cure has come back."
        for entry in entries:
            self._active.withdraw(entry, case.incident.finding.kind, reason)

    def rolled_back(self, step: int) -> None:
        for remedy in self._active.applied:
            remedy.rolled_back()
        self._signs.rolled_back(step, is_for_remedy=self._awaiting_rollback is not None)
        if self._awaiting_rollback:  # its probation is extended by the steps that were lost
            self._awaiting_rollback.on_probation_until += self.run.step() - step
        self._awaiting_rollback = None

    # When a step has failed

    def seek(self, incident: Incident, halts: bool, handler: Handler) -> Incident:
        if not self.run.halt.is_asked:  # none is sought behind the back of a guard that has asked to stop
            incident = self._find_remedy(incident, halts, Trials(self.run, handler))
        return incident.noting(self._advice()) if halts and not incident.is_remedied else incident

    def _find_remedy(self, incident: Incident, halts: bool, trials: Trials) -> Incident:
        """A remedy that has `failed` to prevent the incident may be undone."""
        case, self._tried = self._case(incident, halts, trials), []
        failed = [
            entry
            for entry, remedy in self._active.items()
            if incident.step < entry.on_probation_until and remedy.should_have_prevented(case)
        ]
        if self.memory.used < self.max_remedies:
            incident = (
                self._remedy_modules(case, failed, trials)
                or self._remedy_updates(case, failed, trials)
                or incident
            )
        if incident.cured:
            self.run.halt.call_off()
            for probe in probes_of(self.run):
                probe.cured()
        elif halts and not incident.is_remedied:
            self._undo_failed(failed, case)
        return incident

    def _case(self, incident: Incident, halts: bool, trials: Trials) -> Case:
        step, place, memory = incident.step, _place(incident), self.memory
        recent = {each: at for each, at in memory.failed_at.items() if at > step - self.probation}
        is_repeat, memory.failed_at = place in recent, recent | {place: step}
        is_unstable = self._signs.is_to_blame(incident, halts, self._rate_is_new(), trials)
        return Case(incident, halts, is_repeat, is_unstable, tuple(self._active.applied))

    def _remedy_modules(self, case: Case, failed: list[Entry], trials: Trials) -> Incident | None:
        """Search for remedies for modules. Those that have `failed` are left out meanwhile, and undone on success."""
        step, place = case.incident.step, _place(case.incident)
        is_known = self.memory.hopeless.get(place, -self.probation) > step - self.probation
        # A script's step cannot be finished with a remedy. If its model's call has failed again, that is tested.
        is_exact = trials.passes.can_rerun
        is_testable = case.incident.experiments.get(Experiment.SAME_BATCH) is False and trials.can_go_back()
        if not (is_exact or is_testable) or (is_known and not case.halts):
            return None
        staying = [
            remedy for entry, remedy in self._active.items() if entry not in failed or not remedy.experiment
        ]
        search = Search(
            trials,
            lambda case: candidates(case, self.run, self.exclude),
            lambda remedies: self._active.trying([*staying, *remedies]),
            self._signs.noise,
            self._tried,
        )
        if (found := search.run(case, budget=self.max_remedies - self.memory.used)) is None:
            if self._tried:
                self.memory.hopeless[place] = step
            return None
        plan, measurement = found
        self._undo_failed([entry for entry in failed if from_spec(entry.spec).experiment], case)
        cured = [
            self._put_in_force(remedy, incident.tried(remedy.experiment, True))
            for remedy, incident in plan
            if remedy.experiment
        ]
        for incident in cured[:-1]:
            self.run.report(build_event(incident, Decision("remedy")))
        return replace(cured[-1], cured=measurement if is_exact else None)

    def _remedy_updates(self, case: Case, failed: list[Entry], trials: Trials) -> Incident | None:
        """Apply the first remedy for updates that fits. The core then rolls back, and the next steps test it."""
        remedy = next(
            (each for each in candidates(case, self.run, self.exclude) if not each.experiment), None
        )
        if remedy is None or not trials.can_go_back():
            return None
        self._undo_failed([entry for entry in failed if not remedy.replaces(from_spec(entry.spec))], case)
        incident = self._put_in_force(remedy, case.incident)
        if not case.is_unstable:
            return incident
        self._awaiting_rollback = self.memory.entries[-1]
        if incident.finding.kind == "drift":  # only the logits were bad, so this is a precaution
            self._awaiting_rollback.level = self._signs.level_with_margin()
        onset = self._signs.onset(incident.step, incident.finding)
        return replace(incident, finding=replace(incident.finding, sound_step=onset))

    def _put_in_force(self, remedy: Remedy, incident: Incident) -> Incident:
        entry = Entry(remedy.spec, incident.step, incident.step + self.probation)
        self._active.add(entry)
        self.memory.used += 1
        self.memory.failed_at = {}
        details = {"remedy": remedy.change, "permanent": entry.permanent}
        return replace(incident, is_remedied=True).noting(f"From here on, {remedy.change}.", **details)

    def _advice(self) -> str:
        if self.memory.used >= self.max_remedies:
            return f"The budget of remedies is spent (max_remedies={self.max_remedies}). Raise it to have more tried."
        if self._tried:
            return (
                f"No remedy cures it. Tried: {', '.join(dict.fromkeys(each.spec for each in self._tried))}."
            )
        return "No remedy fits."

    def state_dict(self) -> dict[str, Any]:
        if self._disk:  # a checkpoint is being saved
            self._disk.held_for_resume = self._sound_at
        return super().state_dict() | {
            "signs": self._signs.state_dict(),
            "archive": self._disk.key if self._disk else "",
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = copy.deepcopy(state_dict)
        signs, key = state.pop("signs"), state.pop("archive")
        super().load_state_dict(state)
        self._signs.load_state_dict(signs)
        if self._disk:
            self._disk.key = key


def _place(incident: Incident) -> str:
    """Where an incident happened, for spotting repeats. Layers share code but not state, so only passes are pooled."""
    scope, where = incident.finding.scope, incident.where or ""
    return f"{scope} in {with_siblings(where) if scope == 'pass' else where}"
