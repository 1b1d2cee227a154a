"""Files that hold tokens already: NumPy's `.npy`, llm.c's `.bin` with a header, and bare arrays as nanoGPT's."""

import math
import shutil
import tokenize
from collections.abc import Iterator
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np

from guardtrain.errors import InputError
from guardtrain.records.console import say
from guardtrain.text import open_bytes
from guardtrain.trainer.data.formats import Chunk, format_of, unpacked_name

_LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # by the first of the header's 256 integers
_TOKENS = 2**20
"""How many are read at a time."""


def read_tokens(path: Path, setting: str | None, vocab_size: int, scratch: Path) -> Iterator[Chunk]:
    """The rows of a two-dimensional array follow each other, with nothing between them."""
    with NamedTemporaryFile(dir=scratch) as copy:
        plain, start = path, np.fromfile(path, "u1", 3).tobytes()
        # Bare tokens can begin with any bytes, so only all three of gzip's first ones show that they are packed.
        if format_of(path) == "npy" or unpacked_name(path) != path.name or start == b"\x1f\x8b\x08":
            with open_bytes(path) as unpacked:
                if unpacked.peek(3)[:3] != start:
                    shutil.copyfileobj(unpacked, copy)
                    copy.flush()
                    plain = Path(copy.name)
        if not plain.stat().st_size:
            return
        try:
            array = _map(path, plain, setting, vocab_size)
        except (ValueError, tokenize.TokenError) as error:
            raise InputError(
                f"{path} is cut short or is no array of tokens ({error}). Write it again."
            ) from None
        if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
            raise InputError(
                f"{path} holds {array.dtype} values in the shape {array.shape}. Save tokens as integers, in one or "
                "two dimensions."
            )
        width = math.prod(array.shape[1:])
        at_once = max(_TOKENS // max(width, 1), 1)
        for first_row in range(0, len(array) if array.size else 0, at_once):
            # They are read, since a map would keep its pages in memory. In Fortran's order, that is column by column.
            rows, first = min(at_once, len(array) - first_row), first_row * width
            places = range(first_row, array.size, len(array)) if np.isfortran(array) else [first]
            count = rows * width // len(places)
            parts = [
                np.fromfile(plain, array.dtype, count, offset=array.offset + at * array.itemsize)
                for at in places
            ]
            tokens = np.stack(parts, 1).ravel()
            if tokens.min() < 0 or int(tokens.max()) >= vocab_size:
                index = int(np.argmax((tokens < 0) | (tokens >= vocab_size)))
                *row, column = np.unravel_index(first + index, array.shape)
                where = "".join(f"row {each + 1:,}, " for each in row) + f"token {column + 1:,}"
                fix = "Take the padding or the mask out." if tokens[index] < 0 else "Raise model.vocab_size."
                raise InputError(
                    f"{path}, {where}, is {tokens[index]}, outside the vocabulary of {vocab_size}. {fix}"
                )
            if array.ndim == 2:
                starts = np.arange(0, len(tokens), width)
                yield Chunk(tokens, starts, (first + starts) // width + 1)
            else:  # the file is one stretch, with no number
                starts = np.zeros(int(first == 0), np.int64)
                yield Chunk(tokens, starts, starts)


def _map(path: Path, plain: Path, setting: str | None, vocab_size: int) -> np.memmap:
    raw = np.memmap(plain, mode="r")
    if raw[:6].tobytes() == np.lib.format.MAGIC_PREFIX:
        return np.load(plain, mmap_mode="r")
    if dtype := _LLM_C_DTYPES.get(int.from_bytes(raw[:4].tobytes(), "little")):
        tokens, count = np.memmap(plain, dtype, "r", 1024), int.from_bytes(raw[8:12].tobytes(), "little")
        if len(tokens) != count:
            raise ValueError(f"it has {len(tokens):,} tokens, and its header says {count:,}")
        return tokens
    return np.memmap(plain, setting or _bare_dtype(path, raw[: 4 * _TOKENS], vocab_size), "r")


def _bare_dtype(path: Path, sample: np.ndarray, vocab_size: int) -> np.dtype:
    """Tokens with no header have 16 bits. Wider ones give themselves away: every second half is zero, or nearly so.

    That proves them wider only if the vocabulary does not fit in 16 bits either.
    """
    if format_of(path) == "npy":
        raise InputError(
            f"{path} has no NumPy header. Write it with numpy.save or, if it is a bare array of tokens, name "
            "their type, as in data.token_dtype=uint16 or uint32."
        )
    for wide in map(np.dtype, ("<u8", "<u4", ">u8", ">u4")):
        if len(sample) < 4 * wide.itemsize or len(sample) % wide.itemsize:
            continue
        high, low = (int(half.max()) for half in np.divmod(sample.view(wide), 2**16))
        if (high == 0 < low) or (high < 16 and low >= 256):
            # A small alphabet has small numbers in both halves.
            if vocab_size <= 2**16:
                raise InputError(
                    f"{path} seems to hold {8 * wide.itemsize}-bit tokens: read as 16-bit ones, every second is zero "
                    f"or nearly so. Set data.token_dtype={wide}, or data.token_dtype=uint16 if they are meant that way."
                )
            say(f"Reading {path} as {wide}, since the vocabulary needs {8 * wide.itemsize}-bit tokens.")
            return wide
    return np.dtype("<u2")
