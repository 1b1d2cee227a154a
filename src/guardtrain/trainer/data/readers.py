"""Finds data files, and reads those that hold text in bounded memory, as pieces of documents."""

import csv
import glob
import json
import re
from collections.abc import Iterator
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from guardtrain import limits, tables, text
from guardtrain.errors import InputError, choices
from guardtrain.records.console import say
from guardtrain.trainer.data.formats import FORMATS, Piece, Reading, format_of, suffix_of

_PIECE, _RECORD_PIECE = 2**16, 2**20
_ROWS, _TITLE_LINES = 256, 10
PAPERWORK = re.compile(r"(readme|licen[cs]e|changelog|citation|notice|dataset_infos?)\b", re.IGNORECASE)
_ENCODING_FIX = "Save it as UTF-8, or name its encoding, as in data.encoding=cp1252, utf-16-le or utf-8."
_QUOTING_FIX = " If quotes are ordinary characters in this file, set data.quoting=false."


def matches(pattern: str) -> list[Path]:
    """The paths that a glob matches. A path that exists is taken as it is, even if it looks like a glob."""
    path = Path(pattern).expanduser()
    return [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))


def files_under(folder: Path) -> list[Path]:
    """Every file under `folder` that is not hidden."""
    visible = (folder / name for name in glob.glob("**", root_dir=folder, recursive=True))
    return sorted(filter(Path.is_file, visible))


def find_files(patterns: list[str], reading: Reading | None = None) -> list[Path]:
    """Files, folders and globs, each in the order of its names. A folder gives the files of known types."""
    files = []
    for pattern in patterns:
        found: list[Path] = []
        others: list[Path] = []
        for match in matches(pattern):
            inside = files_under(match) if match.is_dir() else [match]
            taken = _data_among(inside, reading or Reading()) if match.is_dir() else inside
            found += taken
            others += sorted(set(inside) - set(taken))
        if not found:
            is_folder = Path(pattern).expanduser().is_dir()
            problem = f"holds no {', '.join(FORMATS)} files" if is_folder else "does not exist"
            raise InputError(
                f"The data path {pattern} {problem}. Set data.path to a file, a folder or a glob."
            )
        if others:
            say(
                f"Leaving out {others[0]}{' and others' * (len(others) > 1)}: a folder gives only what looks "
                "like its data. To read another file, name it in data.path."
            )
        files += found
    return list(dict.fromkeys(files))


def _data_among(files: list[Path], reading: Reading) -> list[Path]:
    """Leave out what often lies beside a corpus: a README, a table of metadata, an array of statistics."""
    known = [file for file in files if suffix_of(file) in FORMATS]
    texts = {file for file in known if format_of(file) == "text"}
    # Among other texts, or alone, a README is a document like any other.
    if len(texts) < len(known) and all(PAPERWORK.fullmatch(file.stem) for file in texts):
        known = [file for file in known if file not in texts]
    has_corpus = any(format_of(file) not in ("csv", "tsv", "npy") for file in known)

    def is_data(file: Path) -> bool:
        if format_of(file) not in ("csv", "tsv"):
            return format_of(file) != "npy"
        head = tables.take_head(text.read_lines(file, reading.encoding or "utf-8", errors="replace"))
        return any(_columns(header, reading.field) for header in _headers(file, head, reading))

    return list(filter(is_data, known)) if has_corpus else known


def read_documents(path: Path, reading: Reading) -> Iterator[Piece]:
    """Read a file of text in the format that its name says."""
    match format_of(path):
        case "jsonl":
            return read_jsonl(path, reading)
        case "csv" | "tsv":
            return read_table(path, reading)
        case "parquet" | "arrow":
            return read_column(path, reading.field)
    return read_text(path, reading)


def _lines(path: Path, reading: Reading, **options: Any) -> Iterator[str]:
    convert = (
        "" if suffix_of(path) in FORMATS else f"If it is no text, convert it to one of {', '.join(FORMATS)}. "
    )
    return text.read_lines(path, reading.encoding, fix=convert + _ENCODING_FIX, **options)


def _pieces_of(value: Any, field: str, number: int, where: str) -> Iterator[Piece]:
    """The document that one record holds in `field`. An empty one has no pieces."""
    if not isinstance(value, str):
        raise InputError(f"{where} has {str(value)[:40]} in {field!r}, not text. Fix it, or set data.field.")
    if len(value) > limits.LINE_CHARACTERS:
        raise limits.beyond(where, f"{limits.LINE_CHARACTERS:,} characters")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(
            f"{where} holds half of a surrogate pair, which is not text. Fix that line."
        ) from None
    for start in range(0, len(value), _RECORD_PIECE):
        yield Piece(value[start : start + _RECORD_PIECE], number, start == 0)


def read_text(path: Path, reading: Reading) -> Iterator[Piece]:
    """One document, without the blank space around it, cut between lines where it can be."""
    held, line, is_first = "", 1, True
    for more in _lines(path, reading, cut_at=_PIECE):
        if is_first and not held and more == "\n":
            line += 1
            continue
        held += more
        while len(held) >= _PIECE:
            # Blank space stays with the piece that follows it, which is how tokenisers split.
            part = held[:_PIECE].rstrip()
            cut = len(part[: max(part.rfind("\n"), 0) or max(part.rfind(" "), 0)].rstrip()) or _PIECE
            yield Piece(held[:cut], line, is_first)
            held, line, is_first = held[cut:], line + held.count("\n", 0, cut), False
    if held.strip():
        yield Piece(held.rstrip() + "\n", line, is_first)


