"""Finds data files and reads them in bounded memory, as pieces of documents or as tokens."""

import glob
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from guardtrain.data.text import open_bytes, open_text
from guardtrain.errors import InputError, choices
from guardtrain.records.console import say

Format = Literal["text", "jsonl", "parquet", "bin"]

MAX_LINE = 64 * 2**20
"""Characters in one line of JSON Lines."""
_PIECE = 2**16
_FORMATS: dict[str, Format] = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    ".parquet": "parquet",
    ".bin": "bin",
}
_LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # by the first of the header's 256 integers
_ENCODING_FIX = "Save it as UTF-8, or name its encoding, as in data.encoding=cp1252 or utf-16-le."


@dataclass(frozen=True)
class Piece:
    text: str
    starts_document: bool = True


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def format_of(path: Path) -> Format:
    return _FORMATS.get(_suffix(path), "text")


def find_files(patterns: list[str]) -> list[Path]:
    """Files, folders and globs, each in the order of its names. A folder gives the files of known types."""
    files = []
    for pattern in patterns:
        path = Path(pattern).expanduser()
        found: list[Path] = []
        others: list[Path] = []
        for match in [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True))):
            if not match.is_dir():
                found.append(match)
                continue
            visible = (match / name for name in glob.glob("**", root_dir=match, recursive=True))
            for file in sorted(filter(Path.is_file, visible)):
                (found if _suffix(file) in _FORMATS else others).append(file)
        if not found:
            problem = f"holds no {', '.join(_FORMATS)} files" if path.is_dir() else "does not exist"
            raise InputError(
                f"The data path {pattern} {problem}. Set data.path to a file, a folder or a glob."
            )
        if others:
            say(
                f"Leaving out {others[0]}{' and others' * (len(others) > 1)}: only known types are read from a folder."
            )
        files += found
    return list(dict.fromkeys(files))


def read_text(path: Path, encoding: str | None) -> Iterator[Piece]:
    """One document, without the blank space around it, cut between lines where it can be."""
    held, is_first = "", True
    with open_text(path, encoding, _ENCODING_FIX) as file:
        while True:
            held = held.lstrip("\n") if is_first else held
            if more := file.read(_PIECE - len(held)):
                held += more
                continue
            if len(held) < _PIECE:
                break
            # Blank space stays with the piece that follows it, which is how tokenisers split.
            cut = len(held[: max(held.rstrip().rfind("\n"), 0) or max(held.rstrip().rfind(" "), 0)].rstrip())
            yield Piece(held[: cut or _PIECE], is_first)
            held, is_first = held[cut or _PIECE :], False
    if held.strip():
        yield Piece(held.rstrip() + "\n", is_first)


def read_jsonl(path: Path, field: str, encoding: str | None) -> Iterator[Piece]:
    with open_text(path, encoding, _ENCODING_FIX) as file:
        while True:
            where = f"{path}, line {file.line},"
            if not (line := file.readline(MAX_LINE + 1)):
                return
            if len(line) > MAX_LINE:
                raise InputError(f"{where} is longer than {MAX_LINE:,} characters. Split the document.")
            if line.isspace():
                continue
            try:
                record = json.loads(line.lstrip("\ufeff"))  # joined files keep their marks
            except RecursionError:
                raise InputError(f"{where} nests too deeply. Keep records under 500 levels.") from None
            except ValueError as error:
                reason = getattr(error, "msg", error)
                raise InputError(
                    f"{where} is not JSON ({reason}). Each line must be one whole object."
                ) from None
            if not isinstance(record, dict):
                raise InputError(f'{where} is not an object. Write each document as {{"{field}": "..."}}.')
            if field not in record:
                raise InputError(f"{where} has no field {field!r}. Set data.field. {choices(field, record)}")
            yield from _document(record[field], field, where)


def read_parquet(path: Path, field: str) -> Iterator[Piece]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"Reading {path} needs pyarrow. Install guardtrain's `parquet` extra.") from None
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            if field not in (names := file.schema_arrow.names):
                raise InputError(f"{path} has no column {field!r}. Set data.field. {choices(field, names)}")
            values = (
                value for batch in file.iter_batches(256, columns=[field]) for value in batch[0].to_pylist()
            )
            for row, value in enumerate(values, 1):
                yield from _document(value, field, f"{path}, row {row},")
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None


def _document(value: Any, field: str, where: str) -> Iterator[Piece]:
    if not isinstance(value, str):
        raise InputError(f"{where} has {str(value)[:40]} in {field!r}, not text. Fix it, or set data.field.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(
            f"{where} holds half of a surrogate pair, which is not text. Fix that line."
        ) from None
    for start in range(0, len(value), 16 * _PIECE):
        yield Piece(value[start : start + 16 * _PIECE], start == 0)


def read_tokens(path: Path, vocab_size: int) -> Iterator[np.ndarray]:
    """A `.bin` file of nanoGPT (bare uint16) or of llm.c (a header, then uint16 or uint32)."""
    with open_bytes(path) as file:
        header = np.frombuffer(file.read(1024).ljust(1024, b"\0"), "<i4")
        has_header = int(header[0]) in _LLM_C_DTYPES
        dtype = np.dtype(_LLM_C_DTYPES.get(int(header[0]), "<u2"))
        file.seek(1024 if has_header else 0)
        count = 0
        while chunk := file.read(2**22):
            if len(chunk) % dtype.itemsize:
                raise InputError(f"{path} ends in the middle of a token. Copy or write it again.")
            tokens = np.frombuffer(chunk, dtype)
            if tokens.max() >= vocab_size:
                index = int(np.argmax(tokens >= vocab_size))
                raise InputError(
                    f"{path}, token {count + index + 1:,}, is {tokens[index]}, outside the vocabulary of "
                    f"{vocab_size}. Raise model.vocab_size."
                )
            count += len(tokens)
            yield tokens
    if has_header and count != header[2]:
        raise InputError(f"{path} has {count:,} tokens and its header says {header[2]:,}. Copy it again.")


def builtin_text() -> str:
    """Python's language reference, which every Python has. Topics overlap, so each paragraph is kept once."""
    from pydoc_data.topics import topics

    paragraphs = (
        paragraph.strip("\n") for name in sorted(topics) for paragraph in topics[name].split("\n\n")
    )
    return "\n\n".join(dict.fromkeys(filter(None, paragraphs))) + "\n"
