"""One fit of Lightning's `Trainer`, as the engine's loop.

For the length of the fit it stands in front of a few methods, on this trainer's own objects, because no hook can
do what they do:

- the loop that runs one batch, to see the weights before the optimizer does, and to hand on a retry's outputs;
- `strategy.training_step` and `validation_step`, to see the exact arguments and random state of a pass;
- `strategy.optimizer_step`, to leave it before any update. That is a true skip for any optimizer, and clipping
  and the module's own hooks never meet missing gradients;
- the precision plugin's clipping by norm, so that the gradients are not read twice;
- the reader of a batch's logged values, to take out a failed pass's NaN after the last hook that can log;
- `trainer.save_checkpoint`, to check the state before anyone saves it.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import product
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer, strategies
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torch.optim import Optimizer

from guardtrain.compat import lightning, pytorch
from guardtrain.compat.patching import inherits, replaced, wrapped
from guardtrain.engine.loop import Checkpoints, Coverage, Forward, Loop
from guardtrain.engine.passes import loss_of
from guardtrain.engine.step import Engine
from guardtrain.engine.watcher import Watcher
from guardtrain.guards.base import Guard
from guardtrain.loops.lightning_checkpoints import LightningCheckpoints
from guardtrain.loops.lightning_clipping import Clipping
from guardtrain.loops.lightning_logs import LoggedValues
from guardtrain.loops.requeue import DeferredRequeue
from guardtrain.loops.session import Session, if_enabled, views_of

_HOOKS_OF_A_STEP = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)
"""Lightning spends time on every hook that is callable, so a guard's unused ones are None during a fit."""


class _LeaveStep(Exception):
    """Unwinds out of `optimizer.step`, before its update."""


