"""Tells a model that has got worse from data that has got harder, and goes back only where that is shown to help.

A higher loss proves nothing: the data may have changed. So the guard keeps a *canary*, one batch from when the
loss was at its best, and runs it again. A worse canary proves little either, since a model may forget old data,
chase a moving target or be pruned on purpose. So the guard also runs the present batch on the weights of an
earlier snapshot. Only if those do better has the model lost something that it should have kept.

Even then a healthy run may be on its way, as after a warm restart or with a new head, and going back cannot be
undone. So that takes a sudden loss and a sign that no schedule gives: a weight whose norm has jumped, or a loss
far above that of the untrained model. Any other regression is reported, and left alone.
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
"""How many steps in a row must be far worse before the guard looks for damage."""
_SHARE = 1 / 3
"""An experiment bears out a rise in the loss if it shows at least this share of it."""
_JUMP, _UNTRAINED_JUMP = 2.0, 10.0
"""How many times larger a norm must get. Frozen weights and buffers may be replaced by design, so they have room."""
_BUFFERS = "the buffers"
"""Stands for all buffers among the weights' names."""
_REPORTS = 2
"""After this many, a regression is logged only if it is twice as large as any before."""
_SAVED = ("start", "before_pruning", "reported", "next_look")


@dataclass(frozen=True)
class _Canary:
    batch: Sequence[Any]
    loss: float
    step: int


