"""What happens once a guard has found something. `Engine` calls these in turn, on all ranks together:

examine     name the tensor and the block, let the user's code mend the gradients, and retry
diagnose    if the step still fails, find out why
respond     seek a remedy, decide, act, and write the event
"""

from dataclasses import replace
from typing import Any, Protocol

from guardtrain.compat import pytorch
from guardtrain.core import ranks
from guardtrain.core.detection import first_beyond, inspect, kind_of, locate
from guardtrain.core.events import build_event
from guardtrain.core.findings import Experiment, Finding, Incident
from guardtrain.core.guard import Guards, Run
from guardtrain.core.health import FAILING
from guardtrain.core.measurement import Measurement
from guardtrain.core.passes import Passes
from guardtrain.core.policy import NOTHING_SAVED, Decision, Policy
from guardtrain.numerics import shards
from guardtrain.numerics.norms import ABSURD, spell
from guardtrain.records.event import Event

_LOGGED = 3
"""So many findings of one kind that change nothing become events. The others are only counted."""
_NO_ACCIDENT = 3
"""A fault that needs a retry this often in a row, in each step or every other, is not called transient."""


class Diagnosing(Protocol):
    """What the core asks of `Diagnosis`."""

    def saw_bad_values(self) -> bool:
        """Whether a block has put out NaN or a new infinity in this step. It does not talk to other ranks."""

    def read_hooks(self, incident: Incident) -> Incident:
        """Add where the bad values began in the step's own passes."""

    def experiment(self, incident: Incident, passes: Passes, may_halt: bool) -> Incident:
        """Run the step again to find out why. If it `may_halt` the run, no rate limit holds."""

    def save_bundle(self, incident: Incident, decision: Decision, passes: Passes) -> dict[str, Any]:
        """The state is still the one that failed. Returns fields for the event."""


class Remedying(Protocol):
    """What the core asks of `Remedies`. In a run without that guard, `Advice` stands in, and changes nothing."""

    def review(self, measurement: Measurement, handler: "Handler") -> Incident | None:
        """A step has passed the checks. Return an incident if the run needs a remedy all the same."""

    def seek(self, incident: Incident, halts: bool, handler: "Handler") -> Incident:
        """Put a remedy in force, if there is one. `halts` tells whether the run ends here without."""

    def after_update(self) -> None:
        """The optimizer has taken its step, and the state is about to be looked at."""


