"""The step that all guards share. `Engine.judge` leads through it:

    measure -> detect -> investigate -> decide -> act -> record

Each stage returns a value that no later stage changes, and the event is built last, from those values. Every
choice is made from numbers that all ranks share, so all ranks take the same path.

An adapter in `loops` calls, for each step: `begin_step`, then `passes` around each micro-batch, then `judge`,
then the optimizer if the result is `ok` or else `leave_out`, and last `end_step`.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from guardtrain.engine.bundles import write_bundle
from guardtrain.engine.detection import detect
from guardtrain.engine.events import build_event
from guardtrain.engine.findings import BadValue, Damage, Finding, Incident, Outcome, StepResult, Surprise
from guardtrain.engine.halt import Halt
from guardtrain.engine.loop import Loop
from guardtrain.engine.measurement import Measurement
from guardtrain.engine.passes import Passes
from guardtrain.engine.policy import Decision, Trouble
from guardtrain.engine.recorder import Recorder
from guardtrain.engine.remedying import Remedying
from guardtrain.engine.retries import retry, retry_surprise
from guardtrain.engine.rollback import Rollbacks, SavedStates
from guardtrain.engine.state import TrainingState
from guardtrain.engine.trials import StepTrials
from guardtrain.engine.watcher import Context, Watcher, Watchers
from guardtrain.numerics import shards
from guardtrain.records.event import Event

_LOGGED_SURPRISES = 3
_NO_ACCIDENT = 3
"""A fault that needs a retry this often in a row, in each step or every other, is not called transient."""


class Engine:
    """One run of one loop. All ranks call its methods together."""

    def __init__(
        self,
        loop: Loop,
        watchers: Sequence[Watcher],
        recorder: Recorder,
        saved: SavedStates | None,
        replay: bool,
        optimizer_every: int,
    ) -> None:
        """Without `saved`, or in a loop where the guards cannot act, findings are only logged.

        `optimizer_every` is the most steps from one reading of the optimizer's state to the next.
        """
        saved = saved if loop.coverage.acts else None
        self.loop, self.recorder = loop, recorder
        self._optimizer_every = optimizer_every if saved and loop.checks_before_saves else 1
        self.state = TrainingState(loop)
        self.watchers = Watchers(watchers, recorder.shield)
        self.passes = Passes(loop, self.state, self.watchers, recorder.shield, saved is not None, replay)
        self.halt = Halt(recorder, loop.checkpoints, self.passes.state_is_healthy)
        self._policy = saved.policy if saved else None
        self._rollbacks = Rollbacks(saved, loop, self.state, self.passes, recorder.notice) if saved else None
        self._trials = StepTrials(loop, self.passes, saved)
        self._remedying = Remedying(loop, self.passes, self.watchers, self.halt, saved) if saved else None
        self._cured: list[tuple[int, str | None]] = []
        self._surprised_at: int | None = None
        self.step = loop.step()
        """The step that began last. If the state is found bad between two steps, this one is blamed."""
        self.last_failed_step: int | None = None
        self.applied: Measurement | None = None
        """The measurement of the gradients that `judge` has left in place, if its result was `ok`."""
        self._is_judged = self._is_void = self._was_failing = False

    def judge(self) -> StepResult:
        """Say whether the gradients that are now in place may be applied, and deal with the step if not."""
        self.passes.end()
        self._is_judged, self.applied = True, None
        if self._is_void:
            return self._finish_void_step()

        measurement, finding = self._look()
        if finding is None:
            self.watchers.call("after_passes", measurement, None)
            return self._review(measurement)
        incident = self.investigate(finding, measurement)
        if isinstance(finding, Surprise) and not incident.cured:
            return self._review(measurement, self._note_hard_batch(incident))
        return self._deal_with(incident)

    def _look(self) -> tuple[Measurement, Finding | None]:
        """Measure and detect. The optimizer's state is read every few steps, for a snapshot, and after a finding."""
        step, detectors = self.loop.step(), self.watchers.detectors
        is_due = step % self._optimizer_every == 0 or bool(
            self._rollbacks and self._rollbacks.will_keep(step)
        )
        measurement = self.passes.measure_step(with_optimizer=is_due)
        if (finding := detect(detectors, measurement)) and not is_due:
            measurement = self.passes.measure()
            finding = detect(detectors, measurement)
        return measurement, finding

    def _review(self, measurement: Measurement, event: Event | None = None) -> StepResult:
        """The step itself is fine. The guards that follow the run over many steps may still find damage."""
        if measurement.loss is not None and not measurement.scaler_overflowed:
            if self._remedying and (incident := self._remedying.answer_divergence(measurement)):
                return self._deal_with(incident)
            for damage in filter(None, self.watchers.call("review", measurement, self._trials)):
                return self._deal_with(Incident(self.step, damage, measurement))
        return self._let_through(measurement, event)

    def _deal_with(self, incident: Incident) -> StepResult:
        incident, measurement = self._seek_remedy(incident), incident.measurement
        decision = self._decide(incident)
        outcome = self._act(incident, decision)
        event = self._record(incident, outcome)

        if incident.cured and outcome.action in ("retry", "remedy"):
            return self._let_through(incident.cured, event)
        if outcome.action == "log" and self._policy:
            return self._let_through(self._adopt_new_level(measurement), event)
        self.passes.current, self._was_failing = [], True
        if is_only_watched := outcome.action == "log" and not self.halt.is_asked:
            self.recorder.health.set("step", "its last step failed, and was applied all the same")
        return StepResult(is_only_watched, measurement.loss, measurement.grad_norm, event.record())

    def investigate(self, finding: Finding, measurement: Measurement) -> Incident:
        """Name the tensor, read the hooks, retry, and if that does not cure it, run the experiments."""
        passes, policy = self.passes, self._policy
        exception = next(filter(None, shards.gather(passes.exception)), None)
        finding = passes.locate(finding, measurement)
        incident = Incident(self.step, finding, measurement, exception=exception)
        incident = self.watchers.refine("gather_evidence", incident)
        if policy and finding.scope == "pass" and passes.can_replay:
            if isinstance(finding, Surprise):
                incident = retry_surprise(
                    passes, self.recorder.shield, incident, thorough=self._logs_surprise()
                )
            elif policy.allows("retry", self.step):
                incident = retry(passes, incident)
        if incident.cured:
            self._cured = [*self._cured[1 - _NO_ACCIDENT :], (self.step, incident.where)]
            recent = [where for step, where in self._cured if step > self.step - 2 * _NO_ACCIDENT + 1]
            incident = replace(incident, comes_back=recent == [incident.where] * _NO_ACCIDENT)
        if incident.cured or isinstance(finding, Surprise):
            self.watchers.call("after_passes", incident.cured or measurement, None)
            return incident
        self.watchers.call("after_passes", measurement, incident)
        if not policy:
            return incident
        incident = replace(incident, may_halt=policy.is_nearly_spent(self.step))
        incident = self.watchers.refine("investigate", incident, passes)
        is_bad_pass = isinstance(finding, BadValue) and finding.scope == "pass"
        if is_bad_pass:
            incident = replace(incident, batch_holds_nan=passes.batch_holds_nan())
        if policy.has_skipped_enough and (finding.may_be_new_normal or is_bad_pass):
            incident = passes.try_last_good_batch(incident)
        return incident

    def _logs_surprise(self) -> bool:
        """Only the run's first few hard batches become events, and of several in a row only the first."""
        return self.recorder.logged_surprises < _LOGGED_SURPRISES and self._surprised_at != self.step - 1

    def _note_hard_batch(self, incident: Incident) -> Event | None:
        event = None
        if self._logs_surprise():
            self.recorder.logged_surprises += 1
            incident = self.watchers.refine("explain_surprise", incident, self._trials)
            incident = self.watchers.refine("find_documents", incident)
            reason = "The step is applied."
            if incident.cause == "state":
                reason = (
                    "The step is applied for now, and the next ones will show whether the model is damaged."
                )
            if self.recorder.logged_surprises == _LOGGED_SURPRISES:
                reason += " From here on such steps are only counted, as hard_batches in the summary."
            self.recorder.event(event := build_event(incident, Outcome("log", reason=reason)))
        self.recorder.hard_batches += 1
        self._surprised_at = self.step
        return event

    def _seek_remedy(self, incident: Incident) -> Incident:
        if not self._policy or not self._remedying or incident.cured:
            return incident
        return self._remedying.seek(incident, self._policy.would_halt(incident.step, *self._weigh(incident)))

    def _decide(self, incident: Incident) -> Decision:
        policy, rollbacks = self._policy, self._rollbacks
        if not policy or not rollbacks:
            return Decision("log")
        if incident.cure:
            restore = None if incident.cured else rollbacks.state_before(incident.cure.sound_step)
            if restore is None and not incident.cured:  # the only ones were on disk, and cannot be read
                return Decision("halt", reason="There is no snapshot or checkpoint to go back to.")
            policy.remedied(restore)
            return Decision("remedy", restore)
        if incident.cured and policy.allows("retry", incident.step):
            policy.retried(incident.step)
            return Decision("retry")
        return policy.decide(incident.step, *self._weigh(incident))

    def _weigh(self, incident: Incident) -> tuple[Trouble, int | None]:
        """What the policy is told of an incident, and the step of a checkpoint if it has no snapshot."""
        policy, rollbacks, finding = self._policy, self._rollbacks, incident.finding
        assert policy and rollbacks
        sound_step = finding.sound_step if isinstance(finding, Damage) else None
        if sound_step is None and finding.scope == "state" and self.recorder.health.ailments:
            sound_step = policy.held  # the newer snapshot is finite, and of a model that had got worse
        trouble = Trouble(
            finding.scope if rollbacks.can_undo(incident.step) else "state",
            incident.where,
            finding.may_be_new_normal,
            weights_are_suspect=incident.experiments.get("last good batch") is False,
            batch_is_culprit=isinstance(finding, BadValue) and incident.cause == "batch",
            sound_step=sound_step,
        )
        return trouble, None if policy.snapshots else self.loop.checkpoints.latest_step()

    def _act(self, incident: Incident, decision: Decision) -> Outcome:
        outcome = Outcome(decision.action, decision.restore, decision.reason)
        if not self._rollbacks:
            return outcome
        bundle = partial(
            write_bundle, incident, outcome, self.loop, self.state, self.passes, self.watchers, self.recorder
        )
        for details in self.watchers.call("conclude", incident, decision.action == "halt", bundle):
            outcome = replace(outcome, details={**outcome.details, **(details or {})})
        if decision.restore is not None:
            outcome = self._rollbacks.go_back(decision.restore, outcome)
            if outcome.restored_step is not None:
                self._went_back(outcome.restored_step, incident.cure.sound_step if incident.cure else None)
        elif decision.action in ("skip", "halt") and self.passes.current:
            self._rollbacks.undo(incident.step)
        return outcome

    def _went_back(self, step: int, sound_step: int | None) -> None:
        if sound_step is not None and step <= sound_step:
            self.recorder.health.ailments.clear()
            for detector in self.watchers.detectors:
                detector.adapt()
            self.watchers.call("started_over")
        self.watchers.call("rolled_back", step)

    def _record(self, incident: Incident, outcome: Outcome) -> Event:
        incident = self.watchers.refine("find_documents", incident)
        event, self.last_failed_step = build_event(incident, outcome), incident.step
        if outcome.action == "halt":
            # State that a detector has just found bad is not saved, unless it has been put back.
            self.halt.ask(event, save=incident.finding.scope != "state" or outcome.restored_step is not None)
        elif self._policy or not self._was_failing:  # with nothing to cure it, every later step fails too
            self.recorder.event(event)
        return event

    # The ends of a step

    def _let_through(self, measurement: Measurement, event: Event | None = None) -> StepResult:
        passes, ok, self._was_failing = self.passes, not self.halt.is_asked, False
        if ok and not measurement.scaler_overflowed:
            self._accept(measurement)
            passes.last_good, self.applied = passes.current, measurement
        passes.current = []
        return StepResult(ok, measurement.loss, measurement.grad_norm, event.record() if event else None)

    def _accept(self, measurement: Measurement) -> None:
        self.recorder.health.set("step", None)
        for detector in self.watchers.detectors:
            if detector.checks_state or measurement.loss is not None:
                detector.accept(measurement)
        if self._policy and self._rollbacks:
            self._policy.passed()
            self._rollbacks.keep(measurement.step)

    def _adopt_new_level(self, measurement: Measurement) -> Measurement:
        for detector in self.watchers.detectors:
            detector.adapt()
        passes = self.passes  # the experiments have overwritten its gradients
        return passes.replay(passes.current, "experiment") if passes.can_replay else measurement

    def _finish_void_step(self) -> StepResult:
        """Drop a step whose first micro-batches ran before a rollback, as when a validation came between them."""
        self.state.buffers.restore()
        self.passes.current, self._is_void = [], False
        return StepResult(ok=False)

    # What the adapter calls around `judge`

    @contextmanager
    def running(self, trains: bool = True) -> Iterator[None]:
        """Surrounds the run, and attaches the guards. If it `trains`, bad state is refused and good state kept."""
        loop, recorder = self.loop, self.recorder
        if loop.coverage.notice:
            recorder.notice(loop.coverage.notice)
        context = Context(
            device=loop.device,
            model=lambda: self.state.model,
            step=loop.step,
            learning_rate=lambda: self.state.groups()[0].get("lr"),
            optimizers=lambda: self.state.all_optimizers,
            health=recorder.health,
            topics=recorder.topics,
            probed=recorder.probed,
            log=recorder.log,
            log_validation=lambda row: recorder.write_row(loop.step(), {**row, "phase": "validation"}),
            report=recorder.event,
            halt=self.halt.ask,
            notice=recorder.notice,
            shield=recorder.shield,
            reference_of=lambda *named: next(filter(None, self.watchers.call("reference_of", *named)), None),
        )
        with ExitStack() as stack:
            stack.callback(self.state.moving_numbers.release)
            if self._rollbacks:
                stack.callback(self._rollbacks.release)
            for watcher in self.watchers.all:
                stack.enter_context(watcher.joined(context))
            if self._rollbacks and trains:
                self._refuse_bad_start()
                if plan := next((watcher.archive for watcher in self.watchers.all if watcher.archive), None):
                    self._rollbacks.open_archive(plan, recorder.folder.snapshots, recorder.shield)
                self._rollbacks.keep(self.step)
            stack.callback(self.passes.release)
            yield

    def come_to_end(self) -> None:
        """The run has finished or halted, and was not merely cut short."""
        if self._rollbacks:
            self._rollbacks.close_archive()

    def _refuse_bad_start(self) -> None:
        if finding := self.passes.check_new_state():
            measurement = self.passes.measure_state()
            finding = replace(self.passes.locate(finding, measurement), phase="init")
            advice = (
                "Resume from an earlier checkpoint."
                if self.step
                else "Check how it is initialised or loaded."
            )
            outcome = Outcome("halt", reason=f"It was there before the first step. {advice}")
            self.halt.ask(build_event(Incident(self.step, finding, measurement), outcome), save=False)
            self.halt.carry_out()

    def begin_step(self) -> None:
        """Call before a step's first micro-batch, while the optimizer has not touched the weights."""
        self._is_judged = False
        self.passes.begin_step()
        if self._rollbacks:
            self._rollbacks.begin_step(self.secure_state)
        self.step = self.loop.step()

    def repeat_step(self, can_replay: bool) -> None:
        """The optimizer evaluates the step a second time, perhaps at other weights, as SAM does."""
        self.passes.current, self._is_judged = [], False
        self.passes.can_replay &= can_replay
        if self._rollbacks:
            self._rollbacks.step_repeats()

    def leave_out(self) -> None:
        """Call when the result was not `ok`, outside the optimizer. It raises `GuardHalt` if one is due."""
        self.passes.drop_gradients()
        self.halt.carry_out()

    def abandon_step(self) -> None:
        """An exception has cut the step short, and the loop may take it again."""
        self.passes.end()
        self.passes.current = []
        self.watchers.call("after_update")

    def end_step(self) -> bool:
        """Call after the update. Returns whether the loop had given `judge` a chance to see the step."""
        self.passes.end()
        if self._rollbacks:
            self._rollbacks.end_step()
        if not self._is_judged:  # so look at what the update left
            self.passes.current = []
            if measurement := self.secure_state():
                self.state.buffers.save()
                self._accept(measurement)
        self.recorder.finish_step(self.step)
        self.watchers.call("after_update")
        return self._is_judged

    def secure_state(self) -> Measurement | None:
        """Check the state outside a step, and roll back if it is bad. Returns the measurement if it is healthy."""
        if not self._policy or self.halt.is_asked:
            return None
        measurement = self.passes.measure_state()
        finding = detect(self.watchers.detectors, measurement)
        if finding is None or finding.scope != "state":
            return measurement
        finding = self.passes.locate(finding, measurement)
        incident = self._seek_remedy(Incident(self.step, finding, measurement))
        self._record(incident, self._act(incident, self._decide(incident)))
        self._is_void = bool(self.passes.current)
        self.halt.carry_out()
        return None
