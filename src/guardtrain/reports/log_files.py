"""Finds a training log on disk and reads it into a table, whichever tool wrote it."""

import heapq
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from guardtrain import limits, tables
from guardtrain.errors import InputError
from guardtrain.records.console import printable
from guardtrain.records.folder import RunFolder
from guardtrain.records.journal import check_version
from guardtrain.reports.log_columns import TRAINING_WORDS, VALIDATION_WORDS, Picks, role, words
from guardtrain.reports.log_console import Console
from guardtrain.reports.log_table import SPLIT_COLUMNS, Column, Table
from guardtrain.reports.wording import listed
from guardtrain.text import binary_kind, open_bytes, read_lines

_FORMATS = "scan reads console output, CSV, JSON, TensorBoard's event files and run folders."
_TENSORBOARD_COLUMNS = ("Wall time", "Step", "Value")
_IN_FOLDER = ("trainer_state.json", "trainer_log.jsonl", "metrics.csv", "metrics.jsonl")
_EVENT_FILES = "*.tfevents*"
_MOST_BYTES, _MOST_LINES = 2**32, 10_000_000


def read_table(path: Path, picks: Picks) -> Table:
    """Read the log at `path`, which is a file or a folder. But for TensorBoard's, the content decides the format."""
    table = Table(path := _find_log(path), picks)
    if path.is_dir() or path.match(_EVENT_FILES):
        _read_events(table)
        return table
    if path.is_file():  # a pipe can be read only once
        _refuse_if_too_long(path)
    # Numbers are ASCII in whatever encoding a job prints. A log that was emptied while open begins with NULs.
    text = (line.replace("\0", "").lstrip("\ufeff") for line in read_lines(path, "utf-8", errors="replace"))
    head = tables.take_head(text)
    lines, start = chain(head, text), "".join(head).lstrip()
    if re.match(r'\[\s*[\[{]|\{(?:"[^}\n]*|\s*)$', start, re.MULTILINE):  # more than one line's worth of JSON
        _read_document(table, lines)
    elif header := _find_header(table, head):
        _read_csv(table, lines, header)
    else:
        _read_lines(table, lines)
    has_loss = any(
        column and (column.role in ("loss", "validation") or name in (picks.loss, picks.val_loss))
        for name, column in table.columns.items()
    )
    if table.is_console and not has_loss:
        raise InputError(f"{path} {_seems(path, start, picks)}. {_FORMATS}")
    if not table.length:
        raise InputError(f"{path} has no rows to judge. Columns: {listed(table.columns)}. {_FORMATS}")
    return table


def _seems(path: Path, start: str, picks: Picks) -> str:
    if not start:
        return "is empty"
    if len(re.findall(r"[\ufffd\x01-\x07\x0e-\x1a]", start[:1000])) > len(start[:1000]) / 20:
        return f"seems to be {binary_kind(path)}"
    wanted = f'"{picks.loss}"' if picks.loss else "like a loss"
    return (
        f'is text that begins with "{printable(start.splitlines()[0][:80])}", and no number in it is named {wanted}. '
        "Give the name that the loss has there with --loss NAME"
    )


def _find_log(path: Path) -> Path:
    """The file itself, or the one log in a folder. TensorBoard's log is the whole folder."""
    if not path.is_dir():
        return path
    if (ours := RunFolder(path).metrics.path).is_file():
        return ours
    # Each of Hugging Face's checkpoints holds the history so far, so the latest has it all.
    checkpoints = sorted(
        path.glob("checkpoint-[0-9]*/trainer_state.json"), key=lambda file: (len(str(file)), file)
    )
    found = (
        [path / name for name in _IN_FOLDER if (path / name).is_file()][:1]
        or checkpoints[-1:]
        or sorted(file for name in _IN_FOLDER for file in path.rglob(name))
        or [path] * any(path.rglob(_EVENT_FILES))
        or sorted(file for suffix in ("csv", "tsv", "jsonl") for file in path.glob(f"[!.]*.{suffix}"))
        or sorted(file for suffix in ("log", "out", "txt") for file in path.glob(f"[!.]*.{suffix}"))
    )
    if not found:
        raise InputError(f"{path} holds no log. Name the file. {_FORMATS}")
    if len(found) > 1:
        raise InputError(f"{path} holds several logs. Name one of them: {listed(found)}.")
    return found[0]


def _refuse_if_too_long(path: Path) -> None:
    """Counting takes seconds where parsing would take hours, and a small file can unpack to any size."""
    size = lines = 0
    with open_bytes(path) as raw:
        for chunk in iter(partial(raw.read, 2**20), b""):
            size, lines = size + len(chunk), lines + max(chunk.count(b"\n"), chunk.count(b"\r"))
            if size > _MOST_BYTES or lines > _MOST_LINES:
                raise limits.beyond(path, f"{_MOST_LINES:,} lines or {_MOST_BYTES:,} bytes in a log")


def _read_lines(table: Table, lines: Iterable[str]) -> None:
    """Console output or JSON Lines. Many a job prints both."""
    console, damaged = Console(table.is_wanted), []
    for number, line in enumerate(lines, 1):
        if line.lstrip().startswith(('{"', '{ "')):
            try:
                _add_document(table, limits.load_json(line, table.path), number)
                continue
            except json.JSONDecodeError:
                if "}" not in line:  # or else something was printed after it
                    damaged.append(number)
                    continue
        if cells := console.read(line):
            table.add_row(cells, "line", number)
            table.is_console = True
    table.is_console = table.is_console or not table.length
    if damaged:
        table.notes.append(
            f"Line {damaged[0]} is incomplete, and was left out{', as were others' * (len(damaged) > 1)}."
        )


