"""The same documents, or the same tokens, in each form that is read."""

import bz2
import csv
import gzip
import io
import json
import lzma

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from guardtrain import limits
from guardtrain.errors import InputError
from guardtrain.trainer.data import token_files

DOCUMENTS = ["one, é; a|b", 'two\n\n"lines"\tand a tab', " padded ", "NA", "007", '"quoted"', "text"]
EXPECTED = list("\0".join(DOCUMENTS).encode())
LINES = "".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS).encode()
TOKENS = np.arange(1, 241)


def table(documents=DOCUMENTS, header=("id", "text"), **dialect):
    out = io.StringIO()
    rows = [[text] if len(header) == 1 else [index, text] for index, text in enumerate(documents)]
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return out.getvalue()


def npy(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


def arrow(values, writer=pa.ipc.new_stream):
    data = pa.table({"id": range(len(values)), "text": values})
    with writer(out := io.BytesIO(), data.schema) as file:
        file.write_table(data, 3)
    return out.getvalue()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


PACKERS = {"gz": gzip.compress, "zst": zstd, "xz": lzma.compress, "bz2": bz2.compress}


@pytest.mark.parametrize("suffix", PACKERS)
def test_packed_files_under_any_name_and_in_several_parts(tokens, suffix):
    pack = PACKERS[suffix]
    assert tokens(f"a.jsonl.{suffix.upper()}", pack(LINES[:1]) + pack(LINES[1:])) == EXPECTED
    assert tokens("b.jsonl", pack(LINES + b"\n")) == EXPECTED
    assert tokens(f"c.csv.{suffix}", pack(table().encode("utf-16"))) == EXPECTED
    assert tokens(f"d.npy.{suffix}", pack(npy(TOKENS))) == TOKENS.tolist()
    whole = pack(LINES * 50)
    for damaged in (whole[:-9], whole[:12] + bytes(20) + whole[32:]):
        with pytest.raises(InputError, match=rf"e\.jsonl\.{suffix} is a damaged"):
            tokens(f"e.jsonl.{suffix}", damaged)


def test_a_file_that_a_browser_unpacked_and_one_from_pzstd(tokens):
    assert tokens("a.jsonl.gz", LINES) == EXPECTED
    assert (
        tokens("b.jsonl.zst", bytes.fromhex("502a4d18 04000000 00000000") + zstd(LINES + b"\n")) == EXPECTED
    )


FORMS = {
    "plain.csv": table(),
    "excel.csv": table(lineterminator="\r\n").encode("utf-8-sig"),
    "converted.csv": table().replace("\n", "\r\n"),
    "old mac.csv": table().replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.TSV": table(delimiter="\t"),
    "tabs.csv": table(delimiter="\t", quoting=csv.QUOTE_ALL),
    "one column.csv": table(header=["text"]),
    "title.csv": "Our corpus,\n\n" + table(header=["", "Text "]) + ",\n\n",
    "comments.csv": "# Columns: id,text\n#\n" + table(DOCUMENTS[:2]) + "# more\n" + table(DOCUMENTS[2:]),
    "names with commas.tsv": table(header=["id, from 0", "text"], delimiter="\t"),
    "one column.tsv": table(header=["text"], delimiter="\t"),
    "header as a comment.csv": "# " + table(),
    "joined.csv": table(DOCUMENTS[:2]) + "\ufeff" + table(["", *DOCUMENTS[2:]]).rstrip(),
    "stream.arrow": arrow(DOCUMENTS),
    "file.arrow": arrow(pa.array(DOCUMENTS, pa.large_string()).dictionary_encode(), pa.ipc.new_file),
}


@pytest.mark.parametrize("name", FORMS)
def test_tables(tokens, name):
    assert tokens(name, FORMS[name]) == EXPECTED


@pytest.mark.parametrize("ending", ["\n", "\r\n"], ids=["LF", "CRLF"])
def test_a_cell_keeps_line_ends_of_its_own(tokens, ending):
    documents = ["a\r\nb", "c\nd"]
    assert bytes(tokens("a.csv", table(documents, lineterminator=ending))) == "\0".join(documents).encode()


def test_a_tsv_without_quoting_is_refused_until_the_setting_says_so(tokens):
    with pytest.raises(InputError, match=r"line 2, has a quote.*data\.quoting=false"):
        tokens("a.tsv", 'id\ttext\n1\t"Hi," she said\n2\t"b"\n')
    assert bytes(tokens("a.tsv", quoting=False)) == b'"Hi," she said\0"b"'
    assert tokens("b.tsv", 'text\n"b"\n') != tokens("b.tsv", quoting=False)


def test_a_long_cell_gives_the_tokens_of_a_long_line(tokens):
    text = 'word, "word"\n' * 100_000
    assert tokens("a.csv", table([text])) == tokens("a.jsonl", json.dumps({"text": text}))


def test_the_limit_on_a_line_holds_in_every_form(tokens, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LINE_CHARACTERS", 1000)
    documents = ["a" * 980, "b\n" * 501]
    pyarrow.parquet.write_table(pa.table({"text": documents}), tmp_path / "a.parquet")
    for name, content in {
        "a.jsonl.xz": lzma.compress("".join(json.dumps({"text": d}) + "\n" for d in documents).encode()),
        "a.csv": table(documents),
        "a.arrow": arrow(documents),
        "a.parquet": None,
    }.items():
        with pytest.raises(InputError, match=rf"{name}, (line|row) [23], is past the limit of 1,000"):
            tokens(name, content)


ARRAYS = {
    "uint8": TOKENS.astype("u1"),
    "big-endian": TOKENS.astype(">i4"),
    "uint64": TOKENS.astype("u8"),
    "rows": TOKENS.reshape(-1, 12),
    "columns": np.asfortranarray(TOKENS.reshape(-1, 12)),
}


@pytest.mark.parametrize("form", ARRAYS)
def test_numpy_arrays(tokens, form, monkeypatch):
    monkeypatch.setattr(token_files, "_TOKENS", 50)
    assert tokens("a.npy", npy(ARRAYS[form])) == TOKENS.tolist()


@pytest.mark.parametrize(("dtype", "name"), [("<u4", "uint32"), ("<i8", "uint64"), (">u4", ">u4")])
def test_wide_tokens_are_refused_until_their_width_is_named(tokens, dtype, name):
    misread = tokens("a.bin", TOKENS.astype(dtype).tobytes(), vocab_size=2**16, token_dtype="uint16")
    with pytest.raises(InputError, match=f"a.bin seems to hold .*-bit.*data.token_dtype={name},"):
        tokens("a.bin", vocab_size=2**16)  # although the cache now has it as 16-bit
    assert tokens("a.bin", vocab_size=2**16, token_dtype=name) == TOKENS.tolist() != misread


def test_a_vocabulary_beyond_16_bits_leaves_no_doubt(tokens, capsys):
    wide = TOKENS * 500
    assert tokens("a.bin", wide.astype("<u4").tobytes(), vocab_size=128256) == wide.tolist()
    assert "32-bit" in capsys.readouterr().out
    with pytest.raises(InputError, match="32-bit"):
        tokens("a.bin", vocab_size=50257)


HEALTHY = {
    "four letters": TOKENS % 4,
    "mostly padding": np.where(TOKENS % 60 < 5, TOKENS * 200, 0),
    "all zero": TOKENS * 0,
    "two tokens": np.array([50256, 0]),
    "spread": TOKENS * 200,
}


@pytest.mark.parametrize("form", HEALTHY)
@pytest.mark.parametrize("vocab_size", [50257, 128256])
def test_healthy_16_bit_tokens_are_read_as_they_are(tokens, form, vocab_size):
    assert tokens("a.bin", HEALTHY[form].astype("<u2").tobytes(), vocab_size=vocab_size) == list(
        HEALTHY[form]
    )


BAD = {
    "extra.csv": ('id,text\n1,"a\nb"\n2,c,d\n', r"line 4, has 3 cells, and the header has 2"),
    "short.csv": ("text,id\na,1\nb\n", r"line 3, has 1 of the header's 2"),
    "open.csv": ('id,text\n1,"a\n2,b\n', r"line 2, has a quote that is not closed"),
    "column.csv": ("id;txt\n1;a\n", "has no column 'text'.*Did you mean txt"),
    "twice.csv": ("text,text\na,b\n", "has 2 columns named 'text'"),
    "header.csv": ("id,text\n", "is empty"),
    "latin.csv": ("text\na\ncafé\n".encode("cp1252"), "line 3, is not UTF-8"),
    "null.arrow": (arrow(["a", "b", "c", None]), "row 4, has None"),
    "cut.arrow": (arrow(DOCUMENTS)[:-20], "not a readable Arrow file after row 6"),
    "floats.npy": (npy(TOKENS / 2), "holds float64"),
    "pickle.npy": (npy(np.array([[1], [1, 2]], object)), "no array of tokens"),
    "cube.npy": (npy(TOKENS.reshape(2, 2, -1)), r"shape \(2, 2, 60\)"),
    "mask.npy": (npy(np.array([[1, 2], [3, -100]])), "row 2, token 2, is -100"),
    "large.npy": (npy(np.array([1, 2**32 + 1])), "token 2, is 4294967297, outside the vocabulary"),
    "cut.npy": (npy(TOKENS)[:-8], "is cut short"),
    "head.npy": (npy(TOKENS)[:30], "is cut short"),
    "bare.npy": (TOKENS.astype("<u2").tobytes(), "no NumPy header.*data.token_dtype"),
    "empty.npy": (npy(TOKENS[:0]), "is empty"),
    "picture.txt": (b"\x89PNG\r\n\x1a\n\0\0", "seems to be a binary file"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_names_the_file_and_the_row(tokens, name):
    content, complaint = BAD[name]
    with pytest.raises(InputError, match=f"{name}.*{complaint}"):
        tokens(name, content)


def test_a_folder_leaves_out_what_only_lies_beside_its_corpus(tokens, tmp_path, capsys):
    (tmp_path / "corpus").mkdir()
    for name, content in {
        "a.txt": b"a",
        "b.txt.xz": lzma.compress(b"b"),
        "c.csv": b"id,text\n1,c\n",
        "lengths.npy": npy(TOKENS),
        "metadata.csv": b"file,author\na.txt,me\n",
    }.items():
        (tmp_path / "corpus" / name).write_bytes(content)
    assert bytes(tokens("corpus")) == b"a\n\0b\n\0c"
    assert "lengths.npy and others" in capsys.readouterr().out


@pytest.mark.parametrize("start", [b"\x1f\x8b\x01\x00", b"BZh9"], ids=["gzip", "bzip2"])
def test_bare_tokens_may_begin_like_a_packed_file(tokens, start):
    content = start + TOKENS.astype("<u2").tobytes()
    assert tokens("a.bin", content, vocab_size=50257) == np.frombuffer(content, "<u2").tolist()


def test_a_nul_is_a_character_like_any_other(tokens):
    assert bytes(tokens("a.txt", "some\0text\n")) == b"some\0text\n"
    assert bytes(tokens("a.csv", "id,text\n1,a\0b\n")) == b"a\0b"
