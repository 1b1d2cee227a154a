"""Measures a step, asks the detectors about it, and runs its passes again."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch import Tensor

from guardtrain.guards.base import Detector, Finding, Guard, Incident, Purpose
from guardtrain.guards.measurement import Measurement, Meter
from guardtrain.guards.passes import Pass, Replayer
from guardtrain.numerics import shards
from guardtrain.numerics.tracing import Tracer

_SCOPES = ("state", "settings", "pass")
_KINDS = ("nonfinite", "blowup", "spike", "drift", "divergence")


class Examiner:
    """All ranks call its methods together."""

    def __init__(
        self,
        trainer: Trainer,
        meter: Meter,
        guards: Sequence[Guard],
        earlier: Sequence[Callback],
        can_replay: bool,
    ) -> None:
        """`earlier` are the callbacks whose `on_before_optimizer_step` runs before a step is measured."""
        self._trainer, self._meter, self._guards, self._earlier = trainer, meter, guards, earlier
        self.can_replay = can_replay
        self.detectors = [guard for guard in guards if isinstance(guard, Detector)]
        self.replayer = Replayer(trainer, trainer.strategy.training_step)
        self.passes: list[Pass] = []
        """Those of the step that is running."""
        self.last_good_passes: list[Pass] = []

    @contextmanager
    def watching(self, micro_batch: int, purpose: Purpose) -> Iterator[None]:
        with ExitStack() as stack:
            for guard in self._guards:
                stack.enter_context(guard.watching(micro_batch, purpose))
            yield

    def measure(self, losses: Sequence[Tensor]) -> Measurement:
        module = self._trainer.lightning_module
        signals = {name: value for guard in self._guards for name, value in guard.signals(module).items()}
        return self._meter.measure(self._trainer.global_step, losses, self.replayer.grad_scale(), signals)

    def measure_state(self) -> Measurement:
        return self._meter.measure(self._trainer.global_step)

    def detect(self, measurement: Measurement) -> Finding | None:
        """The gravest finding. The order of the detectors does not matter."""
        overflowed = self.scaler_overflowed(measurement)
        has_passes = measurement.loss is not None and not overflowed
        findings = [d.check(measurement) for d in self.detectors if has_passes or d.checks_state]
        return min(
            (f for f in findings if f and not (overflowed and f.scope == "pass")),
            key=lambda f: (_SCOPES.index(f.scope), _KINDS.index(f.kind), f.message),
            default=None,
        )

    def scaler_overflowed(self, measurement: Measurement) -> bool:
        """Whether a GradScaler is only finding its scale, and will leave out this update on all ranks."""
        scaler, ranks = self.replayer.scaler, measurement.ranks_beyond("gradients", math.inf)
        if scaler is None or not ranks:
            return False
        if any(measurement.ranks_beyond(category, math.inf) for category in ("loss", "touched buffers")):
            return False
        is_sharded = any(shards.shard_count(p) > 1 for p in self._meter.parameters.values())
        return (is_sharded or len(ranks) == shards.world_size()) and scaler.get_scale() > 1

    def check_new_state(self) -> Finding | None:
        """Check state that has just been loaded or put back, and so has no history."""
        for detector in self.detectors:
            detector.rewind()
        self._meter.buffers.save()
        return self.detect(self.measure_state())

    def replay(self, passes: Sequence[Pass], purpose: Purpose, tracer: Tracer | None = None) -> Measurement:
        """Run `passes` on the weights and buffers that this step began with."""
        trainer = self._trainer

        def watching(index: int, args: tuple[Any, ...]) -> AbstractContextManager[Any]:
            stack = ExitStack()
            stack.enter_context(self.watching(index, purpose))
            if tracer:
                tracer.begin(args[0])
                stack.enter_context(tracer.tracing())
            return stack

        def earlier_hooks() -> None:
            for callback in self._earlier:
                callback.on_before_optimizer_step(trainer, trainer.lightning_module, trainer.optimizers[0])

        self._meter.buffers.restore()
        return self.measure(
            self.replayer.run(passes, watching, tracer.end if tracer else None, earlier_hooks)
        )

    def try_same_batch(self, incident: Incident) -> Measurement:
        measurement = self.replay(self.passes, "retry")
        incident.experiments["same batch"] = self.detect(measurement) is None
        return measurement

    def try_last_good_batch(self, incident: Incident) -> None:
        if self.can_replay and self.last_good_passes and "last good batch" not in incident.experiments:
            measurement = self.replay(self.last_good_passes, "experiment")
            incident.experiments["last good batch"] = self.detect(measurement) is None
