"""Runs the guards' tests along one curve, and joins the values that fail them into spans."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from guardtrain.numerics import curves
from guardtrain.reports.log_steps import Curve

STILL = 4
"""A loss that has moved is stuck once it has had the same value so many times."""


@dataclass(slots=True)
class Span:
    """Neighbouring steps at which one curve fails one test."""

    kind: Literal["nonfinite", "spike", "regression", "stuck"]
    column: str
    first: int
    seen: int
    """The step at which the test first failed. A regression began earlier, at `first`."""
    last: int
    peak: float
    peak_step: int
    level: float
    """What it is measured against: the median before it, or the best before a regression."""
    back_at: int | None = None
    """The step at which the curve was well again, if it ever was."""
    climbs_until: int = -1
    """The step at which a regression first stopped getting worse."""
    others: list["Span"] = field(default_factory=list)
    """Spans that are part of the same incident."""

    def extend(self, step: int, value: float) -> None:
        self.last = step
        if value > self.peak:
            self.peak, self.peak_step = value, step


def _measured(curve: Curve) -> "zip[tuple[int, float]]":
    """Exactly 0 is what a step with nothing to learn from logs, and no level to measure others against."""
    kept = np.isfinite(curve.values) & (curve.values != 0)
    return zip(curve.steps[kept].tolist(), curve.values[kept].tolist(), strict=True)


def find_nonfinite(curve: Curve) -> list[Span]:
    edges = np.flatnonzero(np.diff(~np.isfinite(curve.values), prepend=False, append=False)).tolist()
    steps, found = curve.steps.tolist(), []
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        first, last, value = steps[start], steps[end - 1], float(curve.values[start])
        back_at = steps[end] if end < len(steps) else None
        found.append(Span("nonfinite", curve.name, first, first, last, value, first, np.nan, back_at))
    return found


def find_stuck(curve: Curve) -> list[Span]:
    """A loss that never moves, or that stops at one value for good or for long, as a dead run's does at 0.

    One that has only come to move by less than its log's last digit, or that has faded to 0, is not stuck.
    """
    steps, values = (each[np.isfinite(curve.values)] for each in (curve.steps, curve.values))
    if len(values) < STILL:
        return []
    if np.ptp(values) <= curves.FLAT * abs(values[0]) * (len(values) > curves.WARMUP):
        first, last = int(steps[0]), int(steps[-1])
        return [Span("stuck", curve.name, first, first, last, float(values[0]), 0, np.nan)]
    starts = np.flatnonzero(np.diff(values)) + 1
    ends, last_digit, found = np.append(starts[1:], len(values)), np.diff(np.unique(values)).min(), []
    is_long = ends - starts >= np.where(ends == len(values), STILL, curves.WARMUP)
    for start, end in zip(starts[is_long].tolist(), ends[is_long].tolist(), strict=True):
        before = curves.Recent(curves.WARMUP, values[max(start - curves.WARMUP, 0) : start].tolist())
        has_died = before.median and abs(values[start - 1]) > curves.SOLVED**2 * abs(values[0])
        if before.noise > curves.SPREADS * last_digit if values[start] else has_died:
            first, last, value = int(steps[start]), int(steps[end - 1]), float(values[start])
            back_at = int(steps[end]) if end < len(steps) else None
            found.append(Span("stuck", curve.name, first, first, last, value, first, before.median, back_at))
    return found


def find_spikes(curve: Curve, rise: float) -> list[Span]:
    """A spike lasts until the curve is down again, so one that hovers round the threshold is still one.

    Its values are no part of the noise, or it would hide the next. If they last, they are the new level.
    """
    found: list[Span] = []
    test, held = curves.Recent(curves.SPIKE_WINDOW), list[float]()
    for step, value in _measured(curve):
        is_spike = test.is_spike(value, rise)
        if held and not is_spike and value - found[-1].level <= rise * abs(found[-1].level):
            found[-1].back_at, held = step, []
        elif is_spike and not held:
            found.append(Span("spike", curve.name, step, step, step, value, step, test.median))
        if is_spike:
            found[-1].extend(step, value)
        if is_spike or held:
            held.append(value)
        else:
            test.append(value)
        if len(held) > curves.SPIKE_WINDOW / 2:
            test.fill(held)
            held = []
    return found


def find_regressions(curve: Curve) -> list[Span]:
    test = curves.Curve()
    found: list[Span] = []
    regression, top, rows_since_top = None, 0.0, 0
    for step, value in _measured(curve):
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


def _regression(curve: Curve, since: int, seen: int, best: float) -> Span:
    regression = Span("regression", curve.name, since, seen, seen, -np.inf, seen, best, climbs_until=seen)
    so_far = slice(*np.searchsorted(curve.steps, [since, seen + 1]))
    for step, value in _measured(Curve(curve.name, curve.steps[so_far], curve.values[so_far])):
        regression.extend(step, value)
    return regression


def find_validation_rises(curve: Curve) -> list[Span]:
    """Where a validation loss is far above its best: a spike if that is one value, and else a regression.

    A run may have too few validations to fill any window, and each is already a mean, so they are taken singly. Their
    noise is the upper quartile of their distances from a running median of three, which no trend adds to. Only a new
    best ends a regression for good.
    """
    is_news = np.diff(curve.values, prepend=np.nan) != 0
    is_news |= is_news.mean() > 0.2  # or else a progress bar repeats the last one in each step
    points = list(_measured(Curve(curve.name, curve.steps[is_news], curve.values[is_news])))
    if len(points) < 2:
        return []
    steps, values = map(np.array, zip(*points, strict=True))
    middles = np.median(sliding_window_view(np.pad(values, 1, "edge"), 3), 1)
    noise = float(np.quantile(np.abs(values - middles), 0.75, method="lower"))
    found: list[Span] = []
    best, since, rise = points[0][1], None, None
    for step, value in points:
        best = min(best, value)
        margin = curves.margin(best, curves.REGRESSION_RISE, curves.SPREADS / 2 * noise, points[0][1] - best)
        if value <= best + margin / 2:
            if rise is not None:
                rise.back_at = step
            since = rise = None
            continue
        since = step if since is None else since
        if rise is None and value > best + margin:
            if found and (found[-1].kind, found[-1].level) == ("regression", best):
                rise, found[-1].back_at = found[-1], None
            else:
                found.append(rise := Span("spike", curve.name, step, step, step, value, step, best))
        elif rise and rise.kind == "spike" and value > best + margin:
            # The earlier spikes above this same best were the first signs of it.
            while found and found[-1].level == best:
                since = min(since, found.pop().first)
            found.append(rise := _regression(curve, since, step, best))
        if rise and rise.kind == "regression":
            rise.extend(step, value)

    def stands_out(rise: Span) -> bool:
        """The noise falls with the learning rate. So where there are values enough, it is also taken near a rise."""
        first, last = np.searchsorted(steps, [rise.first, rise.last]).tolist()
        near = values[max(first - curves.WARMUP // 2, 0) : last + curves.WARMUP // 2].tolist()
        return rise.peak - rise.level > curves.SPREADS * curves.Recent(len(near), near).noise

    return [
        rise for rise in found if rise.back_at is None or len(values) <= curves.WARMUP or stands_out(rise)
    ]
