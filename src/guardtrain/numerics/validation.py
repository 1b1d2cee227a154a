"""Judges validation losses: against their own best, and against the loss in training.

They are too few for a rolling median, and each is already a mean, so each is judged as it comes. Near zero a
share of a loss means nothing, so a gap must also be large beside the progress that the run has made.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from guardtrain.numerics.curves import REGRESSION_WINDOW, VALIDATION_RISE, margin


@dataclass(frozen=True)
class Verdict:
    is_worse: bool
    since: int
    news: str | None = None
    """A message, the first time that there is something of its kind to say."""


def losses_in(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if "loss" in name.lower() and math.isfinite(value)}


@dataclass
class ValidationLosses:
    start: float | None = None
    """The first loss in training."""
    recent: list[float] = field(default_factory=list)
    best: dict[str, float] = field(default_factory=dict)
    best_step: dict[str, int] = field(default_factory=dict)
    said: list[str] = field(default_factory=list)
    last_step: int = 0
    """That of the round before."""

    def trained(self, loss: float) -> None:
        self.start = loss if self.start is None else self.start
        self.recent.append(loss)
        del self.recent[:-REGRESSION_WINDOW]

    def validated(self, name: str, step: int, loss: float, is_part: bool = False) -> Verdict:
        """`loss` must be finite. That of a part of the data is not compared with training's, which is of the whole."""
        if loss <= self.best.get(name, loss):
            self.best[name], self.best_step[name] = loss, step
        best, since = self.best[name], self.best_step[name]
        progress = 0.0 if self.start is None else max(self.start - min(self.recent), 0.0)
        if loss - best > 2 * margin(best, VALIDATION_RISE, progress=progress):
            news = (
                f"{name} has risen from its best of {best:.3g} at step {since} to {loss:.3g}. The model has "
                f"overfitted or got worse. A checkpoint from near step {since} is the one to keep."
            )
            return Verdict(True, since, self._once("best", news))
        nearest = (
            min(max(loss, min(self.recent)), max(self.recent))
            if len(self.recent) == REGRESSION_WINDOW
            else loss
        )
        # Dropout, augmentation and penalties make the loss in training the higher one by design.
        least_gap = abs(nearest) / 2 if loss > nearest else 3 * abs(loss)
        if not is_part and abs(loss - nearest) > max(least_gap, progress / 2):
            hint = (
                "look for overfitting, and for layers or inputs that differ in eval mode."
                if loss > nearest
                else "look for validation data that leaks its targets."
            )
            news = f"{name} is {loss:.3g}, far from the loss of {nearest:.3g} in training."
            news += f" If the two are computed alike, {hint}"
            return Verdict(False, step, self._once("training", news))
        return Verdict(False, step)

    def _once(self, kind: str, news: str) -> str | None:
        if kind in self.said:
            return None
        self.said.append(kind)
        return news
