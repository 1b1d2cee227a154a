"""Runs the checks of the set-up, each when it can tell, and logs what they find."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field
from torch import Tensor

from guardtrain.core.guard import Guard, options
from guardtrain.core.loop import Pass
from guardtrain.core.measurement import Measurement
from guardtrain.guards.setup import resume, settings
from guardtrain.guards.setup.stale import stale_weights
from guardtrain.guards.setup.weights import FewRows, Progress
from guardtrain.numerics import shards
from guardtrain.records.event import Event
from guardtrain.records.mistake import Mistake

_AWAKE = 20
"""After this many steps, layers that start at zero have come to life."""
_WORK = "Checking the set-up"


@dataclass
class _Memory:
    logged: list[str] = field(default_factory=list)
    checksums: dict[str, Any] | None = None
    """Those of a checkpoint that has been loaded, until they are compared."""


@options
class SetupGuard(Guard):
    """Logs mistakes that harm a run without any NaN, each once and with its fix. It only watches the run.

    It finds weights that no optimizer holds or that never move, stale weights in the forward pass, a gradient that
    comes from a few rows, hyperparameters out of range, and state that a resume has lost. Its events have the kind
    `setup`. Where a check cannot tell, it stays silent. For the mistakes that it takes an experiment to find, call
    `guardtrain.audit` before the run.

    Example:
        setup = guardtrain.SetupGuard(ignore=["not optimized"])  # some weights are left out on purpose
        L.Trainer(max_steps=10, callbacks=guardtrain.default_guards(setup)).fit(model, loader)

    Args:
        ignore: Topics that are not logged, for what you do on purpose. An event's `topic` field gives its topic.
    """

    ignore: list[str] = Field(default_factory=list)

    def __post_init__(self) -> None:
        self.memory = _Memory()

    @contextmanager
    def attached(self) -> Iterator[None]:
        self._age, self._few_rows = 0, FewRows()
        self._stale: Mistake | None = None
        self._weights: object = None
        """The ranks' list of weights for which the attributes below were made."""
        self._progress: Progress | None = None
        self._small_eps: list[tuple[Mistake, list[Tensor]]] = []
        self._rates: list[float] = []
        self._since, self._wait = 0, _AWAKE
        saved, self.memory.checksums = self.memory.checksums, None
        if saved:
            self._report_from_any_rank(lambda: resume.differences(saved, resume.checksums(self.run.state)))
        try:
            yield
        finally:
            self._progress, self._small_eps = None, []

    def watching(self, current: Pass) -> AbstractContextManager[None]:
        if current.purpose == "training" and self._age <= 1:
            current.after_forward.append(self._look_for_stale_weights)
        return nullcontext()

    def _look_for_stale_weights(self, loss: Any, is_whole: bool) -> None:
        if is_whole and loss is not None and not self._stale:
            self._stale = stale_weights(loss, self.run.step(), self.run.model.parameters)

    def accept(self, measurement: Measurement) -> None:
        run, age = self.run, self._age
        self._age += 1
        if self._weights is not run.state.weights:
            self._weights, self._since, self._wait = run.state.weights, age, _AWAKE
            self._small_eps = list(settings.too_small(run.optimizers))
            self._progress = Progress(run.model, measurement)
        self._report(settings.out_of_range(run.optimizers))
        self._report([self._few_rows.check(measurement, run)])
        self._report(found for found, weights in self._small_eps if any(w.requires_grad for w in weights))
        if age == 0:
            self._report(settings.of_modules(run.model.module))
        elif age == 1:
            self._report_from_any_rank(lambda: [self._stale])
        if self._progress:
            self._follow(self._progress, age - self._since, measurement)

    def _follow(self, progress: Progress, age: int, measurement: Measurement) -> None:
        """Updates may be lost during a warm-up. So while the rate rises, the look is put off for as long again."""
        optimizers, before = self.run.optimizers, self._rates
        rates = (group.get("lr") for each in optimizers for group in each.param_groups)
        self._rates = [rate for rate in rates if isinstance(rate, float)]  # a tensor would cost a wait
        progress.note(measurement)
        if age < self._wait:
            return
        if any(shards.gather(any(new > old for new, old in zip(self._rates, before, strict=False)))):
            self._wait *= 2
            return
        self._progress = None
        are_stuck = self.run.gather(_WORK, lambda: progress.may_be_stuck(measurement, optimizers))
        if any(are_stuck.values()) and "updates" not in self.run.recorder.topics:
            surveys = self.run.gather(_WORK, lambda: progress.survey(optimizers)).values()
            self._report_from_any_rank(lambda: progress.without_updates(optimizers, surveys))

    def _report_from_any_rank(self, find: Callable[[], Iterable[Mistake | None]]) -> None:
        for mistakes in self.run.gather(_WORK, lambda: list(find())).values():
            self._report(mistakes)

    def _report(self, mistakes: Iterable[Mistake | None]) -> None:
        for mistake in mistakes:
            if mistake and mistake.topic not in self.memory.logged and mistake.topic not in self.ignore:
                self.memory.logged.append(mistake.topic)
                self.run.report(
                    Event(
                        step=self.run.step(),
                        kind="setup",
                        phase=mistake.phase,
                        where=mistake.where,
                        message=mistake.message,
                        details={"topic": mistake.topic, **mistake.details},
                    )
                )

    def state_dict(self) -> dict[str, Any]:
        """It may be called after the run has ended, as by `Trainer.save_checkpoint`."""
        state = super().state_dict()
        if state["checksums"] is None and hasattr(self, "run"):
            with self.run.shield("Summing the state for a checkpoint"):
                state["checksums"] = resume.checksums(self.run.state)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # What a resume loses is news each time.
        self.memory.logged = [topic for topic in self.memory.logged if not topic.startswith("resumed")]
