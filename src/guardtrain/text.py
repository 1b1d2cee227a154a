"""The one way to open a file that a user brings, be it training data, a log or a recipe."""

import json
import mimetypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from xopen import xopen

from guardtrain import limits
from guardtrain.errors import InputError

STANDARD_INPUT = Path("-")


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """The file's bytes, unpacked. Whatever goes wrong while it is open is blamed on the file."""
    try:
        # xopen goes by content if it is shown no name, but would then miss the frame that pzstd puts first.
        with (
            open(os.dup(0) if path == STANDARD_INPUT else os.open(path, os.O_RDONLY), "rb") as nameless,
            xopen(nameless, "rb", threads=0, format="zst" if path.suffix == ".zst" else None) as unpacked,
        ):
            yield unpacked
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each decompressor has types of its own
        if cause := getattr(error, "strerror", None):
            raise InputError(f"Cannot read {path}: {cause}. Check the path and its permissions.") from None
        raise InputError(
            f"{path} is a damaged gzip, zstd, xz or bzip2 file ({error}). Copy or pack it again."
        ) from None


def read_lines(
    path: Path,
    encoding: str | None = None,
    *,
    fix: str = "Save it as UTF-8.",
    errors: str = "strict",
    newline: str | None = None,
    cut_at: int | None = None,
) -> Iterator[str]:
    """A byte-order mark decides the encoding, then `encoding`. Without either, it must be UTF-8.

    `errors` and `newline` are as for `open`. A line past the limit is refused, unless it may be `cut_at` a length.
    """
    with open_bytes(path) as raw:
        start, count = raw.peek(4)[:4], 0
        seems = json.detect_encoding(start)
        if seems.endswith(("-le", "-be")) and not encoding:  # judged by its NULs, which UTF-8 may have too
            raise InputError(f"{path} begins like {seems} text with no byte-order mark. {fix}")
        chosen = seems if seems in ("utf-8-sig", "utf-16", "utf-32") else encoding or "utf-8"
        file = TextIOWrapper(raw, chosen, errors, newline)
        try:
            for line in iter(partial(file.readline, cut_at), "") if cut_at else limits.lines_of(file, path):
                count += line[-1] in "\r\n"
                yield line
        except UnicodeDecodeError as error:
            if b"\0" in error.object and error.encoding == "utf-8":
                raise InputError(f"{path} seems to be {binary_kind(path)}, and not text. {fix}") from None
            number = count + 1 + error.object.count(b"\n", 0, error.start)
            raise InputError(f"{path}, line {number}, is not {error.encoding.upper()} text. {fix}") from None


def binary_kind(path: Path) -> str:
    kind = mimetypes.guess_type(path.name)[0] or path.suffix
    return f"a binary file ({kind})" if kind and not kind.startswith("text/") else "a binary file"
