"""Unpacks and decodes files as people save them, and never guesses an encoding."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xopen import xopen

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
    """Text that knows the number of the line that it is at."""

    def __init__(self, path: Path, stream: io.TextIOWrapper, fix: str) -> None:
        self._path, self._stream, self._fix = path, stream, fix
        self.line = 1

    def read(self, size: int = -1) -> str:
        return self._checked(self._stream.read(size))

    def readline(self, size: int) -> str:
        return self._checked(self._stream.readline(size))

    @property
    def has_mixed_line_ends(self) -> bool:
        """In what has been read so far."""
        return isinstance(self._stream.newlines, tuple)

    def _checked(self, text: str) -> str:
        if "\0" in text:
            line = self.line + text.count("\n", 0, text.index("\0"))
            encoding = self._stream.encoding.removesuffix("-sig").upper()
            raise InputError(f"{self._path}, line {line}, is not {encoding} text. {self._fix}")
        self.line += text.count("\n") or text.endswith("\r")
        return text


class _Unpacked(io.RawIOBase):
    """Turns a failed read into a message. Each decompressor has error types of its own."""

    def __init__(self, path: Path, stream: Any) -> None:
        self._path, self._stream = path, stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._stream.readinto(buffer)
        except Exception as error:
            if getattr(error, "errno", None):  # the disk's fault, and not the content's
                raise
            raise InputError(
                f"{self._path} is a damaged gzip, zstd, xz or bzip2 file ({error}). Copy or pack it again. "
                "If it is a plain file that happens to begin like one, compress it with gzip."
            ) from None


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """The file's bytes, unpacked if they are gzip's, zstd's, xz's or bzip2's, whatever its name."""
    # xopen goes by content if it is shown no name. It would miss the frame that pzstd puts first.
    packing = "zst" if path.suffix.lower() in (".zst", ".zstd") else None
    try:
        with path.open("rb") as file, open(file.fileno(), "rb", closefd=False) as nameless:
            # Bare tokens can begin with any bytes, and xopen would take the token 35,615 for the mark of gzip.
            if path.suffix.lower() == ".bin" and nameless.peek(3)[:3] != b"\x1f\x8b\x08":
                yield nameless
                return
            with xopen(nameless, "rb", threads=0, format=packing) as stream:
                yield io.BufferedReader(_Unpacked(path, stream), 2**16)
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from None


@contextmanager
def open_text(
    path: Path, encoding: str | None = None, fix: str = "Save it as UTF-8.", *, newline: str | None = None
) -> Iterator[TextFile]:
    """A byte-order mark decides the encoding, then `encoding`. Without either, it must be UTF-8.

    All line ends read as `\\n`, unless `newline` is "".
    """
    with open_bytes(path) as raw:
        head = raw.peek(4)
        chosen = next((name for mark, name in _MARKS if head.startswith(mark)), encoding or "utf-8")
        yield TextFile(path, io.TextIOWrapper(raw, chosen, "guardtrain.mark", newline), fix)
