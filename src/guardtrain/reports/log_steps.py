"""Puts the rows of a log on an axis of steps, and finds where the run was restarted."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from guardtrain.numerics.curves import WARMUP
from guardtrain.reports.log_columns import PROGRESS, step_order


@dataclass(frozen=True)
class Curve:
    name: str
    steps: np.ndarray
    values: np.ndarray
    """They may be NaN or infinite."""


class Cells(NamedTuple):
    """A column before it is put in the order of the steps."""

    name: str
    rows: np.ndarray
    values: np.ndarray

    def only(self, kept: np.ndarray, suffix: str = "") -> "Cells":
        return Cells(self.name + suffix, self.rows[kept], self.values[kept])

    def at(self, rows: np.ndarray, or_above: bool = False) -> np.ndarray:
        """Its value in each of `rows`, `or_above` in the nearest row above that has one. Otherwise NaN."""
        index = np.searchsorted(self.rows, rows, "right") - 1
        return np.where((index >= 0) & (or_above | (self.rows[index] == rows)), self.values[index], np.nan)


NOTHING = Cells("", np.array([-1]), np.array([np.nan]))
"""For a column that the log does not have."""


class Axis:
    """For each row of a run's main loss, its step and how many restarts came before it.

    A count that goes back marks a restart, unless it begins again with each epoch or the rows are in no order.
    """

    def __init__(self, loss: Cells, steps: np.ndarray, count: Cells, epoch: Cells, rank: Cells) -> None:
        self.rows, self.count = loss.rows, count
        self.steps, self.restarts = steps.copy(), np.zeros_like(steps)
        ranks = np.nan_to_num(rank.at(self.rows))
        order = np.argsort(ranks, kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(ranks[order])) + 1):
            now, values = steps[own], loss.values[own]
            before = np.concatenate([now[:1], now[:-1]])
            goes_back = now < before
            distinct = len(np.unique(now)) / len(now)
            if (goes_back.mean() > 1 / 3 and distinct > 0.5) or (goes_back.sum() > 2 and distinct == 1):
                continue
            in_row, above = (epoch.at(self.rows[own], or_above) for or_above in (False, True))
            change = np.diff(above, prepend=np.nan)
            # An epoch from another line may be any that the job mentions, such as its best. So it proves less.
            is_restart = (change < 0) & (~np.isnan(in_row) | (above <= 1))
            is_of_epoch = count.name == PROGRESS or (
                goes_back.sum() > max(len(now) / WARMUP, 1) and (now[goes_back] <= now[0]).all()
            )
            is_untrained_again = (values > 0.9 * values[0]) & (np.roll(values, 1) < values[0] / 2)
            is_new_epoch = np.where(
                np.isnan(in_row), (is_of_epoch | (change > 0)) & ~is_untrained_again, change > 0
            )
            goes_on = is_new_epoch & (goes_back | ((now == before) & (change > 0) & (count.name == PROGRESS)))
            is_restart |= goes_back & ~goes_on
            earlier = np.cumsum(goes_on * (before + (now == 0)))
            self.steps[own] += earlier - np.maximum.accumulate(earlier * is_restart)
            self.restarts[own] = np.cumsum(is_restart)
            if _is_running_mean(values, np.flatnonzero(goes_on)):  # then only the end of each epoch counts
                ends = np.flatnonzero(np.append((goes_on | is_restart)[1:], True))
                self.steps[own] = self.steps[own][ends[np.searchsorted(ends, np.arange(len(own)))]]
        self.is_counted_on = bool((self.steps != steps).any())

    def curves(self, cells: Cells, counts: list[Cells]) -> Iterator[tuple[int, Curve]]:
        """One for each stretch. A row with no step of its own takes that of the loss above it."""
        above = np.maximum(np.searchsorted(self.rows, cells.rows, "right") - 1, 0)
        below = np.minimum(above + 1, len(self.rows) - 1)
        steps, restarts = self.steps[above].astype(float), self.restarts[above]
        has_step = self.rows[above] == cells.rows
        is_between = ~has_step & (self.restarts[below] != restarts)
        is_free = ~has_step & (self.count is not NOTHING and not self.is_counted_on)
        for count in (each for each in counts if each.name != PROGRESS):
            own = count.at(cells.rows)
            if count is self.count:
                fits = is_free & np.where(is_between, own >= steps, ~np.isnan(own))
            else:  # as nanoGPT's `step` does between two `iter`
                fits = is_free & ~has_step & (steps <= own) & (own <= self.steps[below])
            steps, has_step = np.where(fits, own, steps), has_step | fits
        # Where most have a step, the others are summaries or settings. Between two stretches they could be of either.
        kept = np.flatnonzero(
            (has_step if has_step.mean() > 0.5 else has_step | ~is_between) | np.isnan(cells.values)
        )
        # Of a step's values, a NaN counts. Or else the last of a bar or of a validation's batches, the worst of several
        # ranks, and the first if another only follows now and then, as an epoch's summary does.
        if self.count.name == PROGRESS or has_step.mean() <= 0.5:
            choice = cells.rows
        else:
            choice = cells.values if len(np.unique(steps + 1j * restarts)) < 0.6 * len(steps) else -cells.rows
        keys = choice, ~np.isfinite(cells.values), steps, restarts
        order = kept[np.lexsort([key[kept] for key in keys])]
        order = order[np.diff(steps[order] + 1j * restarts[order], append=np.nan) != 0]
        for own in filter(len, np.split(order, np.flatnonzero(np.diff(restarts[order])) + 1)):
            yield int(restarts[own[0]]), Curve(cells.name, steps[own].astype(np.int64), cells.values[own])


def _is_running_mean(values: np.ndarray, starts: np.ndarray) -> bool:
    """Keras's and YOLO's bars show the mean of the epoch so far, which is far noisier as it begins than as it ends."""
    starts, changes = starts[(starts > 1) & (starts < len(values) - 2)], np.abs(np.diff(values))
    if not len(starts):
        return False
    # The second change counts too, since some scripts only get the first mean of each epoch wrong.
    first, second, last = (np.median(changes[starts + offset]) for offset in (0, 1, -2))
    return bool(first > 5 * last and second > 2.5 * last)


def best_axis(loss: Cells, counts: list[Cells], epoch: Cells, rank: Cells, is_named: bool) -> Axis:
    """The step is the count that tells the most rows of the loss apart. Failing that, the rows are counted."""
    best, most = Axis(loss, np.arange(len(loss.rows)), NOTHING, epoch, NOTHING), 0
    for count in sorted(counts, key=lambda each: step_order(each.name)):
        is_above = np.isnan(count.at(loss.rows)).mean() > 0.5  # as where a job prints it on a line of its own
        steps = count.at(loss.rows, or_above=bool(is_above))
        counted, steps = loss.only(~np.isnan(steps)), steps[~np.isnan(steps)]
        if not len(steps) or ((steps > np.floor(steps)) | (np.abs(steps) >= 2**53)).any():
            continue
        axis = Axis(counted, steps.astype(np.int64), count, epoch, rank)
        apart = len(np.unique(axis.steps + 1j * axis.restarts))
        # Each rank may print a step, and a bar repeats its count. Any other count must change in nearly every row.
        share = (
            0.9
            if is_above or count is epoch
            else 0.2
            if count.name == PROGRESS and not axis.is_counted_on
            else 0
        )
        if is_named or (apart > most and apart >= max(share * len(loss.rows), min(len(steps), 2))):
            best, most = axis, apart
    return best
