"""Tokenises once, into a memory-mapped store that is named by its content.

Beside the tokens goes an index of the line or row that each came from, which `places.py` reads.
"""

import hashlib
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import filelock
import numpy as np
import rich
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from guardtrain.errors import InputError
from guardtrain.files import atomic, file_digest
from guardtrain.records.journal import FORMAT_VERSION, read_document, write_document
from guardtrain.trainer.data import readers
from guardtrain.trainer.data.formats import TOKEN_FORMATS, Chunk, Piece, Reading, format_of, suffix_of
from guardtrain.trainer.data.places import INDEX, entries_for
from guardtrain.trainer.data.token_files import read_tokens
from guardtrain.trainer.data.tokenizer import Tokenizer

_BATCH_CHARACTERS = 2**20


def open_store(path: Path) -> np.ndarray:
    """Map a store's tokens into memory."""
    meta, tokens = read_document(path / "store.json"), path / "tokens.bin"
    if not tokens.exists() or tokens.stat().st_size != meta["tokens"] * np.dtype(meta["dtype"]).itemsize:
        raise InputError(f"The token store {path} is damaged. Delete it, and it is built again.")
    return np.memmap(tokens, meta["dtype"], "r")


def separator_of(path: Path) -> int | None:
    return read_document(path / "store.json")["separator"]


def digest_of(path: Path) -> str:
    """The SHA-256 of a store's tokens. It is worked out once, and then kept in the store."""
    meta = read_document(path / "store.json")
    if "sha256" not in meta:
        meta["sha256"] = file_digest(path / "tokens.bin")
        with suppress(OSError):
            write_document(path / "store.json", meta)
    return meta["sha256"]


def build_store(
    files: list[Path], tokenizer: Tokenizer, *, cache: Path, vocab_size: int, reading: Reading | None = None
) -> Path:
    """Tokenise `files`, or the built-in text if there are none, and return the folder of their store.

    A store that is in `cache` already is reused. If several processes ask at once, one builds it and the others
    wait.
    """
    reading = reading or Reading()
    has_tokens = any(format_of(file) in TOKEN_FORMATS for file in files)
    largest = vocab_size if has_tokens else tokenizer.vocab_size
    key = hashlib.sha256(repr((FORMAT_VERSION, tokenizer.fingerprint, largest, reading)).encode())
    for file in files:
        try:
            key.update(f"{suffix_of(file)} {file_digest(file)}".encode())
        except OSError as error:
            raise InputError(f"Cannot read {file}: {error.strerror}. Check its permissions.") from None
    if not files:
        key.update(readers.builtin_text().encode())
    path = cache / key.hexdigest()[:32]
    dtype = np.dtype(np.min_scalar_type(largest - 1)).newbyteorder("<")
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):
            if not (path / INDEX).exists():
                for abandoned in [*cache.glob(path.name), *cache.glob(f".{path.name}.*.partial")]:
                    shutil.rmtree(abandoned)
                chunks = _chunks(files, tokenizer, vocab_size, reading, cache)
                _write(path, chunks, dtype, len(files), tokenizer.separator)
    except OSError as error:
        raise InputError(
            f"Cannot write a token store in {cache} ({error.strerror}). Set data.cache_dir."
        ) from None
    return path


def _write(
    path: Path, chunks: Iterable[tuple[int, Chunk]], dtype: np.dtype, file_count: int, separator: int | None
) -> None:
    columns = (
        TextColumn("Tokenising"),
        BarColumn(),
        TextColumn("{task.fields[tokens]:,} tokens"),
        TimeElapsedColumn(),
    )
    count = 0
    with (
        atomic(path) as scratch,
        Progress(*columns, transient=True, disable=not rich.get_console().is_terminal) as bar,
    ):
        task = bar.add_task("", total=file_count if file_count > 1 else None, tokens=0)
        scratch.mkdir()
        with (scratch / "tokens.bin").open("wb") as out, (scratch / INDEX).open("wb") as index:
            for file, chunk in chunks:
                out.write(chunk.tokens.astype(dtype, copy=False).data)
                index.write(entries_for(chunk, file, count).tobytes())
                count += len(chunk.tokens)
                bar.update(task, completed=file, tokens=count)
        write_document(scratch / "store.json", {"dtype": dtype.str, "tokens": count, "separator": separator})


def _chunks(
    files: list[Path], tokenizer: Tokenizer, vocab_size: int, reading: Reading, scratch: Path
) -> Iterator[tuple[int, Chunk]]:
    """The tokens of all files in order, each chunk with the index of its file."""
    if not files:
        yield 0, next(_encode([Piece(readers.builtin_text(), 1)], tokenizer, False, by_line=True))
    for index, file in enumerate(files):
        if format_of(file) in TOKEN_FORMATS:
            chunks = read_tokens(file, reading.token_dtype, vocab_size, scratch)
        else:
            pieces = readers.read_documents(file, reading)
            chunks = _encode(pieces, tokenizer, index > 0, by_line=format_of(file) == "text")
        is_empty = True
        for chunk in chunks:
            is_empty = False
            yield index, chunk
        if is_empty:
            has_fields = format_of(file) not in ("text", *TOKEN_FORMATS)
            what = f"is empty, or has no text in {reading.field!r}" if has_fields else "is empty"
            raise InputError(f"{file} {what}. Remove it, or set data.path to files that hold text.")


def _encode(
    pieces: Iterable[Piece], tokenizer: Tokenizer, follows_document: bool, by_line: bool
) -> Iterator[Chunk]:
    """Tokenise, with a separator between documents. `by_line` indexes each line, as a text file is one document."""
    separator = np.array([] if tokenizer.separator is None else [tokenizer.separator], np.uint32)
    none = np.zeros(0, np.int64)
    for batch in _batches(pieces):
        texts = [piece.text for piece in batch]
        encoded = tokenizer.encode_lines(texts) if by_line else [(t, none) for t in tokenizer.encode(texts)]
        parts, starts, numbers, count = [], [], [], 0
        for piece, (tokens, line_starts) in zip(batch, encoded, strict=True):
            if piece.starts_document:
                if follows_document:
                    parts.append(separator)
                    count += len(separator)
                starts.append(count)
                numbers.append(piece.number)
            if by_line:
                starts += (count + line_starts).tolist()
                numbers += range(piece.number + 1, piece.number + 1 + len(line_starts))
            parts.append(tokens)
            count, follows_document = count + len(tokens), True
        yield Chunk(np.concatenate(parts), np.array(starts, np.int64), np.array(numbers, np.int64))


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text)
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
