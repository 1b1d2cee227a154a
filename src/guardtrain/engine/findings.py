"""The values that pass from stage to stage of a step. None is changed once it is made."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from guardtrain.diagnosis.origin import Origin
from guardtrain.engine.measurement import Measurement
from guardtrain.engine.policy import SCOPES, Scope
from guardtrain.errors import InputError, choices
from guardtrain.records.event import Action, Cause, Kind, Phase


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
            `settings` it is a hyperparameter, so the step is skipped, and the run halts if that lasts.
        phase: Where in the step it happened, such as `forward`, `backward` or `optimizer`.
        where: The name of the module or parameter. If you leave it out, `Diagnosis` looks for one.
        ranks: The ranks that it concerns.
        may_be_new_normal: Whether a finding that keeps coming may just be a new level. If the weights are not to
            blame, the detector's `adapt` is then called, and training goes on.
        details: Further fields for the event.
    """

    message: str
    kind: Kind = "spike"
    scope: Scope = "pass"
    phase: Phase | None = None
    where: str | None = None
    ranks: list[int] | None = None
    may_be_new_normal: bool = False
    details: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.scope not in SCOPES:
            raise InputError(
                f"{self.scope!r} is not the scope of a Finding. {choices(str(self.scope), SCOPES)}"
            )


class BadValue(Finding):
    """NaN, infinity or an absurd value. Unlike a user's rule, this is known to be about the step's own numbers."""


class Surprise(Finding):
    """An unusual step, which is no evidence of harm. It is retried if it does not repeat, and else applied."""


@dataclass(frozen=True, kw_only=True)
class Damage(Finding):
    """The model has been measured to be worse than it was before `sound_step`, so it goes back at least that far."""

    sound_step: int


class Instability(Damage):
    """The run's own updates are doing harm, so going back is no use unless something is changed."""


@dataclass(frozen=True, kw_only=True)
class Divergence(Finding):
    """A module's results are finite, and not those of its reference."""

    agrees_in_fp32: bool


@dataclass(frozen=True)
class Cure:
    """A remedy has been put in force. Unless the step passes with it, the state goes back."""

    change: str
    permanent: str
    """The override or the line of code that makes the change from the start."""
    sound_step: int | None = None
    """The trouble began after this step. Without it, the newest snapshot will do."""


@dataclass(frozen=True)
class Provenance:
    """Where in the user's files the samples of an incident came from."""

    sentence: str
    """For the message. It quotes no data."""
    documents: list[dict[str, Any]]


@dataclass(frozen=True)
class Incident:
    """A finding, and what has been learned about it so far."""

    step: int
    finding: Finding
    measurement: Measurement
    origins: Mapping[int, Origin] = field(default_factory=dict)
    """Where the bad values were born, on each rank that had some."""
    experiments: Mapping[str, bool] = field(default_factory=dict)
    """Whether each experiment passed."""
    exception: str | None = None
    """What the forward pass raised on meeting the bad values."""
    cured: Measurement | None = None
    """The measurement of a retry that passed, by itself or with a `cure`."""
    cure: Cure | None = None
    advice: str = ""
    """For a halt: the remedy that the evidence points to, or why none was found."""
    has_true_reference: bool = False
    """Whether the module at fault is known to be the same function as its reference."""
    may_halt: bool = False
    """Whether this could be the run's last incident, which no rate limit should leave unexplained."""

    batch_holds_nan: bool = False
    comes_back: bool = False
    """Whether retries have cured the same fault in the steps just before, so that it is no accident."""
    provenance: Provenance | None = None
    """Added last, so that it stays out of the bundle."""

    def tried(self, experiment: str, passed: bool) -> Self:
        return replace(self, experiments={**self.experiments, experiment: passed})

    @property
    def is_users(self) -> bool:
        """Whether a user's detector made the finding."""
        return not isinstance(self.finding, BadValue | Surprise | Damage | Divergence)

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
    def cause(self) -> Cause:
        passed = self.experiments
        if self.finding.scope != "pass":
            return "state"
        if passed.get("same batch"):
            return "unknown" if self.comes_back else "transient"
        if passed.get("uncompiled"):
            return "implementation"
        if passed.get("fp32") or passed.get("no FP8"):
            return "precision"
        if passed.get("reference"):
            return "implementation"
        if (model_is_fine := passed.get("last good batch", passed.get("canary"))) is False:
            return "state"
        return "batch" if self.is_in_batch or (model_is_fine and "same batch" in passed) else "unknown"


@dataclass(frozen=True)
class Outcome:
    """What was done about an incident. It is the decision, unless that could not be carried out."""

    action: Action
    restored_step: int | None = None
    reason: str = ""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Fields for the event, such as where its bundle is."""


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
