"""`attach`, and the life of its engine: when it starts, when the ranks first meet, and when it starts anew or ends."""

import atexit
import gc
import os
import sys
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from datetime import timedelta
from multiprocessing.util import Finalize
from types import TracebackType
from typing import Any, ClassVar, Self

from torch import nn
from torch.optim import Optimizer

from guardtrain.compat import pytorch
from guardtrain.core import ranks
from guardtrain.core.guard import Detector
from guardtrain.core.halt import GuardHalt
from guardtrain.errors import InputError
from guardtrain.loops.plain_checkpoints import HaltCheckpoint
from guardtrain.loops.script import discovery, interception
from guardtrain.loops.script.follower import Follower, levels
from guardtrain.loops.script.loop import ScriptLoop
from guardtrain.loops.session import DEFAULT_KINDS, GuardList, Session, listed_optimizers
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import unwrapped
from guardtrain.records.console import remark
from guardtrain.records.launch import DEFAULT_OUTPUT_DIR
from guardtrain.records.views import View, views_for

_PATIENCE = timedelta(seconds=60)
"""How long a rank waits at an optimizer's first update for the others to come to theirs."""
_FREE_STARTS, _STEPS_FOR_A_START = 10, 100
"""A start takes a search and a snapshot. So a script that makes an optimizer in every step soon gets no more."""


def attach(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    output_dir: str | os.PathLike[str] = DEFAULT_OUTPUT_DIR,
    *,
    guards: Iterable[Any] | None = None,
    loggers: Sequence[Any] | None = None,
    log_every_n_steps: int = 50,
) -> "Attachment":
    """Guard a training loop that stays as it is, with its own accumulation, clipping, scaler and schedulers.

    From here on, `optimizer.step()` leaves out an update whose gradients are bad, rolls back bad weights, and raises
    `GuardHalt` if nothing helps. With several ranks, all of them call this. Guarding ends with the process, or with
    `close()` on the result, which is also a context manager.

    Example:
        optimizer = torch.optim.AdamW(model.parameters())
        with guardtrain.attach(model, optimizer, output_dir="runs/a"):
            for x, y in loader:
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()

    Args:
        model: The model, with or without its wrappers.
        optimizer: One optimizer, or a list of them. One that you make later for this model is guarded too.
        output_dir: The run folder, as a path or an fsspec URL.
        guards: By default, those of `default_guards()`.
        loggers: Objects with `log_metrics(metrics, step)`. By default the active W&B run, if there is one.
        log_every_n_steps: How often the loggers get the metrics. The run folder gets every step's.
    """
    optimizers = listed_optimizers(optimizer)
    if not isinstance(model, nn.Module) or not optimizers:
        raise InputError(
            "attach takes a model and an optimizer, in that order. "
            f"It got {type(model).__name__} and {type(optimizer).__name__}."
        )
    for earlier in list(Attachment.open):
        if earlier.model is unwrapped(model):  # as when a notebook's cell runs again
            earlier.close()
    attachment = Attachment(os.fspath(output_dir), guards, loggers, log_every_n_steps, unwrapped(model))
    attachment.take(discovery.real_optimizers(optimizers))
    return attachment


