"""Runs the checks of the set-up, each when it can tell, and logs what they find."""

import statistics
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import Field
from torch import Tensor

from guardtrain.engine.loop import Purpose
from guardtrain.engine.measurement import Measurement
from guardtrain.engine.watcher import Trials
from guardtrain.guards.base import Guard, options
from guardtrain.guards.setup import predictions, resume, settings
from guardtrain.guards.setup.mistake import Mistake
from guardtrain.guards.setup.stale import stale_weights, unread_weights
from guardtrain.guards.setup.weights import FewRows, Progress
from guardtrain.numerics import shards
from guardtrain.records.event import Event

_AWAKE = 20
"""After this many steps, layers that start at zero have come to life."""
_FIRST_TRIALS = 50
"""Checks that take extra passes in a healthy run wait for this step, which is sampled for drift anyway."""


@options
class SetupGuard(Guard):
    """Logs mistakes that harm a run without any NaN, each once and with its fix. It never changes the run.

    It finds a first loss far above that of guessing, a language model that can see later tokens, weights that
    get no gradient or never move, stale weights in the forward pass, a gradient that comes from a few rows,
    hyperparameters out of range, and state that a resume has lost. Its events have the kind `setup`. Where a
    check cannot tell, it stays silent. Some checks run a step again, once, near the start of the run.

    Example:
        setup = guardtrain.SetupGuard(ignore=["later tokens"])  # the model is meant to be bidirectional
        L.Trainer(max_steps=10, callbacks=guardtrain.default_guards(setup)).fit(model, loader)

    Args:
        ignore: Topics that are not logged, for what you do on purpose. An event's `topic` field gives its topic.
    """

    ignore: list[str] = Field(default_factory=list)

    def __post_init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._logged: set[str] = set()
        self._saved: dict[str, Any] | None = None
        """The checksums of a checkpoint that has been loaded, until they are compared."""

    @contextmanager
    def attached(self) -> Iterator[None]:
        self._age, self._next_leak_test = 0, _FIRST_TRIALS
        self._stale: Mistake | None = None
        self._rates: list[float] = []
        self._few_rows = FewRows()
        self._losses: list[float] = []
        self.model_changed()
        saved, self._saved = self._saved, None
        if any(shards.gather(saved is not None)):
            found: list[Mistake] = []
            with self.run.shield("Comparing the resumed state"):
                found = list(resume.differences(saved, self._checksums())) if saved else []
            self._report_from_any_rank(found)
        yield
        self.model_changed()

    def model_changed(self) -> None:
        self._progress: Progress | None = None
        self._progress_starts = self._age
        self._small_eps: list[tuple[Mistake, list[Tensor]]] = []

    def before_backward(self, loss: Tensor, purpose: Purpose) -> None:
        if purpose == "training" and self._age <= 1 and not self._stale:
            self._stale = stale_weights(loss, self.run.step(), self.run.model().parameters)

    def review(self, measurement: Measurement, trials: Trials) -> None:
        age, model, optimizers = self._age, self.run.model(), self.run.optimizers()
        self._age += 1
        self._report(settings.out_of_range(optimizers))
        self._report([self._few_rows.check(measurement, model.parameters)])
        if age == self._progress_starts:
            self._small_eps = list(settings.too_small(optimizers))
        self._report(found for found, weights in self._small_eps if any(w.requires_grad for w in weights))
        if age == 0:
            self._report(settings.of_modules(model.module))
        elif age == 1:
            self._report_from_any_rank([self._stale])
        if measurement.step == 0 and measurement.loss is not None:
            self._report_from_any_rank([predictions.first_loss(measurement.loss, trials)])
        if age == self._next_leak_test:
            has_fp8 = any(vars(each).get("fp8") for each in model.module.modules())
            leak, is_settled = predictions.later_tokens(trials, has_fp8)
            self._next_leak_test = -1 if is_settled else 2 * age
            self._report_from_any_rank([leak])
        if measurement.step < _FIRST_TRIALS and measurement.loss is not None:
            self._losses.append(measurement.loss)
        elif measurement.step == len(self._losses) == _FIRST_TRIALS and _is_flat(self._losses):
            self._report([unread_weights(measurement, model.parameters, trials)])
        if age == self._progress_starts:
            self._progress = Progress(model, measurement)
        if self._progress:
            self._follow(self._progress, age - self._progress_starts, measurement, trials)

    def _follow(self, progress: Progress, age: int, measurement: Measurement, trials: Trials) -> None:
        optimizers, before, self._rates = self.run.optimizers(), self._rates, self._read_rates()
        progress.note(measurement)
        if age == _AWAKE:
            self._report([progress.without_gradient(optimizers, trials)])
        is_warming_up = any(new > old for new, old in zip(self._rates, before, strict=False))
        if age >= _AWAKE and not is_warming_up:
            self._progress = None
            if "updates" not in self.run.topics and progress.may_be_stuck(measurement, optimizers):
                self._report_from_any_rank(progress.without_updates(optimizers))

    def _read_rates(self) -> list[float]:
        """A rate that is a tensor would cost a wait for the device."""
        rates = (group.get("lr") for each in self.run.optimizers() for group in each.param_groups)
        return [rate for rate in rates if isinstance(rate, float)]

    def _report_from_any_rank(self, mine: Iterable[Mistake | None]) -> None:
        self._report(mistake for each in shards.gather(list(mine)) for mistake in each)

    def _report(self, mistakes: Iterable[Mistake | None]) -> None:
        for mistake in mistakes:
            if mistake and mistake.topic not in self._logged and mistake.topic not in self.ignore:
                self._logged.add(mistake.topic)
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

    def _checksums(self) -> dict[str, Any]:
        return resume.checksums(self.run.model(), self.run.optimizers())

    def state_dict(self) -> dict[str, Any]:
        """It may be called after the run has ended, as by `Trainer.save_checkpoint`."""
        checksums = self._saved
        if checksums is None and hasattr(self, "run"):
            with self.run.shield("Summing the state for a checkpoint"):
                checksums = self._checksums()
        return {"logged": sorted(self._logged), "checksums": checksums}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # What a resume loses is news each time.
        self._logged = {topic for topic in state_dict["logged"] if not topic.startswith("resumed")}
        self._saved = state_dict["checksums"]


def _is_flat(losses: list[float]) -> bool:
    """Whether a positive loss, the only kind that is sure to fall, has the same mean in both halves."""
    first, second = map(statistics.fmean, (losses[: len(losses) // 2], losses[len(losses) // 2 :]))
    return min(losses) > 0 and abs(second - first) < 3 * statistics.stdev(losses) / (len(losses) / 4) ** 0.5
