"""Remembers the micro-batches of a step, measures what they left, and runs them again exactly.

`Passes.rerun` is the only way in which the user's step runs a second time during training. A loop that shows no
passes, and so no loss, is still measured.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from guardtrain.compat import pytorch
from guardtrain.core import ranks
from guardtrain.core.findings import Incident
from guardtrain.core.guard import Guards, Run
from guardtrain.core.loop import Pass, Purpose, Scope
from guardtrain.core.measurement import Measurement, Meter
from guardtrain.core.raising import NEVER_NUMERICAL, StandIn, bad_tensors_in, holds_nan
from guardtrain.core.state import Role
from guardtrain.numerics import rng, shards
from guardtrain.numerics.trees import copy_tensors

_STATE: tuple[Role, ...] = ("weights", "frozen", "optimizer")
_RERUN = "Running a step again"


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


class Rerun(NamedTuple):
    measurement: Measurement
    failure: Incident | None


@dataclass
class _Results:
    """What one run through a step's micro-batches has given on this rank."""

    losses: list[Tensor] = field(default_factory=list)
    raised: dict[int, tuple[type, str]] = field(default_factory=dict)
    """For each micro-batch whose forward pass raised on a NaN, the error's type and text."""
    is_broken: bool = False
    """Whether a rerun raised for another reason."""


