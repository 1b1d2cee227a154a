"""The two values of a bad step: what a guard saw, and what has been learned about it. Neither is ever changed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Literal, Self, get_args

from guardtrain.core.measurement import Measurement
from guardtrain.core.origin import Origin
from guardtrain.errors import InputError, choices
from guardtrain.records.event import Cause, Kind, Phase

Scope = Literal["state", "settings", "pass", "log"]
SCOPES: tuple[Scope, ...] = get_args(Scope)
"""The gravest first."""
TRENDS = ("regression", "drift")
"""The kinds of finding that take many steps to show."""


@dataclass(frozen=True)
class Finding:
    """What a detector saw. Return one from `Detector.check` to have the step retried, skipped or rolled back.

    Example:
        guardtrain.Finding("The codebook has collapsed", kind="collapse", scope="state", where="quantizer")

    Args:
        message: The first sentence of the event.
        kind: The event's kind. It may be any text.
        scope: What is bad. With `pass` it is this step's loss or gradients, and the step is retried and then
            skipped. With `state` it is the weights, optimizer state or buffers, which are rolled back. With
            `settings` it is a hyperparameter, so the step is skipped, and the run halts if that lasts. With
            `log` nothing is: the step is applied, and the first few of its kind are logged.
        phase: Where in the step it happened, such as `forward`, `backward` or `optimizer`.
        where: The name of the module or parameter. If you leave it out, `Diagnosis` looks for one.
        ranks: The ranks that it concerns.
        may_be_new_normal: Whether a finding that keeps coming may just be a new level. If the weights are not to
            blame, the detector's `adapt` is then called, and training goes on.
        details: Further fields for the event.
        sound_step: For bad state, the last step that is known to have begun with sound state. The rollback goes
            at least that far.
    """

    message: str
    kind: Kind = "custom"
    scope: Scope = "pass"
    phase: Phase | None = None
    where: str | None = None
    ranks: list[int] | None = None
    may_be_new_normal: bool = False
    details: Mapping[str, Any] = field(default_factory=dict)
    sound_step: int | None = None

    def __post_init__(self) -> None:
        if self.scope not in SCOPES:
            raise InputError(
                f"{self.scope!r} is not the scope of a Finding. {choices(str(self.scope), SCOPES)}"
            )

    @property
    def is_bad_value(self) -> bool:
        """Whether it is about a NaN, an infinity or an absurd value, which can be traced to where it was born."""
        return self.kind in ("nonfinite", "blowup")


class Experiment(StrEnum):
    """A rerun of a failed step, with one thing changed. The values are those in an event's `experiments`."""

    SAME_BATCH = "same batch"
    UNCOMPILED = "uncompiled"
    NO_FP8 = "no FP8"
    FP32 = "fp32"
    REFERENCE = "reference"
    LAST_GOOD_BATCH = "last good batch"


@dataclass(frozen=True)
class Incident:
    """A finding, and what has been learned about it so far. All ranks have the same."""

    step: int
    finding: Finding
    measurement: Measurement
    is_users: bool = False
    """Whether a user's detector made the finding."""
    origins: Mapping[int, Origin] = field(default_factory=dict)
    """Where the bad values were born, on each rank that had some."""
    exception: str | None = None
    """What the forward pass raised on meeting them."""
    batch_holds_nan: bool = False
    experiments: Mapping[Experiment, bool] = field(default_factory=dict)
    """Whether each experiment passed."""
    has_true_reference: bool = False
    """Whether the module at fault is known to be the same function as its reference."""
    cured: Measurement | None = None
    """That of the sound gradients which are now in place, after a retry, a remedy or the user's own mending."""
    comes_back: bool = False
    """Whether retries have cured the same fault in the steps just before, so that it is no accident."""
    is_remedied: bool = False
    """Whether a remedy has been put in force. Unless that has `cured` the step, the state goes back."""
    awaits_next_step: bool = False
    """Whether its event is held back for a step, since a guard can tell more once it has seen the next."""
    notes: tuple[str, ...] = ()
    details: Mapping[str, Any] = field(default_factory=dict)
    """Sentences and fields for the event. They may name the user's files, so they stay out of the bundle."""
    call_passes: bool = False
    """Whether a script's call of its model has passed when run again, so that its bundle would show nothing."""

    def tried(self, experiment: Experiment, passed: bool) -> Self:
        return replace(self, experiments={**self.experiments, experiment: passed})

    def noting(self, sentence: str, **details: Any) -> Self:
        return replace(self, notes=(*self.notes, sentence), details={**self.details, **details})

    @property
    def has_failed(self) -> bool:
        """Whether the step cannot be applied as things stand."""
        return self.finding.scope != "log" and self.cured is None

    @property
    def origin(self) -> Origin | None:
        return next(iter(self.origins.values()), None)

    @property
    def where(self) -> str | None:
        return (self.origin or self.finding).where

    @property
    def phase(self) -> Any:
        return (self.origin or self.finding).phase

    @property
    def ranks(self) -> list[int] | None:
        return list(self.origins) or self.finding.ranks

    @property
    def is_in_batch(self) -> bool:
        """Whether the bad values came with the data."""
        return self.phase == "data" or self.batch_holds_nan

    @property
    def shows_in_one_step(self) -> bool:
        """Whether running this step again can show it. A trend cannot be, nor a fault that was gone in the retry."""
        is_trend = self.finding.kind in TRENDS and not self.is_users
        return not (is_trend or self.call_passes or self.experiments.get(Experiment.SAME_BATCH))

    @property
    def cause(self) -> Cause:
        passed = self.experiments
        if self.finding.scope in ("state", "settings"):
            return "state"
        if passed.get(Experiment.SAME_BATCH):
            return "unknown" if self.comes_back else "transient"
        if passed.get(Experiment.UNCOMPILED):
            return "implementation"
        if passed.get(Experiment.FP32) or passed.get(Experiment.NO_FP8):
            return "precision"
        if passed.get(Experiment.REFERENCE):
            return "implementation"
        if passed.get(Experiment.LAST_GOOD_BATCH) is False:
            return "state"
        fails_alone = Experiment.LAST_GOOD_BATCH in passed and Experiment.SAME_BATCH in passed
        return "batch" if self.is_in_batch or fails_alone else "unknown"


@dataclass(frozen=True)
class StepResult:
    """What became of a step. It is true exactly when `ok` is."""

    ok: bool
    """Whether the gradients are in place and the update should be applied."""
    loss: float | None = None
    """The mean over micro-batches and ranks. After a retry that passed, it is the retry's."""
    grad_norm: float | None = None
    """Before clipping, and without a GradScaler's scale."""
    event: dict[str, Any] | None = None
    """The record of the incident, if the step had one."""

    def __bool__(self) -> bool:
        return self.ok
