"""Follows the loss over many steps, and says when it has risen and stayed up. It goes by the numbers alone.

A higher loss proves nothing, since the data may have changed. So by itself it only makes the run `suspect`. The
weights can implicate the model: if a norm jumped as the loss leapt, the run is rolled back, and if they have grown
while the loss is far above the untrained model's, it is `degraded`. Validation can confirm a rise too.
"""

import math
import statistics
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, NamedTuple

from pydantic import Field, PositiveFloat

from guardtrain.core.findings import Finding
from guardtrain.core.guard import Guard, options
from guardtrain.core.measurement import Measurement
from guardtrain.numerics.curves import REGRESSION_RISE, REGRESSION_WINDOW, SOLVED, Curve, margin
from guardtrain.numerics.validation import losses_in
from guardtrain.records import older
from guardtrain.records.event import Event

KEY, _RUIN, _END = "regression", "regression: ruin", "regression: end"
"""Its open findings: a loss that has stayed up, one far above the untrained model's, and a bad last moment."""
_ADVICE = "Unless the data has got harder, resume from before that step with a lower learning rate."
_SHORT_WAIT, _LONG_WAIT = 4, 16
"""For how many steps a leap must last before a rollback."""
_JUMP, _EXPLOSION, _STILL = 2.0, 5.0, 1.25
"""Factors by which a weight's norm may grow."""
_SETTLED = 5
"""After this many windows, a rise is not gone back from any more."""
_FREE_REPORTS = 2
"""After this many reports, a regression is logged only if it is twice as large as any before."""

Norms = Mapping[str, float]


class Growth(NamedTuple):
    """The weight whose norm has grown most between two steps."""

    factor: float = 1.0
    name: str = ""
    before: float = 0.0
    after: float = 0.0


def growth(before: Norms, after: Norms) -> Growth:
    """A norm is taken as at least half of the median one, since small weights such as new biases grow fast."""
    names = [name for name in after if name in before]
    floor = statistics.median([before[name] for name in names] or [0]) / 2 or 1.0
    factors = (
        Growth(after[name] / max(before[name], floor), name, before[name], after[name]) for name in names
    )
    return max(factors, default=Growth())


@dataclass(frozen=True)
class Leap:
    """The evidence about a run of losses far above the median before it."""

    steps: int
    at_onset: Growth
    """From the step before it to its first step."""
    by_first_update: Growth
    since_first_update: Growth
    is_worse_than_untrained: bool


def damage_in(leap: Leap) -> Growth | None:
    """The jump that a rollback should undo, if there is one.

    One that came before the first high loss cannot be the data's doing. One that the first high step made can be
    an outlier's. But a model that follows new data also grows, and goes on growing, so that takes more.
    """
    if leap.at_onset.factor >= _JUMP:
        return leap.at_onset if leap.steps >= _SHORT_WAIT else None
    is_one_off = leap.by_first_update.factor >= _JUMP and leap.since_first_update.factor < _STILL
    return (
        leap.by_first_update
        if is_one_off and leap.steps >= _LONG_WAIT and leap.is_worse_than_untrained
        else None
    )


def counts(curve: Curve, level: float) -> bool:
    """Whether a rise to `level` does. Near zero any new data multiplies a loss, so half of the progress must be lost.

    One that began at zero and has never fallen, as that of a policy gradient, does not measure the model at all.
    """
    if not (curve.first or curve.progress):
        return False
    is_near_zero = 0 <= curve.best < SOLVED * (curve.first or 0)
    return not is_near_zero or level - curve.best > curve.progress / 2


def ends_on_a_leap(curve: Curve) -> bool:
    """A short leap may be the data's, unless it undoes half of the progress, and no recent loss has come near it."""
    if not curve.leaps or not curve.progress or len(curve.history) < curve.window:
        return False
    history = list(curve.history)
    level, highest = statistics.median(history[-curve.leaps :]), max(history[: -curve.leaps], default=0.0)
    if curve.leaps >= _SHORT_WAIT:
        return counts(curve, level)
    return level - curve.leapt_from > max(curve.progress / 2, 1.5 * (highest - curve.leapt_from))


def upheaval(before: Norms, after: Norms) -> str | None:
    """The weight whose norm has collapsed or exploded, of those that are not small."""
    floor = statistics.median(before.values() or [0]) / 2
    shrunk = [name for name, old in before.items() if old > max(floor, _EXPLOSION * after.get(name, old))]
    grown = growth(before, after)
    return shrunk[0] if shrunk else grown.name if grown.factor >= _EXPLOSION else None


@dataclass
class _Memory:
    reported: list[float] = field(default_factory=list)
    """The size of each rise that has been logged."""
    validated: dict[str, float] = field(default_factory=dict)
    """The lowest of each validation loss from before the present rise."""