def loss_of(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if isinstance(loss, Tensor) else None


class Passes:
    """All ranks call its methods together."""

    def __init__(self, run: Run, guards: Guards, saw_bad_values: Callable[[], bool]) -> None:
        """`saw_bad_values` says whether a block has put out NaN or a new infinity in this step, on this rank."""
        self._run, self._guards, self._saw_bad_values = run, guards, saw_bad_values
        self._loop, self._state, self._meter = run.loop, run.state, Meter(run.state)
        self._recovers = run.snapshots is not None
        """Whether a failed step will be acted on. If not, no batch is kept and no exception is caught."""
        self.current: list[MicroBatch] = []
        self.last_good: list[MicroBatch] = []
        self._training = _Results()
        self.is_repeatable = True
        self._watching = ExitStack()
        self._stand_in = StandIn(run.state)

    @property
    def can_rerun(self) -> bool:
        return self.can_trace and self._loop.coverage.retries

    @property
    def can_trace(self) -> bool:
        """Whether the model can be run again on this step's input, though perhaps without the step's own loss."""
        return self._recovers and self._run.may_rerun and self.is_repeatable and bool(self.current)

    @property
    def exception(self) -> str | None:
        """What this rank's forward pass raised in this step."""
        return next((f"{kind.__name__}: {text}" for kind, text in self._training.raised.values()), None)

    # Training. For each micro-batch the adapter calls `begin_pass`, `forward` and `add_loss`. A pass lasts until
    # the next one or the look before the update, unless the adapter calls `end_pass` sooner.

    def begin_step(self, is_repeatable: bool = True, saves_buffers: bool = True) -> None:
        self.end_pass()
        self.current, self._training, self.is_repeatable = [], _Results(), is_repeatable
        self._state.follow()
        if self._stand_in.model is not self._state.model:
            self._stand_in = StandIn(self._state)
        if self._recovers and saves_buffers:
            self._state.buffers.save()

    def begin_pass(self, args: tuple[Any, ...], scope: Scope = "whole") -> None:
        self.end_pass()
        if scope in ("whole", "first call"):
            self.current.append(self._record(args))
        self._pass = Pass(len(self.current) - 1, args[0], "training", scope)
        self._guards.watch(self._pass, self._watching)

    def rerun_from_here(self, args: tuple[Any, ...]) -> None:
        """The pass has made its own batch, as by generating, and that part is never to run again."""
        self.current[-1] = self._record(args)

    def _record(self, args: tuple[Any, ...]) -> MicroBatch:
        return MicroBatch.record(args if self._recovers else (), self._loop.device)

    def forward(self, compute: Callable[[], Any]) -> Any:
        return self._forward(self._pass, self._training, compute)

    def show_loss(self, loss: Tensor) -> None:
        """In place of `forward`, where that has run out of the adapter's reach."""
        self._tell(self._pass, loss, is_whole=True)

    def add_loss(self, loss: Tensor | None) -> None:
        if loss is not None:
            self._training.losses.append(loss.detach())

    def keep_as_good(self) -> None:
        self.last_good = self.current if self.is_repeatable or self._loop.coverage.retries else []

    def end_pass(self) -> None:
        self._watching.close()
        vars(self).pop("_pass", None)

    def _forward(self, current: Pass, results: _Results, compute: Callable[[], Any]) -> Any:
        with self._stand_in.during_forward(current.index) if self._recovers else nullcontext():
            try:
                output = compute()
                seen, is_whole = loss_of(output), True
            except Exception as error:
                output, seen = self._excuse(error, current, results) if self._recovers else (None, None)
                is_whole = False
                if output is None:
                    raise
        self._tell(current, seen, is_whole)
        return output

    def _tell(self, current: Pass, seen: Any, is_whole: bool) -> None:
        for listener in current.after_forward:
            with self._run.shield("Looking at a forward pass"):
                listener(seen, is_whole)

    def _excuse(self, error: Exception, current: Pass, results: _Results) -> tuple[Tensor | None, Any]:
        """A loss to go on with after a forward pass has raised, and the pass's bad tensors. None for a user's bug."""
        is_rerun = current.purpose != "training"
        with self._run.shield("Looking into an exception"), pytorch.without_dispatch_modes():
            if not isinstance(error, NEVER_NUMERICAL):
                bad = bad_tensors_in(error, scalars_only=self._may_hold_nan_by_design(current.index))
                is_known = is_rerun and any(type(error) is kind for kind, _ in self._training.raised.values())
                if bad or is_known or self._has_other_signs_of_nan(current.index):
                    results.raised[current.index] = type(error), str(error)
                    return self._stand_in.loss(), bad
            if is_rerun and shards.world_size() > 1:  # the others need this rank in their backward pass
                self._run.shield.report(_RERUN, error)
                results.is_broken = True
                return self._stand_in.loss(), []
        return None, None

    def _may_hold_nan_by_design(self, index: int) -> bool:
        """Missing labels are often NaN. Before the first good step, we cannot tell those from damage."""
        return holds_nan([each.args for each in self.last_good or self.current[index : index + 1]])

    def _has_other_signs_of_nan(self, index: int) -> bool:
        batch = [micro_batch.args for micro_batch in self.current[index : index + 1]]
        return (
            self._saw_bad_values()
            or (holds_nan(batch) and not self._may_hold_nan_by_design(index))
            or holds_nan([part.tensor for part in self._state.parts("weights")])
        )

    def batch_holds_nan(self) -> bool:
        is_mine = holds_nan([each.args for each in self.current]) and not self._may_hold_nan_by_design(0)
        return any(shards.gather(is_mine))

    # Measuring

    def measure(self, with_state: bool, results: _Results | None = None) -> Measurement:
        """Look at the gradients that are in place. `with_state` adds the state that the step began with."""
        loop, results = self._loop, results or self._training
        signals: dict[str, Tensor | float] = {}
        for guard in self._guards.all:
            signals.update(guard.signals(loop.model))
        roles: list[Role] = ["gradients", "statistics"]
        if with_state:
            roles += [*_STATE, "earlier statistics"]
        numbers: dict[str, Sequence[Tensor | float]] = {
            "settings": [
                value.abs().sum() if isinstance(value, Tensor) else abs(value)
                for values in self._state.settings().values()
                for value in values
            ],
            "loss": results.losses,
            "passes": [len(results.losses)],
            "raised": [len(results.raised)],
            "broke": [results.is_broken],
            "repeatable": [len(self.current) * self.is_repeatable],
        }
        if self._state.stacks:
            numbers["scale"] = [self._state.stacks[0].loss_scale()]
        elif loop.scaler and loop.gradients_are_scaled:
            numbers["scale"] = [loop.scaler.scale(torch.ones((), device=loop.device))]
        measurement = self._meter.measure(loop.step(), roles, numbers, signals)
        self.is_repeatable &= len(set(measurement.by_rank["repeatable"])) == 1
        if self._overflowed(measurement, is_rerun=results is not self._training):
            return replace(measurement, scaler_overflowed=True)
        return measurement

    def measure_state(
        self, with_optimizer: bool = True, step: int | None = None, statistics: Role = "statistics"
    ) -> Measurement:
        """Give the `step` that left this state, if the loop may have counted on since."""
        roles = _STATE if with_optimizer else ("weights", "frozen")
        return self._meter.measure(self._loop.step() if step is None else step, [*roles, statistics], {}, {})

    def _overflowed(self, measurement: Measurement, is_rerun: bool) -> bool:
        """Whether bad gradients are a loss scaler's to deal with, because the forward pass was sound."""
        scaler, bad = self._loop.scaler, measurement.ranks_beyond("gradients", math.inf)
        if not bad or (scaler.get_scale() if scaler else measurement.by_rank.get("scale", [1])[0]) <= 1:
            return False
        if len(bad) < shards.world_size() == self._state.copies.min():
            return False  # the scalers of the other ranks have not seen it
        if measurement.ranks_beyond("statistics", math.inf) or measurement.ranks_beyond("raised", 1):
            return False
        if measurement.ranks_beyond("loss", math.inf):  # which a micro-batch with no targets also gives
            return not (is_rerun or self.batch_holds_nan() or any(shards.gather(self._saw_bad_values())))
        return True

    # Running a step again

    def drop_gradients(self) -> None:
        self._loop.clear_gradients()
        self._state.gradient_norms = None
        if self._loop.scaler is not None:
            pytorch.forget_step(self._loop.scaler)

    def rerun(
        self,
        micro_batches: Sequence[MicroBatch],
        purpose: Purpose = "experiment",
        under: Callable[[Pass], AbstractContextManager[object]] = nullcontext,
        suspect: str | None = None,
    ) -> Rerun | None:
        """Run `micro_batches` on the weights and buffers that this step began with, and leave their gradients.

        `under` surrounds each pass with whatever is to differ. Returns None if the rerun broke, which ends no run.
        """
        results = None
        with ranks.together(self._run.shield, _RERUN):
            results = self.run_again(micro_batches, purpose, under, suspect)
        if results is None:
            shards.abandon_pass(self._state.model.module)
            return None
        measurement = self.measure(with_state=True, results=results)
        if measurement.ranks_beyond("broke", 1):
            return None
        incident = self._guards.check(measurement.step, measurement)
        return Rerun(measurement, incident if incident and incident.has_failed else None)

    def run_again(
        self,
        micro_batches: Sequence[MicroBatch],
        purpose: Purpose,
        under: Callable[[Pass], AbstractContextManager[object]] = nullcontext,
        suspect: str | None = None,
    ) -> _Results:
        """The passes of `rerun`, with their errors. For the purpose of `training`, they become the step's own."""
        loop, results = self._loop, _Results()
        if purpose == "training":
            self._training = results
        self._state.buffers.restore()
        self.drop_gradients()
        torch.clear_autocast_cache()  # it holds copies of the weights
        # A pass that raised drew too few random numbers, so from there on the streams follow the retry.
        cut_short = min(self._training.raised, default=math.inf) if purpose == "retry" else math.inf
        streams = rng.forked(loop.device) if cut_short == math.inf else nullcontext()
        with streams, loop.rerunning(purpose), torch.enable_grad():
            for index, micro_batch in enumerate(micro_batches):
                args = micro_batch.fresh_args()
                if index <= cut_short:
                    rng.restore(micro_batch.rng, loop.device)
                current = Pass(index, args[0], purpose, suspect=suspect)
                with ExitStack() as stack:
                    self._guards.watch(current, stack)
                    stack.enter_context(under(current))
                    forward = partial(self._forward, current, results)
                    loss = loop.run_micro_batch(args, index, len(micro_batches), forward)
                if loss is not None:
                    results.losses.append(loss.detach())
            loop.finish_rerun(bool(results.losses))
        return results