class Handler:
    def __init__(
        self,
        run: Run,
        guards: Guards,
        passes: Passes,
        policy: Policy | None,
        diagnosis: Diagnosing | None,
        remedies: Remedying | None,
    ) -> None:
        """Without a `policy`, incidents are only logged."""
        self._run, self._guards, self.passes, self._policy = run, guards, passes, policy
        self._diagnosis, self._remedies = diagnosis, remedies
        self.last_rollback: tuple[Event | None, int] = None, 0
        """With the number of the first node that autograd has made since."""
        self._cured: list[tuple[int, str | None]] = []
        self._last_seen: dict[str, int] = {}
        """The last step with a finding that changed nothing, by its kind."""

    def examine(self, incident: Incident) -> Incident:
        """If this cures the step, sound gradients are in place afterwards."""
        passes, measurement = self.passes, incident.measurement
        if not incident.has_failed and not self._is_news(incident):
            return incident
        incident = replace(incident, finding=locate(incident.finding, self._run.state))
        if incident.finding.scope in ("state", "settings") and not measurement.has_gradients:
            return incident
        incident = replace(incident, exception=next(filter(None, shards.gather(passes.exception)), None))
        if self._diagnosis:
            with ranks.together(self._run.shield, "Reading the hooks"):
                incident = self._diagnosis.read_hooks(incident)
        if incident.finding.scope == "pass" and self._policy:
            incident = self._let_user_mend(incident)
        if incident.finding.scope == "pass" and self._policy and self._policy.allows("retry", incident.step):
            incident = self._retry(incident)
        return incident

    def _let_user_mend(self, incident: Incident) -> Incident:
        """Some runs clean their own gradients, as with `nan_to_num`. What counts is what would be applied."""
        loop = self._run.loop
        if incident.finding.kind != "nonfinite" or incident.is_users or incident.exception or loop.scaler:
            return incident
        try:
            if not loop.finish_gradients():
                return incident
        except Exception as error:  # as clipping with `error_if_nonfinite` does
            ranks.confirm_failure("The hooks before the update", error)
            return incident
        measurement = self.passes.measure(with_state=True)
        again = self._guards.check(incident.step, measurement)
        if again and again.has_failed:
            return incident
        mended = replace(incident, finding=replace(incident.finding, scope="log"), cured=measurement)
        return mended.noting("Your own code has mended the gradients.")

    def _retry(self, incident: Incident) -> Incident:
        if not self.passes.can_rerun:
            return incident
        tries = 2 if incident.finding.is_bad_value else 1  # a faulty device can spoil the first one too
        for _ in range(tries):
            rerun = self.passes.rerun(self.passes.current, "retry", suspect=incident.where)
            if rerun is None:
                break
            incident = incident.tried(Experiment.SAME_BATCH, not rerun.failure)
            if not rerun.failure:
                self._cured = [*self._cured[1 - _NO_ACCIDENT :], (incident.step, incident.where)]
                recent = [where for step, where in self._cured if step > incident.step - 2 * _NO_ACCIDENT + 1]
                comes_back = recent == [incident.where] * _NO_ACCIDENT
                return replace(incident, cured=rerun.measurement, comes_back=comes_back)
        return incident

    def diagnose(self, incident: Incident, thorough: bool = False) -> Incident:
        """Add what experiments and the guards can tell. Only a step that has failed runs again."""
        policy, passes, finding = self._policy, self.passes, incident.finding
        if finding.scope == "log" and not self._is_news(incident):
            return incident
        if policy and incident.has_failed and finding.scope == "pass":
            if self._diagnosis and passes.can_trace:
                may_halt = thorough or policy.is_nearly_spent(incident.step)
                with ranks.together(self._run.shield, "Diagnosing a step"):
                    incident = self._diagnosis.experiment(incident, passes, may_halt)
            if finding.is_bad_value:
                incident = self._blame_users_tensors(
                    replace(incident, batch_holds_nan=passes.batch_holds_nan())
                )
            if policy.has_skipped_enough and (finding.is_bad_value or finding.may_be_new_normal):
                incident = try_last_good_batch(incident, passes)
        return self._guards.explain(incident)

    def _blame_users_tensors(self, incident: Incident) -> Incident:
        """A buffer or a frozen weight is to blame if it has gone bad since a snapshot, and no batch passes with it."""
        snapshots = self._run.snapshots
        assert snapshots
        if incident.is_in_batch:
            return incident
        for step in snapshots.steps()[::-1]:
            snapshot = snapshots.get(step)
            suspects = inspect(snapshot.spoiled_since(), ABSURD) if snapshot else []
            if not suspects:
                continue
            incident = try_last_good_batch(incident, self.passes)
            if incident.experiments.get(Experiment.LAST_GOOD_BATCH):
                return incident
            first = suspects[0]
            message = f"{spell(first.value)} in {first.name}, and the step fails with it"
            finding = Finding(
                message, kind_of(first.value), "state", where=first.name, ranks=first.ranks, sound_step=step
            )
            return replace(incident, finding=finding, origins={})
        return incident

    def respond(self, incident: Incident) -> tuple[Incident, Event | None]:
        """Returns the incident, which has not failed any more if its step may be applied, and its event."""
        run, policy = self._run, self._policy
        if incident.finding.scope == "log" or policy is None:
            return incident, self._only_log(incident)
        assert run.snapshots
        saved = self._steps_to_go_back_to(incident.finding) if incident.has_failed else []
        can_skip = run.snapshots.can_undo(incident.step)
        if self._remedies and incident.has_failed:
            with ranks.together(run.shield, "Seeking a remedy"):
                incident = self._remedies.seek(incident, policy.would_halt(incident, saved, can_skip), self)
        decision = (
            self._decide_remedy(incident)
            if incident.is_remedied
            else policy.decide(incident, saved, can_skip)
        )

        details: dict[str, Any] = {}
        if self._diagnosis:
            with ranks.together(run.shield, "Writing an incident bundle"):
                details = self._diagnosis.save_bundle(incident, decision, self.passes)
        if decision.restore is not None:
            decision = self._go_back(incident, decision)
        elif decision.action in ("skip", "halt") and incident.measurement.has_gradients:
            run.snapshots.undo(incident.step)
        elif decision.action == "log":
            incident = self._take_new_level(incident)

        event = build_event(incident, decision, details)
        if decision.restore is not None:
            self.last_rollback = event, pytorch.next_node_number()
        if decision.action == "halt":
            # State that has just been found bad is not saved, unless it has been put back.
            run.halt.ask(event, save=incident.finding.scope != "state" or decision.restore is not None)
        else:
            run.report(event)
        return incident, event

    def _is_news(self, incident: Incident) -> bool:
        """Whether a finding that changes nothing is one of the first few of its kind, and the first in a row."""
        kind = incident.finding.kind
        return self._run.recorder.logged[kind] < _LOGGED and self._last_seen.get(kind, -2) < incident.step - 1

    def _only_log(self, incident: Incident) -> Event | None:
        recorder, kind = self._run.recorder, incident.finding.kind
        if incident.has_failed:  # and nothing can cure it, so only the first in a row is news
            is_news = self._last_seen.get("failure", -2) < incident.step - 1
            self._last_seen["failure"] = incident.step
            message = "The last step failed, and was applied all the same. Add guards that can act on it."
            recorder.health.open(FAILING, message, None, is_harm=True)
            reason = ""
        else:
            is_news, self._last_seen[kind] = self._is_news(incident), incident.step
            recorder.applied[kind] += 1
            recorder.logged[kind] += is_news
            reason = "The step is applied."
            if recorder.logged[kind] == _LOGGED:
                reason += " Further ones are only counted."
        if not is_news:
            return None
        event = build_event(incident, Decision("log", reason=reason))
        (recorder.hold if incident.awaits_next_step else recorder.event)(event)
        return event

    def _steps_to_go_back_to(self, finding: Finding) -> list[int]:
        snapshots = self._run.snapshots
        assert snapshots
        if finding.sound_step is None and self._run.health.is_harmed:
            # The newer snapshot is finite, and of a model that had got worse.
            return snapshots.steps(snapshots.held) or snapshots.steps()
        return snapshots.steps(finding.sound_step)

    def _decide_remedy(self, incident: Incident) -> Decision:
        snapshots, sound_step = self._run.snapshots, incident.finding.sound_step
        assert snapshots and self._policy
        self._policy.remedied()
        if incident.cured:
            return Decision("remedy")
        saved = snapshots.steps(sound_step, far=sound_step is not None) or snapshots.steps(far=True)[:1]
        return Decision("remedy", saved[-1]) if saved else Decision("halt", reason=NOTHING_SAVED)

    def _go_back(self, incident: Incident, decision: Decision) -> Decision:
        """Go further back if what comes back is damaged too. Returns what was really done."""
        run, snapshots, step = self._run, self._run.snapshots, decision.restore
        assert snapshots and step is not None
        while True:
            if problem := snapshots.restore(step):
                return Decision(
                    "halt", reason=f"The state before step {step} could not be loaded: {problem}."
                )
            run.state.buffers.save()
            if first_beyond(self.passes.measure_state()) is None:
                break
            older = snapshots.steps(step - 1)
            if not older:
                return Decision("halt", step, "The saved state to go back to is damaged too.")
            step = older[-1]

        if incident.finding.sound_step is not None:  # the damage has lasted, so the user's code has seen it
            snapshots.out_of_reach.rolled_back(range(step, incident.step + 1), incident.where)
        run.health.rolled_back(step)
        self._guards.each(lambda guard: guard.rolled_back(step))
        if decision.action == "remedy":
            snapshots.start_over(step)
            if incident.finding.sound_step is not None and step <= incident.finding.sound_step:
                self._guards.each(lambda guard: guard.adapt())
        return replace(decision, restore=step)

    def _take_new_level(self, incident: Incident) -> Incident:
        self._guards.each(lambda guard: guard.adapt())
        if not self.passes.can_rerun:
            return replace(incident, cured=incident.measurement)
        rerun = self.passes.rerun(self.passes.current)  # the experiments have overwritten its gradients
        return replace(incident, cured=rerun.measurement) if rerun else incident


def try_last_good_batch(incident: Incident, passes: Passes) -> Incident:
    """If it fails too, the model is to blame and not the batch."""
    if not passes.can_trace or not passes.last_good or Experiment.LAST_GOOD_BATCH in incident.experiments:
        return incident
    if not passes.can_rerun and Experiment.SAME_BATCH not in incident.experiments:
        return incident  # without the step's own loss, a pass proves nothing unless the failed batch fails
    rerun = passes.rerun(passes.last_good)
    return incident.tried(Experiment.LAST_GOOD_BATCH, not rerun.failure) if rerun else incident
