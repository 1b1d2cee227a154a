"""Decides whether a run is unstable, which means that its own updates are harming it, and since when.

A rollback alone does not help such a run, since the same learning rate leads to the same trouble. But a lower
rate costs progress, and does nothing against a bad batch or a faulty device. So it takes one of these signs:

- Attention logits run away.
- A regression lasts, and earlier weights do better on the current batch.
- The run breaks again soon after a rollback, or would halt, and the failure was building up.

`find` looks for the first two in steps that pass. `is_to_blame` looks for the third in a step that has
failed.
"""

import math
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import Any

from guardtrain.core.findings import Finding, Incident
from guardtrain.core.guard import Run
from guardtrain.core.measurement import Measurement
from guardtrain.guards import regression
from guardtrain.remedies.history import History
from guardtrain.remedies.remedy import is_widespread
from guardtrain.remedies.runaway import LogitWatch, Looks
from guardtrain.remedies.trials import Trials

_IMMEDIATE_STEPS = 3
"""A failure within this many steps of a rollback shows that single updates are too large. It needs no surge."""
_MARGIN = 0.1
"""A loss within this share of another counts as equally good."""
OWED = "remedy"
"""The key of its open finding: the loss has not caught up after going back."""


class Instability(Finding):
    """The run's own updates are doing harm, so going back is no use unless something is changed."""


@dataclass
class _Marks:
    """Points to compare the run with. Its fields are part of the checkpoint format."""

    well: float | None = None
    """The loss's level when the run was last well, with a margin."""
    owed: float | None = None
    """After a rollback for a remedy, the level that the run had before. It is `degraded` until it gets there again."""
    went_back_at: int | None = None
    """The step at which the last rollback happened."""


