"""Decides when to look at the attention logits, and looks."""

import math
import statistics
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from guardtrain.engine.measurement import Measurement
from guardtrain.engine.watcher import Context, Trials
from guardtrain.guards.attention import AttentionLogits
from guardtrain.numerics import shards

_SOONEST, _LATEST = 5, 100
"""Steps between two looks."""
_GROWTH = 1.2
"""Logits cannot run away unless weights grow, and their norms cost nothing. So look when one has grown by this."""


@dataclass
class Looks:
    """What a checkpoint keeps."""

    is_due: bool = True
    has_attention: bool = True
    step: int = 0
    norms: dict[str, float] = field(default_factory=dict)


class LogitWatch:
    def __init__(self, run: Context, looks: Looks) -> None:
        self._run, self._looks, self._logits = run, looks, AttentionLogits(run.shield)

    def watching(self) -> AbstractContextManager[None]:
        """Surrounds a step's first training pass."""
        if not self._looks.is_due:
            return nullcontext()
        self._logits.largest()  # forget those of a step that failed
        return self._logits.sampling(self._run.model())

    def look(
        self, measurement: Measurement, trials: Trials, is_urgent: bool
    ) -> tuple[float, str | None] | None:
        """The largest logit of this step on any rank, and its block, if a look was due."""
        looks, step, found = self._looks, measurement.step, None
        if looks.is_due:
            model = self._run.model()
            if model.is_compiled():  # only an extra pass can see into it
                trials.run(trials.batch[:1], inside=self._logits.sampling(model, uncompiled=True))
            seen = [each for each in shards.gather(self._logits.largest()) if each]
            looks.has_attention = bool(seen) or (step > 0 and looks.has_attention and bool(looks.norms))
            looks.step, looks.norms = step, dict(measurement.weight_norms)
            found = max(
                (each for each in seen if math.isfinite(each[0])), key=lambda each: each[0], default=None
            )
        waited = step + 1 - looks.step
        looks.is_due = (
            looks.has_attention
            and waited >= _SOONEST
            and (is_urgent or waited >= _LATEST or _has_grown(looks.norms, measurement.weight_norms))
        )
        return found


def _has_grown(old: Mapping[str, float], new: Mapping[str, float]) -> bool:
    """Small weights, such as new biases, grow freely."""
    floor = statistics.median(old.values()) / 8
    return any(norm > _GROWTH * max(old.get(name, norm), floor) for name, norm in new.items())
