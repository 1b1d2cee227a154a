"""What the three adapters share: choosing the guards, starting and ending a run, and the state to checkpoint."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar

from torch.amp import GradScaler

from guardtrain.compat import versions
from guardtrain.core.guard import Guard
from guardtrain.core.halt import GuardHalt
from guardtrain.core.loop import Loop
from guardtrain.core.recorder import Recorder
from guardtrain.core.step import Engine, Remit
from guardtrain.diagnosis.guard import Diagnosis
from guardtrain.errors import InputError
from guardtrain.faults.fault import Fault
from guardtrain.guards.nonfinite import NonFiniteGuard
from guardtrain.guards.recovery import Recovery
from guardtrain.guards.regression import RegressionGuard
from guardtrain.guards.spike import SpikeGuard
from guardtrain.numerics import shards
from guardtrain.records import older
from guardtrain.records.destination import Destination
from guardtrain.records.journal import FORMAT_VERSION, check_version
from guardtrain.records.views import View
from guardtrain.remedies.catalogue import Advice
from guardtrain.remedies.guard import Remedies

G = TypeVar("G")


def first_of(kind: type[G], guards: Iterable[object]) -> G | None:
    return next((guard for guard in guards if isinstance(guard, kind)), None)


class Session:
    """It is made before a checkpoint is loaded, and its engine once the model is on its device."""

    def __init__(self, recorder: Recorder | None = None) -> None:
        self.trains = True
        """False for a replay, which overwrites whatever state the model comes with."""
        self.recorder = recorder or Recorder()
        self.engine: Engine | None = None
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
        shards.gather_on(loop.device)
        recovery, remit = first_of(Recovery, guards) or self._implied_recovery, None
        if any(guard.needs_recovery for guard in guards):
            remedies = first_of(Remedies, guards) or Advice()
            implied: list[Guard] = [NonFiniteGuard(), recovery, remedies]
            if any(isinstance(guard, SpikeGuard | Remedies) for guard in guards):
                implied.append(self._implied_regression)
            guards = [*guards, *(each for each in implied if not first_of(type(each), guards))]
            remit = Remit(recovery.policy, recovery.snapshot_plan, first_of(Diagnosis, guards), remedies)
        engine = Engine(loop, guards, self.recorder, remit, may_rerun=recovery.replay)
        home = Destination(address, loop.publishes_its_folder)
        self.recorder.start(home, loop.step(), views, log_every_n_steps, is_first_rank)
        self.engine = engine
        for sentence in versions.untested(loop.libraries):
            self.recorder.notice(sentence)
        self._running.enter_context(engine.running(self.trains))
        return engine

    def until_the_end(self, context: AbstractContextManager[Any]) -> None:
        self._running.enter_context(context)

    def stop(self, error: BaseException | None = None) -> None:
        engine, self.engine = self.engine, None
        if error and (moved := versions.moved_name(error)):
            error.add_note(moved)
        if engine is not None:
            engine.release(is_over=_status(error) in ("finished", "halted"))
        self._running.close()
        if engine is not None:
            self.recorder.finish(_status(error), engine.loop.step())

    def state_dict(self) -> dict[str, Any]:
        """One format version covers every guard's saved state, so it is checked here only."""
        states = {"recorder": self.recorder.state_dict(), "recovery": self._implied_recovery.state_dict()}
        return {
            "format_version": FORMAT_VERSION,
            **states,
            "regression": self._implied_regression.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_version(state, "The guards' state in this checkpoint")
        state = older.session(state)
        self.recorder.load_state_dict(state["recorder"])
        self._implied_recovery.load_state_dict(state["recovery"])
        if state["regression"]:
            self._implied_regression.load_state_dict(state["regression"])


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
        self.faults = [each for each in members if isinstance(each, Fault)]
        for each in members:
            if not isinstance(each, Guard | Fault):
                raise InputError(
                    f"guards has {each!r}, which is not an instance of a guard, a Detector or a Fault. "
                    "Lightning's other callbacks run only under its Trainer."
                )

    def new_session(self) -> Session:
        for guard in self.guards:
            guard.start_afresh()
        return Session()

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
