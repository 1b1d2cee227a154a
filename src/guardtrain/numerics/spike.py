"""A rolling test for spikes that needs no knowledge of the signal's scale or distribution."""

import bisect
from collections import deque
from collections.abc import Iterable


class SpikeTest:
    """A spike is far above the median by two yardsticks: the median itself, and the usual spread.

    The first keeps a very steady signal from raising alarms over nothing, the second a noisy one.
    Only values that the caller has accepted enter the history.
    """

    def __init__(self, *, rise: float, spreads: float, window: int, warmup: int) -> None:
        self.rise, self.spreads, self.warmup = rise, spreads, warmup
        self.history: deque[float] = deque(maxlen=window)
        self._sorted: list[float] = []

    @property
    def median(self) -> float:
        return self._sorted[len(self._sorted) // 2]

    def is_spike(self, value: float) -> bool:
        if len(self.history) < self.warmup:
            return False
        # Early losses fall fast and would widen the spread for a whole window, so it comes from the
        # newer half.
        if value - self.median <= self.rise * abs(self.median):
            return False
        recent = sorted(list(self.history)[len(self.history) // 2 :])
        spread = recent[int(0.95 * len(recent))] - recent[len(recent) // 2]
        return value - self.median > self.spreads * spread

    def accept(self, value: float) -> None:
        if len(self.history) == self.history.maxlen:
            del self._sorted[bisect.bisect_left(self._sorted, self.history[0])]
        self.history.append(value)
        bisect.insort(self._sorted, value)

    def reset(self, history: Iterable[float] = ()) -> None:
        self.history = deque(history, maxlen=self.history.maxlen)
        self._sorted = sorted(self.history)
