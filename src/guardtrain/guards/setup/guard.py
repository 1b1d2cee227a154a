"""Runs the checks of the set-up, each when it can tell, and logs what they find."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field
from torch import Tensor

from guardtrain.core.findings import Incident
from guardtrain.core.guard import Guard, options
from guardtrain.core.health import topic_of
from guardtrain.core.loop import Pass
from guardtrain.core.measurement import Measurement
from guardtrain.guards.drift import LOST_UPDATES
from guardtrain.guards.setup import resume, settings
from guardtrain.guards.setup.learning import AWAKE, Gradients, Learning
from guardtrain.guards.setup.rows import FewRows
from guardtrain.guards.setup.stale import stale_weights
from guardtrain.guards.setup.weights import Progress
from guardtrain.numerics import shards
from guardtrain.records.mistake import Mistake

_WORK = "Checking the set-up"


@dataclass
class _Memory:
    logged: list[str] = field(default_factory=list)
    checksums: dict[str, Any] | None = None
    """Those of a checkpoint that has been loaded, until they are compared."""
    gradients: Gradients = field(default_factory=Gradients)

    def __post_init__(self) -> None:
        if isinstance(self.gradients, dict):
            self.gradients = Gradients(**self.gradients)


@options
class SetupGuard(Guard):
    """Logs mistakes that harm a run without any NaN, each once and with its fix. It only watches the run.

    It finds weights that get no gradient, that no optimizer holds or that never move, ranks that train on the same
    data, stale weights in the forward pass, a gradient that comes from a few rows, hyperparameters out of range, and
    state that a resume has lost. Its events have the kind `setup`, and the run is `suspect` while it has one of these.
    Where a check cannot tell, it stays silent. For the mistakes that it takes an experiment to find, call
    `guardtrain.audit` before the run.

    Example:
        setup = guardtrain.SetupGuard(ignore=["not optimized"])  # some weights are left out on purpose
        L.Trainer(max_steps=10, callbacks=guardtrain.default_guards(setup)).fit(model, loader)

    Args:
        ignore: Topics that are neither logged nor held against the run, for what you do on purpose.
            An event's `topic` field gives its topic.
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
        self._learning: Learning | None = None
        self._last: Measurement | None = None
        self._progress: Progress | None = None
        self._small_eps: list[tuple[Mistake, list[Tensor]]] = []
        self._rates: list[float] = []
        self._since, self._wait = 0, AWAKE
        self.run.health.close_if(lambda key: topic_of(key) in self.ignore)
        saved, self.memory.checksums = self.memory.checksums, None
        if saved:  # what it finds stays open, and the checkpoint itself is not to blame
            lost = self._from_any_rank(lambda: resume.differences(saved, resume.checksums(self.run.state)))
            self._report("resume", lost, self.run.step() + 1)
        try:
            yield
        finally:
            self._progress, self._small_eps, self._learning = None, [], None

    def watching(self, current: Pass) -> AbstractContextManager[None]:
        if current.purpose == "training" and self._age <= 1:
            current.after_forward.append(self._look_for_stale_weights)
        if current.begins_step and self._learning and self._learning.wants_batch:
            self._learning.batch = current.batch
        return nullcontext()

    def _look_for_stale_weights(self, loss: Any, is_whole: bool) -> None:
        if is_whole and loss is not None and not self._stale:
            self._stale = stale_weights(loss, self.run.step(), self.run.model.parameters)

    def after_passes(self, measurement: Measurement, has_failed: bool) -> None:
        """The step's own gradients are still in place, even if it has failed."""
        self._report("rows", [self._few_rows.check(measurement, self.run, has_failed)], measurement.step)
        if self._few_rows.is_over(measurement.step):
            self._judge("rows", [], measurement.step)

    def explain(self, incident: Incident) -> Incident:
        rows = self._few_rows.latest
        return incident.noting(rows) if rows and incident.phase == "backward" else incident

    def accept(self, measurement: Measurement) -> None:
        run, age, step, self._last = self.run, self._age, measurement.step, measurement
        self._age += 1
        if self._learning is None or self._weights is not run.state.weights:
            self._weights, self._since, self._wait = run.state.weights, age, AWAKE
            self._small_eps = list(settings.too_small(run.optimizers))
            self._learning, self._progress = (
                Learning(run, self.memory.gradients),
                self._new_progress(measurement),
            )
        learning = self._learning
        small_eps = (found for found, weights in self._small_eps if any(w.requires_grad for w in weights))
        self._judge("settings", [*settings.out_of_range(run.optimizers), *small_eps], step)
        self._judge("gradients", [learning.without_gradients(measurement)], step)
        if age == 0:
            self._judge("modules", settings.of_modules(run.model.module), step)
        elif age == 1:
            self._judge("forward", self._from_any_rank(lambda: [self._stale]), step)
        if self._progress:
            self._follow(self._progress, age - self._since, measurement)
        same_data, stopped = learning.on_the_same_data(measurement), learning.without_updates(measurement)
        # After a resume, these need some steps to find again what is open.
        (self._judge if age > AWAKE else self._report)("steps", [same_data, stopped], step)

    def rolled_back(self, step: int) -> None:
        """The weights may be back where they were first seen."""
        if self._progress:
            self._weights = None

    def at_end(self, state: Measurement | None) -> None:
        if self._learning and self._last:
            self._report("gradients", [self._learning.without_gradients(self._last, is_last=True)], 0)

    def _new_progress(self, measurement: Measurement) -> Progress:
        is_in_doubt = measurement.step == 0 or "updates: progress" in self.run.health.findings
        return Progress(self.run.model, measurement, is_in_doubt)

    def _follow(self, progress: Progress, age: int, measurement: Measurement) -> None:
        """Updates may be lost during a warm-up. So while the rate rises, the look is put off for as long again."""
        run, optimizers, before = self.run, self.run.optimizers, self._rates
        rates = (group.get("lr") for each in optimizers for group in each.param_groups)
        self._rates = [rate for rate in rates if isinstance(rate, float)]  # a tensor would cost a wait
        progress.note(measurement)
        if age < self._wait:
            return
        self._wait *= 2
        if any(shards.gather(any(new > old for new, old in zip(self._rates, before, strict=False)))):
            return
        found: list[Mistake] = []
        are_stuck = run.gather(_WORK, lambda: progress.may_be_stuck(measurement, optimizers))
        if any(are_stuck.values()) and LOST_UPDATES not in run.health.findings:
            surveys = run.gather(_WORK, lambda: progress.survey(optimizers)).values()
            found = self._from_any_rank(lambda: progress.without_updates(optimizers, surveys))
        self._judge("progress", found, progress.since)
        self._progress = self._new_progress(measurement) if found else None  # to see whether it is mended

    def _from_any_rank(self, find: Callable[[], Iterable[Mistake | None]]) -> list[Mistake]:
        return [
            each for found in self.run.gather(_WORK, lambda: list(find())).values() for each in found if each
        ]

    def _judge(self, check: str, mistakes: Iterable[Mistake | None], since: int) -> None:
        """What a check has found is open until that check passes."""
        found = self._report(check, mistakes, since)
        if self.run.health.findings:
            self.run.health.close_if(lambda key: key.endswith(f": {check}") and key not in found)

    def _report(self, check: str, mistakes: Iterable[Mistake | None], since: int) -> set[str]:
        found = set()
        for mistake in mistakes:
            if (
                mistake is None
                or mistake.topic in self.ignore
                or (key := f"{mistake.topic}: {check}") in found
            ):
                continue
            found.add(key)
            self.run.health.open(key, mistake.message, mistake.details.get("since", since))
            if mistake.topic not in self.memory.logged:
                self.memory.logged.append(mistake.topic)
                self.run.report(mistake.event(self.run.step()))
        return found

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
