"""Judges validation losses: against their own best, and against the loss in training.

They are too few for a rolling median, and each is already a mean, so each is judged as it comes. Near zero a
share of a loss means nothing, so a gap must also be large beside the progress that the run has made.
"""

from dataclasses import dataclass, field

_RISE = 0.5
_RECENT = 20


@dataclass(frozen=True)
class Verdict:
    ailment: str | None
    """What is wrong with the model, for as long as it is."""
    news: str | None = None
    """A message, the first time that there is something of its kind to say."""
    since: int | None = None


@dataclass
class ValidationLosses:
    start: float | None = None
    """The first loss in training."""
    recent: list[float] = field(default_factory=list)
    best: dict[str, float] = field(default_factory=dict)
    best_step: dict[str, int] = field(default_factory=dict)
    said: list[str] = field(default_factory=list)

    def trained(self, loss: float) -> None:
        self.start = loss if self.start is None else self.start
        self.recent.append(loss)
        del self.recent[:-_RECENT]

    def validated(self, name: str, step: int, loss: float, is_part: bool = False) -> Verdict:
        """`loss` must be finite. That of a part of the data is not compared with training's, which is of the whole."""
        if loss <= self.best.get(name, loss):
            self.best[name], self.best_step[name] = loss, step
        best, since = self.best[name], self.best_step[name]
        progress = 0.0 if self.start is None else max(self.start - min(self.recent), 0.0)
        if loss - best > max(_RISE * abs(best), progress / 10):
            news = (
                f"{name} has risen from its best of {best:.3g} at step {since} to {loss:.3g}. The model has "
                f"overfitted or got worse. A checkpoint from near step {since} is the one to keep."
            )
            return Verdict(f"{name} is far above its best of step {since}", self._once("best", news), since)
        nearest = min(max(loss, min(self.recent)), max(self.recent)) if len(self.recent) == _RECENT else loss
        # Dropout, augmentation and penalties make the loss in training the higher one by design.
        least_gap = _RISE * abs(nearest) if loss > nearest else 3 * abs(loss)
        if not is_part and abs(loss - nearest) > max(least_gap, _RISE * progress):
            hint = (
                "look for overfitting, and for layers or inputs that differ in eval mode."
                if loss > nearest
                else "look for validation data that leaks its targets."
            )
            news = f"{name} is {loss:.3g}, far from the loss of {nearest:.3g} in training."
            news += f" If the two are computed alike, {hint}"
            return Verdict(None, self._once("training", news), step)
        return Verdict(None)

    def _once(self, kind: str, news: str) -> str | None:
        if kind in self.said:
            return None
        self.said.append(kind)
        return news
