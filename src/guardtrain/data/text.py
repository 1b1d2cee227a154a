"""Decodes text files as people save them, and never guesses an encoding."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from guardtrain.errors import InputError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
codecs.register_error("guardtrain.mark", lambda error: ("\0", error.end))


class TextFile:
    """Text with `\\n` line ends, which knows the number of the line that it is at."""

    def __init__(self, path: Path, stream: io.TextIOWrapper, fix: str) -> None:
        self._path, self._stream, self._fix = path, stream, fix
        self.line = 1

    def read(self, size: int = -1) -> str:
        return self._checked(self._stream.read(size))

    def readline(self, size: int) -> str:
        return self._checked(self._stream.readline(size))

    def _checked(self, text: str) -> str:
        if "\0" in text:
            line = self.line + text.count("\n", 0, text.index("\0"))
            encoding = self._stream.encoding.removesuffix("-sig").upper()
            raise InputError(f"{self._path}, line {line}, is not {encoding} text. {self._fix}")
        self.line += text.count("\n")
        return text


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes, unpacked if they are gzip's, whatever its name."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(3)[:3] == b"\x1f\x8b\x08" else file  # type: ignore[misc]
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy or pack it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


@contextmanager
def open_text(path: Path, encoding: str | None = None, fix: str = "Save it as UTF-8.") -> Iterator[TextFile]:
    """A byte-order mark decides the encoding, then `encoding`. Without either, it must be UTF-8."""
    with open_bytes(path) as raw:
        head = raw.read(4)
        raw.seek(0)
        chosen = next((name for mark, name in _MARKS if head.startswith(mark)), encoding or "utf-8")
        yield TextFile(path, io.TextIOWrapper(raw, chosen, "guardtrain.mark"), fix)
