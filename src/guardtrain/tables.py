"""The one reader of CSV and TSV, for training data and for logs.

It is strict, since a stray quote or delimiter would otherwise cut or join rows unseen.
"""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from guardtrain import limits
from guardtrain.errors import InputError

_HEAD_LINES, _MOST_DELIMITERS = 100, 1_000_000
_DELIMITERS = "\t;,|"
"""A name is likelier to hold a comma than a tab or a semicolon."""


class Unfinished(InputError):
    """The file ends in the middle of a row."""


@dataclass(frozen=True)
class Header:
    index: int
    """How many lines stand above it."""
    names: list[str]
    dialect: dict[str, Any]

    def split(self, line: str) -> list[str]:
        return next(csv.reader([line], **self.dialect), [])


def take_head(lines: Iterator[str]) -> list[str]:
    """The first lines, among which the header must be."""
    head, size = [], 0
    for line in islice(lines, _HEAD_LINES):
        head.append(line)
        if (size := size + len(line)) > limits.LINE_CHARACTERS:
            break
    return head


def headers(
    head: list[str], quoting: bool = True, default: type[csv.Dialect] = csv.excel
) -> Iterator[Header]:
    """Each line as it would read if it were the header. The caller knows its header from a title by the names.

    A comment may be the header too, since `numpy.savetxt` writes it as one.
    """
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_CHARACTERS))
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    for index, line in enumerate(head):
        found = default
        with suppress(csv.Error):  # as with a single column
            found = sniffer.sniff(line[:2000].strip("\r\n"), _DELIMITERS)
        dialect: dict[str, Any] = {"delimiter": found.delimiter, "skipinitialspace": found.skipinitialspace}
        if line.count(found.delimiter) <= _MOST_DELIMITERS:
            names = _names(next(csv.reader([line.removeprefix("# ")], **dialect), []))
            if any(names):
                yield Header(
                    index, names, dialect | {"quoting": csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE}
                )


def _names(cells: list[str]) -> list[str]:
    return [cell.lstrip("\ufeff").strip() for cell in cells]


def rows(
    path: Path, lines: Iterable[str], header: Header, fix: str = "", has_comments: bool = False
) -> Iterator[tuple[int, list[str], bool]]:
    """Each row below the header: its first line's number, its cells, and whether a line end follows it.

    Blank rows, and repeats of the header as in files that were joined, are left out. A row may be short.
    """
    line, characters, delimiters = "", 0, 0
    width, delimiter = len(header.names), header.dialect["delimiter"]

    def within_limits() -> Iterator[str]:
        """Quotes can make one row of any number of lines."""
        nonlocal line, characters, delimiters
        for line in islice(lines, header.index + 1, None):
            characters, delimiters = characters + len(line), delimiters + line.count(delimiter)
            if characters > limits.LINE_CHARACTERS or delimiters > _MOST_DELIMITERS:
                limit = f"{limits.LINE_CHARACTERS:,} characters or {_MOST_DELIMITERS:,} delimiters in a row"
                raise limits.beyond(f"{path}, line {number},", limit)
            yield line

    parser, number = csv.reader(within_limits(), strict=True, **header.dialect), header.index + 2
    try:
        for cells in parser:
            is_comment = has_comments and bool(cells) and cells[0].startswith("#") and cells[0] != "#N/A"
            is_no_row = is_comment or (len(cells) != width and not "".join(cells).strip())
            is_header = (
                len(cells) > 1 and cells[-1].strip() == header.names[-1] and _names(cells) == header.names
            )
            if not (is_no_row or is_header):
                if "".join(cells[width:]).strip():
                    raise InputError(
                        f"{path}, line {number}, has {len(cells)} cells, and the header has {width}. Quote those "
                        f"that hold {delimiter!r} or a line end."
                    )
                yield number, cells, line[-1] in "\r\n"
            number, characters, delimiters = header.index + 2 + parser.line_num, 0, 0
    except csv.Error as error:
        # A quote that an earlier line left open has swallowed rows, which is worse than a cut.
        is_cut = line[-1] not in "\r\n" and characters == len(line) and line.count('"') % 2
        raise (Unfinished if is_cut else InputError)(
            f"{path}, line {number}, has a quote that is not closed or not doubled ({error}). Fix that row.{fix}"
        ) from None
