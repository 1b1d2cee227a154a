"""What the three adapters share: choosing the guards, starting and ending a run, and the state to checkpoint."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from lightning.pytorch.loggers import WandbLogger
from torch import nn
from torch.amp import GradScaler

from guardtrain.compat import versions
from guardtrain.engine.halt import GuardHalt
from guardtrain.engine.inventory import is_mask
from guardtrain.engine.loop import Loop
from guardtrain.engine.recorder import Recorder
from guardtrain.engine.step import Engine
from guardtrain.engine.watcher import Detecting, Watcher
from guardtrain.errors import InputError
from guardtrain.faults.fault import Fault
from guardtrain.guards.base import Guard
from guardtrain.guards.blowup import BlowupGuard
from guardtrain.guards.defaults import default_guards
from guardtrain.guards.nonfinite import NonFiniteGuard
from guardtrain.guards.recovery import Recovery
from guardtrain.guards.regression import RegressionGuard
from guardtrain.guards.remedies.catalogue import Advice
from guardtrain.guards.remedies.guard import Remedies
from guardtrain.guards.spike import SpikeGuard
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import plain_name
from guardtrain.records.destination import Destination
from guardtrain.records.journal import FORMAT_VERSION, check_version
from guardtrain.records.views import View, WandbView

_OUR_DETECTORS = (NonFiniteGuard, BlowupGuard, SpikeGuard, RegressionGuard)
_OPTIMIZER_EVERY = 4
"""The built-in detectors need the optimizer's state only once in this many steps. A user's always gets it."""


class Session:
    """It is made before a checkpoint is loaded, and its engine once the model is on its device."""

    def __init__(self) -> None:
        self.trains = True
        """False for a replay, which overwrites whatever state the model comes with."""
        self.recorder = Recorder()
        self.engine: Engine | None = None
        self._implied_recovery, self._implied_regression = Recovery(), RegressionGuard()
        self._plain_buffers: list[tuple[str, Any]] = []
        self._running = ExitStack()

    def before_loading(self, model: nn.Module) -> None:
        """Infinities that a checkpoint brings to buffers which have none now are damage, and no masks."""
        self._plain_buffers = [
            (plain_name(name), buffer.shape)
            for name, buffer in model.named_buffers()
            if not nn.parameter.is_lazy(buffer) and not is_mask(buffer)
        ]

    def start(
        self,
        loop: Loop,
        guards: Sequence[Watcher],
        address: str,
        views: Sequence[View],
        log_every_n_steps: int,
        is_first_rank: bool,
    ) -> Engine:
        shards.gather_on(loop.device)
        recovery = next((guard for guard in guards if isinstance(guard, Recovery)), self._implied_recovery)
        if recovers := any(guard.needs_recovery for guard in guards):
            implied: list[Guard] = [NonFiniteGuard(), recovery]
            if any(isinstance(guard, SpikeGuard | Remedies) for guard in guards):
                implied.append(self._implied_regression)
            if not any(isinstance(guard, Remedies) for guard in guards):
                implied.append(Advice())
            guards = [
                *guards,
                *(each for each in implied if not any(isinstance(g, type(each)) for g in guards)),
            ]
        has_own_detector = any(isinstance(g, Detecting) and type(g) not in _OUR_DETECTORS for g in guards)
        optimizer_every = 1 if has_own_detector else _OPTIMIZER_EVERY
        saved = recovery.saved if recovers else None
        engine = Engine(loop, guards, self.recorder, saved, recovery.replay, optimizer_every)
        if loop.step():
            engine.passes.meter.inventory.masks |= dict.fromkeys(self._plain_buffers, False)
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
        if engine is not None and _status(error) in ("finished", "halted"):
            engine.come_to_end()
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
        self.recorder.load_state_dict(state["recorder"])
        self._implied_recovery.load_state_dict(state["recovery"])
        if state.get("regression"):
            self._implied_regression.load_state_dict(state["regression"])


def _status(error: BaseException | None) -> str:
    if error is None:
        return "finished"
    if isinstance(error, GuardHalt):
        return "halted"
    return "crashed" if isinstance(error, Exception) else "interrupted"


def if_enabled(scaler: GradScaler | None) -> GradScaler | None:
    return scaler if scaler is not None and scaler.is_enabled() else None


def views_of(loggers: Iterable[Any]) -> list[View]:
    return [(WandbView if isinstance(logger, WandbLogger) else View)(logger) for logger in loggers]


class GuardList:
    """The `guards=` of a loop that has no callbacks of Lightning's to save their state or plant faults."""

    def __init__(self, given: Iterable[Any] | None) -> None:
        if given is not None and not isinstance(given, Iterable):
            raise InputError(
                f"guards takes a list, and got {given!r}. Try guards=default_guards(your_guard)."
            )
        members = default_guards() if given is None else list(given)
        self.guards = [each for each in members if isinstance(each, Guard)]
        self.faults = [each for each in members if isinstance(each, Fault)]
        for each in members:
            if not isinstance(each, Guard | Fault):
                raise InputError(
                    f"guards has {each!r}, which is not an instance of a guard, a Detector or a Fault. "
                    "Lightning's other callbacks run only under its Trainer."
                )

    def new_session(self, model: nn.Module) -> Session:
        for guard in self.guards:
            guard.start_afresh()
        session = Session()
        session.before_loading(model)
        return session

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
