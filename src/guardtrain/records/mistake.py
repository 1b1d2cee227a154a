"""What a guard that only warns has found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from guardtrain.records.event import Event, Kind, Phase


@dataclass(frozen=True)
class Mistake:
    topic: str
    """Each is logged once in a run."""
    phase: Phase
    where: str | None
    message: str
    """A sentence on what is wrong, and then how to fix it."""
    details: Mapping[str, Any] = field(default_factory=dict)
    kind: Kind = "setup"

    def event(self, step: int, ranks: list[int] | None = None) -> Event:
        return Event(
            step=step,
            kind=self.kind,
            phase=self.phase,
            where=self.where,
            ranks=ranks,
            message=self.message,
            details={"topic": self.topic, **self.details},
        )


def some(names: Sequence[str]) -> str:
    others = len(names) - 1
    return names[0] + (f" and {others} other weight{'s' * (others > 1)}" if others else "")
