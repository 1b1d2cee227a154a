"""Runs the guards' tests along one curve, and joins the values that fail them into stretches."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from guardtrain.numerics import curves
from guardtrain.reports.log import Curve


@dataclass(slots=True)
class Stretch:
    """Neighbouring steps at which one curve fails one test."""

    kind: Literal["nonfinite", "spike", "regression"]
    column: str
    first: int
    seen: int
    """The step at which the test first failed. A regression began earlier, at `first`."""
    last: int
    peak: float
    peak_step: int
    level: float
    """What it is measured against: the median before a spike, or the best before a regression."""
    back_at: int | None = None
    """The step at which the curve was well again, if it ever was."""
    climbs_until: int = 0
    """The step at which a regression first stopped getting worse."""
    others: list["Stretch"] = field(default_factory=list)
    """Stretches that are part of the same incident."""

    def extend(self, step: int, value: float) -> None:
        self.last = step
        if value > self.peak:
            self.peak, self.peak_step = value, step


def _finite(curve: Curve) -> "zip[tuple[int, float]]":
    kept = np.isfinite(curve.values)
    return zip(curve.steps[kept].tolist(), curve.values[kept].tolist(), strict=True)


def find_nonfinite(curve: Curve) -> list[Stretch]:
    edges = np.flatnonzero(np.diff(~np.isfinite(curve.values), prepend=False, append=False)).tolist()
    steps, found = curve.steps.tolist(), []
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        first, last, value = steps[start], steps[end - 1], float(curve.values[start])
        back_at = steps[end] if end < len(steps) else None
        found.append(Stretch("nonfinite", curve.name, first, first, last, value, first, np.nan, back_at))
    return found


def find_spikes(curve: Curve, rise: float) -> list[Stretch]:
    """A spike lasts until the curve is down again, so one that hovers round the threshold is still one."""
    found: list[Stretch] = []
    spike: Stretch | None = None
    test = curves.Recent(curves.SPIKE_WINDOW)
    for step, value in _finite(curve):
        if test.is_spike(value, rise):
            if spike is None:
                spike = Stretch("spike", curve.name, step, step, step, value, step, test.median)
                found.append(spike)
            spike.extend(step, value)
        elif spike is not None:
            if value - spike.level <= rise * abs(spike.level):
                spike.back_at, spike = step, None
            elif value <= test.median:  # the median has caught up, so this is the new level
                spike = None
        test.append(value)
    return found


def find_regressions(curve: Curve) -> list[Stretch]:
    test = curves.Curve()
    found: list[Stretch] = []
    regression, top, rows_since_top = None, 0.0, 0
    for step, value in _finite(curve):
        test.add(step, value)
        if regression is None:
            if test.is_worse:
                regression = _regression(curve, test.since, step, test.best)
                top, rows_since_top = test.median, 0
                found.append(regression)
        elif test.is_well:
            regression.back_at, regression = step, None
        else:
            regression.extend(step, value)
            rows_since_top += 1
            if rows_since_top <= test.window and test.median > top:
                regression.climbs_until, top, rows_since_top = step, test.median, 0
    return found


def _regression(curve: Curve, since: int, seen: int, best: float) -> Stretch:
    regression = Stretch("regression", curve.name, since, seen, seen, -np.inf, seen, best, climbs_until=seen)
    so_far = slice(*np.searchsorted(curve.steps, [since, seen + 1]))
    for step, value in _finite(Curve(curve.name, curve.steps[so_far], curve.values[so_far])):
        regression.extend(step, value)
    return regression


def find_validation_rises(curve: Curve) -> list[Stretch]:
    """Where a validation loss is far above its best: a spike if that is one value, and else a regression.

    A run may have too few validations to fill any window, and each is already a mean, so they are taken singly. Their
    noise is the upper quartile of their distances from a running median of three, which no trend adds to.
    """
    values = curve.values[np.isfinite(curve.values)]
    if len(values) < 2:
        return []
    middles = np.sort(sliding_window_view(np.pad(values, 1, "edge"), 3))[:, 1]
    noise, start = float(np.quantile(np.abs(values - middles), 0.75, method="lower")), float(values[0])
    found: list[Stretch] = []
    best, since, rise = start, None, None
    for step, value in _finite(curve):
        best = min(best, value)
        margin = curves.margin(best, curves.REGRESSION_RISE, curves.SPREADS / 2 * noise, start - best)
        if value <= best + margin / 2:
            if rise is not None:
                rise.back_at = step
            since = rise = None
            continue
        since = step if since is None else since
        if rise is not None and rise.kind == "regression":
            rise.extend(step, value)
        elif value > best + margin and rise is None:
            found.append(rise := Stretch("spike", curve.name, step, step, step, value, step, best))
        elif value > best + margin:
            found[-1] = rise = _regression(curve, since, step, best)
    return found
