"""What a guard is to the engine: a few methods that it may implement, and the `Run` through which it reports."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, TypeVar, cast, dataclass_transform

import pydantic
from torch import Tensor
from torch.optim import Optimizer

from guardtrain.core import ranks
from guardtrain.core.findings import SCOPES, Finding, Incident
from guardtrain.core.halt import Halt
from guardtrain.core.loop import Loop, Pass
from guardtrain.core.measurement import Measurement
from guardtrain.core.recorder import Recorder
from guardtrain.core.snapshots import Snapshots
from guardtrain.core.state import Model, State
from guardtrain.errors import InputError

T = TypeVar("T")
_KINDS = ("nonfinite", "blowup", "spike")
"""Of two findings with one scope, the earlier kind is the graver."""


@dataclass
class Run:
    """A guard's view of the run that it has joined."""

    loop: Loop
    state: State
    recorder: Recorder
    halt: Halt
    snapshots: Snapshots | None
    """None if findings are only logged."""
    may_rerun: bool
    guards: Sequence["Guard"]

    def __post_init__(self) -> None:
        self.device, self.step = self.loop.device, self.loop.step
        self.shield, self.health = self.recorder.shield, self.recorder.health
        self.log, self.report, self.notice = self.recorder.log, self.recorder.event, self.recorder.notice

    @property
    def model(self) -> Model:
        return self.state.model

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self.state.all_optimizers

    def trained_norms(self, measurement: Measurement) -> dict[str, float]:
        """The norms of the weights that an optimizer trains. The others are the user's to change."""
        weights, norms = self.state.weights, measurement.weight_norms.items()
        return {name: norm for name, norm in norms if name in weights and weights[name].is_trained}

    def gather(self, what: str, compute: Callable[[], T | None]) -> dict[int, T]:
        """What `compute` gives on each rank, unless that is None. Put inside it what could fail on one rank."""
        return ranks.gather_from(self.shield, what, compute)


@dataclass_transform(eq_default=False, kw_only_default=True, field_specifiers=(pydantic.Field,))
def options(guard: type[T]) -> type[T]:
    """Makes a guard's annotated fields its validated keyword arguments."""
    config = pydantic.ConfigDict(extra="forbid", arbitrary_types_allowed=True)
    return cast(type[T], pydantic.dataclasses.dataclass(guard, eq=False, kw_only=True, config=config))


