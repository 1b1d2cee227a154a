"""The guards under Hugging Face's `Trainer`.

Its callbacks see no batches, and the last one before an update runs after clipping. So while `train` runs, the
adapter also stands in front of three methods of this one trainer: `training_step`, whose last micro-batch is
where the gradients are measured, `compute_loss` and `prediction_step`. Whatever a subclass does in them is rerun too,
unless it generates its batch there, as some of TRL's do. Then a rerun starts from what `compute_loss` was given.

DeepSpeed updates the weights inside `training_step`, so there the trainer is followed as a script would be.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from guardtrain.compat import huggingface, pytorch
from guardtrain.compat.patching import existing, replaced, wrapped
from guardtrain.core.loop import Coverage, Forward, Loop
from guardtrain.core.step import Engine
from guardtrain.errors import InputError
from guardtrain.guards.validation import ValidationGuard
from guardtrain.loops.callbacks import default_guards
from guardtrain.loops.huggingface_checkpoints import TrainerCheckpoints
from guardtrain.loops.script.interception import following
from guardtrain.loops.script.loop import ScriptLoop
from guardtrain.loops.session import GuardList, acts_in, first_of, if_enabled, is_recovered
from guardtrain.loops.trl_logs import CollectedLogs
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import unwrapped
from guardtrain.records.views import SharedWandbView

T = TypeVar("T")


def guard_hf_trainer(trainer: T, guards: Iterable[Any] | None = None) -> T:
    """Put the guards under a `transformers.Trainer`, and return it. Call this before `train`.

    A bad step is then retried, skipped or rolled back. Records go to the trainer's `output_dir`, and the guards'
    state into its checkpoints, so `resume_from_checkpoint` works as before. A halt saves a checkpoint of the last
    sound state and raises `GuardHalt` from `train`.

    Example:
        guardtrain.guard_hf_trainer(trainer, guardtrain.default_guards(guardtrain.Recovery(max_skips=5)))
        trainer.train()

    Args:
        trainer: An instance of `transformers.Trainer`, or of a subclass such as TRL's `SFTTrainer`.
        guards: A list of guards. By default, `default_guards()`.
    """
    # By name, because transformers is optional, and may be missing when the argument is something else.
    if not any(
        kind.__name__ == "Trainer" and kind.__module__.startswith("transformers.")
        for kind in type(trainer).__mro__
    ):
        raise InputError(
            f"guard_hf_trainer takes an instance of transformers.Trainer, and got {trainer!r:.80}. "
            "Under Lightning, pass callbacks=default_guards(). In a loop of your own, use GuardedLoop."
        )
    own: Any = trainer
    if _is_guarded(own):
        raise InputError(
            "This trainer is guarded already. Call guard_hf_trainer once, with all of your guards."
        )
    if own.is_in_train:
        raise InputError("This trainer is training already. Call guard_hf_trainer before trainer.train().")
    listed = GuardList(default_guards() if guards is None else guards)
    original = existing(own, huggingface.TRAINING_LOOP)
    setattr(
        own, huggingface.TRAINING_LOOP, update_wrapper(partial(_train, own, listed, None, original), original)
    )
    return trainer


def as_guest(trainer: Any, guards: Iterable[Any], output_dir: str) -> AbstractContextManager[None]:
    """For `guardtrain run`. A trainer that has guards of its own keeps them."""
    if _is_guarded(trainer):
        return nullcontext()
    return wrapped(
        trainer, huggingface.TRAINING_LOOP, partial(_train, trainer, GuardList(guards), output_dir)
    )


def _is_guarded(trainer: Any) -> bool:
    return getattr(existing(trainer, huggingface.TRAINING_LOOP), "func", None) is _train


def _train(
    trainer: Any,
    guards: GuardList,
    guest_dir: str | None,
    original: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    from transformers import TrainerCallback

    loop = HuggingFaceLoop(trainer, guards, kwargs.get("resume_from_checkpoint"), guest_dir)
    callback = TrainerCallback()
    for hook in ("on_train_begin", "on_step_end", "on_epoch_end", "on_evaluate"):
        setattr(callback, hook, getattr(loop, hook))
    callback.on_save = loop.checkpoints.on_save
    trainer.callback_handler.callbacks.append(callback)  # last, to see what the others have asked for
    try:
        output = original(*args, **kwargs)
    except BaseException as error:
        loop.session.stop(error)
        raise
    finally:
        trainer.remove_callback(callback)
    loop.session.stop()
    return output


class HuggingFaceLoop(Loop):
    """One call of `train`."""

    name, replay_arguments = "transformers", "trainer"
    libraries = ("torch", "transformers")
    engine: Engine
    checkpoints: TrainerCheckpoints

    def __init__(
        self, trainer: Any, guards: GuardList, resumed_from: str | None, guest_dir: str | None
    ) -> None:
        self._trainer, self._list, self._resumed_from = trainer, guards, resumed_from
        self.session = guards.new_session(is_guest=guest_dir is not None)
        self.checkpoints = TrainerCheckpoints(trainer, self, guards, self.session)
        self._address = guest_dir or trainer.args.output_dir
        self.publishes_its_folder = not guest_dir or Path(guest_dir).is_relative_to(
            Path(trainer.args.output_dir).absolute()
        )
        self._skipping, self._logs = ExitStack(), CollectedLogs(trainer)
        self._forward: Forward | None = None
        self._logged_before: Tensor | None = None
        """The sum of the losses that the Trainer will log, as this step began. None between steps."""
        self._usual_loss, self._validation_batches = 0.0, 0
        self._is_preparing = self._is_finished = self._is_rerunning = self._computed_loss = False
        self._failed_generation: Tensor | None = None
        """The loss that stands in for this step's, if generating has raised on a NaN."""

    # The Trainer drives the engine

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, session = self._trainer, self.session
        self.outermost = trainer.model_wrapped
        self.model, self.device = unwrapped(self.outermost), args.device
        self.precision = "16-mixed" if args.fp16 else "bf16-mixed" if args.bf16 else "32-true"
        self.scaler = if_enabled(trainer.accelerator.scaler)
        self.coverage = _coverage(trainer)
        self.loads_checkpoints = not args.save_only_model and not any(
            isinstance(p, DTensor) for p in self.model.parameters()
        )
        if self._resumed_from:
            self.checkpoints.resume(Path(self._resumed_from))
        self._plain_training_step, self._generates = trainer.training_step, huggingface.generates(trainer)

        followed = ScriptLoop.inside(self, "Under DeepSpeed") if trainer.is_deepspeed_enabled else None
        views = [] if session.recorder.is_guest else SharedWandbView.of_active_run()
        self.engine = session.start(
            followed or self,
            self._list.guards,
            self._address,
            views,
            int(state.logging_steps or 0),
            shards.rank() == 0,
        )
        self._list.plant_faults(
            session,
            self,
            lambda: self.model.training if followed else self._forward is not None or self._is_preparing,
        )
        session.until_the_end(self._skipping)
        session.until_the_end(wrapped(trainer, "compute_loss", self._compute_loss))
        if followed:
            session.until_the_end(following(self.engine, followed, self._list.faults))
        else:
            session.until_the_end(wrapped(trainer, "training_step", self._training_step))
        if self._generates and not followed:
            session.until_the_end(wrapped(trainer, huggingface.PREPARE_INPUTS, self._generate))
        if validation := first_of(ValidationGuard, self._list.guards):
            session.until_the_end(
                wrapped(trainer, "prediction_step", partial(self._prediction_step, validation))
            )

    def _training_step(self, original: Callable[..., Tensor], model: Any, inputs: Any, *rest: Any) -> Tensor:
        engine, passes = self.engine, self.engine.passes
        if self._logged_before is None:
            engine.begin_step()
            self._logged_before = huggingface.summed_loss(self._trainer).clone()
        self._is_preparing = True
        for fault in self._list.faults:
            fault.before_pass(inputs)
        self._is_preparing = False
        passes.begin_pass((inputs, *rest))
        loss = self._run(self._plain_training_step, passes.forward, model, inputs, *rest)
        passes.is_repeatable &= self._computed_loss or not self._generates
        passes.add_loss(loss * self._trainer.current_gradient_accumulation_steps)
        passes.end_pass()
        if not self._trainer.accelerator.sync_gradients:
            return loss
        logged_before, self._logged_before, self._is_finished = self._logged_before, None, False
        result = engine.before_update()
        recovered = is_recovered(result)
        if result.ok and result.loss is not None and math.isfinite(result.loss):
            self._usual_loss = result.loss
        if not result.ok:
            engine.leave_out()
            self._skipping.enter_context(replaced(self._trainer.optimizer, "step", self._skip_update))
        if self._is_finished and not recovered:  # the callbacks have had this step's gradients already
            handler = self._trainer.callback_handler
            self._skipping.enter_context(replaced(handler, "on_pre_optimizer_step", lambda *call: call[-1]))
        if result.ok and not recovered:
            return loss
        # The Trainer logs the retry's loss, or for a step that was left out, the last good one.
        huggingface.summed_loss(self._trainer).copy_(logged_before)
        return torch.full_like(loss, self._usual_loss)

    def _run(self, training_step: Callable[..., Tensor], forward: Forward, model: Any, *args: Any) -> Tensor:
        self._forward, self._computed_loss = forward, False
        try:
            try:
                loss = training_step(model, *args)
            except Exception as error:
                # A subclass has called the model without `compute_loss`. Its collectives were not counted.
                if self._computed_loss or self._generates or shards.world_size() > 1:
                    raise
                loss = forward(partial(_raise, error)).detach()
            for fault in self._list.faults:
                fault.after_backward()
        finally:
            self._forward = None
        return loss

    def _compute_loss(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.model.training or kwargs.get("return_outputs"):
            return original(*args, **kwargs)
        if self._failed_generation is not None and self._forward:
            return self._failed_generation.detach().requires_grad_()
        if self._generates and self._forward and not self._is_rerunning:
            self.engine.passes.rerun_from_here((args[1], kwargs.get("num_items_in_batch")))
        self._computed_loss = True
        compute = partial(original, *args, **kwargs)
        with self._logs.noting():
            return self._forward(compute) if self._forward else compute()

    def _generate(self, original: Callable[[Any], Any], inputs: Any) -> Any:
        """If sampling raises on a NaN, the trainer still goes through its step, so that it counts that."""
        if self._forward is None:
            return original(inputs)
        if self._is_rerunning or self._failed_generation is not None:
            return inputs
        if shards.world_size() > 1:  # the others wait for its completions
            return original(inputs)
        prepared = self._forward(lambda: [original(inputs)])
        if isinstance(prepared, list):
            return prepared[0]
        self._failed_generation = prepared
        return inputs

    def _skip_update(self, closure: object = None) -> None:
        huggingface.clear_overflow(self._trainer.optimizer)
        if self.scaler is not None:
            pytorch.forget_step(self.scaler)
        self._skipping.close()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._skipping.close()
        self._logs.end_step(is_kept=not (self.engine.is_left_out and self.engine.saw_gradients))
        if self._failed_generation is not None:
            huggingface.drop_generations(self._trainer)
        self._failed_generation = None
        if self.engine.is_in_step:
            self.engine.end_step()
        # A callback may have written to the weights since the update, and sampling would not survive a NaN.
        if control.should_save or control.should_evaluate or self._generates:
            self.engine.check_state()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """A save or an evaluation may follow, or the end of training."""
        self.engine.check_state()

    def _prediction_step(
        self,
        guard: ValidationGuard,
        original: Callable[..., Any],
        model: Any,
        inputs: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        def run(inputs: Any) -> tuple[Any, Mapping[str, Any]]:
            output = original(model, inputs, *args, **kwargs)
            return output, {"the loss": output[0], "the predictions": output[1]}

        self._validation_batches += 1
        return guard.watch_batch(run, (inputs,), self._validation_batches - 1, 0)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Mapping[str, Any], **_: Any) -> None:
        if self.session.engine is None:  # another callback evaluates in its `on_train_begin`
            return
        self._validation_batches = 0
        numbers = {
            name: value
            for name, value in metrics.items()
            if name.startswith("eval_") and isinstance(value, float)
        }
        self.engine.after_validation({f"val/{name[5:]}": value for name, value in numbers.items()})

    # The engine drives the Trainer

    def step(self) -> int:
        return self._trainer.state.global_step

    def optimizers(self) -> Sequence[Optimizer]:
        optimizer = self._trainer.optimizer
        while type(optimizer).__module__.startswith("accelerate.") and hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        return [optimizer]

    @contextmanager
    def rerunning(self, purpose: str) -> Iterator[None]:
        with replaced(self, "_is_rerunning", True), self._logs.rerunning(is_retry=purpose == "retry"):
            yield

    def callbacks(self) -> list[Any]:
        from transformers import TrainerCallback

        hooks = ("on_step_begin", "on_optimizer_step", "on_step_end", "on_epoch_end")
        return [
            each for each in self._trainer.callback_handler.callbacks if acts_in(each, TrainerCallback, hooks)
        ]

    def clear_gradients(self) -> None:
        self.model.zero_grad()

    def finish_gradients(self) -> bool:
        trainer, self._is_finished = self._trainer, True
        huggingface.clip_gradients(trainer)
        trainer.control = trainer.callback_handler.on_pre_optimizer_step(
            trainer.args, trainer.state, trainer.control
        )
        return True

    def run_micro_batch(self, args: tuple[Any, ...], index: int, count: int, forward: Forward) -> Tensor:
        from transformers import Trainer

        trainer = self._trainer
        step = partial(Trainer.training_step, trainer) if self._generates else self._plain_training_step
        # The last step of an epoch may have fewer micro-batches than the last good one.
        with (
            huggingface.accumulating(trainer) if index < count - 1 else nullcontext(),
            replaced(trainer, "current_gradient_accumulation_steps", count),
        ):
            return self._run(step, forward, self.outermost, *args) * count


def _raise(error: Exception) -> None:
    raise error


def _coverage(trainer: Any) -> Coverage:
    kind = trainer.accelerator.distributed_type.value
    if kind in ("XLA", "MEGATRON_LM"):
        return Coverage.watch_only(kind)
    name = str(getattr(trainer.args.optim, "value", trainer.args.optim))
    if name.endswith(("lomo", "_layerwise")):
        return Coverage.watch_only(f"{name}, which updates the weights during the backward pass,")
    return Coverage()
