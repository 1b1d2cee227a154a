"""Finds data files, and reads those that hold text in bounded memory, as pieces of documents."""

import glob
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from guardtrain.errors import InputError, choices
from guardtrain.limits import LINE_CHARACTERS
from guardtrain.records.console import say
from guardtrain.text import open_text
from guardtrain.trainer.data.delimited import has_column, read_delimited
from guardtrain.trainer.data.formats import (
    ENCODING_FIX,
    FORMATS,
    Piece,
    Reading,
    format_of,
    pieces_of,
    suffix_of,
    too_long,
    unpacked_name,
)

_PIECE = 2**16
_ROWS = 256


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
    """Leave out what often lies beside a corpus: a table of metadata, an array of statistics, its own archive."""
    known = dict.fromkeys(file for file in files if suffix_of(file) in FORMATS)
    has_corpus = any(format_of(file) not in ("csv", "tsv", "npy") for file in known)

    def is_data(file: Path) -> bool:
        twin = file.with_name(unpacked_name(file))
        if twin != file and twin in known and file.suffix.lower() != ".gz":
            return False  # zstd keeps the archive when it unpacks one, and gzip does not
        if has_corpus and format_of(file) in ("csv", "tsv"):
            return has_column(file, reading)
        return not (has_corpus and format_of(file) == "npy")

    return list(filter(is_data, known))


def read_documents(path: Path, reading: Reading) -> Iterator[Piece]:
    """Read a file of text in the format that its name says."""
    match format_of(path):
        case "jsonl":
            return read_jsonl(path, reading.field, reading.encoding)
        case "csv" | "tsv":
            return read_delimited(path, reading)
        case "parquet" | "arrow":
            return read_column(path, reading.field)
    return read_text(path, reading.encoding)


def read_text(path: Path, encoding: str | None) -> Iterator[Piece]:
    """One document, without the blank space around it, cut between lines where it can be."""
    held, is_first = "", True
    is_named = suffix_of(path) in FORMATS
    fix = (
        ENCODING_FIX
        if is_named
        else f"If it is no text, convert it to one of {', '.join(FORMATS)}. {ENCODING_FIX}"
    )
    with open_text(path, encoding, fix) as file:
        while True:
            held = held.lstrip("\n") if is_first else held
            if more := file.read(_PIECE - len(held)):
                held += more
                continue
            line = file.line - held.count("\n")
            if len(held) < _PIECE:
                break
            # Blank space stays with the piece that follows it, which is how tokenisers split.
            cut = len(held[: max(held.rstrip().rfind("\n"), 0) or max(held.rstrip().rfind(" "), 0)].rstrip())
            yield Piece(held[: cut or _PIECE], line, is_first)
            held, is_first = held[cut or _PIECE :], False
    if held.strip():
        yield Piece(held.rstrip() + "\n", line, is_first)


def read_jsonl(path: Path, field: str, encoding: str | None) -> Iterator[Piece]:
    with open_text(path, encoding, ENCODING_FIX) as file:
        while True:
            number, where = file.line, f"{path}, line {file.line},"
            if not (line := file.readline(LINE_CHARACTERS + 1)):
                return
            if len(line) > LINE_CHARACTERS:
                raise too_long(where)
            if line.isspace():
                continue
            try:
                record = json.loads(line.lstrip("\ufeff"))  # joined files keep their marks
            except RecursionError:
                raise InputError(f"{where} nests too deeply. Keep records under 500 levels.") from None
            except ValueError as error:
                reason = getattr(error, "msg", error)
                raise InputError(
                    f"{where} is not JSON ({reason}). Each line must be one whole object."
                ) from None
            if not isinstance(record, dict):
                raise InputError(f'{where} is not an object. Write each document as {{"{field}": "..."}}.')
            if field not in record:
                raise InputError(f"{where} has no field {field!r}. Set data.field. {choices(field, record)}")
            yield from pieces_of(record[field], field, number, where)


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
                    yield from pieces_of(value.as_py(), field, row, f"{path}, row {row},")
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
