"""One fit of Lightning's `Trainer`, as the engine's loop.

For the length of the fit it stands in front of a few methods, on this trainer's own objects, because no hook can
do what they do:

- the loop that runs one batch, to see the weights before the optimizer does, and to hand on a retry's outputs;
- `strategy.training_step` and `validation_step`, to see the exact arguments and random state of a pass;
- `strategy.optimizer_step`, to leave it before any update. That is a true skip for any optimizer, and clipping
  and the module's own hooks never meet missing gradients;
- the precision plugin's hooks and clipping, to run them early for gradients that they may mend;
- the reader of a batch's logged values, to take out a failed pass's NaN after the last hook that can log;
- `trainer.save_checkpoint`, to check the state before anyone saves it.

With manual optimisation, LBFGS or DeepSpeed, Lightning does not know what makes a step. There the module is followed as
a script would be.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer, strategies
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torch.optim import Optimizer

from guardtrain.compat import lightning, pytorch
from guardtrain.compat.patching import existing, replaced, wrapped
from guardtrain.core.guard import Guard
from guardtrain.core.loop import Checkpoints, Coverage, Forward, Loop
from guardtrain.core.passes import loss_of
from guardtrain.core.step import Engine
from guardtrain.guards.validation import ValidationGuard
from guardtrain.loops.lightning_checkpoints import LightningCheckpoints
from guardtrain.loops.lightning_logs import LoggedValues
from guardtrain.loops.requeue import DeferredRequeue
from guardtrain.loops.script.interception import following
from guardtrain.loops.script.loop import ScriptLoop
from guardtrain.loops.session import Session, acts_in, first_of, if_enabled, is_recovered
from guardtrain.records.views import views_for

_HOOKS = (
    *("on_train_batch_start", "on_train_batch_end", "on_train_epoch_start", "on_train_epoch_end"),
    *("on_after_backward", "on_before_optimizer_step", "on_before_zero_grad"),
)


class _LeaveStep(Exception):
    """Unwinds out of `optimizer.step`, before its update."""


class _AlreadyFinished(Exception):
    """Unwinds out of the hooks before the update, because `finish_gradients` has run the rest of them."""


class LightningLoop(Loop):
    """One fit."""

    name, libraries = "lightning", ("torch", "lightning")
    engine: Engine

    def __init__(self, trainer: Trainer, supervisor: Callback) -> None:
        self._trainer, self._strategy = trainer, trainer.strategy
        self._callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        self._supervisor, place = supervisor, self._callbacks.index(supervisor)
        self._earlier, self._later = self._callbacks[:place], self._callbacks[place + 1 :]
        """The callbacks whose `on_before_optimizer_step` runs before the gradients are measured, and after."""
        self.model, self.outermost = (
            trainer.lightning_module,
            trainer.strategy.model or trainer.lightning_module,
        )
        self.device = trainer.strategy.root_device
        self.coverage, self.precision = _coverage(trainer), str(trainer.precision)
        self._unknown_steps = _unknown_steps(trainer)
        self.scaler = if_enabled(getattr(trainer.precision_plugin, "scaler", None))
        # A fused optimizer unscales inside its step. For the others, Lightning has done so before.
        self.gradients_are_scaled = any(map(pytorch.unscales_in_its_step, trainer.optimizers))
        self._plain_training_step = self._strategy.training_step
        self._plain_after_closure = existing(trainer.precision_plugin, lightning.AFTER_CLOSURE)
        self._logs = LoggedValues(trainer)
        self._requeues = DeferredRequeue.where_needed(trainer) if not self._unknown_steps else []
        self._is_between_steps, self._batch_has_run, self._is_finished = True, False, False
        self._has_spoiled_logs = False
        self._retried_output: Any = None
        self._recovered_outputs: dict[str, Any] | None = None
        self.validation_position = (0, 0)
        self._logged: dict[str, Any] = {}
        """What the running `validation_step` has logged."""
        self._log = torch.compiler.disable(self._note_logged)

    def start(self, session: Session, guest_dir: str | None) -> None:
        trainer = self._trainer
        self._saves = LightningCheckpoints(trainer, session.recorder)
        self.checkpoints = next((c for c in self._callbacks if isinstance(c, Checkpoints)), self._saves)
        guards: list[Guard] = [callback for callback in self._callbacks if isinstance(callback, Guard)]
        followed = ScriptLoop.inside(self, self._unknown_steps) if self._unknown_steps else None
        self.engine = session.start(
            followed or self,
            [*guards, *self._requeues],
            guest_dir or str(trainer.log_dir or trainer.default_root_dir),
            [] if guest_dir else views_for(trainer.loggers),
            trainer.log_every_n_steps,  # type: ignore[attr-defined]
            trainer.is_global_zero,
        )
        wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
            (lightning.batch_runner(trainer), "run", self._follow_batch if followed else self._run_batch),
            (lightning.value_reader(trainer), "on_batch_end", self._after_batch_hooks),
            (trainer, "save_checkpoint", self._save_checkpoint),
        ]
        if followed:
            session.until_the_end(following(self.engine, followed))
        else:
            wrappers += [
                (self._strategy, "training_step", self._training_step),
                (self._strategy, "optimizer_step", self._optimizer_step),
                (trainer.precision_plugin, lightning.AFTER_CLOSURE, self._after_closure),
            ]
        if validation := first_of(ValidationGuard, guards):
            wrappers.append((self._strategy, "validation_step", partial(self._validation_step, validation)))
        for owner, name, wrapper in wrappers:
            session.until_the_end(wrapped(owner, name, wrapper))

    # Lightning drives the engine

    def _run_batch(self, original: Callable[..., Any], *args: Any) -> Any:
        engine, self._batch_has_run, self._recovered_outputs = self.engine, False, None
        if self._is_between_steps:
            self._is_between_steps = False
            engine.begin_step()
            if engine.run.snapshots:
                self._logs.mark(engine.state.model)
        outputs = original(*args)
        if not self._is_accumulating():
            engine.finish_update()  # before any callback's `on_train_batch_end`
        return self._recovered_outputs or outputs

    def _follow_batch(self, original: Callable[..., Any], *args: Any) -> Any:
        engine = self.engine
        self._logs.mark(engine.state.model)
        actions = engine.recorder.actions
        outputs = original(*args)
        self._has_spoiled_logs = engine.recorder.actions != actions
        return outputs

    def _is_accumulating(self) -> bool:
        return self._trainer.lightning_module.automatic_optimization and self.step() == self.engine.step

    def _training_step(self, original: Callable[..., Any], *args: Any) -> Any:
        if self._batch_has_run:
            # A second run of the closure adds to the earlier micro-batches' gradients, which no rerun would.
            self.engine.repeat_step(is_repeatable=self._trainer.accumulate_grad_batches == 1)
        self._batch_has_run, passes = True, self.engine.passes
        passes.begin_pass(args)
        output = passes.forward(lambda: original(*args))
        passes.add_loss(loss_of(output))
        return output

    def _after_closure(self, original: Callable[..., None], *args: Any) -> None:
        with suppress(_AlreadyFinished):
            original(*args)

    def before_update(self) -> None:
        if self._unknown_steps:
            return
        self._is_finished = False
        has_raised, result = self.engine.passes.exception is not None, self.engine.before_update()
        recovered = is_recovered(result)
        if recovered or not result.ok:
            self._mend_logs(recovered, has_raised)
        if recovered and loss_of(self._retried_output) is not None:
            self._recovered_outputs = lightning.batch_outputs(self._trainer, self._retried_output)
        self._retried_output = None
        if not result.ok:
            raise _LeaveStep
        if self._is_finished:
            raise _AlreadyFinished

    def _optimizer_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            result = original(*args, **kwargs)
        except _LeaveStep:
            pass
        else:
            self.engine.finish_update()  # if no hook has, then still before the module's own `optimizer_step` goes on
            return result
        return self.engine.leave_out()

    def end_batch(self) -> None:
        engine = self.engine
        engine.passes.end_pass()
        if self._unknown_steps or self._is_accumulating():
            return
        self._is_between_steps, self._has_spoiled_logs = True, engine.is_left_out
        engine.end_step()
        if not engine.saw_gradients:
            engine.recorder.notice(
                "A step ended without a call of optimizer.step(closure) on the optimizer that Lightning "
                "passed. After such steps the guards check the state, and do not see the loss or gradients."
            )
        for requeue in self._requeues:
            requeue.carry_out()

    def _after_batch_hooks(self, original: Callable[[], None]) -> None:
        """Once more, because `on_train_batch_end` may have logged the outputs of the failed pass."""
        if self._has_spoiled_logs:
            self._has_spoiled_logs = False
            self._mend_logs(recovered=False, has_raised=False)
        original()

    def _mend_logs(self, recovered: bool, has_raised: bool) -> None:
        with self.engine.recorder.shield("Mending the logged values"):
            self._logs.mend(recovered, has_raised)

    def _validation_step(self, guard: ValidationGuard, original: Callable[..., Any], *args: Any) -> Any:
        def run(*args: Any) -> tuple[Any, Mapping[str, Any]]:
            self._logged, self._plain_log = {}, self._trainer.lightning_module.log
            lightning.set_logged_batch(self._trainer, args[0])
            with replaced(self.model, "log", self._log):
                output = original(*args)
            results, self._logged = self._logged | {"the output": output}, {}
            return output, results

        return guard.watch_batch(run, args, *self.validation_position)

    def _note_logged(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        self._logged[name] = lightning.value_for_batch(value)
        self._plain_log(name, value, *args, **kwargs)

    def _save_checkpoint(
        self, original: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        self.engine.check_state()
        empty = [optimizer for optimizer in self.optimizers() if not optimizer.state]
        original(filepath, *args, **kwargs)
        for optimizer in empty:
            optimizer.state.clear()  # a distributed save fills it by taking a step
        if not (args[0] if args else kwargs.get("weights_only")):
            self._saves.saved(filepath)

    # The engine drives Lightning

    def step(self) -> int:
        return self._trainer.global_step

    def optimizers(self) -> Sequence[Optimizer]:
        return self._trainer.optimizers

    def callbacks(self) -> list[Any]:
        return [
            each
            for each in self._callbacks
            if each is not self._supervisor and acts_in(each, Callback, _HOOKS)
        ]

    def clear_gradients(self) -> None:
        trainer = self._trainer
        trainer.lightning_module.optimizer_zero_grad(
            trainer.current_epoch, lightning.batch_index(trainer), trainer.optimizers[0]
        )

    def finish_gradients(self) -> bool:
        trainer = self._trainer
        with replaced(trainer, "callbacks", self._later):
            self._plain_after_closure(trainer.lightning_module, trainer.optimizers[0])
        self._is_finished = True
        return True

    def rerunning(self, purpose: str) -> AbstractContextManager[object]:
        self._purpose, self._is_finished = purpose, False
        return self._logs.hidden(purpose, self.engine.state.model)

    def run_micro_batch(
        self, args: tuple[Any, ...], index: int, count: int, forward: Forward
    ) -> Tensor | None:
        trainer, strategy = self._trainer, self._strategy
        lightning.set_logged_batch(trainer, args[0])
        is_accumulating = index < count - 1 and isinstance(strategy, strategies.ParallelStrategy)
        with strategy.block_backward_sync() if is_accumulating else nullcontext():  # type: ignore[attr-defined]
            output = forward(lambda: self._plain_training_step(*args))
            if (loss := loss_of(output)) is not None:
                strategy.backward(loss / trainer.accumulate_grad_batches, trainer.optimizers[0])
        if self._purpose == "retry":
            self._retried_output = output
        return loss

    def finish_rerun(self, has_gradients: bool) -> None:
        trainer = self._trainer
        if self.scaler is not None and has_gradients and not self.gradients_are_scaled:
            self.scaler.unscale_(trainer.optimizers[0])
        for callback in self._earlier:
            callback.on_before_optimizer_step(trainer, trainer.lightning_module, trainer.optimizers[0])


def _unknown_steps(trainer: Trainer) -> str | None:
    """The set-up in which a `training_step` is not the forward pass of one update, if this is one."""
    if not _coverage(trainer).acts:
        return None
    if isinstance(trainer.strategy, strategies.DeepSpeedStrategy):
        return "Under DeepSpeed"
    if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in trainer.optimizers):
        return "With LBFGS"
    return None if trainer.lightning_module.automatic_optimization else "With manual optimisation"


def _coverage(trainer: Trainer) -> Coverage:
    strategy, module = trainer.strategy, trainer.lightning_module
    known = strategies.SingleDeviceStrategy | strategies.DDPStrategy | strategies.FSDPStrategy
    foreign = strategies.XLAStrategy | strategies.SingleDeviceXLAStrategy
    if not isinstance(strategy, known | strategies.ModelParallelStrategy) or isinstance(strategy, foreign):
        return Coverage.watch_only(type(strategy).__name__)
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        return Coverage(
            reruns=False,
            notice="training_step takes dataloader_iter, so a step cannot be run again. The guards skip, "
            "roll back and halt, but do not retry or run experiments.",
        )
    return Coverage()