class Attachment:
    """The guards of one script. With no model it takes every optimizer, as under `guardtrain run`."""

    open: ClassVar["weakref.WeakSet[Attachment]"] = weakref.WeakSet()

    def __init__(
        self,
        output_dir: str,
        guards: Iterable[Any] | None,
        loggers: Sequence[Any] | None,
        log_every_n_steps: int,
        model: nn.Module | None = None,
    ) -> None:
        self.step = 0
        """The number of steps so far, skipped ones included."""
        self.follower: Follower | None = None
        self.is_paused = False
        self._output_dir, self._loggers, self._interval = output_dir, loggers, log_every_n_steps
        self._list = GuardList([kind() for kind in DEFAULT_KINDS] if guards is None else guards)
        self._session = self._list.new_session(is_guest=True)
        self._model = None if model is None else weakref.ref(model)

        # Ordered sets of optimizers, which keep none alive
        self._unused: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self._waiting: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        """Those that have stepped unguarded, and join at the next chance."""
        self._guarded: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self._refused: weakref.WeakSet[Any] = weakref.WeakSet()

        self._called: weakref.ref[nn.Module] | None = None
        self._collectives: int | None = None
        """How many this rank had begun before the present step's first pass. None if it has had no pass."""
        self._has_met, self._starts = False, 0
        self._found: list[int] = []
        self._earlier_error = getattr(sys, "last_value", None)
        self._until_closed = ExitStack()
        self._until_closed.enter_context(interception.listening(self))
        self.open.add(self)
        if model is not None:
            Finalize(model, self._close_at_exit, exitpriority=0)

    @property
    def model(self) -> nn.Module | None:
        return self._model() if self._model else None

    def take(self, optimizers: Sequence[Any]) -> None:
        interception.intercept(optimizers)
        self._unused.update(dict.fromkeys(optimizers))

    def close(self, error: BaseException | None = None) -> None:
        """Stop guarding, and write the summary. The end of the process does this too."""
        if self not in self.open:
            return
        self.open.discard(self)
        if self._model and not self.step and error is None and shards.rank() == 0:
            remark("attach saw no step of its optimizer, so nothing was guarded.")
        if self.follower and self._has_met:
            self.follower.last_look()
        self.follower = None
        self._session.leave_model(is_over=error is None or isinstance(error, GuardHalt))
        self._session.stop(error)
        self._until_closed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close(error)

    def _close_at_exit(self) -> None:
        """Unlike `atexit`, this also runs in a process that `multiprocessing` has forked."""
        error = sys.exception() or getattr(sys, "last_value", None)
        self.close(None if error is self._earlier_error or isinstance(error, SystemExit) else error)

    # What the interception tells and asks

    def made(self, optimizer: Optimizer) -> None:
        if self._wants(optimizer):
            self._unused[optimizer] = None

    def follower_of_pass(self, module: nn.Module | None) -> Follower | None:
        if self._stands_back():
            return None
        if module is not None:
            self._called = weakref.ref(module)
        if self._collectives is None:
            self._collectives = pytorch.collectives_so_far() or 0
        if self.follower is None and self._unused and self._may_start():
            try:
                self._start(self._search(list(self._unused)))
            except Exception as error:
                self._failed(error)
        return self.follower

    def follower_of_update(self, optimizer: Any, has_closure: bool) -> Follower | None:
        if self._stands_back():
            return None
        is_known = self.follower is not None and self.follower.knows(optimizer)
        if not is_known and not self._wants(optimizer):
            return None
        if not is_known:
            self._waiting[optimizer] = None
        before, self._collectives = self._collectives, None
        if (before is not None or has_closure) and (self._waiting or (is_known and not self._has_met)):
            try:
                self._meet(optimizer, before)
            except Exception as error:
                self._failed(error)
            is_known = self.follower is not None and self.follower.knows(optimizer)
        return self.follower if is_known and self._has_met else None

    def _stands_back(self) -> bool:
        """`guardtrain run` leaves a script alone while that uses the guards itself."""
        if self._model is None and (
            self.is_paused or any(each is not self._session for each in Session.running)
        ):
            self._unused.clear()
            return True
        return False

    def _wants(self, optimizer: Any) -> bool:
        if optimizer in self._refused or optimizer not in discovery.real_optimizers([optimizer]):
            return False
        if self._model is None or optimizer in self._unused:
            return True
        weights = self.model.parameters() if self.model else ()
        return not set(map(id, weights)).isdisjoint(discovery.weights_of(optimizer))

    def _may_start(self) -> bool:
        return self._starts < _FREE_STARTS + self.step // _STEPS_FOR_A_START

    # Starting

    def _search(self, optimizers: Sequence[Any]) -> discovery.Found:
        return discovery.search(optimizers, self.model, self._called() if self._called else None)

    def _start(self, found: discovery.Found) -> None:
        """It talks to no other rank, and writes nothing."""
        session = self._session
        self._leave_model()
        if not found.optimizers:
            return
        self._starts += 1
        self._found = found.identities()
        self._guarded.update(dict.fromkeys(found.optimizers))
        everything = [each for optimizer in found.optimizers for each in levels(optimizer)]
        interception.intercept(everything)
        for optimizer in everything:
            self._unused.pop(optimizer, None)
        for optimizer in found.optimizers:
            Finalize(optimizer, self._optimizer_deleted)

        twins = list(map(_twin, found.optimizers))
        loop = ScriptLoop(*discovery.as_one(found.models), lambda: twins, lambda: self.step, "In a script")
        loop.checkpoints = HaltCheckpoint(session, lambda: {"step": self.step})
        engine = session.build(loop, self._list.guards)
        session.until_the_end(engine.running())
        self._list.plant_faults(session, loop, lambda: engine.is_in_step)
        if self.step:
            engine.guards.each(lambda guard: guard.adapt())
        self.follower = Follower(engine, loop, self._count_step, self._failed, self._list.faults)

    def _count_step(self) -> None:
        self.step += 1

    def _meet(self, optimizer: Any, collectives_before: int | None) -> None:
        """An update is the one moment at which all ranks are free to talk, if they train together at all."""
        session, waiting = self._session, list(self._waiting)
        self._waiting.clear()
        talked = collectives_before is None or pytorch.collectives_so_far() != collectives_before
        if waiting and not self._may_start():
            return self._refuse(
                waiting, "The script keeps making optimizers, and the newer ones are not guarded."
            )
        if not ranks.all_arrive(f"{self._output_dir}/{self.step}", _PATIENCE):
            self._starts = sys.maxsize  # so that nobody waits again
            message = f"Not all ranks take a step of {type(optimizer).__name__}, so it is not guarded."
            return self._refuse(waiting if self._has_met else [*waiting, *self._guarded], message)

        # A new optimizer that begins a step of its own takes over. An old one joins again if it steps again.
        staying = [] if self._has_met and optimizer in self._unused else list(self._guarded)
        found = self._search([*staying, *waiting, *self._unused])
        if self.follower is None or self._found != found.identities():
            self._start(found)
        if self.follower is None or session.engine is None or self._has_met:
            return None
        if any(map(pytorch.has_uneven_inputs, found.models)):
            return self._refuse(
                found.optimizers, "Under `Join` the ranks' steps differ, so they are not guarded."
            )
        if shards.world_size() > 1:
            # Under DDP the ranks are meant to talk. If they do not, they will be seen to drift apart.
            has_ddp = any(pytorch.data_parallel_ranks(model) > 1 for model in found.models)
            talked |= has_ddp or bool(session.engine.state.stacks)
            reports = shards.gather((talked, list(session.engine.state.weights)))
            if all(report == (False, reports[0][1]) for report in reports):
                self._until_closed.enter_context(shards.alone())

        views = views_for(self._loggers) if self._model else list[View]()
        session.open_records(self._output_dir, views, self._interval, shards.rank() == 0)
        # `atexit` runs the newest first, so this comes before W&B shuts down.
        atexit.register(Finalize(None, self._close_at_exit, exitpriority=0))
        self._has_met = True
        if collectives_before is not None:
            self.follower.begin_step()
        return session.meet()

    def _refuse(self, optimizers: Sequence[Any], reason: str) -> None:
        self._refused.update(each for optimizer in optimizers for each in levels(optimizer))
        (self._session.recorder.notice if self.step else remark)(reason)
        if not self._has_met:
            self._leave_model()

    # Ending

    def _leave_model(self) -> None:
        self.follower, self._has_met = None, False
        self._guarded.clear()
        self._session.leave_model()

    def _optimizer_deleted(self) -> None:
        if self.follower and not any(True for _ in self._guarded):
            self._leave_model()
            gc.collect()  # the engine's parts point to each other, and the script may need their memory at once

    def _failed(self, error: Exception) -> None:
        """A fault of the guards' own ends their watch, and not the run."""
        is_users = any(isinstance(guard, Detector) for guard in self._list.guards)
        if isinstance(error, GuardHalt | InputError) or is_users:
            self.close(error)
            raise error
        if self._has_met:
            ranks.confirm_failure("Guarding the script", error)
        recorder = self._session.recorder
        recorder.shield.report("Guarding the script", error)
        recorder.health.unwatched(f"The run was not guarded from step {self.step} on")
        self.close()


def _twin(optimizer: Any) -> Any:
    """Another object with the very same attributes. The engine holds that, so we see the script delete its own."""
    if not isinstance(optimizer, Optimizer) or hasattr(type(optimizer), "__del__"):
        return optimizer
    twin = object.__new__(type(optimizer))
    twin.__dict__ = vars(optimizer)
    return twin
