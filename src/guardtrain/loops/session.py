"""What the adapters share: choosing the guards, starting and ending a run, and the state to checkpoint."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, ClassVar, TypeVar
from weakref import WeakSet

from torch.amp import GradScaler

from guardtrain.compat import versions
from guardtrain.core.findings import StepResult
from guardtrain.core.guard import Guard
from guardtrain.core.halt import GuardHalt
from guardtrain.core.loop import Loop
from guardtrain.core.recorder import Recorder
from guardtrain.core.state import State
from guardtrain.core.step import Engine, Remit
from guardtrain.diagnosis.guard import Diagnosis
from guardtrain.errors import InputError
from guardtrain.guards.blowup import BlowupGuard
from guardtrain.guards.drift import DriftGuard
from guardtrain.guards.monitor import GradNormMonitor
from guardtrain.guards.nonfinite import NonFiniteGuard
from guardtrain.guards.recovery import Recovery
from guardtrain.guards.regression import RegressionGuard
from guardtrain.guards.setup.guard import SetupGuard
from guardtrain.guards.spike import SpikeGuard
from guardtrain.guards.validation import ValidationGuard
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import Models
from guardtrain.records import launch, older
from guardtrain.records.console import remark
from guardtrain.records.destination import Destination
from guardtrain.records.journal import FORMAT_VERSION, check_version
from guardtrain.records.views import View
from guardtrain.remedies.catalogue import Advice
from guardtrain.remedies.guard import Remedies

G = TypeVar("G")
DEFAULT_KINDS: tuple[type[Guard], ...] = (
    *(NonFiniteGuard, BlowupGuard, SpikeGuard, RegressionGuard, Recovery),
    *(Diagnosis, ValidationGuard, DriftGuard, SetupGuard, GradNormMonitor),
)


def first_of(kind: type[G], guards: Iterable[object]) -> G | None:
    return next((guard for guard in guards if isinstance(guard, kind)), None)


def listed_optimizers(given: Any) -> list[Any]:
    """An argument that takes one optimizer or a list of them, as a list. It is empty if one is no optimizer."""
    optimizers = list(given) if isinstance(given, list | tuple) else [given]
    return optimizers if all(hasattr(each, "param_groups") for each in optimizers) else []


def acts_in(callback: object, base: type, hooks: Sequence[str]) -> bool:
    """Whether it is a callback of the user's that has one of these hooks of its own."""
    kind = type(callback)
    return not isinstance(callback, Guard) and any(
        getattr(kind, h, None) is not getattr(base, h) for h in hooks
    )


def is_recovered(result: StepResult) -> bool:
    """Whether the step has failed and then passed, so that a rerun's results take the place of its own."""
    return result.ok and result.event is not None and result.event["action"] != "log"


