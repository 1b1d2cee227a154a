"""Records as strict JSON with a format version: single documents, and journals of one per line."""

import json
import math
import re
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from guardtrain import limits
from guardtrain.errors import InputError
from guardtrain.files import atomic, write_text

FORMAT_VERSION = 1
_MOST_BYTES_WAITING = 2**28
Record = dict[str, Any]


class LaterFormat(InputError):
    """The record is not damaged, and only a later release can read it."""


def strict(value: Any) -> Any:
    """`value` with null for each NaN and infinity, which JSON cannot hold."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return value


def encode(record: Record, indent: int | None = None) -> str:
    """A record as JSON with its format version, and a newline."""
    versioned = strict({"format_version": FORMAT_VERSION, **record})
    return json.dumps(versioned, allow_nan=False, indent=indent, default=str) + "\n"


def check_version(record: Any, source: object) -> Record:
    """Return `record` if this release can read it. `source` names it in the error."""
    version = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{source} is not a guardtrain record: it has no format_version.")
    if version > FORMAT_VERSION:
        raise LaterFormat(
            f"{source} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade guardtrain."
        )
    return record


def write_document(path: Path, record: Record) -> None:
    write_text(path, encode(record, indent=2))


def read_document(path: Path) -> Record:
    try:
        data = limits.read_bytes(path, limits.JSON_BYTES)
        record = limits.load_json(data.decode(json.detect_encoding(data)), path)
    except (OSError, UnicodeError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Restore it from a copy.") from None
    return check_version(record, path)


class Journal:
    """An append-only file of records, each handed to the operating system as it is written.

    What a full disk refuses, even half a line, waits in memory and is written before the next record.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.superseded_path = path, path.with_suffix(".superseded.jsonl")
        self._file: BinaryIO | None = None
        self._waiting = bytearray()

    def append(self, record: Record) -> None:
        if len(self._waiting) < _MOST_BYTES_WAITING:
            self._waiting += encode(record).encode()
        self.flush()

    def flush(self) -> None:
        while self._waiting:
            if self._file is None:
                if self.path.is_symlink():  # in somebody else's run folder, it may lead to any file of ours
                    raise InputError(f"{self.path} is a link, which a run does not write through. Delete it.")
                self._file = self.path.open("ab", buffering=0)
                weakref.finalize(self, self._file.close)
            del self._waiting[: self._file.write(bytes(self._waiting[: 2**16]))]

    def part(self, offset: int) -> Path:
        """Where a store that cannot append keeps the records from this byte on, until the run ends."""
        return self.path.with_name(f"{self.path.name}.{offset}")

    def is_part(self, name: str) -> bool:
        return bool(re.fullmatch(rf"{re.escape(self.path.name)}\.\d+", name))

    def _files(self) -> list[Path]:
        files, size = [], 0
        path = self.path
        while path.is_file() and path not in files:
            files.append(path)
            size += path.stat().st_size
            path = self.part(size)
        return files

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Journal, (self.path,)

    def __iter__(self) -> Iterator[Record]:
        """Every record. A missing file has none, and a last line torn by a crash is left out."""
        for path in self._files():
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                lines = limits.lines_of(file, path)
                for number, line in enumerate(lines, 1):
                    if line.isspace():
                        continue
                    try:
                        record = limits.load_json(line, path)
                    except json.JSONDecodeError:
                        if all(map(str.isspace, lines)):
                            return
                        raise InputError(f"{path}, line {number}, is not JSON. Delete that line.") from None
                    yield check_version(record, f"{path}, line {number},")

    def keep_only(self, keep: Callable[[Record], bool]) -> None:
        """Move the other records to `NAME.superseded.jsonl`, and drop a torn last line."""
        if not self.path.exists():
            return
        self._file = None  # it is about to be replaced
        superseded, parts = Journal(self.superseded_path), self._files()[1:]
        with atomic(self.path) as scratch, scratch.open("w", encoding="utf-8") as kept:
            for record in self:
                if keep(record):
                    kept.write(encode(record))
                else:
                    superseded.append(record)
        for part in parts:
            part.unlink()
