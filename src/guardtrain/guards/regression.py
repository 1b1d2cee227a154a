"""Tells a model that has got worse from data that has got harder, and rolls back only where that is shown to help.

A higher loss proves nothing, since the data may have changed. So the guard makes up to three experiments:

1. Is the model worse on old data too? It keeps a *canary*, one batch from when the loss was at its best, and
   runs it again.
2. Do earlier weights do better on the current batch? A model that forgets an old task, or chases a moving
   target, fails the first test and is healthy.
3. Does the gradient point back to those weights? If it points away, the loss is rising by design, as it does
   in value learning.

There are two paths through this file. A *leap* is a run of losses far above the median before it, and leads
to `_find_damage`. A median that stays above its best leads to `_judge_level`, which only reports. A healthy
run may also be worse for a while, as after a warm restart or with a new head, and a rollback cannot be
undone. So a rollback takes a leap and a sign that no schedule gives: a weight whose norm has jumped, or a
loss far above that of the untrained model.

The statistics of the loss curve are in `numerics/curves.py`.
"""

import copy
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, PositiveFloat

from guardtrain.engine.findings import Damage, Finding, Incident
from guardtrain.engine.measurement import Measurement
from guardtrain.engine.watcher import Earlier, Trials
from guardtrain.guards.base import Detector, options
from guardtrain.numerics.curves import REGRESSION_RISE, REGRESSION_WINDOW, RegressionTest
from guardtrain.records.event import Event

_PATIENCE = 4
"""How many steps of a leap pass between two looks for damage, and how many batches a level is judged on."""
_SHARE = 1 / 3
"""An experiment confirms a rise in the loss if it reproduces at least this share of it."""
_JUMP, _FROZEN_JUMP = 2.0, 10.0
"""The factors by which a norm must grow to count as a jump: that of a trained weight, and that of a frozen
weight or a buffer. Those get more room, since they may be replaced on purpose."""
_BUFFERS = "the buffers"
"""The name under which all buffers are listed beside the weights."""
_FREE_REPORTS = 2
"""After this many reports, a regression is logged only if it is twice as large as any before."""
_SAVED = ("start", "before_pruning", "reported", "next_look")


@dataclass(frozen=True)
class _Canary:
    """A batch from when the model was at its best, with the loss that it had then."""

    batch: Sequence[Any]
    loss: float
    step: int


