"""Samples the largest attention logit, whose growth warns of instability before the loss does.

A sample repeats part of every attention, and in a compiled model it takes an extra pass, so it is not taken
in every step. Logits cannot run away unless weights grow, and the weights' norms are measured anyway. So a
sample is taken when a norm has grown, and otherwise only rarely.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from guardtrain.engine.measurement import Measurement
from guardtrain.engine.watcher import Context, Trials
from guardtrain.guards.attention import AttentionLogits
from guardtrain.numerics import shards

_SOONEST, _LATEST = 5, 100
"""The fewest and the most steps between two samples."""
_GROWTH = 1.2
"""A sample is due when a weight's norm has grown by this factor since the last."""

Logit = tuple[float, str | None]
"""The largest logit, and the name of its block."""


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

    def __init__(self, run: Context, looks: Looks, limit: float) -> None:
        self._run, self._looks, self._logits = run, looks, AttentionLogits(run.shield)
        self._limit = limit
        self._calm_batch: Sequence[Any] = ()
        """A micro-batch from when the logits were under the limit."""

    def watching(self) -> AbstractContextManager[None]:
        """Surrounds a step's first training pass."""
        if not self._looks.is_due:
            return nullcontext()
        self._logits.largest()  # forget those of a step that failed
        return self._logits.sampling(self._run.model())

    def sample(self, measurement: Measurement, trials: Trials, is_urgent: bool) -> Logit | None:
        """The largest logit of this step, if a sample was due. It also schedules the next, soon if `is_urgent`."""
        looks, found = self._looks, None
        if looks.is_due:
            if self._run.model().is_compiled():  # only an extra pass can see into it
                self._run_again(trials.batch[:1], trials)
            found = self._largest()
            looks.is_wanted = looks.is_wanted if looks.norms else found is not None
            looks.step, looks.norms = measurement.step, dict(measurement.weight_norms)
            if found and (found[0] <= self._limit or not self._calm_batch):
                self._calm_batch = trials.batch[:1]
        if looks.is_wanted and (waited := measurement.step + 1 - looks.step) >= _SOONEST:
            looks.is_due = is_urgent or waited >= _LATEST or _has_grown(looks.norms, measurement.weight_norms)
        else:
            looks.is_due = False
        return found

    def is_due_to_the_data(self, logit: float, trials: Trials) -> bool:
        """Whether an earlier batch still gives far smaller logits, so that the data has changed and not the model."""
        self._run_again(self._calm_batch, trials)
        return (again := self._largest()) is not None and again[0] < logit / 2

    def _run_again(self, batch: Sequence[Any], trials: Trials) -> None:
        if batch:
            trials.run(batch, inside=self._logits.sampling(self._run.model(), uncompiled=True))

    def _largest(self) -> Logit | None:
        seen = [each for each in shards.gather(self._logits.largest()) if each and math.isfinite(each[0])]
        return max(seen, key=lambda each: each[0], default=None)


def _has_grown(old: Mapping[str, float], new: Mapping[str, float]) -> bool:
    """Whether any weight's norm has grown. Tiny weights, such as biases that start at zero, do not count."""
    floor = statistics.median(old.values()) / 8
    return any(norm > _GROWTH * max(old.get(name, norm), floor) for name, norm in new.items())
