"""Remembers the micro-batches of a step, measures what they left, and runs them again exactly.

This is the only file that replays training. `loops/replay.py` loads a bundle and then comes here too.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from guardtrain.compat import pytorch
from guardtrain.diagnosis.tracing import Tracer
from guardtrain.engine.aside import Aside
from guardtrain.engine.detection import detect, first_beyond, locate
from guardtrain.engine.findings import Finding, Incident, Surprise
from guardtrain.engine.loop import Loop, Purpose
from guardtrain.engine.measurement import Measurement, Meter
from guardtrain.engine.raising import NEVER_NUMERICAL, StandIn, bad_tensors_in, holds_nan
from guardtrain.engine.state import TrainingState
from guardtrain.engine.watcher import ValidationBatch, Watchers
from guardtrain.numerics import rng, shards
from guardtrain.numerics.trees import copy_tensors
from guardtrain.shield import Shield


@dataclass(frozen=True)
class MicroBatch:
    """The arguments of one forward pass, with the batch first, and the random state that it began in."""

    args: tuple[Any, ...]
    rng: rng.RngState

    @classmethod
    def record(cls, args: tuple[Any, ...], device: torch.device) -> "MicroBatch":
        return cls(tuple(map(copy_tensors, args)), rng.capture(device))

    def fresh_args(self) -> tuple[Any, ...]:
        """Arguments that the step is free to change."""
        return tuple(map(copy_tensors, self.args))


def loss_of(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if isinstance(loss, Tensor) else None


@contextmanager
def _fresh_casts(purpose: Purpose, device: torch.device) -> Iterator[None]:
    """Autocast keeps copies of the weights. A replay must not use those, and a trial must not drop them either."""
    was_enabled = torch.is_autocast_cache_enabled()
    if purpose == "trial" and torch.is_autocast_enabled(device.type):
        torch.set_autocast_cache_enabled(False)
    else:
        torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


class Passes:
    """All ranks call its methods together."""

    def __init__(
        self,
        loop: Loop,
        state: TrainingState,
        watchers: Watchers,
        shield: Shield,
        recovers: bool,
        replay: bool,
    ) -> None:
        self._loop, self._state, self._watchers, self._shield = loop, state, watchers, shield
        self.meter = Meter(state)
        self.recovers = recovers
        """Whether a failed step will be acted on. If not, no batch is kept and no exception is caught."""
        self.can_replay = self._replays = replay and loop.coverage.replays
        self.current: list[MicroBatch] = []
        self.last_good: list[MicroBatch] = []
        self._losses: list[Tensor] = []
        self._raised: dict[int, tuple[type, str]] = {}
        self._watching = ExitStack()
        self._aside: Aside | None = None
        self._measurement: Measurement | None = None
        """The first look at the latest step."""
        self._measurement_before: Measurement | None = None
        self._stand_in = StandIn(state.model, loop.device)

    def begin_step(self) -> None:
        self.can_replay = self._replays
        self._follow_changes()

    def _follow_changes(self) -> None:
        generation = self._state.generation
        if self._state.follow_changes():
            self._stand_in = StandIn(self._state.model, self._loop.device)
            self._watchers.call("model_changed")
            for detector in self._watchers.detectors if generation != self._state.generation else ():
                detector.rewind()
                detector.adapt()  # a new head brings a new level of loss

    # Training. The adapter calls `begin`, `forward`, `add_loss` and, after the backward pass, `end`.

    def begin(self, args: tuple[Any, ...]) -> None:
        self.end()
        if not self.current:
            self._losses, self._raised = [], {}
            if self.recovers:
                self._state.buffers.save()
        self.current.append(MicroBatch.record(args if self.recovers else (), self._loop.device))
        self._watching.enter_context(self._watchers.watching(len(self.current) - 1, "training"))

    def forward(self, compute: Callable[[], Any]) -> Any:
        return self._forward(len(self.current) - 1, "training", None, compute) if self.recovers else compute()

    def add_loss(self, loss: Tensor | None) -> None:
        if loss is not None:
            self._losses.append(shards.local(loss.detach()))

    def end(self) -> None:
        self._watching.close()

    def release(self) -> None:
        self.end()
        self.current, self.last_good = [], []

    @property
    def exception(self) -> str | None:
        """What this rank's forward pass raised in this step."""
        return next((f"{kind.__name__}: {text}" for kind, text in self._raised.values()), None)

    def _forward(
        self, index: int, purpose: Purpose, tracer: Tracer | None, compute: Callable[[], Any]
    ) -> Any:
        with self._stand_in.during_forward(index):
            try:
                output = compute()
            except NEVER_NUMERICAL:
                raise
            except Exception as error:
                output, bad = None, []
                with self._shield("Looking into an exception"), pytorch.without_dispatch_modes():
                    bad = bad_tensors_in(error, scalars_only=self._may_hold_nan_by_design(index))
                    is_known = purpose != "training" and any(
                        type(error) is k for k, _ in self._raised.values()
                    )
                    if bad or is_known or self._has_other_signs_of_nan(index):
                        output = self._stand_in.loss()
                if output is None:
                    raise
                if purpose == "training":
                    self._raised[index] = type(error), str(error)
                if tracer:
                    tracer.end(bad, is_whole=False)
                return output
        loss = loss_of(output)
        if tracer:
            tracer.end(loss)
        if loss is not None:
            self._watchers.call("before_backward", loss, purpose)
            if self._aside:
                self._aside.protect(loss)
        return output

    def _may_hold_nan_by_design(self, index: int) -> bool:
        """Missing labels are often NaN. Before the first good step, we cannot tell those from damage."""
        return holds_nan([each.args for each in self.last_good or self.current[index : index + 1]])

    def _has_other_signs_of_nan(self, index: int) -> bool:
        batch = [micro_batch.args for micro_batch in self.current[index : index + 1]]
        return (
            any(self._watchers.call("saw_bad_values"))
            or (holds_nan(batch) and not self._may_hold_nan_by_design(index))
            or holds_nan(list(self._state.model.parameters.values()))
        )

    # Measuring

    def measure_step(self, with_optimizer: bool) -> Measurement:
        """The first look at the step that has just run."""
        self._measurement_before, self._measurement = self._measurement, self.measure(None, with_optimizer)
        return self._measurement

    def measure(self, losses: Sequence[Tensor] | None = None, with_optimizer: bool = True) -> Measurement:
        """Look at the step that has just run, or at a replay of it that gave `losses`."""
        loop, signals = self._loop, {}
        if self._state.has_new_optimized_weights():
            self._follow_changes()
            with_optimizer = True  # a snapshot is now due
        if not with_optimizer:
            self._state.optimizer_extras()  # a new one must be met at once, or damage could pass for scratch space
        for _, function in self._watchers.having("signals"):
            signals.update(function(loop.model))
        is_scaled = loop.scaler is not None and loop.gradients_are_scaled
        scale = loop.scaler.scale(torch.ones((), device=loop.device)) if loop.scaler and is_scaled else None
        losses = self._losses if losses is None else losses
        measurement = self.meter.measure(loop.step(), losses, scale, signals, with_optimizer)
        return replace(measurement, scaler_overflowed=True) if self._overflowed(measurement) else measurement

    def measure_state(self) -> Measurement:
        self._follow_changes()
        return self.meter.measure(self._loop.step())

    def locate(self, finding: Finding, measurement: Measurement) -> Finding:
        """Name the tensor behind a finding in the latest measurement."""
        return locate(finding, measurement, self.meter.inventory)

    def check_new_state(self) -> Finding | None:
        """Check state that has just been loaded or put back, and so has no history."""
        for detector in self._watchers.detectors:
            detector.rewind()
        self._state.buffers.save()
        return detect(self._watchers.detectors, self.measure_state())

    def state_is_healthy(self) -> bool:
        """NaN counts even in a run that has no detector for it."""
        measurement = self.measure_state()
        findings = [detect(self._watchers.detectors, measurement), first_beyond(measurement, math.inf)]
        return not any(finding and finding.scope == "state" for finding in findings)

    def _overflowed(self, measurement: Measurement) -> bool:
        scaler = self._loop.scaler
        if scaler is None or not (ranks := measurement.ranks_beyond("gradients", math.inf)):
            return False
        if any(measurement.ranks_beyond(category, math.inf) for category in ("loss", "touched buffers")):
            return False
        is_sharded = any(shards.shard_count(p) > 1 for p in self._state.model.parameters.values())
        return (is_sharded or len(ranks) == shards.world_size()) and scaler.get_scale() > 1

    # Replaying

    def drop_gradients(self) -> None:
        self._loop.clear_gradients()
        if self._loop.scaler is not None:
            pytorch.forget_step(self._loop.scaler)

    def replay(
        self, micro_batches: Sequence[MicroBatch], purpose: Purpose, tracer: Tracer | None = None
    ) -> Measurement:
        """Run `micro_batches` on the weights and buffers that this step began with, and leave their gradients."""
        loop, losses = self._loop, []
        self._state.buffers.restore()
        self.drop_gradients()
        # A pass that raised drew too few random numbers, so from there on the streams follow the retry.
        cut_short = min(self._raised) if self._raised and purpose == "retry" else math.inf
        streams = rng.forked(loop.device) if cut_short == math.inf else nullcontext()
        with streams, _fresh_casts(purpose, loop.device), loop.replaying(purpose), torch.enable_grad():
            for index, micro_batch in enumerate(micro_batches):
                args = micro_batch.fresh_args()
                if index <= cut_short:
                    rng.restore(micro_batch.rng, loop.device)
                forward = partial(self._forward, index, purpose, tracer)
                with (
                    self._watchers.watching(index, purpose),
                    tracer.tracing(args[0]) if tracer else nullcontext(),
                ):
                    loss = loop.run_micro_batch(args, index, len(micro_batches), forward)
                if loss is not None:
                    losses.append(shards.local(loss.detach()))
            loop.finish_replay(bool(losses))
        return self.measure(losses)

    def attempt(
        self,
        micro_batches: Sequence[MicroBatch],
        purpose: Purpose,
        tracer: Tracer | None = None,
        strict: bool = False,
    ) -> tuple[bool | None, Measurement | None]:
        """Whether a replay passes, and its measurement. Both are None if it broke, which ends no run.

        A surprise passes, unless the test is `strict`.
        """
        measurement = None
        with self._shield("Tracing a step" if tracer else "Running a step again"):
            measurement = self.replay(micro_batches, purpose, tracer)
        if measurement is None:
            shards.abandon_pass(self._state.model.module)
            return None, None
        finding = detect(self._watchers.detectors, measurement)
        return finding is None or (isinstance(finding, Surprise) and not strict), measurement

    @contextmanager
    def aside(self) -> Iterator[Aside]:
        """Surrounds replays that must leave the step as it is."""
        if self._aside:
            yield self._aside
            return
        self._aside = Aside(self._state, self._loop.scaler, self._written_weights())
        with self._aside.undo:
            try:
                yield self._aside
            finally:
                self._aside = None

    def _written_weights(self) -> list[str]:
        """Those that move with no gradient, as an average or a codebook does. The forward pass may move them."""
        before, now = self._measurement_before, self._measurement
        if before is None or now is None:
            return []
        norms = now.weight_norms
        return [
            n
            for n, norm in norms.items()
            if not now.grad_norms[n] and norm != before.weight_norms.get(n, norm)
        ]

    def batch_holds_nan(self) -> bool:
        is_mine = holds_nan([each.args for each in self.current]) and not self._may_hold_nan_by_design(0)
        return any(shards.gather(is_mine))

    def same_batch_passes(self, tracer: Tracer | None = None) -> bool | None:
        return self.attempt(self.current, "experiment", tracer)[0]

    def try_last_good_batch(self, incident: Incident) -> Incident:
        if not self.can_replay or not self.last_good or "last good batch" in incident.experiments:
            return incident
        passed, _ = self.attempt(self.last_good, "experiment")
        return incident if passed is None else incident.tried("last good batch", passed)

    # Validation

    def validate(
        self,
        args: tuple[Any, ...],
        index: int,
        dataloader: int,
        run: Callable[..., tuple[Any, Mapping[str, Any]]],
    ) -> Any:
        """Run a validation batch on this rank. `run(*args)` gives its output, and its results by name."""
        device = self._loop.device
        recorded = MicroBatch.record(args, device)

        @contextmanager
        def again() -> Iterator[tuple[Any, Callable[[], Mapping[str, Any]]]]:
            with rng.forked(device), self._loop.replaying("validation"), torch.no_grad():
                fresh = recorded.fresh_args()
                rng.restore(recorded.rng, device)
                yield fresh[0], lambda: run(*fresh)[1]

        output, results = run(*args)
        batch = ValidationBatch(index, dataloader, again if self._replays else None)
        self._watchers.call("after_validation_batch", batch, results)
        return output
