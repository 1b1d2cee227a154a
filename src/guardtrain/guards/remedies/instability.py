"""Tells when a run's own updates are harming it, and since when."""

import copy
import math
from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import Any

from guardtrain.engine.findings import BadValue, Damage, Incident, Instability
from guardtrain.engine.measurement import Measurement
from guardtrain.engine.watcher import Clinic, Context, Trials
from guardtrain.guards.remedies.course import Course
from guardtrain.guards.remedies.runaway import LogitWatch, Looks

_AT_ONCE = 3
"""A failure this soon after going back needs no time to build up: single updates are too large."""
_MARGIN = 0.1
"""A loss within this share of another is as good."""


class Instabilities:
    """All ranks call its methods together."""

    def __init__(self, attention_logit: float) -> None:
        self._limit = attention_logit
        self._course, self._looks = Course(), Looks()
        self._best: float | None = None
        self._went_back_at: int | None = None

    def join(self, run: Context) -> None:
        self._run, self._logits = run, LogitWatch(run, self._looks)

    def leave(self) -> None:
        del self._run, self._logits

    def watching(self) -> AbstractContextManager[None]:
        return self._logits.watching()

    def follow(self, measurement: Measurement) -> None:
        assert measurement.loss is not None
        health, course = self._run.health, self._course
        course.add(measurement.loss, measurement.grad_norm, "regression" in health.ailments)
        if health.well_at == measurement.step:
            self._best = course.level()

    def find(self, measurement: Measurement, trials: Trials) -> Instability | None:
        """Trouble that no detector acts on, since going back alone would not help."""
        course, step = self._course, measurement.step
        is_high = course.has_surged(self._limit) is not None
        if look := self._logits.look(measurement, trials, is_urgent=is_high):
            logit, block = look
            course.add_logit(step, logit)
            self._run.log({"drift/attention_logit": logit})
            if calm := course.runaway(self._limit):
                message = (
                    f"Attention logits in {block or 'the model'} have run away, from {calm[1]:.3g} at step "
                    f"{calm[0]} to {logit:.3g}"
                )
                details = {"since": calm[0]}
                return Instability(
                    message, "drift", "state", "forward", block, details=details, sound_step=calm[0]
                )
        since = self._run.health.well_at
        if since is None or self._best is None or not course.is_stuck(self._best):
            return None
        # The data may be to blame, unless earlier weights do better on it.
        earlier = trials.earlier(since, measurement, everything=False)
        if earlier is None or earlier.was_pruned or earlier.gain < (course.level() - self._best) / 3:
            course.worse_for = 0
            return None
        message = (
            f"The loss has risen from {self._best:.3g} to {course.level():.3g} since step {since}, and is not "
            f"coming back. Earlier weights do better on today's batch, by {earlier.gain:.3g}"
        )
        return Instability(message, "regression", "state", details={"since": since}, sound_step=since)

    def explain(self, incident: Incident, halts: bool, clinic: Clinic, recently: int) -> bool:
        """Whether instability has led to an incident. A first one gets an ordinary rollback."""
        finding = incident.finding
        if isinstance(finding, Instability):
            return True
        waited = math.inf if self._went_back_at is None else incident.step - self._went_back_at
        if not (halts or waited < recently) or not isinstance(finding, BadValue | Damage):
            return False
        if isinstance(finding, Damage):
            return waited < recently
        is_everywhere = finding.details.get("tensors", 0) > len(incident.measurement.weight_norms) / 4
        if finding.scope == "state":
            is_whole = is_everywhere and finding.kind == "blowup"
            return finding.phase == "optimizer" and (
                self._course.is_surging or (waited <= _AT_ONCE and is_whole)
            )
        has_built_up = self._course.is_surging or len(self._course.losses) <= _AT_ONCE
        return incident.cause == "state" and has_built_up and clinic.passes_on_earlier_weights()

    @property
    def noise(self) -> float:
        return self._course.noise

    @property
    def calm_at(self) -> int | None:
        """The last step before the logits surged, if they have."""
        calm = self._course.has_surged(0)
        return calm and calm[0]

    def onset(self, incident: Incident) -> int:
        """The latest step that may be from before the trouble."""
        known = incident.finding.sound_step if isinstance(incident.finding, Damage) else None
        calm = incident.step - len(self._course.losses) if known is None else known
        return max(
            min(step for step in (calm, self.calm_at, self._run.health.well_at) if step is not None), 0
        )

    def level_to_regain(self) -> float | None:
        level = self._course.level()
        return level + max(_MARGIN * abs(level), self.noise) if math.isfinite(level) else None

    def has_regained(self, level: float) -> bool:
        return self._course.level() <= level

    def rolled_back(self) -> None:
        self._went_back_at, self._course = self._run.step(), Course()
        self._looks.is_due = self._looks.has_attention

    def start_over(self) -> None:
        self._best = None

    def state_dict(self) -> dict[str, Any]:
        parts = {"course": asdict(self._course), "looks": asdict(self._looks)}
        return parts | {"best": self._best, "went_back_at": self._went_back_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._course, self._looks = Course(**state["course"]), Looks(**copy.deepcopy(state["looks"]))
        self._best, self._went_back_at = state["best"], state["went_back_at"]
