"""Reads names and numbers out of whatever a training job prints.

A line is cut at its numbers, and each number is named by the words in front of it. Lines that differ only in their
numbers have the same layout, so the naming is done once for all of them.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise

from guardtrain.reports.log_columns import PROGRESS, TRAINING_WORDS, VALIDATION_WORDS, role, words

_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+(?!\d)(?:\.\d+)?")
NUMBER = re.compile(
    rf"((?=[-+.\dnNiI])(?<![\w.@])[-+]?(?:(?:{_THOUSANDS.pattern}|\d+,\d+(?![\d.]|,\d)|\d*\.\d+|\d+)(?:[eE][-+]?\d+)?"
    r"|(?i:nan|inf(?:inity)?)\b))",
    re.ASCII,
)
_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_NAME = re.compile(r"((?:[A-Za-z_][\w/.()-]* ){0,2}[A-Za-z_][\w/.()-]*?)[\"']?[\s:=\[(\"'#]*$")
_VALIDATION = re.compile(rf"(?i)(?<![\w/.@-])(?:{'|'.join(VALIDATION_WORDS)})(?![\w/.@-])")
_RANK = re.compile(r"(?i)\[(?:rank|default|gpu)(\d+)]")
_LONGEST = 2**14
"""Of a line, only so many characters are looked at."""

Cells = list[tuple[str, str]]


class Console:
    def __init__(self, is_wanted: Callable[[str], bool]) -> None:
        self._is_wanted = is_wanted
        self._layout = lru_cache(2**12)(self._name_numbers)
        self._headings: list[str] = []
        """Of a table in the output, as YOLO prints one."""

    def read(self, line: str) -> Cells:
        """The numbers that are wanted, each with its name."""
        line = line.rpartition("\b")[2][:_LONGEST]  # Keras goes back over its bar with backspaces
        if "\x1b" in line:
            line = _ESCAPE.sub("", line)
        parts = NUMBER.split(line)
        if len(parts) == 1:
            headings = _aligned(line)
            if (
                len(headings) > 1
                and {"step", "epoch"} & set(roles := list(map(role, headings)))
                and "loss" in roles
            ):
                self._headings = headings
            return []
        rank, layout = self._layout(tuple(parts[::2]))
        cells = [(name, _plain(parts[index])) for index, name in layout]
        if (
            self._headings
            and not parts[0].strip(" \t|")
            and len(row := _aligned(line)) >= len(self._headings)
        ):
            numbers = {
                name: re.sub(r"/\d+$", "", cell)
                for name, cell in zip(self._headings, row, strict=False)
                if role(name)
            }
            if all(map(NUMBER.fullmatch, numbers.values())):
                cells += [(name, _plain(number)) for name, number in numbers.items()]
        return rank + cells if cells else []

    def _name_numbers(self, texts: tuple[str, ...]) -> tuple[Cells, list[tuple[int, str]]]:
        """From the texts around a line's numbers: its rank, and the name of each number with its place in the line."""
        places: dict[str, int] = {}
        is_validation = False
        for index, (before, after) in enumerate(pairwise(texts)):
            unitless = re.sub(r"^[\w%/]+", "", before) if index else before
            found = _NAME.search(re.sub(r"->|tensor\(|np\.float\d+\(", "", unitless[-100:]))
            name = found[1] if found else ""
            last = name.rpartition(" ")[2]
            if role(last) in ("step", "epoch", "rank") and (
                role(name) or not words(name) & {"best", "max", "per"}
            ):
                name = last  # as in "validation loss at iteration 500"
            if role(name) != "validation":  # whose word speaks for itself alone
                is_validation = is_validation or bool(_VALIDATION.search(before))
            if role(name) == "loss" and is_validation and not words(name) & TRAINING_WORDS:
                name = f"val {name}"
            if after.strip() == "/" and not role(name):
                places[PROGRESS] = 2 * index + 1  # the last one, since a date may come first
            elif self._is_wanted(name):
                places.setdefault(name, 2 * index + 1)
        if not texts[0].strip() and texts[1].startswith(": ") and "step" in map(role, places):
            places.setdefault("rank", 1)  # the label of `srun -l`
        rank = [("rank", number) for number in _RANK.findall("".join(texts))[:1]]
        return rank, [(place, name) for name, place in places.items()]


def _plain(number: str) -> str:
    return (
        number.replace(",", "" if _THOUSANDS.fullmatch(number.lstrip("-+")) else ".")
        if "," in number
        else number
    )


def _aligned(line: str) -> list[str]:
    """The cells of a line that is laid out with spaces or bars. A heading may have single spaces in it."""
    line = line.strip(" \t\n|#")
    cells = re.split(r"\s*[|\t]\s*|\s{2,}", line)
    return cells if len(cells) > 1 else line.split()
