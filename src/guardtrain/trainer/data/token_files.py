"""Files that hold tokens already: NumPy's `.npy`, llm.c's `.bin` with a header, and bare arrays as nanoGPT's."""

import io
import math
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from guardtrain.errors import InputError
from guardtrain.text import open_bytes
from guardtrain.trainer.data.formats import Chunk, format_of

_LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # by the first of the header's 256 integers
_TOKENS = 2**20
"""How many are read at a time."""


@dataclass(frozen=True)
class _Header:
    dtype: np.dtype
    shape: tuple[int, ...] | None = None
    is_by_column: bool = False


def bare_dtype(path: Path, setting: str | None, vocab_size: int) -> np.dtype | None:
    """The type of the tokens in a file with no header, or None if it has one.

    Unless `setting` says otherwise they have 16 bits. Wider ones give themselves away: read as 16-bit, every second
    is zero, or nearly so. That proves them wider only if the vocabulary does not fit in 16 bits either.
    """
    with open_bytes(path) as file:
        if _read_header(path, file):
            return None
        sample = file.read(4 * _TOKENS)
    if setting:
        return np.dtype(setting)
    if format_of(path) == "npy":
        raise InputError(
            f"{path} has no NumPy header. Write it with numpy.save or, if it is a bare array of tokens, name "
            "their type, as in data.token_dtype=uint16 or uint32."
        )
    if (wider := _wider_dtype(sample)) is None:
        return np.dtype("<u2")
    if vocab_size > 2**16:
        return wider
    raise InputError(
        f"{path} seems to hold {8 * wider.itemsize}-bit tokens: read as 16-bit ones, every second is zero or nearly "
        f"so. Set data.token_dtype={wider}, or data.token_dtype=uint16 if they are meant that way."
    )


def _wider_dtype(sample: bytes) -> np.dtype | None:
    for order in "<>":
        for size in (8, 4):
            if len(sample) >= 4 * size and len(sample) % size == 0:
                tokens = np.frombuffer(sample, f"{order}u{size}")
                high, low = int((tokens >> 16).max()), int((tokens & 0xFFFF).max())
                # A small alphabet in 16 bits has small numbers in both halves.
                if (high == 0 < low) or (high < 16 and low >= 256):
                    return tokens.dtype
    return None


def _read_header(path: Path, file: io.BufferedReader) -> _Header | None:
    start = file.peek(8)
    if (magic := int.from_bytes(start[:4], "little")) in _LLM_C_DTYPES:
        count = int.from_bytes(file.read(1024)[8:12], "little")
        return _Header(np.dtype(_LLM_C_DTYPES[magic]), (count,))
    npy = np.lib.format
    if not start.startswith(npy.MAGIC_PREFIX):
        return None
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, is_by_column, dtype = read(file)
    except (ValueError, tokenize.TokenError) as error:
        raise InputError(f"{path} has a damaged header ({error}). Copy or write it again.") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2):
        raise InputError(
            f"{path} holds {dtype} values in the shape {shape}. Save tokens as integers, in one or two dimensions."
        )
    return _Header(dtype, shape, is_by_column)


def read_tokens(path: Path, setting: str | None, vocab_size: int) -> Iterator[Chunk]:
    """The rows of a two-dimensional array follow each other, with nothing between them."""
    with open_bytes(path) as file:
        header = _read_header(path, file) or _Header(np.dtype(bare_dtype(path, setting, vocab_size)))
        width = header.shape[1] if header.shape and len(header.shape) == 2 else None
        count = 0
        for tokens in _by_row(path) if header.is_by_column else _in_order(path, file, header.dtype):
            if tokens.min() < 0 or int(tokens.max()) >= vocab_size:
                raise _outside_vocabulary(path, tokens, count, width, vocab_size)
            if width:
                starts = np.arange(-count % width, len(tokens), width)
                yield Chunk(tokens, starts, (count + starts) // width + 1)
            else:  # the file is one stretch, with no number
                start = np.zeros(int(count == 0), np.int64)
                yield Chunk(tokens, start, start)
            count += len(tokens)
    if header.shape and count != (promised := math.prod(header.shape)):
        raise InputError(f"{path} has {count:,} tokens and its header says {promised:,}. Copy it again.")


def _in_order(path: Path, file: io.BufferedReader, dtype: np.dtype) -> Iterator[np.ndarray]:
    while chunk := file.read(_TOKENS * dtype.itemsize):
        if len(chunk) % dtype.itemsize:
            raise InputError(f"{path} ends in the middle of a token. Copy or write it again.")
        yield np.frombuffer(chunk, dtype)


def _by_row(path: Path) -> Iterator[np.ndarray]:
    """Of an array in Fortran's order. It is read, since a map would keep pages of every column in memory."""
    try:
        array = np.load(path, mmap_mode="r")
    except ValueError:
        raise InputError(
            f"{path} is stored column by column, and is packed or cut short. Unpack it, or copy it again."
        ) from None
    rows, columns = len(array), math.prod(array.shape[1:])
    at_once = max(_TOKENS // columns, 1)
    with path.open("rb", buffering=0) as file:
        for first in range(0, rows, at_once):
            block = np.empty((columns, min(at_once, rows - first)), array.dtype)
            for column in range(columns):
                file.seek(array.offset + (column * rows + first) * array.itemsize)
                file.readinto(block[column].view(np.uint8).data)
            yield block.T.ravel()


def _outside_vocabulary(
    path: Path, tokens: np.ndarray, before: int, width: int | None, vocab_size: int
) -> InputError:
    index = int(np.argmax((tokens < 0) | (tokens >= vocab_size)))
    row, column = divmod(before + index, width) if width else (None, before + index)
    where = f"token {column + 1:,}" if row is None else f"row {row + 1:,}, token {column + 1:,}"
    fix = "Take the padding or the mask out." if tokens[index] < 0 else "Raise model.vocab_size."
    return InputError(f"{path}, {where}, is {tokens[index]}, outside the vocabulary of {vocab_size}. {fix}")
