"""Finds a training log on disk and reads its numbers into columns, whichever tool wrote it.

Nothing here knows what a column means. The caller says which names are worth keeping, so that a log with
hundreds of columns takes little more memory than one with three.
"""

import csv
import json
import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from guardtrain import limits
from guardtrain.errors import InputError
from guardtrain.records.folder import RunFolder
from guardtrain.records.journal import check_version
from guardtrain.text import open_bytes, open_text

_FORMATS = "scan reads CSV with a header, JSON Lines, trainer_state.json and run folders."
_EMPTY = {"", "none", "null", "na", "n/a", "#n/a", "<na>", "-"}
_SPLIT_COLUMNS = {"split", "phase", "mode", "stage"}
_MOST_LISTED = 60
_MOST_BYTES, _MOST_LINES, _MOST_COLUMNS, _MOST_DELIMITERS = 2**32, 10_000_000, 100_000, 1_000_000
VALIDATION_WORDS = {"val", "valid", "validation", "eval", "evaluation", "dev", "test"}


def listed(names: Iterable[object]) -> str:
    """Quoted, since a name may hold commas and spaces."""
    quoted = [f'"{str(name)[:120]}"' for name in names]
    rest = len(quoted) - _MOST_LISTED
    return (", ".join(quoted[:_MOST_LISTED]) or "none") + (f" and {rest:,} more" if rest > 0 else "")


@dataclass
class Column:
    """The cells that hold a number, which may be NaN or infinite, and the rows that they are in."""

    rows: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))
    first_text: str | None = None
    """Where the first cell is that is neither empty nor a number. That is an error only if the column is used."""


class Table:
    def __init__(self, path: Path, is_wanted: Callable[[str], bool]) -> None:
        self.path, self._is_wanted = path, is_wanted
        self.columns: dict[str, Column | None] = {}
        """Every column, in the log's order. One that is not wanted has only its name."""
        self.validation_rows = array("q")
        """Rows that say so in a cell, such as `"split": "val"`, and not in their columns' names."""
        self.length = 0
        self.is_cut = False
        """Whether an incomplete last line was left out."""

    def column(self, name: str) -> Column | None:
        if name not in self.columns:
            if len(self.columns) == _MOST_COLUMNS:
                raise limits.beyond(self.path, f"{_MOST_COLUMNS:,} columns")
            self.columns[name] = Column() if self._is_wanted(name) else None
        return self.columns[name]

    def add_row(self, cells: Iterable[tuple[str, Any]], unit: str, number: int) -> None:
        row, columns = self.length, self.columns
        for name, cell in cells:
            column = columns[name] if name in columns else self.column(name)
            if name in _SPLIT_COLUMNS and str(cell).strip().lower() in VALIDATION_WORDS:
                self.validation_rows.append(row)
            if column is None or cell is None or cell == "":
                continue
            try:
                column.values.append(float(cell))
                column.rows.append(row)
            except (TypeError, ValueError, OverflowError):
                if column.first_text is None and str(cell).strip().lower() not in _EMPTY:
                    column.first_text = f'{unit} {number}, has "{str(cell)[:40]}"'
        self.length += 1


def find_log(path: Path) -> Path:
    """The file itself, or the one log in a folder."""
    if not path.is_dir():
        return path
    if (ours := RunFolder(path).metrics.path).is_file():
        return ours
    # Each of Hugging Face's checkpoints holds the history so far, so the latest has it all.
    checkpoints = sorted(
        path.glob("checkpoint-[0-9]*/trainer_state.json"), key=lambda file: (len(str(file)), file)
    )
    known = ("trainer_state.json", "metrics.csv", "metrics.jsonl")
    found = (
        [path / name for name in known if (path / name).is_file()]
        or checkpoints[-1:]
        or sorted(file for name in known for file in path.rglob(name))
        or sorted(file for suffix in ("csv", "tsv", "jsonl") for file in path.glob(f"[!.]*.{suffix}"))
    )
    if not found:
        raise InputError(f"{path} holds no log. Name the file. {_FORMATS}")
    if len(found) > 1:
        raise InputError(f"{path} holds several logs. Name one of them: {listed(found)}.")
    return found[0]


def read_table(path: Path, is_wanted: Callable[[str], bool]) -> Table:
    """The content decides the format, since JSON Lines is often saved as `.json`, `.log` or `.txt`."""
    table = Table(path, is_wanted)
    if path.is_file():  # a pipe can be read only once
        with open_bytes(path) as raw:
            _refuse_if_too_long(path, iter(partial(raw.read, 2**20), b""))
    with open_text(path, fix=f"Save it as UTF-8. {_FORMATS}") as file:
        lines = limits.lines_of(file, path)
        blank = 0
        for first in lines:
            if first.strip():
                break
            blank += 1
        else:
            raise InputError(f"{path} is empty. {_FORMATS}")
        lines = chain(repeat("\n", blank), [first], lines)
        if first.lstrip().startswith("{") and first.rstrip().endswith("}"):
            _read_json_lines(table, lines)
        elif first.lstrip().startswith(("{", "[")) or path.suffix in (".json", ".jsonl"):
            _read_json(table, "\n" * blank + first + file.read(limits.JSON_BYTES))
        else:
            _read_csv(table, lines, max(",\t;", key=first.count))
    if not table.length:
        raise InputError(f"{path} has no rows to judge. Columns: {listed(table.columns)}. {_FORMATS}")
    return table


