"""The base class of remedies. To add one, subclass `Remedy` and list it in `catalogue.py`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import ClassVar, Self

from torch import Tensor

from guardtrain.core.findings import Experiment, Incident
from guardtrain.core.guard import Run
from guardtrain.core.measurement import Measurement


@dataclass(frozen=True)
class Case:
    """The evidence from which a remedy is chosen: an incident and what came before it. All ranks have the same."""

    incident: Incident
    halts: bool = True
    """Whether the run ends here unless a remedy is found."""
    is_repeat: bool = False
    """Whether the same module or weight has also failed within the last `probation` steps."""
    is_unstable: bool = False
    """Whether the run's own updates have led to the incident."""
    in_force: tuple["Remedy", ...] = ()


def is_widespread(incident: Incident) -> bool:
    """Whether bad state is in many weights, as after an update that was too large, and not in a few."""
    return incident.finding.details.get("tensors", 1) > max(len(incident.measurement.weight_norms) // 4, 1)


@dataclass
class Remedy(ABC):
    """One reversible change to a run.

    There are two families. A remedy for a module changes how a pass is computed, so it can be tested at once,
    on the step that failed. A remedy for updates changes what the optimizer does. Only the steps that follow
    can test it, so the run is rolled back and goes on with it.
    """

    target: str = ""
    """What it applies to: a glob over modules or weights, or a factor. Empty means the whole model."""
    found_at: int | None = field(default=None, compare=False)
    """The step at which it was put in force. None if the user asked for it, or while it is tried."""

    name: ClassVar[str]
    experiment: ClassVar[Experiment | None] = None
    """For a remedy for a module, the experiment that says whether the step passes with it.
    None for a remedy for updates."""

    @property
    def spec(self) -> str:
        """How `start_with`, the summary and checkpoints name it, as in `fp32:layers.*.norm`."""
        return f"{self.name}:{self.target}".rstrip(":")

    @property
    @abstractmethod
    def change(self) -> str:
        """What it changes, as a clause for messages: "head runs uncompiled"."""

    @classmethod
    @abstractmethod
    def candidates(cls, case: Case, run: Run) -> Iterator[Self]:
        """The remedies of this class that fit the evidence, the mildest first. All ranks call this together."""

    @abstractmethod
    def apply(self, run: Run, undo: ExitStack) -> None:
        """Make the change, and register with `undo` how to take it back. Raises `InputError` for a bad target."""

    @abstractmethod
    def should_have_prevented(self, case: Case) -> bool:
        """Whether the incident is of the kind that this remedy is for, which means that it has not worked."""

    def keep_after_run(self, run: Run) -> None:  # noqa: B027
        """The run is over and `apply` has been undone. Apply again whatever evaluating the model needs."""

    def replaces(self, other: "Remedy") -> bool:
        """Whether `other` has to go when this one is applied, as one learning-rate factor replaces another."""
        return False

    def before_pass(self) -> None:  # noqa: B027
        """A training pass is about to begin."""

    def after_update(self) -> None:  # noqa: B027
        """The optimizer has taken its step, and the guards have not yet looked at what it left."""

    def rolled_back(self) -> None:  # noqa: B027
        """The weights and the optimizer's state have been rolled back."""

    def signals(self) -> Mapping[str, Tensor | float]:
        """Numbers for each step's measurement. They are logged under their names."""
        return {}

    def failure(self, measurement: Measurement) -> str | None:
        """Called after each good step. Returns a sentence if the remedy has turned out to be of no use."""
        return None
