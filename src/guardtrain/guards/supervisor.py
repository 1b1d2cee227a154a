"""The step that all guards share: measure, detect, decide, act, record.

The first guard puts one `Supervisor` among the trainer's callbacks. For the length of a fit it also
stands in front of three methods, on this trainer's own objects, because no hook can do what they do:

- `strategy.training_step`, to see the exact arguments and random state of a pass, and its loss;
- `strategy.optimizer_step`, to leave it before any update. That is a true skip for any optimizer,
  and clipping and the module's own hooks never meet missing gradients;
- `trainer.save_checkpoint`, to check the state before anyone saves it.
"""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from guardtrain.guards.base import Guard, GuardHalt
from guardtrain.guards.coverage import coverage_of
from guardtrain.guards.examiner import Examiner
from guardtrain.guards.halt import Halt
from guardtrain.guards.ladder import Ladder, open_incident
from guardtrain.guards.measurement import Measurement, Meter, is_mask
from guardtrain.guards.nonfinite import NonFiniteGuard
from guardtrain.guards.passes import Pass, loss_of, replaced
from guardtrain.guards.recorder import Recorder
from guardtrain.guards.recovery import Checkpoints, LightningCheckpoints, Recovery
from guardtrain.guards.requeue import DeferredRequeue
from guardtrain.guards.wording import incident_message
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import find_blocks, plain_name
from guardtrain.records.journal import FORMAT_VERSION, check_version


class _LeaveStep(Exception):
    """Unwinds out of `optimizer.step`, which has not changed anything yet."""