class Instabilities:
    """Follows one run. All ranks call its methods together."""

    def __init__(self, attention_logit: float, recently: int) -> None:
        """A failure counts as a repeat if it comes less than `recently` steps after a rollback."""
        self._limit, self._recently = attention_logit, recently
        self._history, self._looks, self._marks = History(), Looks(), _Marks()
        self._followed = -1

    def join(self, run: Run) -> None:
        self._run, self._logits = run, LogitWatch(run, self._looks, self._limit)

    def leave(self) -> None:
        del self._run, self._logits

    def watching(self) -> AbstractContextManager[None]:
        return self._logits.watching()

    def follow(self, measurement: Measurement) -> None:
        """Add a step that has passed to the history."""
        assert measurement.loss is not None
        health, history, marks = self._run.health, self._history, self._marks
        # The level must end with the last good step, since this one may be the first bad one.
        if health.well_at == measurement.step - 1 and history.losses:
            marks.well = self.level_with_margin()
        self._followed = measurement.step
        history.add(measurement.loss, measurement.grad_norm, regression.KEY in health.findings)
        if marks.owed is not None and self.has_reached(marks.owed):
            marks.owed = None
            health.close(OWED)

    def find(self, measurement: Measurement, trials: Trials, is_on_probation: bool) -> Instability | None:
        """Look for instability in a step that has passed. It is returned only if there is a state to go back to.

        A run whose lower rate `is_on_probation` is known to be unstable, and gets no time to mend by itself.
        """
        found = self._find_runaway(measurement, trials)
        found = found or (self._find_relapse() if is_on_probation else None)
        found = found or self._find_regression(measurement, trials, is_on_probation)
        return found if found and trials.can_go_back() else None

    def _find_runaway(self, measurement: Measurement, trials: Trials) -> Instability | None:
        history = self._history
        samples = self._logits.sample(
            measurement, trials, is_urgent=history.has_surged(self._limit) is not None
        )
        if not samples:
            return None
        for step, logit, _ in samples:
            history.add_logit(step, logit)
        _, logit, block = samples[-1]
        self._run.log({"drift/attention_logit": logit}, is_rare=True)
        if (calm := history.runaway(self._limit)) is None:
            return None
        if self._logits.is_due_to_the_data(logit, trials):
            history.logits = history.logits[-1:]
            return None
        since, low = calm
        place = block or "the model"
        message = f"Attention logits in {place} have run away, from {low:.3g} at step {since} to {logit:.3g}"
        return Instability(message, "drift", "state", where=block, details={"since": since}, sound_step=since)

    def _find_relapse(self) -> Instability | None:
        history, since = self._history, self._marks.went_back_at or 0
        if not history.has_lost_half_its_progress:
            return None
        message = f"The loss has risen again, from {history.lowest:.3g} to {history.level():.3g}"
        return Instability(message, "regression", "state", details={"since": since}, sound_step=since)

    def _find_regression(self, measurement: Measurement, trials: Trials, at_once: bool) -> Instability | None:
        history, since, well = self._history, self._run.health.well_at, self._marks.well
        # A loss that has never fallen may rise by design, as that of value learning does.
        if since is None or well is None or well >= (history.first or 0):
            return None
        if not (history.worse_for > 0 if at_once else history.is_stuck(well)):
            return None
        # The data may be to blame, unless earlier weights take away most of the rise on it.
        gain = trials.gain_of_earlier_weights(since, measurement)
        if gain is None or gain < max((history.level() - well) / 2, history.noise):
            history.worse_for = 0 if at_once else (since - measurement.step) // 4
            return None
        message = (
            f"The loss has risen to {history.level():.3g} since step {since}, and stayed there. "
            f"Earlier weights do better on the current batch, by {gain:.3g}"
        )
        return Instability(message, "regression", "state", details={"since": since}, sound_step=since)

    def is_to_blame(self, incident: Incident, halts: bool, is_on_probation: bool, trials: Trials) -> bool:
        """Whether instability has led to an incident. A first failure gets an ordinary rollback, unless it `halts`."""
        finding, history, went_back_at = incident.finding, self._history, self._marks.went_back_at
        is_again = is_on_probation or (
            went_back_at is not None and incident.step - went_back_at < self._recently
        )
        if not finding.is_bad_value or incident.is_users:
            return isinstance(finding, Instability) or (is_again and finding.kind == "regression")
        if not (is_again or halts) or incident.is_in_batch:
            return False
        is_immediate = len(history.losses) <= _IMMEDIATE_STEPS
        if finding.scope == "pass":
            if not (history.is_surging or is_immediate):
                return False
            return is_on_probation or (incident.cause == "state" and trials.passes_on_earlier_weights())
        is_too_large = is_immediate and finding.kind == "blowup" and is_widespread(incident)
        return (
            finding.scope == "state" and finding.phase == "optimizer" and (history.is_surging or is_too_large)
        )

    @property
    def noise(self) -> float:
        return self._history.noise

    @property
    def calm_at(self) -> int | None:
        """The step of the last sample before the logits surged, if they have."""
        calm = self._history.has_surged(0)
        return calm and calm[0]

    def onset(self, step: int, finding: Finding | None = None) -> int:
        """The step to go back to: the latest one that came before every sign of the trouble."""
        start = finding.sound_step if finding else None
        start = step - len(self._history.losses) if start is None else start
        return max(
            min(each for each in (start, self.calm_at, self._run.health.well_at) if each is not None), 0
        )

    def ignore_logits(self) -> None:
        self._looks.is_wanted = self._looks.is_due = False

    def level_with_margin(self) -> float | None:
        level = self._history.level()
        return level + max(_MARGIN * abs(level), self.noise) if math.isfinite(level) else None

    def has_reached(self, level: float) -> bool:
        return self._history.level() <= level

    def rolled_back(self, step: int, is_for_remedy: bool) -> None:
        """Start the history afresh. After a rollback for a remedy, also note the loss that the run has to regain."""
        marks = self._marks
        if self._run.health.well_at == self._followed:  # no step has come since that would have noted it
            marks.well = self.level_with_margin() or marks.well
        if is_for_remedy and (levels := [each for each in (marks.owed, marks.well) if each is not None]):
            marks.owed, marks.well = min(levels), None
            message = f"The loss has not caught up since going back to step {step}. Train for longer."
            self._run.health.open(OWED, message, None, is_harm=True)
        logits = [] if is_for_remedy else [each for each in self._history.logits if each[0] < step]
        marks.went_back_at, self._history = (
            self._run.step(),
            History(logits=logits, first=self._history.first),
        )
        self._looks.is_due = self._looks.is_wanted

    def state_dict(self) -> dict[str, Any]:
        return {"course": asdict(self._history), "looks": asdict(self._looks), "marks": asdict(self._marks)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history, self._looks = History(**state["course"]), Looks(**state["looks"])
        self._marks = _Marks(**state["marks"])