def _read_document(table: Table, lines: Iterator[str]) -> None:
    kept, size = [], 0
    for line in lines:
        kept.append(line)
        if (size := size + len(line)) > limits.JSON_BYTES:
            raise limits.beyond(table.path, f"{limits.JSON_BYTES:,} characters in a JSON document")
    try:
        _add_document(table, limits.load_json("".join(kept), table.path), 1)
    except json.JSONDecodeError as error:
        if ".json" in table.path.suffixes:
            raise InputError(f"{table.path} is not JSON ({error}). Fix it, or copy it again.") from None
        _read_lines(table, kept)  # a job that begins by printing its settings


def _add_document(table: Table, document: Any, line: int) -> None:
    """One row, or many: a list, the state of Hugging Face's Trainer, or Keras's history with a list for each name."""
    if isinstance(document, dict):
        document = document.get("log_history", document)
    if isinstance(document, dict) and document and all(isinstance(each, list) for each in document.values()):
        document = [dict(zip(document, row, strict=True)) for row in zip_longest(*document.values())]
    if not isinstance(document, list):
        return _add_record(table, document, "line", line)
    for number, record in enumerate(document, 1):
        is_download = isinstance(record, list) and len(record) == len(_TENSORBOARD_COLUMNS)
        _add_record(
            table,
            dict(zip(_TENSORBOARD_COLUMNS, record, strict=True)) if is_download else record,
            "entry",
            number,
        )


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


def _find_header(table: Table, head: list[str]) -> tables.Header | None:
    """The last line that has known names, above the first row that has a bare number under one of them."""
    candidates = {each.index: each for each in tables.headers(head) if any(map(table.is_wanted, each.names))}
    header: tables.Header | None = None
    printed = Console(table.is_wanted).read
    for index, line in enumerate(head):
        cells = header.split(line) if header and line[0] != "#" else []
        for name, cell in zip(header.names if header else (), cells, strict=False):
            with suppress(ValueError):
                Column(role(name)).parse(cell.strip())
                # A name such as "step 5 loss 2.5" is a line of console output.
                if header and table.is_wanted(name) and not (" " in name and printed(name)):
                    return None if any(cells[len(header.names) :]) and len(header.names) == 1 else header
        if index in candidates and not (header and line[0] == "#"):
            header = candidates[index]
        elif header and any(cells) and len(cells) != len(header.names):
            header = None
    return None


def _read_csv(table: Table, lines: Iterator[str], header: tables.Header) -> None:
    names = header.names
    kept = [(name, i) for i, name in enumerate(names) if table.column(name) or name in SPLIT_COLUMNS]
    if twice := [name for name, count in Counter(name for name, _ in kept).items() if count > 1]:
        raise InputError(f"{table.path} has several columns named {listed(twice)}. Rename all but one.")
    try:
        for number, cells, is_ended in tables.rows(table.path, lines, header, has_comments=True):
            if not is_ended and (
                len(cells) < len(names) or re.fullmatch(r"[-\d][\d.,]*([eE][-+]?|\.)|-", cells[-1])
            ):
                raise tables.Unfinished
            if any(cells):
                table.add_row([(name, cells[i]) for name, i in kept if i < len(cells)], "line", number)
    except tables.Unfinished:
        table.notes.append("The last line is incomplete, and was left out.")


def _names_a_split(folder: str) -> bool:
    """A name in another alphabet has none of our words, and is a run's."""
    return bool(words(folder)) and words(folder) <= {"loss", *VALIDATION_WORDS, *TRAINING_WORDS}


def _read_events(table: Table) -> None:
    """TensorBoard's. Each folder is a run, unless its name only tells training from validation, as Keras's do."""
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.util.tensor_util import make_ndarray

    def scalars(file: Path) -> Iterator[tuple[float, int, str, Any]]:
        folders = (
            file.parent.relative_to(table.path).parts
            if table.path.is_dir()
            else file.resolve().parent.parts[-1:]
        )
        splits = [name for name in folders[-1:] if _names_a_split(name)]
        run = "/".join(folders[: len(folders) - len(splits)]) if table.path.is_dir() else ""
        prefix = f"{run} - " * bool(run) + "".join(
            f"{name}/" for name in splits if words(name) & VALIDATION_WORDS
        )
        unread, step = file.stat().st_size, 0
        for record in RawEventFileLoader(str(file)).Load():
            unread -= len(record) + 16  # with its length and two checksums
            event = Event.FromString(record)
            for value in event.summary.value:
                if table.column(name := prefix + value.tag):
                    step = event.step
                    if value.HasField("simple_value"):
                        yield event.wall_time, step, name, value.simple_value
                    elif value.HasField("tensor") and not value.tensor.tensor_shape.dim:
                        yield event.wall_time, step, name, make_ndarray(value.tensor).item()
        if unread > 0:  # the reader stops without a word
            table.notes.append(f"{file.name} is cut short or damaged, and cannot be read beyond step {step}.")

    files = (
        sorted(filter(Path.is_file, table.path.rglob(_EVENT_FILES))) if table.path.is_dir() else [table.path]
    )
    for file in files:
        with open_bytes(file):  # for its error
            pass
    for number, (_, step, tag, value) in enumerate(heapq.merge(*map(scalars, files)), 1):
        table.add_row([("step", step), (tag, value)], "event", number)
    if not table.columns:
        raise InputError(
            f"{table.path} is named like TensorBoard's events, but holds none. Copy it again, or unpack it."
        )
