"""What a remedy is. To add one, subclass `Remedy` and list it in `catalogue.py`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import ClassVar, Self

from torch import Tensor

from guardtrain.engine.findings import Incident
from guardtrain.engine.measurement import Measurement
from guardtrain.engine.watcher import Context


@dataclass(frozen=True)
class Case:
    """An incident, with what came before it. It is the same on all ranks."""

    incident: Incident
    halts: bool = True
    is_repeat: bool = False
    """Whether the same place has failed not long ago."""
    is_unstable: bool = False
    """Whether the run's own updates have led to the incident."""
    in_force: tuple["Remedy", ...] = ()


def is_widespread(incident: Incident) -> bool:
    """Whether bad state is in many weights, as after an update that was too large, and not in a few."""
    return incident.finding.details.get("tensors", 1) > max(len(incident.measurement.weight_norms) // 4, 1)


@dataclass
class Remedy(ABC):
    target: str = ""
    """What it applies to. With its name, it is the `spec` by which summaries and checkpoints know it."""
    found_at: int | None = field(default=None, compare=False)
    """The step at which it was put in force. None if the user asked for it, or while it is tried."""

    name: ClassVar[str]
    proof: ClassVar[str | None] = None
    """The experiment that a failed step passes if this is its cure. A remedy with one is tried on that step.
    One without changes the updates, so the state goes back, and only the steps that follow can try it."""

    @property
    def spec(self) -> str:
        return f"{self.name}:{self.target}".rstrip(":")

    @property
    @abstractmethod
    def change(self) -> str:
        """A clause that says what is different while it is in force."""

    @classmethod
    @abstractmethod
    def candidates(cls, case: Case, run: Context) -> Iterator[Self]:
        """Those that fit the evidence, the mildest first. All ranks call this together."""

    @abstractmethod
    def apply(self, run: Context, undo: ExitStack) -> None:
        """Make the change, and leave in `undo` what takes it back. Raise `InputError` if there is no such target."""

    @abstractmethod
    def should_have_prevented(self, case: Case) -> bool: ...

    def leave_on(self, run: Context) -> None:  # noqa: B027
        """The run is over. Make that part of the change for good which evaluating the model needs too."""

    def replaces(self, other: "Remedy") -> bool:
        return False

    def watching(self) -> AbstractContextManager[object]:
        """Surrounds each training pass."""
        return nullcontext()

    def rolled_back(self) -> None:  # noqa: B027
        """The state has gone back."""

    def signals(self) -> Mapping[str, Tensor | float]:
        """Numbers for each step's measurement. They are logged under their names."""
        return {}

    def failure(self, measurement: Measurement) -> str | None:
        """Called after each good step. Returns a sentence if the remedy has turned out to be of no use."""
        return None