class Supervisor(Callback):
    def __init__(self) -> None:
        self.recorder = Recorder()
        self._default_recovery = Recovery()
        self._fit: ExitStack | None = None
        self._pass = ExitStack()
        self._losses: list[Tensor] = []
        self._plain_buffers: list[tuple[str, Any]] = []

    @staticmethod
    def join(trainer: Trainer, after: Guard) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(callback, Supervisor) for callback in callbacks):
            callbacks.insert(callbacks.index(after) + 1, Supervisor())

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # A checkpoint is not loaded yet. Infinities that it brings to these buffers are no masks.
        self._plain_buffers = [
            (plain_name(n), b.shape)
            for n, b in pl_module.named_buffers()
            if not is_lazy(b) and not is_mask(b)
        ]

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer)

    def _start(self, trainer: Trainer) -> None:
        if self._fit is not None:
            return
        module, strategy = trainer.lightning_module, trainer.strategy
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        self.trainer, self.device, self._coverage = trainer, strategy.root_device, coverage_of(trainer)
        self.meter, self.blocks = Meter(module, trainer.optimizers, self.device), find_blocks(module)
        if trainer.ckpt_path:
            self.meter.masks |= dict.fromkeys(self._plain_buffers, False)
        self.recorder.start(trainer)
        if self._coverage.notice:
            self.recorder.notice(self._coverage.notice)
        self._lightning_checkpoints = LightningCheckpoints(trainer, self.recorder.folder.checkpoints)
        own = (callback for callback in callbacks if isinstance(callback, Checkpoints))
        self.checkpoints: Checkpoints = next(own, self._lightning_checkpoints)
        self._has_weight_average = any(re.search("EMA|Averag", type(c).__name__) for c in callbacks)
        self.halt = Halt(self.recorder, self.checkpoints)
        self._step, self._is_void, self._was_failing = trainer.global_step, False, False

        self.guards: list[Guard] = [callback for callback in callbacks if isinstance(callback, Guard)]
        recovery = next((g for g in self.guards if isinstance(g, Recovery)), self._default_recovery)
        if recovers := any(guard.needs_recovery for guard in self.guards):
            implied = (NonFiniteGuard(), recovery)
            self.guards += [guard for guard in implied if type(guard) not in map(type, self.guards)]
        if self._coverage.judges_steps:
            self.guards += DeferredRequeue.where_needed(trainer)
        earlier = callbacks[: callbacks.index(self)]
        self.examiner = Examiner(
            trainer, self.meter, self.guards, earlier, self._coverage.replays and recovery.replay
        )
        self._ladder = Ladder(self, recovery) if recovers and self._coverage.acts else None

        self._fit = fit = ExitStack()
        for owner, name, wrapper in (
            (strategy, "training_step", self._training_step),
            (strategy, "optimizer_step", self._optimizer_step),
            (trainer, "save_checkpoint", self._save_checkpoint),
        ):
            fit.enter_context(replaced(owner, name, partial(wrapper, getattr(owner, name))))
        for guard in self.guards:
            guard.supervisor = self
            fit.enter_context(guard.attached())
        if self._ladder:
            self._ladder.begin(self._step)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._step = trainer.global_step

    def _training_step(self, original: Callable[..., Any], *args: Any) -> Any:
        self._pass.close()
        if not self._coverage.judges_steps:
            return original(*args)
        passes = self.examiner.passes
        if not passes:
            self._losses = []
            if self._ladder:
                self.meter.buffers.save()
        passes.append(Pass.record(args if self._ladder else (), self.device))
        self._pass.enter_context(self.examiner.watching(len(passes) - 1, "training"))
        output = original(*args)
        if (loss := loss_of(output)) is not None:
            self._losses.append(shards.local(loss.detach()))
        return output

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pass.close()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        self._pass.close()
        if not self._coverage.judges_steps:
            return
        if self._is_void:
            self.meter.buffers.restore()
        applies = not self._is_void and self._judge()
        self.examiner.passes, self._is_void = [], False
        if self.halt.is_asked or not applies:
            raise _LeaveStep

    def _judge(self) -> bool:
        """Whether this step's update may be applied."""
        examiner, ladder = self.examiner, self._ladder
        measurement = examiner.measure(self._losses)
        finding = examiner.detect(measurement)
        incident = open_incident(self._step, finding, measurement) if finding else None
        if incident:
            for guard in self.guards:
                guard.gather_evidence(incident)
            if ladder and (cured := ladder.retry(incident)):
                incident, measurement = None, cured
        for guard in self.guards:
            guard.after_passes(measurement, incident)
        was_failing, self._was_failing = self._was_failing, incident is not None
        if incident and ladder:
            ladder.climb(incident)
            if incident.event.action != "log":
                return False
            for detector in examiner.detectors:
                detector.adapt()
            if examiner.can_replay:  # experiments have overwritten the gradients
                measurement = examiner.replay(examiner.passes, "experiment")
        elif incident:
            if not was_failing:
                incident.event.message = incident_message(incident, "")
                self.recorder.event(incident.event)
            return True
        if not self.halt.is_asked and not examiner.scaler_overflowed(measurement):
            self._accept(measurement)
            examiner.last_good_passes = examiner.passes
        return True

    def _accept(self, measurement: Measurement) -> None:
        for detector in self.examiner.detectors:
            if detector.checks_state or measurement.loss is not None:
                detector.accept(measurement)
        if self._ladder:
            self._ladder.passed(measurement.step)

    def _optimizer_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            result = original(*args, **kwargs)
        except _LeaveStep:
            self.examiner.replayer.drop_gradients()
            self.halt.carry_out()
            return None
        if self._has_weight_average and self._coverage.judges_steps:
            self.secure_state()  # an average would take in a bad update before the next step sees it
        return result

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._pass.close()
        if not self._coverage.judges_steps and (measurement := self.secure_state()):
            self.meter.buffers.save()
            self._accept(measurement)
        if trainer.global_step != self._step:
            self.recorder.finish_step(self._step)
            for guard in self.guards:
                guard.after_update()

    def secure_state(self) -> Measurement | None:
        """Look at the state outside a step, and roll back if it is bad. Returns the look if it was not."""
        if self._ladder is None or self.halt.is_asked:
            return None
        measurement = self.examiner.measure_state()
        finding = self.examiner.detect(measurement)
        if finding is None or finding.scope != "state":
            return measurement
        self._ladder.climb(open_incident(self._step, finding, measurement))
        self._is_void = bool(self.examiner.passes)  # they were accumulated on the bad state
        self.halt.carry_out()
        return None

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None and not trainer.sanity_checking:
            self.secure_state()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.secure_state()

    def _save_checkpoint(
        self, original: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        self.secure_state()
        empty = [optimizer for optimizer in self.trainer.optimizers if not optimizer.state]
        original(filepath, *args, **kwargs)
        for optimizer in empty:
            optimizer.state.clear()  # a distributed save fills it by taking a step
        if not (args[0] if args else kwargs.get("weights_only")):
            self._lightning_checkpoints.saved(filepath)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop("finished")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, GuardHalt):
            self._stop("halted")
        else:
            self._stop("crashed" if isinstance(exception, Exception) else "interrupted")

    def _stop(self, status: str) -> None:
        if self._fit is not None:
            self._pass.close()
            self._fit.close()
            self._fit, self.examiner.passes, self.examiner.last_good_passes = None, [], []
            self.recorder.finish(status, self.trainer.global_step)

    def state_dict(self) -> dict[str, Any]:
        """Its version stands for the state of all the guards."""
        states = {"recorder": self.recorder.state_dict(), "recovery": self._default_recovery.state_dict()}
        return {"format_version": FORMAT_VERSION, **states}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict, "The guards' state in this checkpoint")
        self.recorder.load_state_dict(state_dict["recorder"])
        self._default_recovery.load_state_dict(state_dict["recovery"])
