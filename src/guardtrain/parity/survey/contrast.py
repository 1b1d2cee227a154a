"""Sets two surveyed blocks side by side, and words each difference with both values and its fix."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from guardtrain.parity.survey import Survey
from guardtrain.parity.survey.config import BlockConfig

NO_ARGUMENT = "TE's layer has no argument for that"


@dataclass(frozen=True)
class Difference:
    """One way in which two modules differ, in words, and with the arguments that would end it."""

    setting: str
    text: str
    fix: dict[str, Any] = field(default_factory=dict)
    """Arguments of `TransformerLayer` or of its `RotaryPositionEmbedding`."""


@dataclass(frozen=True)
class Side:
    survey: Survey
    place: str
    """How a sentence says where something is, as in "in the reference"."""
    is_te_layer: bool

    @property
    def config(self) -> BlockConfig:
        return self.survey.config

    def size(self, slot: str) -> int:
        return self.survey.layout.size(slot)


def te_and_goal(first: Side, second: Side) -> tuple[Side, Side]:
    """The side whose arguments are to change, and the one that it is to match."""
    return (second, first) if second.is_te_layer and not first.is_te_layer else (first, second)


class Contrast:
    """Collects the differences of two blocks."""

    def __init__(self, first: Side, second: Side) -> None:
        self.sides = first, second
        self.te, self.goal = te_and_goal(first, second)
        self.found: list[Difference] = []
        self.explained: set[str] = set()
        """The slots that only one side has, for a reason that has been given."""

    def compare(
        self,
        setting: str,
        subject: str,
        value: Callable[[Side], object],
        fix: dict[str, Any] | None = None,
        advice: str = "",
        slots: tuple[str, ...] = (),
    ) -> bool:
        """If the sides have different `value`s, add a difference that gives both and the `fix` or `advice`,
        and return True.

        `slots` are parts of the names of slots that this setting adds or removes. Their weights are listed
        with it.
        """
        first, second = map(value, self.sides)
        if first == second:
            return False
        sentences = [f"{subject} {first} {self.sides[0].place} and {second} {self.sides[1].place}"]
        if slots and (odd := self.odd_slots(slots)):
            self.explained |= odd
            if names := self._without_partner(odd):
                sentences.append(f"So {', '.join(names)} {'have' if names[1:] else 'has'} no partner")
        fix = fix if self.te.is_te_layer else None
        if self.te.is_te_layer:
            sentences.append(advice or (f"Set {spell(fix)}" if fix else NO_ARGUMENT))
        self.found.append(Difference(setting, ". ".join(sentences), fix or {}))
        return True

    def odd_slots(self, parts: tuple[str, ...] = ("",)) -> set[str]:
        """The slots that only one side has, among those with one of `parts` in their name."""
        first, second = (side.survey.layout.slots.keys() for side in self.sides)
        return {slot for slot in first ^ second if any(part in slot for part in parts)}

    def _without_partner(self, slots: set[str]) -> list[str]:
        """The parameters that hold nothing but `slots`."""
        layouts = [side.survey.layout for side in self.sides]
        return [
            n
            for each in layouts
            for n in each.names(*sorted(slots))
            if n not in each.names(*each.slots.keys() - slots)
        ]

    def argument(self, name: str, subject: str, value: Callable[[Side], object], **more: Any) -> bool:
        """`compare`, for a setting whose measured value is exactly what TE's argument `name` takes."""
        return self.compare(name, subject, value, {name: value(self.goal)}, **more)


def spell(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())
