"""The design of a study: which settings were varied, which runs repeat each other, and which can be compared.

An effect can be put down to a setting only if nothing else differs. So runs that differ only in their seed form a
group, and two groups form a pair if they differ in exactly one *swept setting*. That is a config key, or the choice
of a config group with all the keys that follow from it.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from guardtrain.records.journal import Record
from guardtrain.reports.origin import Origin

_MOST_FOR_ALL_PAIRS = 8
"""Along a setting with more values than this, the pairs would run into thousands."""


@dataclass(frozen=True)
class Member:
    """What is known of one run's settings."""

    name: str
    settings: Record
    """By dotted key. A library user's run has none."""
    origin: Origin
    is_valid: bool = True
    """An invalid job's config was never completed, so it says nothing of keys that are filled in later."""


@dataclass(frozen=True)
class Cell:
    """The runs that differ only in their seed."""

    name: str
    values: Record | None
    """Of the swept settings, or None if they were not recorded."""
    runs: list[str]


@dataclass(frozen=True)
class Pair:
    """Two cells that differ in one setting."""

    setting: str | None
    """None where a run's settings were not recorded."""
    baseline: Cell
    other: Cell


class Design:
    """Works out from the runs' configs which settings were swept, and sorts the runs into `cells`."""

    def __init__(self, members: Mapping[str, Member]) -> None:
        known = {label: member for label, member in members.items() if member.settings}
        self.keys = _differing_keys(list(known.values()))
        """The config keys whose values differ, whatever made them."""
        columns = _swept_columns(known, self.keys)
        self.swept = list(columns)
        self.values = {label: {key: column[label] for key, column in columns.items()} for label in known}
        self._spellings = {key: _spellings(column.values()) for key, column in columns.items()}
        self._choices = {group for member in known.values() for group in member.origin.choices}
        self.factors = [key for key in self.swept if key != "seed"]

        cells: dict[str, Cell] = {}
        for label, member in members.items():
            values = {key: self.values[label][key] for key in self.factors} if label in known else None
            name = label if values is None else self.describe(values) or member.name
            identity = label if values is None else "\0" + _identity(values)
            cells.setdefault(identity, Cell(name, values, [])).runs.append(label)
        self.cells = list(cells.values())

    def spell(self, setting: str, value: Any) -> str:
        return self._spellings[setting][_identity(value)]

    def describe(self, values: Record) -> str:
        return " ".join(f"{key}={self.spell(key, value)}" for key, value in values.items())

    def differences(self, first: Record, second: Record) -> list[str]:
        """The swept settings in which two cells differ.

        An argument that only one of two optimizers has is part of the choice between them, and is not listed.
        """
        keys = [key for key in self.factors if _identity(first[key]) != _identity(second[key])]
        chosen = [key for key in keys if key in self._choices or key.endswith("_target_")]

        def is_part_of_a_choice(key: str) -> bool:
            sections = (each.removesuffix("._target_") for each in chosen if each != key)
            return None in (first[key], second[key]) and _under(key, sections) is not None

        return [key for key in keys if not is_part_of_a_choice(key)]

    def pairs(self) -> list[Pair]:
        """The pairs of cells that differ in one setting. The baseline has the lower number, or else came first."""
        along: dict[str, list[Pair]] = {key: [] for key in self.factors}
        unrecorded = []
        for first, second in itertools.combinations(self.cells, 2):
            if first.values is None or second.values is None:
                unrecorded += [Pair(None, first, second)] * (first is self.cells[0])
            elif len(keys := self.differences(first.values, second.values)) == 1:
                old, new = first.values[keys[0]], second.values[keys[0]]
                is_falling = is_number(old) and is_number(new) and old > new
                along[keys[0]].append(Pair(keys[0], *((second, first) if is_falling else (first, second))))
        return [*(pair for key, pairs in along.items() for pair in _thinned(key, pairs)), *unrecorded]


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _thinned(setting: str, pairs: list[Pair]) -> list[Pair]:
    """Along many values, each is compared only with the next lower number, or else with the first value."""
    partners: dict[int, int] = defaultdict(int)
    below: dict[int, list[Pair]] = defaultdict(list)
    for pair in pairs:
        partners[id(pair.baseline)] += 1
        partners[id(pair.other)] += 1
        below[id(pair.other)].append(pair)

    def nearness(pair: Pair) -> float:
        value = (pair.baseline.values or {})[setting]
        return value if is_number(value) else -float("inf")

    return [
        pair
        for cell, found in below.items()
        for pair in (found if partners[cell] < _MOST_FOR_ALL_PAIRS else [max(found, key=nearness)])
    ]


