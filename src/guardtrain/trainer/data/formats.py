"""What the readers share: the formats by file name, the options, the limit on a line, and what a reader yields."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from guardtrain import limits
from guardtrain.errors import InputError

Format = Literal["text", "jsonl", "csv", "tsv", "parquet", "arrow", "bin", "npy"]

FORMATS: dict[str, Format] = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".bin": "bin",
    ".npy": "npy",
}
TOKEN_FORMATS = ("bin", "npy")
"""Characters in one line of JSON Lines, one row of CSV, or one cell of Parquet or Arrow."""
ENCODING_FIX = "Save it as UTF-8, or name its encoding, as in data.encoding=cp1252 or utf-16-le."
_PACKED = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2", ".bzip2")
_PIECE = 2**20


@dataclass(frozen=True)
class Reading:
    """The settings under `data` that say how a file is read."""

    field: str = "text"
    encoding: str | None = None
    quoting: bool = True
    token_dtype: str | None = None


@dataclass(frozen=True)
class Piece:
    """A document, or a part of a long one."""

    text: str
    number: int
    """The line or row of its file at which it begins, from 1."""
    starts_document: bool = True


@dataclass(frozen=True)
class Chunk:
    """Tokens, the indices among them at which a line or row of the file starts, and the numbers of those."""

    tokens: np.ndarray
    starts: np.ndarray
    numbers: np.ndarray


def unpacked_name(path: Path) -> str:
    """`a.jsonl` for `a.jsonl.zst`."""
    return path.stem if path.suffix.lower() in _PACKED else path.name


def suffix_of(path: Path) -> str:
    """`.jsonl` for `a.JSONL.zst`."""
    return Path(unpacked_name(path)).suffix.lower()


def format_of(path: Path) -> Format:
    return FORMATS.get(suffix_of(path), "text")


def too_long(where: str) -> InputError:
    return InputError(f"{where} is longer than {limits.LINE_CHARACTERS:,} characters. Split the document.")


def pieces_of(value: Any, field: str, number: int, where: str) -> Iterator[Piece]:
    """The document that one record holds in `field`. An empty one has no pieces."""
    if not isinstance(value, str):
        raise InputError(f"{where} has {str(value)[:40]} in {field!r}, not text. Fix it, or set data.field.")
    if len(value) > limits.LINE_CHARACTERS:
        raise too_long(where)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(
            f"{where} holds half of a surrogate pair, which is not text. Fix that line."
        ) from None
    for start in range(0, len(value), _PIECE):
        yield Piece(value[start : start + _PIECE], number, start == 0)
