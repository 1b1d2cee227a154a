"""What all guards have in common."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, is_dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast, dataclass_transform

import pydantic
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from guardtrain.guards.measurement import Measurement
from guardtrain.guards.policy import Scope
from guardtrain.records.event import Event, Kind, Phase

if TYPE_CHECKING:
    from guardtrain.guards.supervisor import Supervisor

T = TypeVar("T")
Purpose = Literal["training", "retry", "experiment"]


@dataclass_transform(eq_default=False, kw_only_default=True, field_specifiers=(pydantic.Field,))
def options(guard: type[T]) -> type[T]:
    """Makes a guard's annotated fields its validated keyword arguments."""
    config = pydantic.ConfigDict(extra="forbid", arbitrary_types_allowed=True)
    return cast(type[T], pydantic.dataclasses.dataclass(guard, eq=False, kw_only=True, config=config))


@dataclass(frozen=True)
class Finding:
    """What a detector saw."""

    message: str
    kind: Kind = "spike"
    scope: Scope = "pass"
    """`pass`: this step's loss or gradients. `state`: weights, optimizer state or buffers, which only
    a rollback cures. `settings`: the optimizer's hyperparameters, which no rollback cures."""
    phase: Phase | None = None
    where: str | None = None
    ranks: list[int] | None = None
    may_be_new_normal: bool = False
    """If it keeps coming and the weights are not to blame, call the detector's `adapt` and go on."""
    details: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class Incident:
    """A finding on its way up the ladder. Guards add what they learn to its event."""

    finding: Finding
    measurement: Measurement
    event: Event
    experiments: dict[str, bool] = field(default_factory=dict)
    """Whether each experiment passed."""
    may_halt: bool = False
    """Whether this could be the run's last incident, which no rate limit should leave unexplained."""


class Guard(Callback):
    """A callback that takes part in the step that all guards share, which the `Supervisor` drives.

    The supervisor calls these methods on all ranks together, whatever the order of the callbacks.
    """

    needs_recovery = False
    supervisor: "Supervisor"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        from guardtrain.guards.supervisor import Supervisor

        if stage == "fit":
            Supervisor.join(trainer, after=self)

    def arguments(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self)} if is_dataclass(self) else {}

    def signals(self, pl_module: LightningModule) -> Mapping[str, Tensor | float]:
        """Scalars to add to the step's measurement, which holds their means over the ranks."""
        return {}

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Surrounds the whole fit, from when the model is on its device."""
        yield

    @contextmanager
    def watching(self, micro_batch: int, purpose: Purpose) -> Iterator[None]:
        """Surrounds one micro-batch's forward and backward pass."""
        yield

    def gather_evidence(self, incident: Incident) -> None:
        """A step has just failed, and nothing has been replayed yet."""

    def after_passes(self, measurement: Measurement, incident: Incident | None) -> None:
        """The step's gradients are final, retried or not. `incident` is None if they are healthy."""

    def investigate(self, incident: Incident) -> None:
        """The last look at an incident before it is acted on."""

    def conclude(self, incident: Incident) -> None:
        """The action is chosen, and the state is still the one that failed."""

    def after_update(self) -> None:
        """The step is over and recorded, whether its update was applied or not."""


class Detector(Guard):
    """Subclass this and write `check`. Findings climb the ladder and become events."""

    needs_recovery = True
    checks_state = False
    """Whether `check` also wants the measurements that have no loss or gradients, as before a save."""

    def check(self, measurement: Measurement) -> Finding | None:
        """Judge a step. It is called for replays too, so it must not change the detector."""
        raise NotImplementedError

    def accept(self, measurement: Measurement) -> None:
        """Learn from a step whose update is about to be applied."""

    def rewind(self) -> None:
        """The weights have been replaced by those of a snapshot or a checkpoint."""

    def adapt(self) -> None:
        """Forget the old level: a finding with `may_be_new_normal` has turned out to be just that."""


class GuardHalt(RuntimeError):
    """Raised by `Trainer.fit` when the guards cannot keep the run healthy."""

    def __init__(self, event: dict[str, Any]) -> None:
        super().__init__(event)
        self.event = event
        """The event as it stands in `events.jsonl`."""

    def __str__(self) -> str:
        return f"Halted at step {self.event['step']}: {self.event['message']}"
