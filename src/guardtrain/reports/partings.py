"""Finds the step at which the loss curves of two groups of runs separate.

Any two runs drift apart through rounding, so a gap counts only if it is large against the spread between seeds.
With one seed there is no spread to go by. A fixed gap is used then, and the result is called uncalibrated.
"""

import math
from dataclasses import dataclass

import numpy as np

from guardtrain.reports.run import Run

_SMOOTHING = 10
"""Curves are means over this many steps, and must stay apart for as many."""
_STANDARD_ERRORS = 4
_UNCALIBRATED_GAP = 0.02


@dataclass(frozen=True)
class Parting:
    """What changing one setting did: when the loss curves separated, and how the final loss moved."""

    baseline: str
    other: str
    step: int | None
    calibrated: bool
    shared_steps: int
    setting: str | None
    """The one in which the groups differ."""
    loss_change: float | None
    """The other group's mean final loss, less the baseline's."""
    loss_change_error: float | None
    """Its standard error over seeds."""

    def verdict(self) -> str:
        if self.step is None and self.shared_steps < 2 * _SMOOTHING:
            what = f"share {self.shared_steps} steps, too few to judge"
        elif self.step is None:
            what = f"do not part in {self.shared_steps:,} shared steps"
        else:
            what = f"part at step {self.step}"
        return what if self.calibrated else f"{what}, uncalibrated"


UNCALIBRATED = (
    f"Uncalibrated means that a group has one seed, so curves count as apart at a fixed {_UNCALIBRATED_GAP:.0%} gap. "
    "Run several seeds of each."
)


def parting_step(baseline: list[Run], other: list[Run]) -> tuple[int | None, bool, int]:
    """The step at which they part, whether seeds calibrate that, and how many steps all the runs share."""
    series = [run.series["train/loss"] for run in (*baseline, *other)]
    steps = series[0].steps
    for each in series[1:]:
        steps = np.intersect1d(steps, each.steps)
    calibrated = min(len(baseline), len(other)) > 1
    if not len(steps):
        return None, calibrated, 0
    window = min(_SMOOTHING, len(steps))
    losses = np.stack([s.values[np.searchsorted(s.steps, steps)] for s in series])
    curves = np.stack([_trailing_mean(loss, window) for loss in losses])
    first, second = curves[: len(baseline)], curves[len(baseline) :]
    gap = np.abs(first.mean(0) - second.mean(0))
    if calibrated:
        # A few seeds estimate the spread badly at any one step, so it is pooled over the steps before.
        variance = first.var(0, ddof=1) / len(first) + second.var(0, ddof=1) / len(second)
        allowed = _STANDARD_ERRORS * np.sqrt(_trailing_mean(variance, 5 * window))
    else:
        allowed = _UNCALIBRATED_GAP * np.abs(first.mean(0))
    is_lost = np.isnan(losses[: len(baseline)]).any(0) != np.isnan(losses[len(baseline) :]).any(0)
    lasting = np.convolve((gap > allowed) | is_lost, np.ones(window), "valid") == window
    return (int(steps[lasting.argmax()]) if lasting.any() else None), calibrated, len(steps)


def _trailing_mean(values: np.ndarray, window: int) -> np.ndarray:
    """Of the finite values, and NaN where the window has none."""
    finite, kernel = np.isfinite(values), np.ones(window)
    sums, counts = (np.convolve(x, kernel)[: len(values)] for x in (np.where(finite, values, 0), finite))
    return np.divide(sums, counts, out=np.full(len(values), math.nan), where=counts > 0)
