"""The guards in a loop of your own, with or without Fabric."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from types import TracebackType
from typing import Any, Self

import lightning.fabric
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from guardtrain.compat.lightning import fabric_strategy, optimizer_without_fabric, without_fabric
from guardtrain.compat.stacks import stack_of, stacks_of
from guardtrain.core.findings import StepResult
from guardtrain.core.loop import Coverage, Forward, Loop
from guardtrain.core.optimizers import held_by, with_inner
from guardtrain.core.raising import holds_nan
from guardtrain.core.step import Engine
from guardtrain.errors import InputError
from guardtrain.faults.fault import Fault
from guardtrain.loops.callbacks import default_guards
from guardtrain.loops.plain_checkpoints import HaltCheckpoint
from guardtrain.loops.plain_mistakes import SharedBuffers, refuse_accumulation
from guardtrain.loops.script.loop import precision_now
from guardtrain.loops.session import GuardList, if_enabled, listed_optimizers
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import Hook, unwrapped
from guardtrain.records.launch import DEFAULT_OUTPUT_DIR
from guardtrain.records.views import SharedWandbView, View, WandbView, views_for


class GuardedLoop:
    """Runs the forward and backward passes of your own loop, and says whether to apply the update.

    A bad step is retried, skipped or rolled back before `forward_backward` returns, and a bad update is rolled back
    before `optimizer.step` does. If nothing helps, the model and the optimizer are saved under `output_dir`, and
    `GuardHalt` is raised. With several ranks, all of them make the same calls. Put `state_dict()` in your checkpoints.

    Example:
        optimizer = torch.optim.AdamW(model.parameters())

        def loss_fn(batch):
            return torch.nn.functional.mse_loss(model(batch[0]), batch[1])

        with guardtrain.GuardedLoop(model, optimizer, loss_fn, output_dir="runs/a") as loop:
            for batch in loader:
                if loop.forward_backward(batch).ok:
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()

    Args:
        model: What `loss_fn` calls, with its DDP, FSDP2, Fabric or `torch.compile` wrappers.
        optimizer: One optimizer, or a list of them.
        loss_fn: Takes a batch and returns its loss. It runs again for a retry. Put autocast inside it.
        output_dir: The run folder, as a path or an fsspec URL.
        guards: By default, `default_guards()`.
        scaler: A GradScaler. The loss is scaled for you, and you call its `step` and `update` when `ok`.
        backward: What to call in place of `loss.backward()`. Under Fabric, pass `fabric.backward`.
        loggers: Objects with `log_metrics(metrics, step)`. By default Fabric's, or else the active W&B run.
        log_every_n_steps: How often the loggers get the metrics. The run folder gets every step's.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        loss_fn: Callable[[Any], Tensor],
        output_dir: str | os.PathLike[str] = DEFAULT_OUTPUT_DIR,
        *,
        guards: Iterable[Any] | None = None,
        scaler: torch.amp.GradScaler | None = None,
        backward: Callable[[Tensor], object] | None = None,
        loggers: Sequence[Any] | None = None,
        log_every_n_steps: int = 50,
    ) -> None:
        self._list = GuardList(default_guards() if guards is None else guards)
        self._loop = PlainLoop(model, optimizer, loss_fn, scaler, backward, self._list.faults)
        self._session = self._list.new_session()
        self._loop.checkpoints = HaltCheckpoint(self._session, self._state)
        self._output_dir, self._loggers, self._interval = os.fspath(output_dir), loggers, log_every_n_steps
        self._is_entered = self._is_running_step = False
        self._shared_buffers = SharedBuffers()

    @property
    def step(self) -> int:
        """The number of steps so far, skipped ones included. After `load_state_dict`, the step to go on from."""
        return self._loop.steps

    def __enter__(self) -> Self:
        if self._is_entered:
            raise InputError(
                "This GuardedLoop is already running. Use one `with` block around the whole loop."
            )
        self._is_entered = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if error is None:
                self.check_state()
        except BaseException as halt:
            error = halt
            raise
        finally:
            self._is_entered = False
            self._session.stop(error)

    def forward_backward(self, *micro_batches: Any) -> StepResult:
        """Clear the gradients, and run `loss_fn` and backward on each argument. A list is one batch.

        Each loss is divided by the number of micro-batches, and DDP reduces the gradients after the last one
        only. The result has `ok`, `loss`, `grad_norm` and, if the step had an incident, its `event`.
        """
        if not micro_batches:
            raise InputError(
                "forward_backward needs a batch. To accumulate, give each micro-batch as an argument."
            )
        self._shared_buffers.check(micro_batches)
        engine, loop = self._running_engine(), self._loop
        if engine.is_in_step:  # nothing else tells us that the last one is over
            engine.end_step()
        engine.begin_step()
        loop.note_autocast()
        self._is_running_step = True
        try:
            loop.clear_for_new_step()
            for index, batch in enumerate(micro_batches):
                for fault in self._list.faults:
                    fault.before_pass(batch)
                engine.passes.begin_pass((batch,))
                engine.passes.add_loss(
                    loop.run_micro_batch((batch,), index, len(micro_batches), engine.passes.forward)
                )
            result = engine.before_update()
            if not result.ok:
                engine.leave_out()
                engine.state.drain_stacks()
        except BaseException:
            engine.abandon_step()  # the caller may go on, as with a smaller batch after running out of memory
            raise
        finally:
            self._is_running_step = False
        engine.recorder.finish_step(loop.steps)
        loop.steps += 1
        return result

    def check_state(self) -> None:
        """Check the weights, and roll back if they are bad. Call it if your own code has changed them since the update.

        All ranks call it together. It is also called when the `with` block ends.
        """
        engine = self._running_engine()
        if engine.is_in_step:
            engine.end_step()
        engine.check_state()

    def state_dict(self) -> dict[str, Any]:
        """The step, the budgets and the detectors' history, for your own checkpoint.

        In a single process it calls `check_state` first. With several it cannot, since often only one saves.
        """
        if engine := self._session.engine:
            if shards.world_size() == 1:
                self.check_state()
            elif holds_nan([part.tensor for part in engine.state.parts("weights")]):
                engine.recorder.notice(
                    "The weights hold NaN. Call loop.check_state() on all ranks before saving."
                )
        return self._state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a checkpoint. Load the model and the optimizer too, before the next step."""
        if not isinstance(state, dict) or "step" not in state or "guards" not in state:
            raise InputError(
                "load_state_dict takes what GuardedLoop.state_dict returned, and this is something else."
            )
        self._session.stop(KeyboardInterrupt())
        self._list.load_state_dict(self._session, state)
        self._loop.steps = state["step"]

    def _state(self) -> dict[str, Any]:
        return self._list.state_dict(self._session) | {"step": self._loop.steps}

    def _running_engine(self) -> Engine:
        """The engine starts only now, so that a checkpoint may also be loaded inside the `with` block."""
        if not self._is_entered:
            raise InputError("Use a GuardedLoop inside its block: `with GuardedLoop(...) as loop:`.")
        session, loop = self._session, self._loop
        if (engine := session.engine) is None:
            loop.look_at_model()
            engine = session.start(
                loop, self._list.guards, self._output_dir, self._views(), self._interval, shards.rank() == 0
            )
            self._list.plant_faults(session, loop, lambda: self._is_running_step)
            session.until_the_end(register_optimizer_step_post_hook(Hook(loop.note_update)))
        return engine

    def _views(self) -> list[View]:
        loggers = self._loggers if self._loggers is not None else self._loop.fabric_loggers()
        views = views_for(loggers)
        is_default = self._loggers is None and not any(isinstance(view, WandbView) for view in views)
        return views + (SharedWandbView.of_active_run() if is_default else [])


class PlainLoop(Loop):
    name, replay_arguments, loads_checkpoints = "plain", "model, loss_fn=loss_fn", False

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        loss_fn: Callable[[Any], Tensor],
        scaler: torch.amp.GradScaler | None,
        backward: Callable[[Tensor], object] | None,
        faults: Sequence[Fault],
    ) -> None:
        optimizers = listed_optimizers(optimizer)
        if not isinstance(model, nn.Module) or not callable(loss_fn) or not optimizers:
            given = ", ".join(type(each).__name__ for each in (model, optimizer, loss_fn))
            raise InputError(
                f"GuardedLoop takes a model, an optimizer and a loss function, in that order. It got {given}."
            )
        strategy = fabric_strategy(model) or fabric_strategy(optimizers[0])
        if strategy and backward is None:
            raise InputError(
                "Fabric has set this model up, so it must run backward. Pass backward=fabric.backward."
            )
        self.steps, self._loss_fn, self._faults = 0, loss_fn, faults
        self.outermost = without_fabric(model)
        self.model = unwrapped(self.outermost)
        self._framework = getattr(backward, "__self__", None)
        refuse_accumulation(self.outermost, self._framework, *optimizers)
        engines = getattr(self.outermost, "optimizer", None)
        if stack_of(engines):
            optimizers = [engines]  # DeepSpeed's, around the one that it was given
        self._optimizers = self._cleared = list(map(optimizer_without_fabric, optimizers))
        if not any(self._trains_model(each) or len(with_inner([each])) > 1 for each in self._optimizers):
            raise InputError(
                "The optimizer holds none of this model's weights. Make it from model.parameters(), "
                "after the model has been sharded."
            )
        self._backward = backward or Tensor.backward
        own_scaler = getattr(strategy.precision if strategy else self._framework, "scaler", None)
        scaler = scaler or own_scaler
        self.scaler = if_enabled(scaler)
        self._scales_loss = self.scaler is not None and scaler is not own_scaler
        self.precision = self._own_precision = strategy.precision.precision if strategy else "32-true"
        self.coverage = _coverage(self._optimizers, strategy)

    def look_at_model(self) -> None:
        self.checks_before_saves = shards.world_size() == 1  # of several ranks, often only one saves
        self.device = shards.device_of(self.model, held_by(self._optimizers))
        self._ddp = next(
            (m for m in self.outermost.modules() if isinstance(m, DistributedDataParallel)), None
        )

    def fabric_loggers(self) -> list[Any]:
        return list(self._framework.loggers) if isinstance(self._framework, lightning.fabric.Fabric) else []

    def note_autocast(self) -> None:
        """An autocast around `forward_backward` is not in `loss_fn`, so a bundle has to tell of it."""
        self.precision = precision_now(self.device) or self._own_precision

    def note_update(self, optimizer: Optimizer, *_: Any) -> None:
        """Guard an optimizer that we were not given. It takes the place of those whose weights it has taken."""
        if (
            optimizer in self._optimizers
            or optimizer in with_inner(self._optimizers)
            or not self._trains_model(optimizer)
        ):
            return
        taken, live = _weights_of(optimizer), set(map(id, self.model.parameters()))

        def joining(others: list[Optimizer]) -> list[Optimizer]:
            return [*(old for old in others if (_weights_of(old) & live) - taken), optimizer]

        if not taken.isdisjoint(set().union(*map(_weights_of, self._cleared))):
            self._cleared = joining(self._cleared)
        self._optimizers = joining(self._optimizers)

    def clear_for_new_step(self) -> None:
        """The gradients of an optimizer that trains other weights are the user's, who may be accumulating them."""
        for optimizer in self._cleared:
            optimizer.zero_grad()

    def _trains_model(self, optimizer: Optimizer) -> bool:
        return not _weights_of(optimizer).isdisjoint(map(id, self.model.parameters()))

    def step(self) -> int:
        return self.steps

    def optimizers(self) -> Sequence[Optimizer]:
        return self._optimizers

    def run_micro_batch(self, args: tuple[Any, ...], index: int, count: int, forward: Forward) -> Tensor:
        with self._ddp.no_sync() if self._ddp and index < count - 1 else nullcontext():
            loss = forward(lambda: self._loss_fn(args[0]))
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                got = (
                    f"a tensor of shape {list(loss.shape)}"
                    if isinstance(loss, Tensor)
                    else type(loss).__name__
                )
                raise InputError(
                    f"loss_fn must return the loss as a tensor with one element, and it returned {got}."
                )
            if not loss.requires_grad:
                raise InputError(
                    "The loss has no gradient. Do not detach it, or call forward_backward under no_grad."
                )
            share = loss / count if count > 1 else loss
            self._backward(self.scaler.scale(share) if self.scaler and self._scales_loss else share)
        for fault in self._faults:
            fault.after_backward()
        return loss


def _weights_of(optimizer: Optimizer) -> set[int]:
    return set(map(id, held_by([optimizer])))


def _coverage(optimizers: Sequence[Optimizer], strategy: object) -> Coverage:
    kinds = lightning.fabric.strategies
    if isinstance(strategy, kinds.XLAStrategy | kinds.XLAFSDPStrategy | kinds.SingleDeviceXLAStrategy):
        return Coverage.watch_only(type(strategy).__name__)
    stacks = stacks_of(optimizers)
    if not all(stack.is_in_memory for stack in stacks):
        return Coverage.watch_only("offloading to NVMe")
    if stacks:
        return Coverage(
            reruns=False,
            notice=f"Under {stacks[0].name}, a bad step is skipped or rolled back, and is not retried.",
        )
    if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in optimizers):
        return Coverage(
            notice="With LBFGS, each call of forward_backward counts as a step, and one that fails inside the closure "
            "cannot undo the moves that the optimizer has already made."
        )
    return Coverage()