@options
class RegressionGuard(Guard):
    """Reports a loss that has risen and stayed up, suddenly or over hundreds of steps, and says since when.

    A run can be ruined without a single NaN. This guard logs an event of the kind `regression`, whose field `since`
    is the step at which the rise began. A higher loss may also just mean harder data, so until it is back, `health`
    in `summary.json` is `suspect`. It is `degraded` if validation confirms the rise, or if the weights have grown
    and the loss is far above that of the untrained model. If a weight's norm jumped just as the loss did, the run
    is rolled back. A run that ends on a leap in its loss, or on a collapse of a weight, is `suspect` too.

    Example:
        report_only = guardtrain.RegressionGuard(rise=0.3, roll_back=False)
        L.Trainer(max_steps=10, callbacks=guardtrain.default_guards(report_only)).fit(model, loader)

    Args:
        rise: How far above its best the loss must stay, as a share of the best. 0.15 means 15% above. The
            rise must also stand out from the loss's noise.
        window: The loss is judged by its median over this many steps, which must be at least 5. Nothing is
            rolled back in the first `window` steps of a run.
        roll_back: Whether to roll back sudden damage, or only to report it.

    Limits:
        - A slow climb is only reported, because the same settings would climb again. `Remedies` can go back
          with a lower learning rate.
        - A lower loss is taken to be better, and a model that never improved has no best to fall from.
    """

    rise: PositiveFloat = REGRESSION_RISE
    window: Annotated[int, Field(gt=_SHORT_WAIT)] = REGRESSION_WINDOW
    roll_back: bool = True

    needs_recovery = True

    def __post_init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.memory, self._curve = _Memory(), Curve(self.rise, self.window)

    @contextmanager
    def attached(self) -> Iterator[None]:
        self._well: Measurement | None = None
        self._recent: deque[Measurement] = deque(maxlen=self.window + 1)
        """The latest steps, as far as they led to each other with no rollback or resume in between."""
        self._damage: Finding | None = None
        self._still_leap = -1
        """The last step at which a rise began with a leap, though the weights had hardly moved."""
        yield

    def accept(self, measurement: Measurement) -> None:
        curve, health, step, loss = self._curve, self.run.health, measurement.step, measurement.loss
        if loss is None or not math.isfinite(loss):
            return
        curve.add(step, loss)
        health.close(_END)
        self._recent.append(measurement)
        before_leap = self._recent[-curve.leaps - 1].step if len(self._recent) > curve.leaps else None

        is_settled = step > curve.since + _SETTLED * self.window
        if curve.is_well:
            health.close(KEY)
        elif KEY not in health.findings and curve.is_worse and counts(curve, curve.median):
            message = f"The loss has risen from its best of {curve.best:.3g} to {curve.median:.3g}"
            self._report(f"{message} since step {curve.since}.", curve.since, curve.median)
        if curve.is_well or (is_settled and not curve.leaps and KEY not in health.findings):
            health.well_at, self._well = step, measurement

        if self.run.snapshots:  # keep something to go back to
            self.run.snapshots.held = before_leap if is_settled and not health.is_harmed else health.well_at
        if before_leap is not None and curve.leaps and curve.leaps % _SHORT_WAIT == 0:
            self._judge_leap()

    def check(self, measurement: Measurement) -> Finding | None:
        """Damage is bad state, so it is given to the look after the update."""
        return None if measurement.has_gradients else self._damage

    def _growth(self, before: Measurement, after: Measurement) -> Growth:
        return growth(self.run.trained_norms(before), self.run.trained_norms(after))

    def _judge_ruin(self, now: Measurement) -> None:
        """It waits for no second step, because the run may end here, and must not then read as a success."""
        curve, health, loss = self._curve, self.run.health, self._curve.history[-1]
        was_harm = _RUIN in health.findings and health.findings[_RUIN].is_harm
        if not curve.is_far_above_first(max(loss, curve.median) if curve.leaps or was_harm else curve.median):
            health.close(_RUIN)
            return
        # A loss that has never fallen may be rising by design, with its weights. That is slow, and no explosion.
        has_grown = bool(curve.progress and self._well and self._growth(self._well, now).factor >= _JUMP)
        lately = self._well if self._well and self._well.step > self._recent[0].step else self._recent[0]
        has_exploded = self._growth(lately, now).factor >= _EXPLOSION
        since = self._first_step_not_well
        # After a leap on still weights, slow growth is the model following new targets, as in value learning.
        has_grown &= self._still_leap < since or now.step <= since + _SETTLED * self.window
        message = f"The loss has been far above the untrained model's since step {since}. {_ADVICE}"
        health.open(_RUIN, message, since, was_harm or has_grown or has_exploded)

    def _judge_leap(self) -> None:
        curve, snapshots = self._curve, self.run.snapshots
        before, first, second, *_, now = list(self._recent)[-curve.leaps - 1 :]
        level = min(list(curve.history)[-_SHORT_WAIT:])
        jump = damage_in(
            Leap(
                steps=curve.leaps,
                at_onset=self._growth(before, first),
                by_first_update=self._growth(first, second),
                since_first_update=self._growth(second, now),
                is_worse_than_untrained=bool(curve.progress) and curve.is_far_above_first(level),
            )
        )
        if jump is None:
            is_still = self._growth(before, now).factor < _STILL and first.step == self._first_step_not_well
            self._still_leap = first.step if is_still else self._still_leap
            return
        message = (
            f"The loss rose from {curve.leapt_from:.3g} to {level:.3g} at step {first.step}, and stayed there. "
            f"The norm of {jump.name} jumped from {jump.before:.3g} to {jump.after:.3g}."
        )
        # The first steps are noisy, and worth little.
        if self.roll_back and now.step >= self.window and snapshots and snapshots.steps(before.step):
            details = {"since": first.step}
            self._damage = Finding(
                message, "regression", "state", where=jump.name, details=details, sound_step=before.step
            )
        elif KEY not in self.run.health.findings:
            self._report(message, first.step, level)

    @property
    def _first_step_not_well(self) -> int:
        return (self.run.health.well_at or 0) + 1

    def _report(self, message: str, since: int, level: float) -> None:
        text = f"The loss has been far above its best since step {since}"
        self.run.health.open(KEY, f"{text}. {_ADVICE}", self._first_step_not_well)
        rise, reported = level - self._curve.best, self.memory.reported
        if len(reported) >= _FREE_REPORTS and rise < 2 * max(reported):
            return
        reported.append(rise)
        details = {"since": since, "best": self._curve.best, "level": level}
        self.run.report(
            Event(
                step=self.run.step(),
                kind="regression",
                cause="unknown",
                message=f"{message} {_ADVICE}",
                details=details,
            )
        )

    def after_validation(self, metrics: Mapping[str, float]) -> None:
        """The validation data stays the same, so a rise that shows there too is the model's."""
        losses, best, health, curve = losses_in(metrics), self.memory.validated, self.run.health, self._curve
        rises = {key: finding for key, finding in health.findings.items() if key in (KEY, _RUIN)}
        if not rises:
            best |= {name: min(loss, best.get(name, loss)) for name, loss in losses.items()}
        elif losses:
            is_confirmed = any(
                loss > best[name] + margin(best[name], self.rise, progress=curve.progress)
                if name in best
                else _RUIN in rises and curve.is_far_above_first(loss)
                for name, loss in losses.items()
            )
            for key, finding in rises.items():
                health.findings[key] = replace(finding, is_harm=is_confirmed)

    def after_step(self, measurement: Measurement) -> None:
        self._damage = None
        if len(self._recent) > 1:  # the losses of two optimizers that take turns cannot be compared
            self._judge_ruin(measurement)

    def at_end(self, state: Measurement | None) -> None:
        """No later loss can tell a hard batch from damage, or show what the last update has done."""
        run, curve = self.run, self._curve
        if ends_on_a_leap(curve):
            since = run.step() - curve.leaps
            message = (
                f"The run ends on a leap in its loss, from {curve.leapt_from:.3g} to {curve.history[-1]:.3g} since "
                f"step {since}. Validate the last weights before you use them, or take a checkpoint from before."
            )
            run.health.open(_END, message, since)
        elif state and self._recent and run.step() > _SHORT_WAIT:
            before, after = run.trained_norms(self._recent[-1]), run.trained_norms(state)
            if name := upheaval(before, after):
                message = (
                    f"The norm of {name} went from {before[name]:.3g} to {after[name]:.3g} after the last loss. "
                    "Check what writes to it, and validate the last weights before you use them."
                )
                run.health.open(_END, message, run.step())

    def rolled_back(self, step: int) -> None:
        """A loss that leaps at once on the restored weights is the data's, so no step comes before it."""
        self._curve.forget_since(self._curve.since, self.run.step())
        self._recent.clear()
        self._damage = None

    def adapt(self) -> None:
        self._recent.clear()
        self._well = None
        if KEY not in self.run.health.findings:
            self._curve.reset()
            self.memory.validated = {}

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.memory) | {"curve": self._curve.state_dict()} if self._curve.history else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = dict(older.regression_guard(state_dict))
        self._curve.load_state_dict(state.pop("curve"))
        super().load_state_dict(state)
