"""The step that all guards share: measure, detect, decide, act, record.

The first guard puts one `Supervisor` among the trainer's callbacks. For the length of a fit it also
stands in front of three methods, on this trainer's own objects, because no hook can do what they do:

- `strategy.training_step`, to see the exact arguments and random state of a pass, and its loss;
- `strategy.optimizer_step`, to leave it before any update. That is a true skip for any optimizer,
  and clipping and the module's own hooks never meet missing gradients;
- `trainer.save_checkpoint`, to check the state before anyone saves it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from guardtrain.guards.base import Detector, Finding, Guard, GuardHalt, Incident, Purpose
from guardtrain.guards.coverage import coverage_of
from guardtrain.guards.ladder import Ladder, open_incident
from guardtrain.guards.measurement import Measurement, Meter, is_mask
from guardtrain.guards.nonfinite import NonFiniteGuard
from guardtrain.guards.passes import Pass, Replayer, loss_of, replaced
from guardtrain.guards.recorder import Recorder
from guardtrain.guards.recovery import Checkpoints, LightningCheckpoints, Recovery
from guardtrain.guards.wording import incident_message
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import find_blocks, plain_name
from guardtrain.numerics.tracing import Tracer
from guardtrain.records.event import Event

_GRAVITY = {"state": 0, "settings": 1, "pass": 2, "nonfinite": 0, "blowup": 1, "spike": 2}


class _LeaveStep(Exception):
    """Unwinds out of `optimizer.step`, which has not changed anything yet."""


class Supervisor(Callback):
    def __init__(self) -> None:
        self.recorder = Recorder()
        self.passes: list[Pass] = []
        self.last_good_passes: list[Pass] = []
        self.measurement: Measurement | None = None
        """The latest step's."""
        self._default_recovery = Recovery()
        self._fit: ExitStack | None = None
        self._pass = ExitStack()
        self._losses: list[Tensor] = []
        self._halt: tuple[Event, bool] | None = None
        self._plain_buffers: list[tuple[str, Any]] = []

    @staticmethod
    def of(trainer: Trainer) -> "Supervisor | None":
        return next((c for c in trainer.callbacks if isinstance(c, Supervisor)), None)  # type: ignore[attr-defined]

    @staticmethod
    def join(trainer: Trainer, after: Guard) -> None:
        if Supervisor.of(trainer) is None:
            callbacks = trainer.callbacks  # type: ignore[attr-defined]
            callbacks.insert(callbacks.index(after) + 1, Supervisor())

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # A checkpoint is not loaded yet. Infinities that it brings to these buffers are no masks.
        self._plain_buffers = [(plain_name(n), b.shape) for n, b in pl_module.named_buffers() if not is_mask(b)]

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer)

    def _start(self, trainer: Trainer) -> None:
        if self._fit is not None:
            return
        self._fit = fit = ExitStack()
        module, strategy = trainer.lightning_module, trainer.strategy
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        self.trainer, self.device, self.coverage = trainer, strategy.root_device, coverage_of(trainer)
        self.meter = Meter(module, trainer.optimizers, self.device)
        self.blocks = find_blocks(module)
        self.replayer = Replayer(trainer, strategy.training_step)
        self.recorder.start(trainer)
        self._lightning_checkpoints = LightningCheckpoints(trainer, self.recorder.folder.checkpoints)
        own = (callback for callback in callbacks if isinstance(callback, Checkpoints))
        self.checkpoints: Checkpoints = next(own, self._lightning_checkpoints)
        self._earlier_callbacks = callbacks[: callbacks.index(self)]
        self._step, self._is_void, self._is_saving, self._was_failing = trainer.global_step, False, False, False

        self.guards: list[Guard] = [callback for callback in callbacks if isinstance(callback, Guard)]
        recovery = next((g for g in self.guards if isinstance(g, Recovery)), self._default_recovery)
        self.recovery = recovery if any(g.needs_recovery for g in self.guards) and self.coverage.acts else None
        if any(guard.needs_recovery for guard in self.guards):
            implied = (NonFiniteGuard(), recovery)
            self.guards += [guard for guard in implied if not any(type(g) is type(guard) for g in self.guards)]
        self._detectors = [guard for guard in self.guards if isinstance(guard, Detector)]
        self.can_replay = self.coverage.replays and recovery.replay
        if self.coverage.notice:
            self.recorder.notice(self.coverage.notice)

        for owner, name, wrapper in (
            (strategy, "training_step", self._training_step),
            (strategy, "optimizer_step", self._optimizer_step),
            (trainer, "save_checkpoint", self._save_checkpoint),
        ):
            fit.enter_context(replaced(owner, name, partial(wrapper, getattr(owner, name))))  # type: ignore[arg-type]
        for guard in self.guards:
            guard.supervisor = self
            fit.enter_context(guard.attached())
        if self.recovery:
            self._refuse_bad_start(self.recovery)

    def _refuse_bad_start(self, recovery: Recovery) -> None:
        if self.trainer.ckpt_path:
            self.meter.masks |= dict.fromkeys(self._plain_buffers, False)
        for detector in self._detectors:
            detector.rewind()
        measurement = self.meter.measure(self._step)
        if finding := self.detect(measurement):
            incident = open_incident(self._step, finding, measurement)
            incident.event.phase = "init"
            advice = "Resume from an earlier checkpoint." if self._step else "Check how it is initialised or loaded."
            incident.event.message = incident_message(incident, f"It was there before the first step. {advice}")
            self.halt_soon(incident.event, save=False)
            self._halt_if_asked()
        self.meter.buffers.save()
        recovery.keep(self._step, force=True)

    def _training_step(self, original: Callable[..., Any], *args: Any) -> Any:
        self._pass.close()
        if not self.coverage.judges_steps:
            return original(*args)
        if not self.passes:
            self._losses = []
            if self.recovery:
                self.meter.buffers.save()
        self.passes.append(Pass.record(args if self.recovery else (), self.device))
        self._pass.enter_context(self._watching(len(self.passes) - 1, "training"))
        output = original(*args)
        if (loss := loss_of(output)) is not None:
            self._losses.append(shards.local(loss.detach()))
        return output

    @contextmanager
    def _watching(self, micro_batch: int, purpose: Purpose) -> Iterator[None]:
        with ExitStack() as stack:
            for guard in self.guards:
                stack.enter_context(guard.watching(micro_batch, purpose))
            yield

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._step = trainer.global_step

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pass.close()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._pass.close()
        if not self.coverage.judges_steps:
            return
        try:
            applies = self._judge() and self._halt is None
        finally:
            self.passes, self._is_void = [], False
        if not applies:
            raise _LeaveStep

    def _judge(self) -> bool:
        """Whether this step's update may be applied."""
        if self._is_void:
            self.meter.buffers.restore()
            return False
        measurement = self.measurement = self._measure(self._losses)
        finding = self.detect(measurement)
        incident = finding and open_incident(self._step, finding, measurement)
        if incident:
            for guard in self.guards:
                guard.gather_evidence(incident)
            if self.recovery and (cured := Ladder(self, self.recovery).retry(incident)):
                incident, measurement = None, cured
        self.measurement = measurement
        for guard in self.guards:
            guard.after_passes(measurement, incident)
        was_failing, self._was_failing = self._was_failing, incident is not None
        if incident and self.recovery is None:
            if not was_failing:
                incident.event.message = incident_message(incident, "")
                self.recorder.event(incident.event)
            return True
        if incident and self.recovery:
            Ladder(self, self.recovery).climb(incident)
            if incident.event.action != "log":
                return False
            for detector in self._detectors:
                detector.adapt()
            if self.can_replay:  # experiments have overwritten the gradients
                measurement = self.replay(self.passes, "experiment")
        if self._halt is None and not self._scaler_overflowed(measurement):
            self._accept(measurement)
            self.last_good_passes = self.passes
        return True

    def _accept(self, measurement: Measurement) -> None:
        for detector in self._detectors:
            if detector.checks_state or measurement.loss is not None:
                detector.accept(measurement)
        if self.recovery:
            self.recovery.policy.passed()
            self.recovery.keep(measurement.step)

    def _measure(self, losses: Sequence[Tensor]) -> Measurement:
        module = self.trainer.lightning_module
        signals = {name: value for guard in self.guards for name, value in guard.signals(module).items()}
        return self.meter.measure(self._step, losses, self.replayer.grad_scale(), signals)

    def detect(self, measurement: Measurement) -> Finding | None:
        """The gravest finding. The order of the detectors does not matter."""
        has_passes = measurement.loss is not None and not self._scaler_overflowed(measurement)
        detectors = [d for d in self._detectors if has_passes or d.checks_state]
        findings = [f for detector in detectors if (f := detector.check(measurement))]
        if self._scaler_overflowed(measurement):
            findings = [finding for finding in findings if finding.scope != "pass"]
        return min(findings, key=lambda f: (_GRAVITY[f.scope], _GRAVITY.get(f.kind, 3), f.message), default=None)

    def _scaler_overflowed(self, measurement: Measurement) -> bool:
        """Whether a GradScaler is only finding its scale, and will leave out this update on all ranks."""
        scaler, ranks = self.replayer.scaler, measurement.ranks_beyond("gradients", math.inf)
        if scaler is None or not ranks or any(measurement.ranks_beyond(c, math.inf) for c in ("loss", "touched buffers")):
            return False
        is_sharded = any(shards.shard_count(p) > 1 for p in self.meter.parameters.values())
        return (is_sharded or len(ranks) == shards.world_size()) and scaler.get_scale() > 1

    def replay(self, passes: Sequence[Pass], purpose: Purpose, tracer: Tracer | None = None) -> Measurement:
        """Run `passes` on the weights and buffers that this step began with. All ranks call this together."""

        def watching(index: int, args: tuple[Any, ...]) -> AbstractContextManager[Any]:
            stack = ExitStack()
            stack.enter_context(self._watching(index, purpose))
            if tracer:
                tracer.begin(args[0])
                stack.enter_context(tracer.tracing())
            return stack

        def earlier_hooks() -> None:
            for callback in self._earlier_callbacks:
                callback.on_before_optimizer_step(self.trainer, self.trainer.lightning_module, self.trainer.optimizers[0])

        self.meter.buffers.restore()
        return self._measure(self.replayer.run(passes, watching, tracer and tracer.end, earlier_hooks))

    def reenact(self, passes: list[Pass], last_good_passes: list[Pass]) -> Incident | None:
        """Diagnose recorded passes as if they were this step's, and do nothing about them."""
        self._step, self.passes, self.last_good_passes = self.trainer.global_step, passes, last_good_passes
        self.meter.buffers.save()
        if passes and last_good_passes:  # shows the guards what a healthy step looks like
            usual = self.replay(last_good_passes, "training")
            for guard in self.guards:
                guard.after_passes(usual, None)
        measurement = self.replay(passes, "training") if passes else self.meter.measure(self._step)
        if (finding := self.detect(measurement)) is None:
            return None
        incident = open_incident(self._step, finding, measurement)
        for guard in self.guards:
            guard.gather_evidence(incident)
        if finding.scope == "pass":
            incident.experiments["same batch"] = self.detect(self.replay(passes, "retry")) is None
        for guard in self.guards:
            guard.after_passes(measurement, incident)
        for guard in self.guards:
            guard.investigate(incident)
        incident.event.message = incident_message(incident, "")
        return incident

    def try_last_good_batch(self, incident: Incident) -> None:
        if self.can_replay and self.last_good_passes and "last good batch" not in incident.experiments:
            measurement = self.replay(self.last_good_passes, "experiment")
            incident.experiments["last good batch"] = self.detect(measurement) is None

    def _optimizer_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except _LeaveStep:
            self.replayer.drop_gradients()
        self._halt_if_asked()
        return None

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._pass.close()
        if not self.coverage.judges_steps and self.recovery and (measurement := self.secure_state()):
            self.meter.buffers.save()
            self._accept(measurement)
        if trainer.global_step != self._step:
            self.recorder.finish_step(self._step)

    def state_is_sound(self) -> bool:
        """Check state that has just been put back."""
        for detector in self._detectors:
            detector.rewind()
        self.meter.buffers.save()
        finding = self.detect(self.meter.measure(self._step))
        return finding is None or finding.scope != "state"

    def secure_state(self) -> Measurement | None:
        """Look at the state outside a step, and roll back if it is bad. Returns the look if it was not."""
        if self.recovery is None or self._is_saving:
            return None
        measurement = self.meter.measure(self.trainer.global_step)
        finding = self.detect(measurement)
        if finding is None or finding.scope != "state":
            return measurement
        Ladder(self, self.recovery).climb(open_incident(self._step, finding, measurement))
        self._is_void = bool(self.passes)  # they were accumulated on the bad state
        self._halt_if_asked()
        return None

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None and not trainer.sanity_checking:
            self.secure_state()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.secure_state()

    def _save_checkpoint(self, original: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        self.secure_state()
        empty = [optimizer for optimizer in self.trainer.optimizers if not optimizer.state]
        original(filepath, *args, **kwargs)
        for optimizer in empty:
            optimizer.state.clear()  # a distributed save fills it by taking a step
        if not (args[0] if args else kwargs.get("weights_only")):
            self._lightning_checkpoints.saved(filepath)

    def halt_soon(self, event: Event, save: bool) -> None:
        """Halt as soon as the optimizer's step has been left. With `save`, the state is healthy."""
        event.action = "halt"
        if self._halt is not None:
            self._halt[0].action = "log"
            self.recorder.event(self._halt[0])
        self._halt = (event, save)

    def _halt_if_asked(self) -> None:
        if self._halt is None:
            return
        (event, save), self._halt = self._halt, None
        if save:
            try:
                with replaced(self, "_is_saving", True):
                    event.details["checkpoint"] = str(self.checkpoints.save_now())
                event.message += f" Healthy checkpoint: {event.details['checkpoint']}"
            except OSError as error:
                event.message += f" The healthy state could not be saved: {error}"
        self.recorder.event(event)
        self.recorder.finish_step(self._step)
        raise GuardHalt(event.record())

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop("finished")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop("halted" if isinstance(exception, GuardHalt) else "crashed" if isinstance(exception, Exception) else "interrupted")

    def _stop(self, status: str) -> None:
        if self._fit is not None:
            self._pass.close()
            self._fit.close()
            self._fit, self.passes, self.last_good_passes = None, [], []
            self.recorder.finish(status, self.trainer.global_step)

    def state_dict(self) -> dict[str, Any]:
        return {"format_version": 1, "recorder": self.recorder.state_dict(), "recovery": self._default_recovery.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.recorder.load_state_dict(state_dict["recorder"])
        self._default_recovery.load_state_dict(state_dict["recovery"])
