"""CSV and TSV: one document a row, in the column that the header names `data.field`.

The `csv` module parses, strictly, since a stray quote or delimiter would otherwise cut or join documents unseen.
"""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from guardtrain.errors import InputError, choices
from guardtrain.limits import LINE_CHARACTERS
from guardtrain.records.console import say
from guardtrain.text import TextFile, open_text
from guardtrain.trainer.data.formats import ENCODING_FIX, Piece, Reading, format_of, pieces_of

_TITLE_LINES = 10
"""How many lines with text may stand above the header."""
_QUOTING_FIX = "If quotes are ordinary characters in this file, set data.quoting=false."


@dataclass(frozen=True)
class _Header:
    names: list[str]
    column: int
    dialect: dict[str, Any]
    has_title: bool


class _Lines:
    """Feeds the parser, and keeps a row within the limit over however many lines it runs."""

    def __init__(self, file: TextFile) -> None:
        self._file, self.room = file, LINE_CHARACTERS

    def __iter__(self) -> Iterator[str]:
        while line := self._file.readline(self.room + 1):
            if len(line) > self.room:
                raise OverflowError
            self.room -= len(line)
            yield line


def has_column(path: Path, reading: Reading) -> bool:
    try:
        with open_text(path, reading.encoding) as file:
            _read_header(path, file, reading)
    except InputError:
        return False
    return True


def read_delimited(path: Path, reading: Reading) -> Iterator[Piece]:
    keeps_line_ends = cache(partial(_has_mixed_line_ends, path, reading))
    with open_text(path, reading.encoding, ENCODING_FIX, newline="") as file:
        header = _read_header(path, file, reading)
        if header.has_title:
            say(f"Leaving out what stands above the header of {path}, which is in line {file.line - 1}.")
        least = max(index for index, name in enumerate(header.names) if name) + 1
        for line, where, cells in _rows(path, file, header):
            if len(cells) < least or any(cell.strip() for cell in cells[len(header.names) :]):
                raise InputError(
                    f"{where} has {len(cells)} cell{'s' * (len(cells) > 1)}, and the header has {least}. Give "
                    f"it one for each column, and quote those that hold {header.dialect['delimiter']!r} or a "
                    "line end."
                )
            text = cells[header.column]
            if "\r" in text and not keeps_line_ends():
                text = text.replace("\r\n", "\n").replace("\r", "\n")
            yield from pieces_of(text, reading.field, line, where)


def _read_header(path: Path, file: TextFile, reading: Reading) -> _Header:
    """The first line that has the column under some delimiter, trying the extension's own first."""
    csv.field_size_limit(max(csv.field_size_limit(), LINE_CHARACTERS + 1))
    delimiters = "\t,;|" if format_of(path) == "tsv" else ",\t;|"
    quoting = csv.QUOTE_MINIMAL if reading.quoting else csv.QUOTE_NONE
    above: list[list[str]] = []
    while len(above) <= _TITLE_LINES and (line := file.readline(LINE_CHARACTERS)):
        if not line.strip(f"{delimiters} \r\n"):
            continue
        splits = []
        for delimiter in delimiters:
            is_padded = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
            dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": is_padded}
            splits.append(names := _names(next(csv.reader([line], **dialect))))
            found = [i for i, name in enumerate(names) if name == reading.field] or [
                i for i, name in enumerate(names) if name.casefold() == reading.field.casefold()
            ]
            if len(found) > 1:
                raise InputError(
                    f"{path} has {len(found)} columns named {reading.field!r}. Rename the others."
                )
            if found:
                return _Header(names, found[0], dialect | {"quoting": quoting}, bool(above))
        above.append([name[:40] for name in max(splits, key=len)[:50]])
    if not above:
        raise InputError(f"{path} is empty. Remove it, or set data.path to files that hold text.")
    raise InputError(
        f"{path} has no column {reading.field!r}. Set data.field, or add a header row if it has none. "
        + choices(reading.field, above[0])
    )


def _names(cells: list[str]) -> list[str]:
    return [cell.lstrip("\ufeff").strip() for cell in cells]


def _rows(path: Path, file: TextFile, header: _Header) -> Iterator[tuple[int, str, list[str]]]:
    """The rows that hold data, each with its first line and the words that name it in a message."""
    lines, row = _Lines(file), 1
    parser = csv.reader(lines, strict=True, **header.dialect)
    while True:
        line, where, lines.room = file.line, f"{path}, row {row} (line {file.line}),", LINE_CHARACTERS
        try:
            cells = next(parser, None)
        except OverflowError:
            raise InputError(
                f"{where} is longer than {LINE_CHARACTERS:,} characters. Split the document, or close its quote."
            ) from None
        except csv.Error as error:
            raise InputError(
                f"{where} has a quote that is not closed or not doubled ({error}). Fix that row. {_QUOTING_FIX}"
            ) from None
        if cells is None:
            return
        is_blank = len(cells) != len(header.names) and not any(map(str.strip, cells))
        is_header_again = len(cells) > 1 and _names(cells) == header.names  # in files that were joined
        if not (is_blank or is_header_again):
            yield line, where, cells
            row += 1


def _has_mixed_line_ends(path: Path, reading: Reading) -> bool:
    """Whether the file has more than one kind of line end.

    If all are CRLF, that is just how it was saved, and they read as a newline. If they are mixed, those inside
    a cell belong to the document, and are kept.
    """
    with open_text(path, reading.encoding, ENCODING_FIX) as file:
        while file.read(2**20) and not file.has_mixed_line_ends:
            pass
        return file.has_mixed_line_ends
