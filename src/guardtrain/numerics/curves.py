"""The one model of a curve, such as the loss, and the thresholds by which it is judged.

It needs no knowledge of the curve's scale, sign or distribution, and sees nothing but numbers. So the guards, the
remedies and `guardtrain scan` share it.
"""

import bisect
import math
from collections import deque
from collections.abc import Iterable
from typing import Any

SPIKE_WINDOW, WARMUP = 50, 20
"""A spike is judged against this many values, once there are `WARMUP` of them."""
LOSS_RISE, GRAD_NORM_RISE = 0.08, 24.0
"""How far a spike is above the median, as a share of it. Healthy batches of real text reach 12 in the norm."""
SPREADS = 12.0
"""The same, in units of the noise."""
REGRESSION_WINDOW, REGRESSION_RISE = 20, 0.15
"""A regression is a median of this many values that stays above its best by this share of it."""
VALIDATION_RISE = 0.25
"""Validations are too few for a median. So each is judged alone, and must be above the best by two such margins."""
SOLVED = 0.1
"""A loss below this share of its first value is near zero, where any new data multiplies it."""
FLAT = 0.001
"""A curve that stays within this share of its first value never moves."""
_FEW = 5
"""A level that rests on fewer values than this may be luck, so only a doubling counts against it."""


def margin(best: float, rise: float, noise: float = 0.0, progress: float = 0.0) -> float:
    """How far above `best` a level may be and still be as good. `progress` is how far it has fallen to get there.

    Near zero a share of the best means nothing, so the noise and the progress are yardsticks too.
    """
    return max(rise * abs(best), 2 * noise, progress / 20)


class _Window:
    """The latest values, in their order and sorted."""

    def __init__(self, size: int) -> None:
        self.values: deque[float] = deque(maxlen=size)
        self._sorted: list[float] = []

    def add(self, value: float) -> None:
        if len(self.values) == self.values.maxlen:
            del self._sorted[bisect.bisect_left(self._sorted, self.values[0])]
        self.values.append(value)
        bisect.insort(self._sorted, value)

    def quantile(self, share: float) -> float:
        return self._sorted[int(share * len(self._sorted))] if self._sorted else 0.0


class Recent:
    """The latest stretch of a curve: its level, its noise, and what would stand out from it."""

    def __init__(self, window: int, history: Iterable[float] = ()) -> None:
        self.window = window
        self.fill(history)

    def fill(self, history: Iterable[float] = ()) -> None:
        self._values, self._changes = _Window(self.window), _Window(max(self.window - 1, 1))
        self.history = self._values.values
        for value in history:
            self.append(value)

    def append(self, value: float) -> None:
        """`value` must be finite."""
        if self.history:
            self._changes.add(abs(value - self.history[-1]))
        self._values.add(value)

    @property
    def median(self) -> float:
        return self._values.quantile(0.5)

    @property
    def noise(self) -> float:
        """The upper quartile of the changes. Unlike a standard deviation, neither a trend nor a spike moves it."""
        return self._changes.quantile(0.75)

    def is_spike(
        self, value: float, rise: float = LOSS_RISE, spreads: float = SPREADS, warmup: int = WARMUP
    ) -> bool:
        """`rise` keeps a very steady curve from raising alarms over nothing, and `spreads` a noisy one."""
        if len(self.history) < min(warmup, self.window):
            return False
        median = self.median
        return value - median > rise * abs(median) and value - median > spreads * self.noise


class Curve(Recent):
    """A whole curve, which also knows its best: the lowest that the median has been.

    The best never rises by itself, so a slow climb cannot drag it along.
    """

    _SAVED = ("first", "best", "margin", "since", "leaps", "leapt_from")
    _SAVED_PRIVATE = ("start", "is_near_best", "was_low")

    def __init__(self, rise: float = REGRESSION_RISE, window: int = REGRESSION_WINDOW) -> None:
        self.window, self.rise = window, rise
        self.first: float | None = None
        """The very first value, which for a loss is that of the untrained model."""
        self.reset()

    def reset(self) -> None:
        self.fill()
        self.best = math.inf
        self.margin = 0.0
        """How far above its best the curve may be. It is set along with the best, so later chaos cannot widen it."""
        self.since = 0
        """The step at which the curve last left its best."""
        self.leaps = 0
        """How many values in a row, up to the latest, were far above `leapt_from`, the median before them."""
        self.leapt_from = 0.0
        self._start: float | None = None
        self._is_near_best = self._was_low = True

    def add(self, step: int, value: float) -> None:
        """`value` must be finite."""
        if self.first is None:
            self.first = value
        if not self.leaps:
            self.leapt_from = self.median
        reach = 2 * (self.margin + self.rise * max(self.leapt_from - self.best, 0))
        is_leap = bool(self.history) and value - self.leapt_from > reach
        self.leaps = self.leaps + 1 if is_leap and self.leaps < self.window else 0

        self.append(value)
        median = self.median
        if self._start is None and len(self.history) == _FEW:
            self._start = median
        if median <= self.best:
            # The first values of a collapse can leave the median where it was, and their noise must not count.
            self.margin = (
                self._margin_at(median) if median < self.best else min(self._margin_at(median), self.margin)
            )
            self.best = median
        if self._was_low:
            self.since = step
        self._is_near_best = median <= self.best + self.margin / 2
        self._was_low = self._is_near_best and value <= self.best + self.margin / 2

    def _margin_at(self, best: float) -> float:
        rise = self.rise if len(self.history) >= _FEW else max(self.rise, 1.0)
        progress = 0.0 if self._start is None else self._start - best
        if progress > 0 and best:  # a share of the best is too much for a loss with a large constant in it
            rise = min(rise, max(progress / 2, SPREADS * self.noise) / abs(best))
        return margin(best, rise, self.noise, progress)

    @property
    def is_well(self) -> bool:
        """Whether both the level and the latest value are as good as the curve has been, give or take."""
        return self._is_near_best and not self.leaps

    @property
    def is_worse(self) -> bool:
        """Whether three quarters of a full window are beyond the margin."""
        return len(self.history) == self.window and self._values.quantile(0.25) > self.best + self.margin

    @property
    def progress(self) -> float:
        """How far the curve has fallen to its best. It is 0 if that is within the margin."""
        fall = (self.first or 0) - self.best
        return fall if fall > self.margin else 0.0

    def is_far_above_first(self, value: float) -> bool:
        """For a loss, whether it is far above the untrained model's. A curve that began at 0 has no such scale."""
        return bool(self.first) and value - (self.first or 0) > max(abs(self.first or 0), self.progress)

    def forget_since(self, step: int, latest: int) -> None:
        """The values from `step` through `latest` came from a state that has been rolled back."""
        if self.history:
            self.fill(list(self.history)[: max(len(self.history) - (latest + 1 - step), 0)] or [self.best])
        self.leaps = 0

    def state_dict(self) -> dict[str, Any]:
        saved = {name: getattr(self, name) for name in self._SAVED}
        saved |= {name: getattr(self, f"_{name}") for name in self._SAVED_PRIVATE}
        return saved | {"history": list(self.history)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reset()
        self.first = state["first"]
        if state["history"]:  # with none, the best is infinite, which JSON has not kept
            self.fill(state["history"])
            vars(self).update({name: state[name] for name in self._SAVED})
            vars(self).update({f"_{name}": state[name] for name in self._SAVED_PRIVATE})
