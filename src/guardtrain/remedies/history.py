"""The recent history of a run, and the tests on it for signs of a learning rate that is too high.

It holds plain numbers that are the same on all ranks, so it can be saved in a checkpoint and tested without a
model.
"""

import math
import statistics
from dataclasses import dataclass, field

from guardtrain.numerics.curves import SOLVED, Recent

_LEVEL_STEPS = 10
"""The loss's level is its median over this many steps."""
_HISTORY_STEPS = 60
"""How many steps are kept. A regression must also last this long before the rate is lowered for it."""
_SURGE_FACTOR = 4.0
"""How many times larger a gradient norm or an attention logit must get to count as a surge."""
_SURGE_STEPS = 100
"""Logits must surge within this many steps. Those of a healthy run grow too, but over thousands."""


@dataclass
class History:
    """The history since the last rollback. Its fields are part of the checkpoint format."""

    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)
    logits: list[list[float]] = field(default_factory=list)
    """A pair of the step and the largest attention logit, for each recent sample."""
    worse_for: int = 0
    """For how many steps in a row `RegressionGuard` has had a regression open. It starts below 0 to wait longer."""
    first: float | None = None
    """The loss of the run's first step. It is kept across rollbacks."""
    lowest: float | None = None
    """The lowest that `level` has been."""

    def add(self, loss: float, grad_norm: float, is_worse: bool) -> None:
        self.losses = [*self.losses[1 - _HISTORY_STEPS :], loss]
        self.grad_norms = [*self.grad_norms[1 - _HISTORY_STEPS :], grad_norm]
        self.worse_for = self.worse_for + 1 if is_worse else 0
        self.first = loss if self.first is None else self.first
        if len(self.losses) >= _LEVEL_STEPS:
            self.lowest = self.level() if self.lowest is None else min(self.lowest, self.level())

    def add_logit(self, step: int, logit: float) -> None:
        """Keep the samples of the last `_SURGE_STEPS` steps, and one from before them."""
        older = [sample for sample in self.logits if sample[0] <= step - _SURGE_STEPS]
        self.logits = [*self.logits[max(len(older) - 1, 0) :], [step, logit]]

    def level(self, ago: int = 0) -> float:
        """The median loss of the latest steps, or of those that ended `ago` steps earlier."""
        values = self.losses[-_LEVEL_STEPS - ago : len(self.losses) - ago]
        return statistics.median(values) if values else math.inf

    @property
    def noise(self) -> float:
        return Recent(_LEVEL_STEPS, self.losses[-_LEVEL_STEPS:]).noise

    @property
    def is_surging(self) -> bool:
        """Whether the gradient norm surged in the last good step. Instability builds up, and a hardware fault
        does not."""
        norms = self.grad_norms
        return len(norms) > 1 and norms[-1] > _SURGE_FACTOR * statistics.median_low(norms)

    def has_surged(self, limit: float) -> tuple[int, float] | None:
        """If the logits have surged to above `limit`, the step and the logit of the last sample before they did."""
        if not self.logits or not self.logits[-1][1] > limit:
            return None
        calm = [sample for sample in self.logits if _SURGE_FACTOR * sample[1] < self.logits[-1][1]]
        calm = [sample for sample in calm if sample[1] <= limit] or calm[:1]
        return (int(calm[-1][0]), calm[-1][1]) if calm else None

    def runaway(self, limit: float) -> tuple[int, float] | None:
        """Like `has_surged`, but a surge does not count while the loss falls fast or is near zero.

        Such a model is solving its task, and the task may need sharp attention.
        """
        if len(self.losses) < 2 * _LEVEL_STEPS:
            return None
        now, before = self.level(), self.level(ago=_LEVEL_STEPS)
        is_solving = before - now > abs(before) / 4 or 0 <= now < SOLVED * (self.first or 0)
        return None if is_solving else self.has_surged(limit)

    @property
    def has_lost_half_its_progress(self) -> bool:
        """Whether half of all that was learned is lost again. A model whose units have died shows no other sign."""
        if self.first is None or self.lowest is None or self.first - self.lowest < abs(self.lowest) / 2:
            return False
        return min(self.losses[-_LEVEL_STEPS:]) > (self.first + self.lowest) / 2

    def is_stuck(self, best: float) -> bool:
        """Whether a regression has lasted, with less than a third of it mended. A warm restart mends faster."""
        if self.worse_for < _HISTORY_STEPS:
            return False
        peak = max(self.level(ago) for ago in range(0, _HISTORY_STEPS, _LEVEL_STEPS))
        return peak - self.level() < (peak - best) / 3