class LightningLoop(Loop):
    """One fit."""

    name, libraries = "lightning", ("torch", "lightning")
    engine: Engine

    def __init__(self, trainer: Trainer, supervisor: Callback) -> None:
        self._trainer, self._strategy = trainer, trainer.strategy
        self._callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        self._earlier = self._callbacks[: self._callbacks.index(supervisor)]
        """The callbacks whose `on_before_optimizer_step` has run by the time that a step is judged."""
        self.model, self.outermost = (
            trainer.lightning_module,
            trainer.strategy.model or trainer.lightning_module,
        )
        self.device = trainer.strategy.root_device
        self.coverage, self.precision = _coverage(trainer), str(trainer.precision)
        self.scaler = if_enabled(getattr(trainer.precision_plugin, "scaler", None))
        # A fused optimizer unscales inside its step. For the others, Lightning has done so before.
        self.gradients_are_scaled = any(map(pytorch.unscales_in_its_step, trainer.optimizers))
        self._plain_training_step = self._strategy.training_step
        self._logs = LoggedValues(trainer)
        self._clipping = Clipping(trainer, self._callbacks[len(self._earlier) + 1 :])
        self._has_weight_average = any(re.search("EMA|Averag", type(c).__name__) for c in self._callbacks)
        self._requeues = DeferredRequeue.where_needed(trainer) if self.coverage.judges_steps else []
        self._is_between_steps, self._batch_has_run, self._is_left_out = True, False, False
        self._replayed_output: Any = None
        self._cured_outputs: dict[str, Any] | None = None
        self.validation_position = (0, 0)

    def start(self, session: Session, clips_by_measured_norm: bool) -> None:
        trainer = self._trainer
        self._saves = LightningCheckpoints(trainer, session.recorder)
        self.checkpoints = next((c for c in self._callbacks if isinstance(c, Checkpoints)), self._saves)
        guards: list[Watcher] = [callback for callback in self._callbacks if isinstance(callback, Guard)]
        self.engine = session.start(
            self,
            [*guards, *self._requeues],
            str(trainer.log_dir or trainer.default_root_dir),
            views_of(trainer.loggers),
            trainer.log_every_n_steps,  # type: ignore[attr-defined]
            trainer.is_global_zero,
        )
        self._logged: dict[str, Any] = {}
        self._log = torch.compiler.disable(self._note_logged)
        session.until_the_end(wrapped(lightning.batch_runner(trainer), "run", self._run_batch))
        session.until_the_end(wrapped(trainer, "save_checkpoint", self._save_checkpoint))
        session.until_the_end(
            wrapped(lightning.value_reader(trainer), "on_batch_end", self._after_batch_hooks)
        )
        for guard, hook in product(guards, _HOOKS_OF_A_STEP):
            if inherits(guard, hook, Callback):
                session.until_the_end(replaced(guard, hook, None))
        if self.coverage.judges_steps:
            session.until_the_end(wrapped(self._strategy, "training_step", self._training_step))
            session.until_the_end(wrapped(self._strategy, "optimizer_step", self._optimizer_step))
        if (clipping := self._clipping).follows_measurement:
            clip = clipping.by_measured_norm if clips_by_measured_norm else clipping.only_if_needed
            session.until_the_end(wrapped(trainer.precision_plugin, "clip_grad_by_norm", clip))
        if self.engine.watchers.having("after_validation_batch"):
            session.until_the_end(wrapped(self._strategy, "validation_step", self._validation_step))

    # Lightning drives the engine

    def begin_batch(self) -> None:
        self._batch_has_run, self._cured_outputs = False, None
        if self._is_between_steps:
            self._is_between_steps = False
            self.engine.begin_step()
            if self.engine.passes.recovers:
                self._logs.mark(self.engine.state.model)

    def _run_batch(self, original: Callable[..., Any], *args: Any) -> Any:
        self.begin_batch()
        outputs = original(*args)
        return self._cured_outputs or outputs

    def _training_step(self, original: Callable[..., Any], *args: Any) -> Any:
        if self._batch_has_run:
            # A second run of the closure adds to the earlier micro-batches' gradients, which no replay would.
            self.engine.repeat_step(can_replay=self._trainer.accumulate_grad_batches == 1)
        self._batch_has_run, passes = True, self.engine.passes
        self._clipping.measured = None
        passes.begin(args)
        output = passes.forward(lambda: original(*args))
        passes.add_loss(loss_of(output))
        return output

    def judge(self) -> None:
        if not self.coverage.judges_steps:
            return
        has_raised, result = self.engine.passes.exception is not None, self.engine.judge()
        action = result.event and result.event["action"]
        is_cured = action == "retry" or (action == "remedy" and result.ok)
        self._is_left_out = not result.ok
        if is_cured or not result.ok:
            self._mend_logs(is_cured, has_raised)
        if is_cured and loss_of(self._replayed_output) is not None:
            self._cured_outputs = lightning.batch_outputs(self._trainer, self._replayed_output)
        self._replayed_output = None
        if not result.ok:
            raise _LeaveStep
        self._clipping.measured = self.engine.applied

    def _optimizer_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            result = original(*args, **kwargs)
        except _LeaveStep:
            pass
        else:
            if self._has_weight_average:
                self.engine.secure_state()  # an average would take in a bad update before the next step sees it
            return result
        return self.engine.leave_out()

    def end_batch(self) -> None:
        engine = self.engine
        engine.passes.end()
        if self._trainer.lightning_module.automatic_optimization and self.step() == engine.step:
            return  # it is accumulating
        self._is_between_steps = True
        if not engine.end_step():
            self._is_left_out = engine.last_failed_step == engine.step
            if self.coverage.judges_steps:
                engine.recorder.notice(
                    "A step ended without a call of optimizer.step(closure) on the optimizer that Lightning "
                    "passed. After such steps the guards check the state, and do not see the loss or gradients."
                )
        for requeue in self._requeues:
            requeue.carry_out()

    def _after_batch_hooks(self, original: Callable[[], None]) -> None:
        """Once more, because `on_train_batch_end` may have logged the outputs of the failed pass."""
        if self._is_left_out:
            self._is_left_out = False
            self._mend_logs(is_cured=False, has_raised=False)
        original()

    def _mend_logs(self, is_cured: bool, has_raised: bool) -> None:
        with self.engine.recorder.shield("Mending the logged values"):
            self._logs.mend(is_cured, has_raised)

    def _validation_step(self, original: Callable[..., Any], *args: Any) -> Any:
        def run(*args: Any) -> tuple[Any, Mapping[str, Any]]:
            self._logged, self._plain_log = {}, self._trainer.lightning_module.log
            lightning.set_logged_batch(self._trainer, args[0])
            with replaced(self.model, "log", self._log):
                output = original(*args)
            results, self._logged = self._logged | {"the output": output}, {}
            return output, results

        return self.engine.passes.validate(args, *self.validation_position, run)

    def _note_logged(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        self._logged[name] = lightning.value_for_batch(value)
        self._plain_log(name, value, *args, **kwargs)

    def _save_checkpoint(
        self, original: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        self.engine.secure_state()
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

    def clear_gradients(self) -> None:
        trainer = self._trainer
        trainer.lightning_module.optimizer_zero_grad(
            trainer.current_epoch, lightning.batch_index(trainer), trainer.optimizers[0]
        )

    def replaying(self, purpose: str) -> AbstractContextManager[object]:
        self._purpose = purpose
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
            self._replayed_output = output
        return loss

    def finish_replay(self, has_gradients: bool) -> None:
        trainer = self._trainer
        if self.scaler is not None and has_gradients and not self.gradients_are_scaled:
            self.scaler.unscale_(trainer.optimizers[0])
        for callback in self._earlier if self._purpose != "trial" else ():
            if callable(callback.on_before_optimizer_step):
                callback.on_before_optimizer_step(trainer, trainer.lightning_module, trainer.optimizers[0])


def _coverage(trainer: Trainer) -> Coverage:
    strategy, module = trainer.strategy, trainer.lightning_module
    known = (strategies.SingleDeviceStrategy, strategies.DDPStrategy, strategies.ModelParallelStrategy)
    foreign = (strategies.DeepSpeedStrategy, strategies.XLAStrategy, strategies.SingleDeviceXLAStrategy)
    if not isinstance(strategy, known) or isinstance(strategy, foreign):
        return Coverage.watch_only(type(strategy).__name__)
    closure_based = any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in trainer.optimizers)
    if closure_based or not module.automatic_optimization:
        return Coverage(
            judges_steps=False,
            replays=False,
            notice=f"With {'LBFGS' if closure_based else 'manual optimisation'} the guards check weights, "
            "optimizer state and buffers after each batch, roll back, halt, and watch validation. They do "
            "not see the loss or gradients, so there are no retries, skips, spike tests or probes.",
        )
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        return Coverage(
            replays=False,
            notice="training_step takes dataloader_iter, so a step cannot be run again. The guards skip, "
            "roll back and halt, but do not retry or run experiments.",
        )
    return Coverage()
