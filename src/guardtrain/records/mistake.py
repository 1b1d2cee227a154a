"""What a check of the set-up finds, in a run or in an audit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from guardtrain.records.event import Phase


@dataclass(frozen=True)
class Mistake:
    topic: str
    """Each is logged once in a run."""
    phase: Phase
    where: str | None
    message: str
    """What is wrong, and how to fix it."""
    details: Mapping[str, Any] = field(default_factory=dict)


def some(names: Sequence[str]) -> str:
    others = len(names) - 1
    return names[0] + (f" and {others} other weight{'s' * (others > 1)}" if others else "")