@options
class RegressionGuard(Detector):
    """Reports a model that has got worse and stayed so, suddenly or over hundreds of steps, and says since when.

    It tests the model on a batch that it kept from better times, so harder data raises no alarm. Sudden damage
    to the weights is rolled back. While a regression lasts, the summary's `health` is `degraded`.
    """

    rise: PositiveFloat = REGRESSION_RISE
    """How far above its best the loss must stay, as a share of the best. It must also stand out from its noise."""
    window: Annotated[int, Field(gt=_PATIENCE)] = REGRESSION_WINDOW
    """The loss's level is its median over this many steps."""
    roll_back: bool = True
    """Whether to go back from damage, or only to report it."""

    def __post_init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._curve = RegressionTest(self.rise, self.window)
        self._start: float | None = None
        """The loss before training, or the highest level that was found to be the data's."""
        self._before_pruning: float | None = None
        self._reported: list[float] = []
        self._next_look = 0

    @contextmanager
    def attached(self) -> Iterator[None]:
        self._canary: _Canary | None = None
        self._calm: Measurement | None = None
        """The last step whose loss did not leap."""
        self._leap: tuple[Measurement, Measurement] | None = None
        """The steps before and at the latest leap of the loss."""
        self._samples: list[Earlier] = []
        """What earlier weights gave in the last few steps, while a level is being judged."""
        try:
            yield
        finally:
            self._canary = None

    def check(self, measurement: Measurement) -> None:
        """No single step shows a regression."""

    def rewind(self) -> None:
        if getattr(self, "_calm", None):  # or else the run is only starting
            self._curve.forget_since(self._curve.since, self.run.step())
            self._leap, self._samples, self._next_look = None, [], 0

    def rolled_back(self, step: int) -> None:
        """The run may end before another step can show that the model is well again."""
        health = self.run.health
        if health.was_well_before(step):
            health.set("regression", None)
            health.set("leap", None)

    def started_over(self) -> None:
        self._curve.reset()
        self._canary = self._calm = self._before_pruning = None

    def model_changed(self) -> None:
        """Only its user changes a model's structure, as to prune it."""
        if not self._is_standing:
            self._curve.reset()
        self._canary = self._calm = self._leap = None

    def explain_surprise(self, incident: Incident, trials: Trials) -> Incident:
        rise = max((incident.measurement.loss or 0) - self._curve.median, self._curve.margin / _SHARE)
        is_worse = self._canary_is_worse(trials, rise + self._curve.median - self._curve.best)
        return incident if is_worse is None else incident.tried("canary", not is_worse)

    def review(self, measurement: Measurement, trials: Trials) -> Finding | None:
        curve, step, loss = self._curve, measurement.step, measurement.loss
        assert loss is not None
        curve.accept(step, loss)
        self._start = loss if self._start is None else self._start
        if curve.leaps == 1:
            self._leap = (self._calm, measurement) if self._calm else None
        if not curve.leaps:
            self._calm = measurement
            self.run.health.set("leap", None)
        elif loss > self._ruin and not self.run.health.ailments:
            self._note_ruin(measurement, trials)

        if curve.is_well:
            if trials.batch and (curve.is_at_best or self._canary is None):
                self._canary = _Canary(trials.batch, loss, step)
            self._set_well(step, trials)
            return None
        trials.hold(self._last_well)
        if (
            curve.leaps
            and curve.leaps % _PATIENCE == 0
            and (damage := self._find_damage(measurement, trials))
        ):
            return damage
        has_settled = step > curve.since + 5 * self.window and not curve.leaps  # too near the best to report
        if (curve.is_worse or has_settled) and step >= self._next_look:
            self._judge_level(measurement, trials)
        return None

    @property
    def _is_standing(self) -> bool:
        return "regression" in self.run.health.ailments

    @property
    def _last_well(self) -> int:
        return max(self._curve.since - 1, 0)

    def _set_well(self, step: int, trials: Trials) -> None:
        self.run.health.set("regression", None)
        self.run.health.well_at, self._next_look, self._samples = step, 0, []
        trials.hold(None)

    def _canary_is_worse(self, trials: Trials, rise: float) -> bool | None:
        """Whether it bears out the `rise`, or is ruined, however large the rise. None if it cannot be run."""
        again = self._canary and trials.run(self._canary.batch)
        if not self._canary or not again or again.loss is None:
            return None
        is_ruined = self._canary.loss < self._ruin < again.loss
        return is_ruined or not again.loss - self._canary.loss <= _SHARE * rise

    # Sudden damage

    def _note_ruin(self, now: Measurement, trials: Trials) -> None:
        """It is too soon to act, but the run may end here, and must not then read as a success."""
        if not self._canary_is_worse(trials, math.inf):
            return
        # A loss that has never fallen may be rising by design, unless this run has been harmed before.
        if not (self._has_learned or self._reported):
            earlier = trials.earlier(self._last_well, now, everything=False)
            if not (earlier and _was_pushed_uphill(earlier)):
                return
        self.run.health.set(
            "leap", f"it has been worse than an untrained model since step {self._curve.since}"
        )

    def _find_damage(self, now: Measurement, trials: Trials) -> Damage | None:
        if self._leap is None or self._start is None:
            return None
        curve, (calm, first) = self._curve, self._leap
        level = min(list(curve.history)[-_PATIENCE:])
        may_go_back = self.roll_back and now.step >= self.window  # the first steps are wild, and worth little
        if (jump := _jump(calm, first)) is None:
            # The run's own updates have done this, as after a hard batch, so it gets time to undo it.
            jump, has_waited = _jump(calm, now), curve.leaps > self.window - 2 * _PATIENCE
            may_go_back &= has_waited and self._has_learned and (bool(jump) or not self._has_shrunk())
            halfway = (self._start + curve.best) / 2  # to the loss of the untrained model
            if level <= (halfway if jump else self._ruin):
                return None
        jumped, norm = jump or (None, 0.0)
        rise = level - curve.leapt_from
        if (canary_is_worse := self._canary_is_worse(trials, rise)) is False:
            return None
        earlier = trials.earlier(calm.step, now, everything=jumped is not None)
        if earlier and not earlier.gain > _SHARE * rise:
            return None
        if jumped is None and not (earlier and _was_pushed_uphill(earlier)):
            return None

        message = (
            f"The loss rose from {curve.leapt_from:.3g} to {level:.3g} at step {first.step}, and stayed."
        )
        if jumped is not None:
            message += f" The norm of {jumped} jumped from {_norms(calm)[jumped]:.3g} to {norm:.3g}."
        message += _evidence(self._canary if canary_is_worse else None, earlier)
        if not (may_go_back and trials.can_go_back(calm.step)):
            self._report(now.step, first.step, level, message, is_measured=True)
            return None
        details = {"since": first.step}
        return Damage(
            message,
            "regression",
            "state",
            where=None if jumped == _BUFFERS else jumped,
            details=details,
            sound_step=calm.step,
        )

    # A level that stays above the best

    def _judge_level(self, now: Measurement, trials: Trials) -> None:
        curve = self._curve
        assert self._start is not None and now.loss is not None
        since, level = curve.since, curve.median
        canary_is_worse = True if self._samples else self._canary_is_worse(trials, level - curve.best)
        if earlier := trials.earlier(self._last_well, now, everything=False) if canary_is_worse else None:
            self._samples.append(earlier)
            if len(self._samples) < _PATIENCE:  # one batch is too noisy a witness of a slow climb
                return
            gain, slope = (
                statistics.fmean(getattr(each, name) for each in self._samples) for name in ("gain", "slope")
            )
            earlier = Earlier(gain, slope, earlier.was_pruned)
        self._samples, self._next_look = [], now.step + max(now.step - since, self.window)

        if canary_is_worse is None:
            is_excused = level < (self._start + self._lowest) / 2 and not self._is_standing
        else:
            is_excused = not canary_is_worse or (earlier is not None and self._is_by_design(earlier))
        if is_excused:
            is_smaller = earlier is not None and (earlier.was_pruned or self._has_shrunk())
            self._before_pruning = self._lowest if is_smaller else None
            curve.take_as_new_level()
            self._start = max(self._start, level)
            self._canary = _Canary(trials.batch, now.loss, now.step) if trials.batch else None
            self._set_well(now.step, trials)
        if is_excused or not curve.is_worse:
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
        if self._is_standing:  # the gradient of a ruined model says nothing, whether it settles or explodes
            is_following = earlier.slope < -earlier.gain and not (self._has_learned or self._curve.leaps)
            return earlier.gain < 0 or is_following
        if earlier.gain < _SHARE / 2 * rise:
            return True
        return earlier.slope < (-_SHARE if has_lost_progress else _SHARE) * earlier.gain

    @property
    def _lowest(self) -> float:
        """The best loss. Pruning does not start it afresh, or a model could fade away by small steps."""
        return (
            self._curve.best if self._before_pruning is None else min(self._curve.best, self._before_pruning)
        )

    @property
    def _has_learned(self) -> bool:
        """Whether the loss has ever fallen. If not, it may be no measure of the model."""
        return self._start is not None and self._start - self._lowest > self._curve.margin

    @property
    def _ruin(self) -> float:
        """A loss far above that of the untrained model."""
        assert self._start is not None
        return self._start + max(abs(self._start), self._start - self._curve.best)

    def _has_shrunk(self) -> bool:
        """Pruning and resets take something away, in the step before the loss leaps. A bad update adds."""
        if self._leap is None or self._leap[1].step < self._curve.since:
            return False
        before, after = (math.hypot(*_norms(each).values()) for each in self._leap)
        return after < 0.99 * before

    def _report(self, step: int, since: int, level: float, message: str, is_measured: bool) -> None:
        was_standing, rise = self._is_standing, level - self._curve.best
        self.run.health.set("regression", f"its loss has been far above its best since step {since}")
        if was_standing or (len(self._reported) >= _REPORTS and rise < 2 * max(self._reported)):
            return
        self._reported.append(rise)
        best_at = min(since, self._canary.step + 1) if self._canary else since
        advice = (
            f" If that was not meant and lasts, go on from a checkpoint before step {best_at}. A learning rate "
            "that is too high is the usual cause."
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
        """The canary is the user's data, and stays out of checkpoints."""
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
    """The weight whose norm has jumped most, and that norm. Small weights, such as new biases, grow freely."""
    old, new = _norms(before), _norms(after)
    floor = statistics.median(before.weight_norms.values()) / 2 or 1.0
    factors = {
        name: norm / max(old[name], floor) / (_JUMP if before.grad_norms.get(name) else _UNTRAINED_JUMP)
        for name, norm in new.items()
        if name in old and (old[name] or name != _BUFFERS)
    }
    name = max(factors, key=factors.__getitem__)
    return (name, new[name]) if factors[name] >= 1 else None


def _was_pushed_uphill(earlier: Earlier) -> bool:
    """Whether the earlier weights do better, and the gradient points back to them.

    If it points on, the model is following it, and the loss rises by design, as that of value learning does.
    """
    return not earlier.was_pruned and earlier.slope > _SHARE * earlier.gain > 0


def _evidence(canary: _Canary | None, earlier: Earlier | None) -> str:
    text = f" The batch of step {canary.step} has got worse too." if canary else ""
    return text + (f" Earlier weights do better on today's batch, by {earlier.gain:.3g}." if earlier else "")