def _refuse_if_too_long(path: Path, chunks: Iterable[bytes]) -> None:
    """Counting takes seconds where parsing would take hours, and a small file can unpack to any size."""
    size = lines = 0
    for chunk in chunks:
        size, lines = size + len(chunk), lines + (chunk.count(b"\n") or chunk.count(b"\r"))
        if size > _MOST_BYTES or lines > _MOST_LINES:
            raise limits.beyond(path, f"{_MOST_LINES:,} lines or {_MOST_BYTES:,} bytes in a log")


def _read_json(table: Table, text: str) -> None:
    if len(text) > limits.JSON_BYTES:
        raise limits.beyond(table.path, f"{limits.JSON_BYTES:,} characters in a JSON document")
    try:
        document = limits.load_json(text, table.path)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{table.path} is not JSON ({error}). Fix it, or copy it again. {_FORMATS}"
        ) from None
    _add_document(table, document, 1)


def _read_json_lines(table: Table, lines: Iterator[str]) -> None:
    for number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        try:
            document = limits.load_json(line.lstrip("\ufeff"), table.path)  # joined files keep their marks
        except json.JSONDecodeError:
            if any(map(str.strip, lines)):
                raise InputError(f"{table.path}, line {number}, is not JSON. Fix or delete it.") from None
            table.is_cut = True
            return
        _add_document(table, document, number)


def _add_document(table: Table, document: Any, line: int) -> None:
    """One row, a list of rows, or the state of Hugging Face's Trainer, which holds such a list."""
    if isinstance(document, dict):
        document = document.get("log_history", document)
    if isinstance(document, list):
        for number, record in enumerate(document, 1):
            _add_record(table, record, "entry", number)
    else:
        _add_record(table, document, "line", line)


def _add_record(table: Table, record: Any, unit: str, number: int) -> None:
    if not isinstance(record, dict):
        raise InputError(
            f'{table.path}, {unit} {number}, is not an object. Write each row as {{"step": 1, "loss": 2.5}}.'
        )
    if isinstance(record.get("format_version"), int):  # ours, in which null is a value that was not finite
        if not table.length:
            check_version(record, table.path)
        if None in record.values():
            record = {key: math.nan if value is None else value for key, value in record.items()}
    is_nested = dict in map(type, record.values())
    table.add_row(_flattened(record) if is_nested else record.items(), unit, number)


def _flattened(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _read_csv(table: Table, lines: Iterator[str], delimiter: str) -> None:
    line, characters, delimiters = "", 0, 0

    def remembered() -> Iterator[str]:
        """Quotes can make one row of any number of lines."""
        nonlocal line, characters, delimiters
        for line in lines:
            characters, delimiters = characters + len(line), delimiters + line.count(delimiter)
            if characters > limits.LINE_CHARACTERS or delimiters > _MOST_DELIMITERS:
                limit = f"{limits.LINE_CHARACTERS:,} characters or {_MOST_DELIMITERS:,} delimiters in a row"
                raise limits.beyond(table.path, limit)
            yield line

    csv.field_size_limit(limits.LINE_CHARACTERS)  # W&B's history has whole histograms in its cells
    reader = csv.reader(remembered(), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = next(filter(any, reader), [])
        names = [name.strip() for name in header]
        kept = [(name, i) for i, name in enumerate(names) if table.column(name) or name in _SPLIT_COLUMNS]
        if twice := [name for name, count in Counter(name for name, _ in kept).items() if count > 1]:
            raise InputError(f"{table.path} has several columns named {listed(twice)}. Rename all but one.")
        for cells in reader:
            characters = delimiters = 0
            if not any(cells) or cells == header:  # a restart may write the header again
                continue
            if any(cells[len(names) :]):
                raise InputError(
                    f"{table.path}, line {reader.line_num}, has more cells than there are columns "
                    f"({listed(names)}). Fix or delete it, or put the header on the first line. {_FORMATS}"
                )
            if not line.endswith("\n") and (len(cells) < len(names) or _is_half_a_number(cells[-1])):
                table.is_cut = True
                return
            cells += [""] * (len(names) - len(cells))
            table.add_row([(name, cells[i]) for name, i in kept], "line", reader.line_num)
    except csv.Error as error:
        # A quote that an earlier line left open has swallowed rows, which is worse than a cut.
        if line.endswith("\n") or line.count('"') % 2 == 0:
            raise InputError(
                f"{table.path}, line {reader.line_num}, is not CSV ({error}). Check the quotes up to there."
            ) from None
        table.is_cut = True


def _is_half_a_number(cell: str) -> bool:
    return cell[:1] in tuple("-0123456789") and cell[-1] in "eE+-."