def read_jsonl(path: Path, reading: Reading) -> Iterator[Piece]:
    field = reading.field
    for number, line in enumerate(_lines(path, reading), 1):
        if line.isspace():
            continue
        where = f"{path}, line {number},"
        try:
            record = limits.load_json(line.lstrip("\ufeff"), where)  # joined files keep their marks
        except json.JSONDecodeError as error:
            raise InputError(
                f"{where} is not JSON ({error.msg}). Each line must be one whole object."
            ) from None
        if not isinstance(record, dict):
            raise InputError(f'{where} is not an object. Write each document as {{"{field}": "..."}}.')
        if field not in record:
            raise InputError(f"{where} has no field {field!r}. Set data.field. {choices(field, record)}")
        yield from _pieces_of(record[field], field, number, where)


def read_table(path: Path, reading: Reading) -> Iterator[Piece]:
    """One document from each row of CSV or TSV."""
    field, lines = reading.field, _lines(path, reading, newline="")
    head = tables.take_head(lines)
    candidates = _headers(path, head, reading)
    if not candidates:
        return
    if not (header := next((each for each in candidates if _columns(each, field)), None)):
        names = [name[:40] for name in candidates[0].names[:50]]
        raise InputError(
            f"{path} has no column {field!r}. Set data.field, or add a header row if it has none. "
            + choices(field, names)
        )
    column, *others = _columns(header, field)
    if others:
        raise InputError(f"{path} has {len(others) + 1} columns named {field!r}. Rename the others.")
    if header is not candidates[0]:
        say(f"Leaving out what stands above the header of {path}, which is in line {header.index + 1}.")
    least = max(index for index, name in enumerate(header.names) if name) + 1
    comment = None
    keeps_line_ends = cache(partial(_has_mixed_line_ends, path, reading))
    for line, cells, _ in tables.rows(path, chain(head, lines), header, _QUOTING_FIX):
        where = f"{path}, line {line},"
        if len(cells) < least and cells[0].startswith("#"):
            comment = comment or line
            continue
        if len(cells) < least:
            raise InputError(
                f"{where} has {len(cells)} of the header's {least} cells. Quote those that hold a line end."
            )
        document = cells[column]
        if "\r" in document and not keeps_line_ends():
            document = document.replace("\r\n", "\n").replace("\r", "\n")
        yield from _pieces_of(document, field, line, where)
    if comment:
        say(f"Leaving out the comments in {path}, which begin with # and lack cells, as line {comment} does.")


def _headers(path: Path, head: list[str], reading: Reading) -> list[tables.Header]:
    """The first line that is no comment, the comments above it, and those that may follow a title."""
    found = list(
        tables.headers(head, reading.quoting, csv.excel_tab if format_of(path) == "tsv" else csv.excel)
    )
    first = next((place for place, each in enumerate(found) if not head[each.index].startswith("#")), 0)
    return found[first : first + 1] + found[:first] + found[first + 1 : first + 1 + _TITLE_LINES]


def _columns(header: tables.Header, field: str) -> list[int]:
    alike = [index for index, name in enumerate(header.names) if name.casefold() == field.casefold()]
    return [index for index in alike if header.names[index] == field] or alike


def _has_mixed_line_ends(path: Path, reading: Reading) -> bool:
    """If all are CRLF, that is just how the file was saved. If they are mixed, those in a cell are the document's."""
    return len({line[len(line.rstrip("\r\n")) :] for line in _lines(path, reading, newline="")} - {""}) > 1


def read_column(path: Path, field: str) -> Iterator[Piece]:
    """Read one document from each row of a Parquet or Arrow file."""
    try:
        import pyarrow
    except ImportError:
        raise InputError(f"Reading {path} needs pyarrow. Install guardtrain's `parquet` extra.") from None
    kind, row = format_of(path).title(), 0
    try:
        with pyarrow.OSFile(str(path)) as file:
            names, batches = _parquet_batches(file, field) if kind == "Parquet" else _arrow_batches(file)
            if field not in names:
                raise InputError(f"{path} has no column {field!r}. Set data.field. {choices(field, names)}")
            for batch in batches:
                for value in batch.column(batch.schema.names.index(field)):
                    row += 1
                    yield from _pieces_of(value.as_py(), field, row, f"{path}, row {row},")
    except UnicodeDecodeError:
        raise InputError(f"{path}, row {row}, is not UTF-8 text. Fix that row.") from None
    except (pyarrow.ArrowException, OSError) as error:
        after = f" after row {row}" * bool(row)
        raise InputError(
            f"{path} is not a readable {kind} file{after} ({error}). Copy it again, or unpack it."
        ) from None


def _parquet_batches(file: Any, field: str) -> tuple[list[str], Iterator[Any]]:
    import pyarrow.parquet

    # By default pyarrow reads ahead, by whole row groups, and one of those may be the whole file.
    table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    return table.schema_arrow.names, table.iter_batches(_ROWS, columns=[field])


def _arrow_batches(file: Any) -> tuple[list[str], Iterator[Any]]:
    """`datasets` writes Arrow's stream format, and most other programs its file format."""
    import pyarrow.ipc

    if file.read_at(6, 0) == b"ARROW1":
        table = pyarrow.ipc.open_file(file)
        return table.schema.names, map(table.get_batch, range(table.num_record_batches))
    file.seek(0)
    stream = pyarrow.ipc.open_stream(file)
    return stream.schema.names, stream


def builtin_text() -> str:
    """Python's language reference, which every Python has. Topics overlap, so each paragraph is kept once."""
    from pydoc_data.topics import topics

    paragraphs = (
        paragraph.strip("\n") for name in sorted(topics) for paragraph in topics[name].split("\n\n")
    )
    return "\n\n".join(dict.fromkeys(filter(None, paragraphs))) + "\n"
