"""Reads the course of a run for signs that its own updates are harming it. It sees nothing but numbers."""

import math
import statistics
from dataclasses import dataclass, field
from itertools import pairwise

_LEVEL = 10
"""The loss's level is its median over this many steps."""
_KEPT = 60
"""Steps of history. A regression must last this long, without mending, to be treated."""
_SURGE = 4.0
"""How many times larger a gradient norm or an attention logit must get to be running away."""
_FAST = 100
"""The steps in which logits must do so. Those of a healthy run grow too, but over thousands."""


@dataclass
class Course:
    """It starts afresh whenever the state goes back."""

    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)
    logits: list[list[float]] = field(default_factory=list)
    """The step and the largest logit of the latest looks."""
    worse_for: int = 0
    """For how many steps a regression has stood."""
    first: float | None = None
    """The loss of the run's first step, which alone is kept."""
    lowest: float | None = None

    def add(self, loss: float, grad_norm: float, is_worse: bool) -> None:
        self.losses = [*self.losses[1 - _KEPT :], loss]
        self.grad_norms = [*self.grad_norms[1 - _KEPT :], grad_norm]
        self.worse_for = self.worse_for + 1 if is_worse else 0
        self.first = loss if self.first is None else self.first
        if len(self.losses) >= _LEVEL:
            self.lowest = self.level() if self.lowest is None else min(self.lowest, self.level())

    def add_logit(self, step: int, logit: float) -> None:
        older = [look for look in self.logits if look[0] <= step - _FAST]
        self.logits = [*self.logits[max(len(older) - 1, 0) :], [step, logit]]

    def level(self, ago: int = 0) -> float:
        values = self.losses[-_LEVEL - ago : len(self.losses) - ago]
        return statistics.median(values) if values else math.inf

    @property
    def noise(self) -> float:
        return statistics.median([abs(a - b) for a, b in pairwise(self.losses[-_LEVEL:])] or [0.0])

    @property
    def is_surging(self) -> bool:
        """Whether the last steps led up to a failure. A fault from outside strikes out of the blue."""
        norms = self.grad_norms
        return len(norms) > 1 and norms[-1] > _SURGE * statistics.median_low(norms)

    def has_surged(self, limit: float) -> tuple[int, float] | None:
        """If the logits have surged to above `limit`, the step and the logit of the last look before they did."""
        if not self.logits or not self.logits[-1][1] > limit:
            return None
        calm = [look for look in self.logits if _SURGE * look[1] < self.logits[-1][1]]
        calm = [look for look in calm if look[1] <= limit] or calm[:1]
        return (int(calm[-1][0]), calm[-1][1]) if calm else None

    def runaway(self, limit: float) -> tuple[int, float] | None:
        """A task may need sharp attention. So no surge counts while the loss falls fast, or once it is near zero."""
        if len(self.losses) < 2 * _LEVEL:
            return None
        now, before = self.level(), self.level(ago=_LEVEL)
        is_solving = before - now > abs(before) / 4 or 0 <= now < (self.first or 0) / 10
        return None if is_solving else self.has_surged(limit)

    @property
    def has_slipped(self) -> bool:
        """Whether half of all that was learned is lost again. A model whose units have died shows no other sign."""
        if self.first is None or self.lowest is None or self.first - self.lowest < abs(self.lowest) / 2:
            return False
        return min(self.losses[-_LEVEL:]) > (self.first + self.lowest) / 2

    def is_stuck(self, best: float) -> bool:
        """Whether a regression has lasted, and the loss is not on its way back, as it is after a warm restart."""
        if self.worse_for < _KEPT:
            return False
        peak = max(self.level(ago) for ago in range(0, _KEPT, _LEVEL))
        return peak - self.level() < (peak - best) / 3