@options
class RegressionGuard(Detector):
    """Reports a model that has got worse and stayed so, suddenly or over hundreds of steps, and says since when.

    A run can be ruined without a single NaN, and a higher loss may also just mean harder data. When the loss
    stays above its best, this guard tells the two apart by experiment. It runs a batch that it kept from when
    the loss was lowest, and runs the current batch on the weights of an earlier snapshot. If the data has
    changed, the new loss is accepted and nothing is logged.

    Otherwise it logs an event of the kind `regression`, whose field `since` is the step at which the rise
    began. Until the loss is back, `health` in `summary.json` is `degraded`. Sudden damage, such as a weight
    whose norm has jumped, is also rolled back.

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
        - With `Recovery(replay=False)`, and just after a resume, there is no kept batch. Damage is then
          judged from the weights' norms, and only a large rise is reported.
    """

    rise: PositiveFloat = REGRESSION_RISE
    window: Annotated[int, Field(gt=_PATIENCE)] = REGRESSION_WINDOW
    roll_back: bool = True

    def __post_init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._curve = RegressionTest(self.rise, self.window)
        self._start: float | None = None
        """The loss of the untrained model, or the highest level that was found to be due to the data."""
        self._before_pruning: float | None = None
        """The best loss from before the model was pruned or shrunk, if it was."""
        self._reported: list[float] = []
        """The size of each rise that has been logged."""
        self._next_look = 0
        """The level is not judged again before this step, since each judgement takes extra passes."""

    @contextmanager
    def attached(self) -> Iterator[None]:
        self._canary: _Canary | None = None
        self._before_leap: Measurement | None = None
        """The last step that was not part of a leap."""
        self._leap: tuple[Measurement, Measurement] | None = None
        """The step before the latest leap, and its first step."""
        self._comparisons: list[Earlier] = []
        """How earlier weights did on the last few batches, while a level is being judged."""
        try:
            yield
        finally:
            self._canary = None

    def check(self, measurement: Measurement) -> None:
        """No single step shows a regression, so the work is done in `review`."""

    def rewind(self) -> None:
        if getattr(self, "_before_leap", None):  # or else the run is only starting
            self._curve.forget_since(self._curve.since, self.run.step())
            self._leap, self._comparisons, self._next_look = None, [], 0

    def rolled_back(self, step: int) -> None:
        """Mark the run as well at once, since it may end before another step can show that."""
        health = self.run.health
        if health.was_well_before(step):
            health.set("regression", None)
            health.set("leap", None)

    def started_over(self) -> None:
        self._curve.reset()
        self._canary = self._before_leap = self._before_pruning = None

    def model_changed(self) -> None:
        """The user has changed the model's structure, as pruning does. The old losses and the canary no
        longer apply."""
        if not self._has_open_regression:
            self._curve.reset()
        self._canary = self._before_leap = self._leap = None

    def explain_surprise(self, incident: Incident, trials: Trials) -> Incident:
        """Add to a spike's event whether the model still does well on the canary."""
        rise = max((incident.measurement.loss or 0) - self._curve.median, self._curve.margin / _SHARE)
        is_worse = self._canary_is_worse(trials, rise + self._curve.median - self._curve.best)
        return incident if is_worse is None else incident.tried("canary", not is_worse)

    def review(self, measurement: Measurement, trials: Trials) -> Finding | None:
        curve, step, loss = self._curve, measurement.step, measurement.loss
        assert loss is not None
        curve.accept(step, loss)
        self._start = loss if self._start is None else self._start
        if curve.leaps == 1:
            self._leap = (self._before_leap, measurement) if self._before_leap else None
        if not curve.leaps:
            self._before_leap = measurement
            self.run.health.set("leap", None)
        elif loss > self._ruined_loss and not self.run.health.ailments:
            self._mark_if_ruined(measurement, trials)

        if curve.is_well:
            if trials.batch and (curve.is_at_best or self._canary is None):
                self._canary = _Canary(trials.batch, loss, step)
            self._mark_well(step, trials)
            return None
        trials.hold(self._last_well)
        if (
            curve.leaps
            and curve.leaps % _PATIENCE == 0
            and (damage := self._find_damage(measurement, trials))
        ):
            return damage
        # A loss that stays just above its best is never reported, but has to become the new level some time.
        has_settled = step > curve.since + 5 * self.window and not curve.leaps
        if (curve.is_worse or has_settled) and step >= self._next_look:
            self._judge_level(measurement, trials)
        return None

    @property
    def _has_open_regression(self) -> bool:
        return "regression" in self.run.health.ailments

    @property
    def _last_well(self) -> int:
        return max(self._curve.since - 1, 0)

    def _mark_well(self, step: int, trials: Trials) -> None:
        self.run.health.set("regression", None)
        self.run.health.well_at, self._next_look, self._comparisons = step, 0, []
        trials.hold(None)

    def _canary_is_worse(self, trials: Trials, rise: float) -> bool | None:
        """Whether the canary's loss confirms a `rise` of the training loss. None if it cannot be run.

        A canary that is now far worse than for an untrained model counts as worse, however large the rise.
        """
        again = self._canary and trials.run(self._canary.batch)
        if not self._canary or not again or again.loss is None:
            return None
        is_ruined = self._canary.loss < self._ruined_loss < again.loss
        return is_ruined or not again.loss - self._canary.loss <= _SHARE * rise

    # Sudden damage

    def _mark_if_ruined(self, now: Measurement, trials: Trials) -> None:
        """It is too soon to roll back. But the run may end here, and must not then read as a success."""
        if not self._canary_is_worse(trials, math.inf):
            return
        # A loss that has never fallen may be rising by design, unless this run has been harmed before.
        if not (self._has_learned or self._reported):
            earlier = trials.earlier(self._last_well, now, everything=False)
            if not (earlier and _moved_against_gradient(earlier)):
                return
        self.run.health.set(
            "leap", f"it has been worse than an untrained model since step {self._curve.since}"
        )

    def _find_damage(self, now: Measurement, trials: Trials) -> Damage | None:
        """Return `Damage` if the present leap should be rolled back. Damage that cannot be is reported instead."""
        if self._leap is None or self._start is None:
            return None
        curve, (before, first) = self._curve, self._leap
        level = min(list(curve.history)[-_PATIENCE:])
        may_go_back = (
            self.roll_back and now.step >= self.window
        )  # the first steps are noisy, and worth little
        if (jump := _jump(before, first)) is None:
            # No norm jumped as the leap began. So ordinary updates did this, and get time to undo it.
            jump, has_waited = _jump(before, now), curve.leaps > self.window - 2 * _PATIENCE
            may_go_back &= has_waited and self._has_learned and (bool(jump) or not self._has_shrunk())
            halfway = (self._start + curve.best) / 2  # to the loss of the untrained model
            if level <= (halfway if jump else self._ruined_loss):
                return None
        jumped, norm = jump or (None, 0.0)
        rise = level - curve.leapt_from
        if (canary_is_worse := self._canary_is_worse(trials, rise)) is False:
            return None
        earlier = trials.earlier(before.step, now, everything=jumped is not None)
        if earlier and not earlier.gain > _SHARE * rise:
            return None
        if jumped is None and not (earlier and _moved_against_gradient(earlier)):
            return None

        message = f"The loss rose from {curve.leapt_from:.3g} to {level:.3g} at step {first.step}, and stayed there."
        if jumped is not None:
            message += f" The norm of {jumped} jumped from {_norms(before)[jumped]:.3g} to {norm:.3g}."
        message += _evidence(self._canary if canary_is_worse else None, earlier)
        if not (may_go_back and trials.can_go_back(before.step)):
            self._report(now.step, first.step, level, message, is_measured=True)
            return None
        details = {"since": first.step}
        return Damage(
            message,
            "regression",
            "state",
            where=None if jumped == _BUFFERS else jumped,
            details=details,
            sound_step=before.step,
        )

    # A level that stays above the best

    def _judge_level(self, now: Measurement, trials: Trials) -> None:
        """Either accept the present loss as the new level, or report it as a regression."""
        curve = self._curve
        assert self._start is not None and now.loss is not None
        since, level = curve.since, curve.median
        canary_is_worse = True if self._comparisons else self._canary_is_worse(trials, level - curve.best)
        if earlier := trials.earlier(self._last_well, now, everything=False) if canary_is_worse else None:
            self._comparisons.append(earlier)
            if len(self._comparisons) < _PATIENCE:  # one batch is too noisy to show a slow climb
                return
            gain, slope = (
                statistics.fmean(getattr(each, name) for each in self._comparisons)
                for name in ("gain", "slope")
            )
            earlier = Earlier(gain, slope, earlier.was_pruned)
        self._comparisons, self._next_look = [], now.step + max(now.step - since, self.window)

        if canary_is_worse is None:
            is_new_level = level < (self._start + self._lowest) / 2 and not self._has_open_regression
        else:
            is_new_level = not canary_is_worse or (earlier is not None and self._is_by_design(earlier))
        if is_new_level:
            is_smaller = earlier is not None and (earlier.was_pruned or self._has_shrunk())
            self._before_pruning = self._lowest if is_smaller else None
            curve.take_as_new_level()
            self._start = max(self._start, level)
            self._canary = _Canary(trials.batch, now.loss, now.step) if trials.batch else None
            self._mark_well(now.step, trials)
        if is_new_level or not curve.is_worse:
            return
        message = f"The loss has risen from its best of {curve.best:.3g} to {level:.3g} since step {since}."
        if canary_is_worse:
            message += _evidence(self._canary, earlier)
        else:
            message += " No earlier batch could be run again, so the data may be the cause."
        self._report(now.step, since, level, message, is_measured=bool(canary_is_worse))

    def _is_by_design(self, earlier: Earlier) -> bool:
        """Whether a model that is worse on the canary is still doing what it was asked to."""
        assert self._start is not None
        level, rise = self._curve.median, self._curve.median - self._curve.best
        has_lost_progress = self._has_learned and level - self._lowest > _SHARE * (self._start - self._lowest)
        if earlier.was_pruned or self._has_shrunk():
            return not has_lost_progress
        if self._has_open_regression:
            # The gradient of a ruined model means little, so it takes more to close a regression.
            is_following = earlier.slope < -earlier.gain and not (self._has_learned or self._curve.leaps)
            return earlier.gain < 0 or is_following
        if earlier.gain < _SHARE / 2 * rise:
            return True
        return earlier.slope < (-_SHARE if has_lost_progress else _SHARE) * earlier.gain

    @property
    def _lowest(self) -> float:
        """The best loss, counting that from before pruning. Otherwise a model could be pruned away bit by bit."""
        return (
            self._curve.best if self._before_pruning is None else min(self._curve.best, self._before_pruning)
        )

    @property
    def _has_learned(self) -> bool:
        """Whether the loss has ever fallen. If not, it may not measure the model's quality at all."""
        return self._start is not None and self._start - self._lowest > self._curve.margin

    @property
    def _ruined_loss(self) -> float:
        """A loss far above that of the untrained model."""
        assert self._start is not None
        return self._start + max(abs(self._start), self._start - self._curve.best)

    def _has_shrunk(self) -> bool:
        """Whether the weights got smaller just before the leap. Pruning and resets do that, and a bad update
        does not."""
        if self._leap is None or self._leap[1].step < self._curve.since:
            return False
        before, after = (math.hypot(*_norms(each).values()) for each in self._leap)
        return after < 0.99 * before

    def _report(self, step: int, since: int, level: float, message: str, is_measured: bool) -> None:
        was_open, rise = self._has_open_regression, level - self._curve.best
        self.run.health.set("regression", f"its loss has been far above its best since step {since}")
        if was_open or (len(self._reported) >= _FREE_REPORTS and rise < 2 * max(self._reported)):
            return
        self._reported.append(rise)
        best_at = min(since, self._canary.step + 1) if self._canary else since
        advice = (
            f" If this is not intended and does not pass, resume from a checkpoint before step {best_at}. "
            "A learning rate that is too high is the usual cause."
        )
        self.run.report(
            Event(
                step=step,
                kind="regression",
                cause="state" if is_measured else "unknown",
                message=message + advice,
                details={"since": since, "best": self._curve.best, "level": level},
            )
        )

    def state_dict(self) -> dict[str, Any]:
        """The canary is left out, because it is the user's data."""
        if not self._curve.history:
            return {}
        own = {name: copy.copy(getattr(self, f"_{name}")) for name in _SAVED}
        return own | {"curve": self._curve.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._curve.load_state_dict(state_dict["curve"])
        vars(self).update({f"_{name}": copy.copy(state_dict[name]) for name in _SAVED})


def _norms(measurement: Measurement) -> Mapping[str, float]:
    return {**measurement.weight_norms, _BUFFERS: max(measurement.by_rank["buffers"])}


def _jump(before: Measurement, after: Measurement) -> tuple[str, float] | None:
    """The weight whose norm has jumped most, and its new norm. None if none has.

    A norm is taken as at least half of the median one, since small weights such as new biases grow fast.
    """
    old, new = _norms(before), _norms(after)
    floor = statistics.median(before.weight_norms.values()) / 2 or 1.0
    factors = {
        name: norm / max(old[name], floor) / (_JUMP if before.grad_norms.get(name) else _FROZEN_JUMP)
        for name, norm in new.items()
        if name in old and (old[name] or name != _BUFFERS)
    }
    name = max(factors, key=factors.__getitem__)
    return (name, new[name]) if factors[name] >= 1 else None


def _moved_against_gradient(earlier: Earlier) -> bool:
    """Whether the earlier weights do better, and the gradient points back to them.

    If it points on, the model is following it, and the loss rises by design, as that of value learning does.
    """
    return not earlier.was_pruned and earlier.slope > _SHARE * earlier.gain > 0


def _evidence(canary: _Canary | None, earlier: Earlier | None) -> str:
    text = f" The model is also worse on a batch kept from step {canary.step}." if canary else ""
    return text + (
        f" Earlier weights do better on the current batch, by {earlier.gain:.3g}." if earlier else ""
    )
