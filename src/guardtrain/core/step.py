"""The step that all guards share. It takes two looks, each with one collective and one read by the host:

    begin_step      the user's forward and backward passes follow, each shown to `passes`
    before_update   the loss and the gradients: may they be applied?
    after_update    the state: has the update left it sound?
    end_step

An adapter in `loops` makes these calls. A healthy step is only observed, and `incidents.py` deals with any other.
Every choice is made from numbers that all ranks share, so all ranks take the same path.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.optim import Optimizer

from guardtrain.compat import calls, pytorch
from guardtrain.core import ranks
from guardtrain.core.detection import first_beyond, locate
from guardtrain.core.events import build_event
from guardtrain.core.findings import Incident, StepResult
from guardtrain.core.guard import Guard, Guards, Run
from guardtrain.core.halt import Halt
from guardtrain.core.health import FAILING
from guardtrain.core.incidents import Diagnosing, Handler, Remedying
from guardtrain.core.loop import Loop
from guardtrain.core.measurement import Measurement
from guardtrain.core.passes import Passes
from guardtrain.core.policy import Decision, Policy
from guardtrain.core.recorder import Recorder
from guardtrain.core.snapshots import SnapshotPlan, Snapshots
from guardtrain.core.state import State
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import Hook
from guardtrain.records.event import Event

_OPTIMIZER_EVERY = 4
"""The optimizer's state is twice the size of the weights, and can do harm only through them or through a copy. So
it is read in one step out of this many, and before each snapshot and save."""


@dataclass(frozen=True)
class Remit:
    """What may be done about a step that has failed."""

    policy: Policy
    snapshots: SnapshotPlan
    diagnosis: Diagnosing | None
    remedies: Remedying


class Engine:
    """One run of one loop. All ranks call its methods together."""

    def __init__(
        self, loop: Loop, guards: Sequence[Guard], recorder: Recorder, remit: Remit | None, may_rerun: bool
    ) -> None:
        """Without a `remit`, or in a loop where the guards cannot act, findings are only logged."""
        diagnosis = remit.diagnosis if remit else None
        remit = remit if loop.coverage.acts else None
        self.loop, self.recorder, self.state = loop, recorder, State(loop)
        self._acts = remit is not None
        self._policy = remit.policy if remit else None
        self._remedies = remit.remedies if remit else None
        self._snapshots = Snapshots(remit.snapshots, loop, self.state, recorder) if remit else None
        self.halt = Halt(recorder, loop.checkpoints, self._is_sound)
        may_rerun = may_rerun and loop.coverage.reruns
        self.run = Run(loop, self.state, recorder, self.halt, self._snapshots, may_rerun, guards)
        self.guards = Guards(self.run)
        self.passes = Passes(self.run, self.guards, diagnosis.saw_bad_values if diagnosis else bool)
        self.handler = Handler(self.run, self.guards, self.passes, self._policy, diagnosis, self._remedies)

        self.step = loop.step()
        """The step that began last. If the state is found bad between two steps, this one is blamed."""
        self.is_in_step = False
        self.saw_gradients = False
        """Whether the step has had its look before the update."""
        self._awaits_update = False
        """Whether that look has let the update through, so that the optimizer's hook takes the second."""
        self._state_after: Measurement | None = None
        """What the second look has shown, once it has been taken."""
        self.last_state: Measurement | None = None
        self._is_running = False
        self.is_left_out = False
        """Whether the step's update was skipped or rolled back."""
        self._generation = self.state.generation
        self._updates = _Updates()

    def before_update(self) -> StepResult:
        """Say whether the gradients that are in place may be applied. If not, the adapter calls `leave_out`."""
        self.passes.end_pass()
        self.saw_gradients, snapshots = True, self._snapshots

        # Measure. The state has been looked at after the last update, so it is read again only if it is about to
        # be copied, if a user's detector may want it, or if the step stands out.
        is_wanted = self.guards.has_detector or bool(snapshots and snapshots.is_due(self.step))
        measurement = self.passes.measure(with_state=is_wanted)
        self._notice_new_weights()
        incident = self.guards.check(self.step, measurement)
        stands_out = incident and (incident.has_failed or incident.finding.kind == "spike")
        if stands_out and not measurement.has_state:
            measurement = self.passes.measure(with_state=True)
            incident = self.guards.check(self.step, measurement)

        # If a guard has found something, retry the step or find out why it fails.
        if incident:
            incident = self.handler.examine(incident)
            measurement = incident.cured or measurement
        has_failed = incident is not None and incident.has_failed
        self.guards.each(lambda guard: guard.after_passes(measurement, has_failed))
        event = None
        if incident:
            incident, event = self.handler.respond(self.handler.diagnose(incident))

        # A run whose steps pass may still be unstable. Only `Remedies` looks into that, if the user has added it.
        if self._remedies and not has_failed and not measurement.scaler_overflowed:
            unstable = None
            with ranks.together(self.run.shield, "Remedies"):
                unstable = self._remedies.review(measurement, self.handler)
            if unstable:
                incident, event = self.handler.respond(unstable)

        # Apply the step, or leave it out.
        measurement = (incident and incident.cured) or measurement
        has_failed = incident is not None and incident.has_failed
        ok = not self.halt.is_asked and not (has_failed and self._acts)
        if ok and not has_failed and not measurement.scaler_overflowed:
            self.passes.keep_as_good()
            self.guards.accept(measurement)
            self._passed(measurement)
        self.is_left_out, self._awaits_update = not ok, ok and not measurement.scaler_overflowed
        return StepResult(ok, measurement.loss, measurement.grad_norm, event.record() if event else None)

    def after_update(self, is_before_save: bool = False) -> None:
        """Look at the state, and roll back if it is bad, before anything else can take it in.

        A hook on the optimizer calls this. If there is no such call, `end_step` makes up for it.
        """
        self.passes.current = []
        # A copy may follow with no further look: a save, or a snapshot in a loop that has no first look.
        may_be_copied = is_before_save or not (self.saw_gradients and self.loop.checks_before_saves)
        is_due = may_be_copied or not self._acts or self.step % _OPTIMIZER_EVERY == 0
        measurement = self._look_at_state(with_optimizer=is_due)
        # A step that has had no first look passes here.
        if measurement and self.is_in_step and not (self.saw_gradients or self.is_left_out):
            self.state.buffers.save()
            self._passed(measurement)
        self._state_after = self.last_state = measurement or self.passes.measure_state(step=self.step)

    def _look_at_state(self, with_optimizer: bool) -> Measurement | None:
        """None if the state was bad."""
        if self._remedies:
            with self.run.shield("A remedy"):
                self._remedies.after_update()
        measurement = self.passes.measure_state(with_optimizer, self.step)
        self._notice_new_weights()
        incident = self.guards.check(self.step, measurement)
        if incident is None or not incident.has_failed:
            return measurement
        self.handler.respond(self.handler.diagnose(self.handler.examine(incident)))
        self.is_left_out = self._acts
        self.halt.carry_out()
        return None

    def _passed(self, measurement: Measurement) -> None:
        self.recorder.health.close(FAILING)
        if self._policy and self._snapshots:
            self._policy.passed()
            if measurement.has_state:
                self._snapshots.keep(self.loop.step())
            self._snapshots.reserve()

    def _notice_new_weights(self) -> None:
        if self._generation != self.state.generation:
            self._generation = self.state.generation
            self.guards.each(lambda guard: guard.adapt())  # a new head brings a new level of loss

    # What the adapter calls around the two looks

    def begin_step(self, saves_buffers: bool = True) -> None:
        """Call before a step's first micro-batch, while the optimizer has not touched the weights."""
        self.step, self._state_after, self.is_in_step = self.loop.step(), None, True
        self.saw_gradients = self._awaits_update = self.is_left_out = False
        self.passes.begin_step(saves_buffers=saves_buffers)
        self._updates.follow(list(self.loop.optimizers()), self.on_update)
        if self._snapshots:
            self._snapshots.begin_step(self.step)

    def repeat_step(self, is_repeatable: bool) -> None:
        """The optimizer evaluates the step a second time, perhaps at other weights, as SAM does."""
        self.passes.begin_step(is_repeatable)
        if self._snapshots:
            self._snapshots.weights_may_have_moved()

    def on_update(self, optimizer: Optimizer, *_: Any) -> None:
        """One of the optimizers has taken its step. Its own hook calls this, if it has hooks."""
        if calls.is_capturing():
            self.run.notice(
                "The replays of a CUDA graph are not guarded. Take the optimizer's step outside it."
            )
            self.run.health.unwatched("The updates in a CUDA graph were not watched")
        elif self._awaits_update:
            self._state_after = None
            if self._updates.may_be_last(optimizer):
                self.after_update()
            if self.is_left_out and not self.loop.scaler:  # a scaler refuses a step without gradients
                self._updates.cancel_the_rest()

    @property
    def is_done(self) -> bool:
        """Whether nothing but `end_step` remains of this step."""
        return self._state_after is not None or not self._awaits_update

    def veto(self, event: Event) -> None:
        """The adapter knows of a reason not to apply gradients that have passed."""
        self.is_left_out, self._awaits_update = True, False
        self.run.report(event)

    def leave_out(self) -> None:
        """Call when the result was not `ok`, outside the optimizer. It raises `GuardHalt` if one is due."""
        self.passes.drop_gradients()
        self.halt.carry_out()

    def finish_update(self) -> None:
        """Call once no optimizer will step any more. It takes the second look, unless that has been taken."""
        self._awaits_update = False
        self._look_once()

    def _look_once(self) -> None:
        self.passes.end_pass()
        if self._state_after is None:
            self.after_update()

    def end_step(self) -> None:
        """A plain loop can get here before its update, as for a save. That update is still looked at."""
        self._look_once()
        state, self.is_in_step = self._state_after, False
        assert state
        self.recorder.finish_step(self.step)
        self.guards.each(lambda guard: guard.after_step(state))
        if self._snapshots:
            self._snapshots.after_step(self.step)

    def abandon_step(self) -> None:
        """An exception has cut the step short, and the loop may take it again."""
        self.passes.end_pass()
        self.is_in_step = False

    def check_state(self) -> None:
        """Look at the state once more before a save or a validation, since the user's code may have written to it.

        Between two micro-batches no update has come since the last look, and a rollback would tear the step.
        """
        is_mid_step = self.is_in_step and self._state_after is None
        if self._acts and not is_mid_step and not self.halt.is_asked:
            self.after_update(is_before_save=True)
            assert self._snapshots
            self._snapshots.finish_writing()

    def after_validation(self, metrics: Mapping[str, float]) -> None:
        metrics = shards.gather(metrics)[0]  # a metric that is not synced differs between the ranks
        self.guards.each(lambda guard: guard.after_validation(metrics))

    # The start and the end of the run

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds the run, and attaches the guards. It does not talk to other ranks, unless a resume is checked."""
        with ExitStack() as stack:
            stack.callback(self.state.moving_numbers.release)
            stack.callback(self._updates.release)
            for guard in self.guards.all:
                stack.enter_context(guard.joined(self.run))
            stack.callback(self.passes.end_pass)
            if self._snapshots:
                self.state.buffers.save()
            self._is_running = True
            yield

    def meet(self, trains: bool = True) -> None:
        """The ranks' first look together. If the run `trains`, bad state is refused and good state kept.

        The first passes may have run already: a pipeline's stages cannot wait for each other any sooner.
        """
        self.state.follow()
        self.state.share()
        self._generation = self.state.generation
        measurement = self.passes.measure_state(statistics="earlier statistics")
        if self._snapshots:
            self._snapshots.open()
            if trains:
                self._refuse_bad_start(measurement)
                self._snapshots.keep(self.step)

    def release(self, is_over: bool) -> None:
        """`is_over` tells that the run has finished or halted, and was not merely cut short."""
        self.passes.current, self.passes.last_good = [], []
        fault = self.recorder.last_fault
        if fault and self._policy and self._policy.is_stuck(self.loop.step()) and not self.halt.is_asked:
            self.run.health.open(FAILING, f"{fault.text}, and the steps still fail. {fault.advice}", None)
        for guard in self.guards.all if self._is_running else ():
            with self.run.shield(type(guard).__name__):
                guard.at_end(self.last_state)
        if self._snapshots:
            self._snapshots.release(is_over)

    def _refuse_bad_start(self, measurement: Measurement) -> None:
        incident = self.guards.check(self.step, measurement)
        if incident and incident.has_failed:
            finding = replace(locate(incident.finding, self.state), phase="init")
            advice = (
                "Resume from an earlier checkpoint."
                if self.step
                else "Check how it is initialised or loaded."
            )
            decision = Decision("halt", reason=f"It was there before the first step. {advice}")
            self.halt.ask(build_event(Incident(self.step, finding, measurement), decision), save=False)
            self.halt.carry_out()

    def _is_sound(self) -> bool:
        """NaN counts even in a run that has no guard for it."""
        measurement = self.passes.measure_state()
        return not first_beyond(measurement) and not self.guards.check(self.step, measurement)


class _Updates:
    """Hooks on the optimizers, which run before any of the user's. Of several, only the last to step needs a look."""

    def __init__(self) -> None:
        self._hooks = ExitStack()
        self._optimizers: list[Optimizer] = []
        self._stepped: list[Optimizer] = []
        self._have_been_last: set[Optimizer] = set()

    def follow(self, optimizers: list[Optimizer], hook: Callable[..., None]) -> None:
        """Call between steps."""
        self._have_been_last.update(self._stepped[-1:])
        self._stepped = []
        if optimizers != self._optimizers:
            self.release()
            self._optimizers, self._have_been_last = optimizers, {*optimizers[-1:]}
            for optimizer in filter(pytorch.has_step_hooks, optimizers):
                self._hooks.enter_context(pytorch.first_after_step(optimizer, Hook(partial(hook, optimizer))))

    def may_be_last(self, optimizer: Optimizer) -> bool:
        self._stepped.append(optimizer)
        return optimizer in self._have_been_last

    def cancel_the_rest(self) -> None:
        """After a rollback, those that have not stepped yet must not apply this step's gradients."""
        for optimizer in self._optimizers:
            if optimizer not in self._stepped:
                optimizer.zero_grad()

    def release(self) -> None:
        self._hooks.close()
        self._optimizers = []
