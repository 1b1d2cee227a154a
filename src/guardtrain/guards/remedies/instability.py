"""Tells when a run's own updates are harming it, and since when."""

import math
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import Any

from guardtrain.engine.findings import BadValue, Damage, Finding, Incident, Instability
from guardtrain.engine.measurement import Measurement
from guardtrain.engine.watcher import Clinic, Context, Trials
from guardtrain.guards.remedies.course import Course
from guardtrain.guards.remedies.remedy import is_widespread
from guardtrain.guards.remedies.runaway import LogitWatch, Looks

_AT_ONCE = 3
"""A failure this soon after going back needs no time to build up: single updates are too large."""
_MARGIN = 0.1
"""A loss within this share of another is as good."""


@dataclass
class _Marks:
    well: float | None = None
    """The loss's level when the run was last well, with a margin."""
    owed: float | None = None
    """The same from before a remedy went back, until the run has got there again."""
    went_back_at: int | None = None


class Instabilities:
    """All ranks call its methods together."""

    def __init__(self, attention_logit: float, recently: int) -> None:
        """A failure is a repeat if the run went back for another as `recently`, in steps."""
        self._limit, self._recently = attention_logit, recently
        self._course, self._looks, self._marks = Course(), Looks(), _Marks()

    def join(self, run: Context) -> None:
        self._run, self._logits = run, LogitWatch(run, self._looks, self._limit)

    def leave(self) -> None:
        del self._run, self._logits

    def watching(self) -> AbstractContextManager[None]:
        return self._logits.watching()

    def follow(self, measurement: Measurement) -> None:
        assert measurement.loss is not None
        health, course, marks = self._run.health, self._course, self._marks
        # The guards come in any order. The step after a good one may be the first bad one, and must not count.
        if health.well_at == measurement.step - 1 and course.losses:
            marks.well = self.level_with_margin()
        course.add(measurement.loss, measurement.grad_norm, "regression" in health.ailments)
        if health.well_at == measurement.step:
            marks.well = self.level_with_margin()
        if marks.owed is not None and self.has_reached(marks.owed):
            marks.owed = None
            health.set("remedy", None)

    def find(self, measurement: Measurement, trials: Trials, is_on_probation: bool) -> Instability | None:
        """Trouble that no detector acts on, since going back alone would not help.

        A run whose lower rate `is_on_probation` is known to be unstable, and gets no time to mend by itself.
        """
        found = self._find_runaway(measurement, trials)
        found = found or (self._find_slip() if is_on_probation else None)
        found = found or self._find_regression(measurement, trials, is_on_probation)
        return found if found and trials.can_go_back(measurement.step, from_disk=True) else None

    def _find_runaway(self, measurement: Measurement, trials: Trials) -> Instability | None:
        course = self._course
        look = self._logits.look(measurement, trials, is_urgent=course.has_surged(self._limit) is not None)
        if look is None:
            return None
        logit, block = look
        course.add_logit(measurement.step, logit)
        self._run.log({"drift/attention_logit": logit})
        if (calm := course.runaway(self._limit)) is None:
            return None
        if self._logits.is_of_the_data(logit, trials):
            course.logits = course.logits[-1:]
            return None
        since, low = calm
        place = block or "the model"
        message = f"Attention logits in {place} have run away, from {low:.3g} at step {since} to {logit:.3g}"
        return Instability(message, "drift", "state", where=block, details={"since": since}, sound_step=since)

    def _find_slip(self) -> Instability | None:
        course, since = self._course, self._marks.went_back_at or 0
        if not course.has_slipped:
            return None
        message = f"The loss has risen again, from {course.lowest:.3g} to {course.level():.3g}"
        return Instability(message, "regression", "state", details={"since": since}, sound_step=since)

    def _find_regression(self, measurement: Measurement, trials: Trials, at_once: bool) -> Instability | None:
        course, since, well = self._course, self._run.health.well_at, self._marks.well
        if since is None or well is None or not (course.worse_for if at_once else course.is_stuck(well)):
            return None
        # The data may be to blame, unless earlier weights do better on it.
        earlier = trials.earlier(since, measurement, everything=False, from_disk=True)
        if earlier is None or earlier.was_pruned or earlier.gain < (course.level() - well) / 3:
            course.worse_for = 0
            return None
        message = (
            f"The loss has risen to {course.level():.3g} since step {since}, and stayed. "
            f"Earlier weights do better on today's batch, by {earlier.gain:.3g}"
        )
        return Instability(message, "regression", "state", details={"since": since}, sound_step=since)

    def explain(self, incident: Incident, halts: bool, is_on_probation: bool, clinic: Clinic) -> bool:
        """Whether instability has led to an incident. A first one that does not halt gets an ordinary rollback."""
        finding, course, went_back_at = incident.finding, self._course, self._marks.went_back_at
        is_again = is_on_probation or (
            went_back_at is not None and incident.step - went_back_at < self._recently
        )
        if not isinstance(finding, BadValue):
            return isinstance(finding, Instability) or (is_again and isinstance(finding, Damage))
        if not (is_again or halts) or incident.is_in_batch:
            return False
        is_at_once = len(course.losses) <= _AT_ONCE
        if finding.scope == "pass":
            if not (course.is_surging or is_at_once):
                return False
            return is_on_probation or (incident.cause == "state" and clinic.passes_on_earlier_weights())
        is_too_large = is_at_once and finding.kind == "blowup" and is_widespread(incident)
        return (
            finding.scope == "state" and finding.phase == "optimizer" and (course.is_surging or is_too_large)
        )

    @property
    def noise(self) -> float:
        return self._course.noise

    @property
    def calm_at(self) -> int | None:
        """The last step before the logits surged, if they have."""
        calm = self._course.has_surged(0)
        return calm and calm[0]

    def onset(self, step: int, finding: Finding | None = None) -> int:
        """The latest step that may be from before the trouble."""
        start = finding.sound_step if isinstance(finding, Damage) else step - len(self._course.losses)
        return max(
            min(each for each in (start, self.calm_at, self._run.health.well_at) if each is not None), 0
        )

    def ignore_logits(self) -> None:
        self._looks.is_wanted = self._looks.is_due = False

    def level_with_margin(self) -> float | None:
        level = self._course.level()
        return level + max(_MARGIN * abs(level), self.noise) if math.isfinite(level) else None

    def has_reached(self, level: float) -> bool:
        return self._course.level() <= level

    def rolled_back(self, step: int, is_for_remedy: bool) -> None:
        """What was learned since `step` is given up. Until it has been learned again, the run is not well."""
        marks = self._marks
        if is_for_remedy and (levels := [each for each in (marks.owed, marks.well) if each is not None]):
            marks.owed, marks.well = min(levels), None
            self._run.health.set("remedy", f"it has not made up for going back to step {step}")
        logits = [] if is_for_remedy else [look for look in self._course.logits if look[0] < step]
        marks.went_back_at, self._course = self._run.step(), Course(logits=logits, first=self._course.first)
        self._looks.is_due = self._looks.is_wanted

    def state_dict(self) -> dict[str, Any]:
        return {"course": asdict(self._course), "looks": asdict(self._looks), "marks": asdict(self._marks)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._course, self._looks = Course(**state["course"]), Looks(**state["looks"])
        self._marks = _Marks(**state["marks"])
