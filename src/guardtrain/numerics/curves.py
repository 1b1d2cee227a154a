"""Tests on a curve, such as the loss, that need no knowledge of its scale, sign or distribution.

They see nothing but numbers, so the guards and `guardtrain scan` share them. Both measure noise as the upper
quartile of the changes from one value to the next. Unlike a standard deviation, that is moved neither by a
trend nor by the very spikes that it should expose.
"""

import bisect
import math
from collections import deque
from collections.abc import Iterable
from typing import Any

LOSS_RISE, GRAD_NORM_RISE, SPREADS, SPIKE_WINDOW, WARMUP = 0.08, 24.0, 12.0, 50, 20
REGRESSION_RISE, REGRESSION_WINDOW = 0.15, 20

_FEW = 5
"""A level that rests on fewer values than this may be luck, so only a doubling counts against it."""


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


class _Curve:
    def __init__(self, window: int) -> None:
        self.window = window
        self._fill(())

    def _fill(self, history: Iterable[float]) -> None:
        self._values, self._changes = _Window(self.window), _Window(max(self.window - 1, 1))
        self.history = self._values.values
        for value in history:
            self._add(value)

    def _add(self, value: float) -> None:
        if self.history:
            self._changes.add(abs(value - self.history[-1]))
        self._values.add(value)

    @property
    def median(self) -> float:
        return self._values.quantile(0.5)

    @property
    def noise(self) -> float:
        return self._changes.quantile(0.75)


class SpikeTest(_Curve):
    """A spike is far above the median by two yardsticks: the median itself, and the noise.

    The first keeps a very steady curve from raising alarms over nothing, and the second a noisy one.
    """

    def __init__(
        self,
        rise: float = LOSS_RISE,
        spreads: float = SPREADS,
        window: int = SPIKE_WINDOW,
        warmup: int = WARMUP,
    ) -> None:
        super().__init__(window)
        self.rise, self.spreads, self.warmup = rise, spreads, min(warmup, window)

    def is_spike(self, value: float) -> bool:
        if len(self.history) < self.warmup:
            return False
        median = self.median
        return value - median > self.rise * abs(median) and value - median > self.spreads * self.noise

    def accept(self, value: float) -> None:
        """`value` must be finite."""
        self._add(value)

    def reset(self, history: Iterable[float] = ()) -> None:
        self._fill(history)


class RegressionTest(_Curve):
    """Says when a loss has stayed above its best, however slowly it got there.

    The best is the lowest that the rolling median has been. It never rises, so a slow climb cannot drag it along.
    """

    _SAVED = ("best", "margin", "since", "leaps", "leapt_from", "_start", "_is_near_best", "_was_low")

    def __init__(self, rise: float = REGRESSION_RISE, window: int = REGRESSION_WINDOW) -> None:
        super().__init__(window)
        self.rise = rise
        self.reset()

    def reset(self) -> None:
        self._fill(())
        self.best = math.inf
        self.margin = 0.0
        """How far above its best the loss may be. It is set along with the best, so later chaos cannot widen it."""
        self.since = 0
        """The step at which the loss last left its best."""
        self.leaps = 0
        """How many values in a row, up to the latest, were far above `leapt_from`, the median before them."""
        self.leapt_from = 0.0
        self._start: float | None = None
        self._is_near_best = self._was_low = True

    def accept(self, step: int, value: float) -> None:
        """`value` must be finite."""
        if not self.leaps:
            self.leapt_from = self.median
        is_leap = bool(self.history) and value - self.leapt_from > 2 * self._margin_at(self.leapt_from)
        self.leaps = self.leaps + 1 if is_leap and self.leaps < self.window else 0
        self._add(value)
        median = self.median
        if self._start is None and len(self.history) == _FEW:
            self._start = median
        if median <= self.best:
            rise = self.rise if len(self.history) >= _FEW else max(self.rise, 1.0)
            # Near zero a share of the best means nothing, so the progress so far is a yardstick too.
            progress = 0.0 if self._start is None else self._start - median
            share = rise * abs(median)
            if progress > 0:  # nor does it for a loss with a large constant in it
                share = min(share, max(progress / 2, SPREADS * self.noise))
            margin = max(share, 2 * self.noise, progress / 20)
            # The first values of a collapse can leave the median where it was, and their noise must not count.
            self.best, self.margin = median, margin if median < self.best else min(margin, self.margin)
        if self._was_low:
            self.since = step
        self._is_near_best = median <= self.best + self.margin / 2
        self._was_low = self._is_near_best and value <= self.best + self.margin / 2

    def _margin_at(self, level: float) -> float:
        return self.margin + self.rise * max(level - self.best, 0)

    @property
    def is_well(self) -> bool:
        """Whether both the level and the latest value are as good as the loss has been, give or take."""
        return self._is_near_best and not self.leaps

    @property
    def is_at_best(self) -> bool:
        return self._was_low and self.median <= self.best

    @property
    def is_worse(self) -> bool:
        """Whether three quarters of a full window are beyond the margin."""
        return len(self.history) == self.window and self._values.quantile(0.25) > self.best + self.margin

    def take_as_new_level(self) -> None:
        """The model did not cause the rise, so the present level becomes the one to compare with."""
        history, step = list(self.history)[-(self.leaps or self.window // 2 or 1) :], self.since
        self.reset()
        for value in history:
            self.accept(step, value)

    def forget_since(self, step: int, latest: int) -> None:
        """The values from `step` through `latest` came from a state that has been rolled back."""
        self._fill(list(self.history)[: max(len(self.history) - (latest + 1 - step), 0)] or [self.best])
        self.leaps = 0

    def state_dict(self) -> dict[str, Any]:
        saved = {name.lstrip("_"): getattr(self, name) for name in self._SAVED}
        return saved | {"history": list(self.history)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reset()
        if state["history"]:  # with none, the best is infinite, which JSON has not kept
            self._fill(state["history"])
            vars(self).update({name: state[name.lstrip("_")] for name in self._SAVED})
