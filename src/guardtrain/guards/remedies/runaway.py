"""Decides when to look at the attention logits, and looks."""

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
"""Steps between two looks."""
_GROWTH = 1.2
"""Logits cannot run away unless weights grow, and their norms cost nothing. So look when one has grown by this."""

Logit = tuple[float, str | None]
"""Its value and its block."""


@dataclass
class Looks:
    """What a checkpoint keeps."""

    is_due: bool = True
    is_wanted: bool = True
    """Not if the first look found no attention, or if acting on the logits has done no good."""
    step: int = 0
    norms: dict[str, float] = field(default_factory=dict)


class LogitWatch:
    """All ranks call its methods together."""

    def __init__(self, run: Context, looks: Looks, limit: float) -> None:
        self._run, self._looks, self._logits = run, looks, AttentionLogits(run.shield)
        self._limit = limit
        self._calm_batch: Sequence[Any] = ()

    def watching(self) -> AbstractContextManager[None]:
        """Surrounds a step's first training pass."""
        if not self._looks.is_due:
            return nullcontext()
        self._logits.largest()  # forget those of a step that failed
        return self._logits.sampling(self._run.model())

    def look(self, measurement: Measurement, trials: Trials, is_urgent: bool) -> Logit | None:
        """The largest logit of this step, if a look was due."""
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

    def is_of_the_data(self, logit: float, trials: Trials) -> bool:
        """Whether a batch from calmer times still has far smaller logits."""
        self._run_again(self._calm_batch, trials)
        return (again := self._largest()) is not None and again[0] < logit / 2

    def _run_again(self, batch: Sequence[Any], trials: Trials) -> None:
        if batch:
            trials.run(batch, inside=self._logits.sampling(self._run.model(), uncompiled=True))

    def _largest(self) -> Logit | None:
        seen = [each for each in shards.gather(self._logits.largest()) if each and math.isfinite(each[0])]
        return max(seen, key=lambda each: each[0], default=None)


def _has_grown(old: Mapping[str, float], new: Mapping[str, float]) -> bool:
    """Small weights, such as new biases, grow freely."""
    floor = statistics.median(old.values()) / 8
    return any(norm > _GROWTH * max(old.get(name, norm), floor) for name, norm in new.items())
