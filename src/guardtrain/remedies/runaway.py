"""Samples the largest attention logit, whose growth warns of instability before the loss does.

A sample repeats part of every attention, so it is not taken in every step. Logits cannot run away unless weights
grow, and the weights' norms are measured anyway. So a sample is taken when a norm has grown, and otherwise only
rarely. In a compiled model it takes a rerun, so there it waits until a norm has grown as no healthy one does.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from guardtrain.core.guard import Run
from guardtrain.core.measurement import Measurement
from guardtrain.core.passes import MicroBatch
from guardtrain.guards.attention import AttentionLogits
from guardtrain.guards.regression import growth
from guardtrain.numerics import shards
from guardtrain.remedies.trials import Trials

_SOONEST, _LATEST = 5, 100
"""The fewest and the most steps between two samples."""
_GROWTH, _GROWTH_IF_COMPILED = 1.2, 3.0
"""A sample is due when a weight's norm has grown by this factor since the last."""

Logit = tuple[int, float, str | None]
"""A step, its largest logit, and the name of that logit's block."""


@dataclass
class Looks:
    """The schedule of samples. Its fields are part of the checkpoint format."""

    is_due: bool = True
    """Whether the next step is sampled."""
    is_wanted: bool = True
    """False if the first sample found no attention, or if lowering the rate for the logits has done no good."""
    step: int = 0
    """The step of the last sample."""
    norms: dict[str, float] = field(default_factory=dict)
    """The weights' norms at that step."""


class LogitWatch:
    """Takes the samples. All ranks call its methods together."""

    def __init__(self, run: Run, looks: Looks, limit: float) -> None:
        self._run, self._looks, self._logits = run, looks, AttentionLogits(run.shield)
        self._limit, self._is_compiled = limit, any(shards.gather(run.model.is_compiled()))
        self._calm_batch: Sequence[MicroBatch] = ()
        """A micro-batch from when the logits were under the limit."""

    def watching(self) -> AbstractContextManager[None]:
        """Surrounds a step's first training pass."""
        if not self._looks.is_due or self._is_compiled:
            return nullcontext()
        self._logits.largest()  # forget those of a step that failed
        return self._logits.sampling(self._run.model)

    def sample(self, measurement: Measurement, trials: Trials, is_urgent: bool) -> list[Logit]:
        """This step's largest logit, if a sample was due. It also schedules the next, soon if `is_urgent`."""
        looks, step, found = self._looks, measurement.step, []
        if not looks.is_wanted or not (looks.is_due or step + 1 - looks.step >= _SOONEST):
            return []
        norms = self._run.trained_norms(measurement)
        grown = growth(looks.norms, norms).factor
        if not looks.is_due:
            limit = _GROWTH_IF_COMPILED if self._is_compiled else _GROWTH
            looks.is_due = is_urgent or step + 1 - looks.step >= _LATEST or grown > limit
            return []

        is_visible = not self._is_compiled or is_urgent or grown > _GROWTH_IF_COMPILED
        if self._is_compiled and is_visible:
            self._run_again(trials.passes.current[:1], trials)
        largest = self._logits.of_all_ranks(self._run) if is_visible else None
        if largest:
            logit, block = largest
            if self._is_compiled and not is_urgent:
                # There is no earlier sample. A logit is the product of two weights, so it was about this.
                found.append((looks.step, logit / grown**2, block))
            found.append((step, logit, block))
        elif is_visible and (self._is_compiled or not looks.norms):
            looks.is_wanted = False
        if not self._calm_batch or (largest and largest[0] <= self._limit):
            self._calm_batch = trials.passes.current[:1]
        looks.is_due, looks.step, looks.norms = False, step, norms
        return found

    def is_due_to_the_data(self, logit: float, trials: Trials) -> bool:
        """Whether an earlier batch still gives far smaller logits, so that the data has changed and not the model."""
        self._run_again(self._calm_batch, trials)
        again = self._logits.of_all_ranks(self._run)
        return again is not None and again[0] < logit / 2

    def _run_again(self, batch: Sequence[MicroBatch], trials: Trials) -> None:
        trials.run(batch, under=lambda _: self._logits.sampling(self._run.model, uncompiled=True))