def _differing_keys(members: list[Member]) -> list[str]:
    derived = {key for member in members for key in member.origin.derived}

    def values(key: str) -> Iterable[Any]:
        for member in members:
            if member.is_valid or (key in member.settings and key not in derived):
                yield member.settings.get(key)

    keys = dict.fromkeys(key for member in members for key in member.settings)
    return [key for key in keys if _varies(values(key))]


def _swept_columns(members: Mapping[str, Member], keys: list[str]) -> dict[str, Record]:
    """Each swept setting's value in each run."""
    origins = [member.origin for member in members.values()]
    groups = dict.fromkeys(group for origin in origins for group in origin.choices)
    overridden = {key for origin in origins for key in origin.overridden}
    spelled_out = {key for origin in origins for key in origin.overridden if key not in origin.derived}
    derived = {key for origin in origins for key in origin.derived} - spelled_out | {"name"}
    valid = [label for label, member in members.items() if member.is_valid]

    def column(key: str) -> Record:
        return {label: member.settings.get(key) for label, member in members.items()}

    def follows(key: str, causes: Iterable[Record]) -> bool:
        """Whether runs that agree in the causes always agree in this key."""
        seen, causes = defaultdict(list), list(causes)
        for label in valid:
            seen[_identity([cause[label] for cause in causes])].append(members[label].settings.get(key))
        return bool(causes) and not any(map(_varies, seen.values()))

    def reaches(group: str, key: str) -> bool:
        """A group without a section of its own, such as `recipe`, can set any key."""
        every = (each for member in members.values() for each in member.settings)
        return key.startswith(f"{group}.") or not any(each.startswith(f"{group}.") for each in every)

    # A group that only a recipe chose is part of that recipe.
    options = {
        group: {label: member.origin.choices.get(group) for label, member in members.items()}
        for group in groups
        if group in overridden or group == "recipe"
    }
    columns: dict[str, Record] = {
        group: option for group, option in options.items() if _varies(option.values())
    }
    choices = dict(columns)
    for key in keys:
        if _under(key, derived):
            continue
        named = _under(key, overridden - groups.keys())
        if named is not None and named != key and named not in columns:  # a dictionary, given as a whole
            parts = [each for each in keys if _under(each, overridden - groups.keys()) == named]
            columns[named] = {
                label: {k[len(named) + 1 :]: v for k in parts if (v := member.settings.get(k)) is not None}
                or None
                for label, member in members.items()
            }
        elif named == key:
            columns.setdefault(key, column(key))
        elif named is None and not follows(key, (choices[g] for g in choices if reaches(g, key))):
            columns[key] = column(key)
    for key in sorted((key for key in keys if _under(key, derived)), key="name".__eq__):
        if not follows(key, columns.values()):
            columns[key] = column(key)
    return columns


def _under(key: str, sections: Iterable[str]) -> str | None:
    """The longest of them that is this key, or holds it."""
    return max((each for each in sections if f"{key}.".startswith(f"{each}.")), key=len, default=None)


def _varies(values: Iterable[Any]) -> bool:
    return len(set(map(_identity, values))) > 1


def _identity(value: Any) -> str:
    """A key for comparing values, under which 1 equals 1.0 and differs from true."""
    return _written(value, 17)


def _written(value: Any, digits: int) -> str:
    """A value as it would be written in an override."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(value[key], digits)}" for key in sorted(value, key=str)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_written(item, digits) for item in value) + "]"
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e15 else f"{value:.{digits}g}"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def _spellings(values: Iterable[Any]) -> dict[str, str]:
    """How to print each value: with as few digits as keep them apart, and at least four."""
    distinct = {_identity(value): value for value in values}
    attempts = ({key: _written(value, digits) for key, value in distinct.items()} for digits in range(4, 18))
    return next(spelled for spelled in attempts if len(set(spelled.values())) == len(distinct))
