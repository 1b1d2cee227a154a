"""Tokenises once, into a memory-mapped store that is named by its content."""

import hashlib
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock
import numpy as np
import rich
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from guardtrain.data import readers
from guardtrain.data.readers import Piece
from guardtrain.data.tokenizer import Tokenizer
from guardtrain.errors import InputError
from guardtrain.files import atomic
from guardtrain.records.journal import FORMAT_VERSION, read_document, write_document

_BATCH_CHARACTERS = 2**20


def open_store(path: Path) -> np.ndarray:
    meta, tokens = read_document(path / "store.json"), path / "tokens.bin"
    if not tokens.exists() or tokens.stat().st_size != meta["tokens"] * np.dtype(meta["dtype"]).itemsize:
        raise InputError(f"The token store {path} is damaged. Delete it, and it is built again.")
    return np.memmap(tokens, meta["dtype"], "r")


def build_store(
    files: list[Path],
    tokenizer: Tokenizer,
    *,
    cache: Path,
    vocab_size: int,
    field: str = "text",
    encoding: str | None = None,
) -> Path:
    """The store for `files`, or for the built-in text if there are none. Of several callers, one builds it."""
    has_tokens = any(readers.format_of(file) == "bin" for file in files)
    largest = vocab_size if has_tokens else tokenizer.vocab_size
    key = hashlib.sha256(repr((FORMAT_VERSION, tokenizer.fingerprint, largest, field, encoding)).encode())
    for file in files:
        with readers.open_bytes(file) as raw:
            key.update(readers.format_of(file).encode() + hashlib.file_digest(raw, "sha256").digest())  # type: ignore[call-overload]
    if not files:
        key.update(readers.builtin_text().encode())
    path = cache / key.hexdigest()[:32]
    dtype = np.dtype(np.min_scalar_type(largest - 1)).newbyteorder("<")
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):
            if not path.exists():
                for abandoned in cache.glob(f".{path.name}.*.partial"):
                    shutil.rmtree(abandoned)
                _write(path, _tokens(files, tokenizer, vocab_size, field, encoding), dtype, len(files))
    except OSError as error:
        raise InputError(
            f"Cannot write a token store in {cache} ({error.strerror}). Set data.cache_dir."
        ) from None
    return path


def _write(path: Path, arrays: Iterable[tuple[int, np.ndarray]], dtype: np.dtype, file_count: int) -> None:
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
        with (scratch / "tokens.bin").open("wb") as out:
            for files_done, array in arrays:
                out.write(array.astype(dtype, copy=False).data)
                count += len(array)
                bar.update(task, completed=files_done, tokens=count)
        write_document(scratch / "store.json", {"dtype": dtype.str, "tokens": count})


def _tokens(
    files: list[Path], tokenizer: Tokenizer, vocab_size: int, field: str, encoding: str | None
) -> Iterator[tuple[int, np.ndarray]]:
    if not files:
        yield 0, tokenizer.encode([readers.builtin_text()])[0]
    for index, file in enumerate(files):
        match readers.format_of(file):
            case "bin":
                arrays = readers.read_tokens(file, vocab_size)
            case "jsonl":
                arrays = _encode(readers.read_jsonl(file, field, encoding), tokenizer, index > 0)
            case "parquet":
                arrays = _encode(readers.read_parquet(file, field), tokenizer, index > 0)
            case "text":
                arrays = _encode(readers.read_text(file, encoding), tokenizer, index > 0)
        is_empty = True
        for array in arrays:
            is_empty = False
            yield index, array
        if is_empty:
            raise InputError(f"{file} is empty. Remove it, or set data.path to files that hold text.")


def _encode(pieces: Iterable[Piece], tokenizer: Tokenizer, follows_document: bool) -> Iterator[np.ndarray]:
    separator = np.array([] if tokenizer.separator is None else [tokenizer.separator], np.uint32)
    for batch in _batches(pieces):
        parts = []
        for piece, tokens in zip(batch, tokenizer.encode([piece.text for piece in batch]), strict=True):
            parts += [separator, tokens] if piece.starts_document and follows_document else [tokens]
            follows_document = True
        yield np.concatenate(parts)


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