class Guard:
    """The methods are in the order of a step, and all ranks call them together.

    An error in `attached`, `signals` or `check` reaches the user, since a check that did not run is no pass.
    An error in any other is said once, and training goes on.
    """

    needs_recovery: ClassVar[bool] = False
    """Whether its presence turns on retries, skips and rollbacks."""
    run: Run

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Surrounds the whole run, from when the model is on its device. Raise here to refuse a set-up."""
        yield

    def watching(self, current: Pass) -> AbstractContextManager[object]:
        """Surrounds one micro-batch's forward and backward pass. It may not talk to other ranks."""
        return nullcontext()

    def signals(self, pl_module: Any) -> Mapping[str, Tensor | float]:
        """Scalars to add to the look before the update, which holds their means over the ranks."""
        return {}

    def check(self, measurement: Measurement) -> Finding | None:
        """Judge either look. It is called for reruns too, so it must not change the guard."""
        return None

    def after_passes(self, measurement: Measurement, has_failed: bool) -> None:
        """The step has run, and has been retried if need be. Nothing is decided yet."""

    def explain(self, incident: Incident) -> Incident:
        """Add what this guard knows about an incident that is going to be logged."""
        return incident

    def accept(self, measurement: Measurement) -> None:
        """Learn from a step whose update is about to be applied."""

    def after_step(self, measurement: Measurement) -> None:
        """The step is over, whether it was applied or not. This is the state that it has left."""

    def after_validation(self, metrics: Mapping[str, float]) -> None:
        """A round of validation has ended."""

    def at_end(self, state: Measurement | None) -> None:
        """No step follows that could clear a doubt. `state` is the last look. It may not talk to other ranks."""

    def rolled_back(self, step: int) -> None:
        """The state is again the one from before `step`."""

    def adapt(self) -> None:
        """The old level of the loss no longer applies: the model has new weights, or the data a new level."""

    # Between runs. A guard keeps what goes into checkpoints in `memory`, which is a dataclass of plain values.

    memory: Any = None
    _of_one_run: frozenset[str] = frozenset()
    """The attributes that `attached` has set. They point into a run, so they stay out of pickles."""

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.memory) if self.memory else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A field that is newer than the checkpoint takes its default."""
        if self.memory:
            self.memory = type(self.memory)(**copy.deepcopy(state_dict))

    def forget(self) -> None:
        """Drop the history of an earlier run."""
        if self.memory:
            self.memory = type(self.memory)()

    def start_afresh(self) -> None:
        """A run is about to start at step 0."""
        if self._of_one_run:
            self.forget()

    @contextmanager
    def joined(self, run: Run) -> Iterator[None]:
        before, self.run = set(vars(self)), run
        with self.attached():
            self._of_one_run |= vars(self).keys() - before
            yield

    def leave(self) -> None:
        """Let go of the run that has ended."""
        for name in self._of_one_run:
            vars(self).pop(name, None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._of_one_run}


class Detector(Guard):
    """The base class for a rule of your own about which steps are bad.

    Override `check`, which returns a `Finding` for a bad step and None for a good one. A bad step is then retried,
    skipped or rolled back like one with a NaN. `check` is also called when a step runs again, so it must not change
    the detector. Keep any history in `accept`, which is called only for steps that are applied with a finite loss.

    Both get a measurement of plain numbers that are the same on all ranks. It has `step`, `loss`, `grad_norm`, and
    the dictionaries `grad_norms` and `weight_norms`, which go by parameter name. To measure something else, override
    `signals(self, pl_module)` to return scalars by name. Their means over the ranks are in `measurement.signals`.

    Example:
        class LossCeiling(guardtrain.Detector):
            def check(self, measurement):
                if measurement.loss > 50:
                    return guardtrain.Finding(f"The loss is {measurement.loss:.3g}")

        L.Trainer(max_steps=10, callbacks=guardtrain.default_guards(LossCeiling())).fit(model, loader)

    To keep your history in checkpoints, override `state_dict` and `load_state_dict`, as for any Lightning callback.
    """

    needs_recovery = True

    def forget(self) -> None:
        self.adapt()


class Guards:
    """The guards of one run. Their order does not matter."""

    def __init__(self, run: Run) -> None:
        self.all, self._shield, self._health = run.guards, run.shield, run.health
        self.has_detector = any(isinstance(guard, Detector) for guard in self.all)

    def check(self, step: int, measurement: Measurement) -> Incident | None:
        """The gravest finding, as the start of an incident."""
        incidents = []
        for guard in self.all:
            is_users = isinstance(guard, Detector)
            if is_users and (measurement.loss is None or measurement.scaler_overflowed):
                continue
            finding = guard.check(measurement)
            if finding and not isinstance(finding, Finding):
                raise InputError(
                    f"A detector's check returned {finding!r}. Return a guardtrain.Finding, or None."
                )
            if finding and not (measurement.scaler_overflowed and finding.scope in ("pass", "log")):
                incidents.append(Incident(step, finding, measurement, is_users))
        return min(incidents, key=_gravity, default=None)

    def accept(self, measurement: Measurement) -> None:
        """A user's detector is not shielded, since it could not check what it has failed to learn."""
        self.each(lambda guard: None if isinstance(guard, Detector) else guard.accept(measurement))
        if measurement.loss is not None and math.isfinite(measurement.loss):
            for guard in self.all:
                if isinstance(guard, Detector):
                    guard.accept(measurement)

    def each(self, call: Callable[[Guard], object]) -> None:
        for guard in self.all:
            try:
                call(guard)
            except Exception as error:
                ranks.confirm_failure(type(guard).__name__, error)
                self._shield.report(type(guard).__name__, error)
                self._health.unwatched(
                    f"{type(guard).__name__} has failed, so a part of the run was not watched"
                )

    def explain(self, incident: Incident) -> Incident:
        def add(guard: Guard) -> None:
            nonlocal incident
            incident = guard.explain(incident)

        self.each(add)
        return incident

    def watch(self, current: Pass, stack: ExitStack) -> None:
        """Until `stack` is closed. The pass inside is the user's, so what it raises goes past the guards."""
        for guard in self.all:
            name = type(guard).__name__
            with self._shield(name):
                context = guard.watching(current)
                if not isinstance(context, nullcontext):
                    context.__enter__()
                    stack.callback(self._shield.wrap(name, context.__exit__), None, None, None)


def _gravity(incident: Incident) -> tuple[int, int, str]:
    finding = incident.finding
    kind = _KINDS.index(finding.kind) if finding.kind in _KINDS else len(_KINDS)
    return SCOPES.index(finding.scope), kind, finding.message