class Session:
    """It is made before a checkpoint is loaded, and its engine once the model is on its device."""

    running: ClassVar[WeakSet["Session"]] = WeakSet()
    """Those of this process that have an engine."""

    def __init__(self, recorder: Recorder | None = None) -> None:
        self.trains = True
        """False for a replay, which overwrites whatever state the model comes with."""
        self.recorder = recorder or Recorder()
        self.engine: Engine | None = None
        self._steps: int | None = None
        """While the records are open, the count of steps when an engine last began or ended."""
        self._implied_recovery, self._implied_regression = Recovery(), RegressionGuard()
        self._running = ExitStack()

    def start(
        self,
        loop: Loop,
        guards: Sequence[Guard],
        address: str,
        views: Sequence[View],
        log_every_n_steps: int,
        is_first_rank: bool,
    ) -> Engine:
        """All ranks call this together. A script takes its four parts in another order."""
        engine = self.build(loop, guards)
        self.open_records(address, views, log_every_n_steps, is_first_rank)
        self.until_the_end(engine.running())
        self.meet()
        return engine

    def build(self, loop: Loop, guards: Sequence[Guard]) -> Engine:
        """It does not talk to other ranks, and writes nothing."""
        shards.gather_on(loop.device)
        recovery, remit = first_of(Recovery, guards) or self._implied_recovery, None
        if any(guard.needs_recovery for guard in guards):
            remedies = first_of(Remedies, guards) or Advice()
            implied: list[Guard] = [NonFiniteGuard(), recovery, remedies]
            if any(isinstance(guard, SpikeGuard | Remedies) for guard in guards):
                implied.append(self._implied_regression)
            guards = [*guards, *(each for each in implied if not first_of(type(each), guards))]
            remit = Remit(recovery.policy, recovery.snapshot_plan, first_of(Diagnosis, guards), remedies)
        self.engine = Engine(loop, guards, self.recorder, remit, may_rerun=recovery.replay)
        self.running.add(self)
        return self.engine

    def open_records(
        self, address: str, views: Sequence[View], log_every_n_steps: int, is_first_rank: bool
    ) -> None:
        """Those that are open already stay so, for an engine that takes over from another."""
        assert self.engine
        if self._steps is None:
            loop = self.engine.loop
            home = Destination(address, loop.publishes_its_folder)
            self.recorder.tells_story &= self.trains and not launch.Launch.of_this_process()
            self.recorder.start(home, loop.step(), views, log_every_n_steps, is_first_rank)
            self._steps = loop.step()
            if self.trains:
                launch.tell_launcher(self.recorder.destination.address_of())

    def meet(self) -> None:
        engine, recorder = self.engine, self.recorder
        assert engine
        if recorder.is_guest and shards.rank() == 0:
            remark(f"Guarding {_describe(engine.state)}. Records go to {recorder.destination.address_of()}.")
        for sentence in filter(
            None, [engine.loop.coverage.notice, *versions.untested(engine.loop.libraries)]
        ):
            recorder.notice(sentence)
        engine.meet(self.trains)

    def until_the_end(self, context: AbstractContextManager[Any]) -> None:
        self._running.enter_context(context)

    def release(self, is_over: bool = True) -> None:
        """End the engine, and leave the records open. It does not talk to other ranks."""
        engine, self.engine = self.engine, None
        self.running.discard(self)
        if engine is not None:
            engine.release(is_over)
            self._steps = None if self._steps is None else engine.loop.step()
        self._running.close()

    def leave_model(self, is_over: bool = True) -> None:
        """`release`, and let go of every tensor, so that a script gets back the memory of a model that it deletes."""
        guards = self.engine.guards.all if self.engine else ()
        self.release(is_over)
        for guard in guards:
            guard.leave()

    def stop(self, error: BaseException | None = None) -> None:
        if error and (moved := versions.moved_name(error)):
            error.add_note(moved)
        status = _status(error)
        self.release(is_over=status in ("finished", "halted"))
        steps, self._steps = self._steps, None
        if steps is not None:
            self.recorder.finish(status, steps)

    def state_dict(self) -> dict[str, Any]:
        """One format version covers every guard's saved state, so it is checked here only."""
        return {
            "format_version": FORMAT_VERSION,
            "recorder": self.recorder.state_dict(),
            "recovery": self._implied_recovery.state_dict(),
            "regression": self._implied_regression.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_version(state, "The guards' state in this checkpoint")
        state = older.session(state)
        self.recorder.load_state_dict(state["recorder"])
        self._implied_recovery.load_state_dict(state["recovery"])
        if state["regression"]:
            self._implied_regression.load_state_dict(state["regression"])


def _describe(state: State) -> str:
    optimizers = [
        *(stack.name for stack in state.stacks),
        *(type(each).__name__ for each in state.optimizers),
    ]
    ranks = f" on {shards.world_size()} ranks" if shards.world_size() > 1 else ""
    module = state.model.module
    models = dict(module.named_children()) if isinstance(module, Models) else [type(module).__name__]
    return f"{' and '.join(models)} with {' and '.join(dict.fromkeys(optimizers))}{ranks}"


def _status(error: BaseException | None) -> str:
    if error is None:
        return "finished"
    if isinstance(error, GuardHalt):
        return "halted"
    return "crashed" if isinstance(error, Exception) else "interrupted"


def if_enabled(scaler: GradScaler | None) -> GradScaler | None:
    return scaler if scaler is not None and scaler.is_enabled() else None


class GuardList:
    """The `guards=` of a loop that has no callbacks of Lightning's to save their state or plant faults."""

    def __init__(self, given: Iterable[Any]) -> None:
        if not isinstance(given, Iterable):
            raise InputError(
                f"guards takes a list, and got {given!r}. Try guards=default_guards(your_guard)."
            )
        members = list(given)
        self.guards: list[Any] = [each for each in members if isinstance(each, Guard)]
        # A fault is a callback, so its class would bring Lightning into a script that has none.
        self.faults = [each for each in members if hasattr(type(each), "plant")]
        for each in members:
            if not any(each is known for known in (*self.guards, *self.faults)):
                raise InputError(
                    f"guards has {each!r}, which is not an instance of a guard, a Detector or a Fault. "
                    "Lightning's other callbacks run only under its Trainer."
                )

    def new_session(self, is_guest: bool = False) -> Session:
        for guard in self.guards:
            guard.start_afresh()
        return Session(Recorder(is_guest))

    def plant_faults(self, session: Session, loop: Loop, is_training: Callable[[], bool]) -> None:
        stack = ExitStack()
        session.until_the_end(stack)
        for fault in self.faults:
            stack.callback(fault.remove)
            fault.plant(loop.model, lambda: loop.step() if is_training() else None, loop.optimizers)

    def state_dict(self, session: Session) -> dict[str, Any]:
        states = {guard.state_key: guard.state_dict() for guard in self.guards}
        return session.state_dict() | {"guards": {key: state for key, state in states.items() if state}}

    def load_state_dict(self, session: Session, state: dict[str, Any]) -> None:
        session.load_state_dict(state)
        for guard in self.guards:
            if guard.state_key in state["guards"]:
                guard.load_state_dict(state["guards"][guard.state_key])
