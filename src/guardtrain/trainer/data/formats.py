"""What the readers share: the formats by file name, the options, and what a reader yields."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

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
_PACKED = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2", ".bzip2")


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
