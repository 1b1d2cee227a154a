import gzip
import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guardtrain import limits
from guardtrain.errors import InputError
from guardtrain.trainer.data import readers
from guardtrain.trainer.data.batches import Sequences, hold_out, shuffled

TEXT = "Première ligne\n\n  second line ✓\nthird\n"
DOCUMENTS = ["one é", "two\nlines", "three"]
LINES = "".join(
    json.dumps({"id": i, "text": text}, ensure_ascii=False) + "\n" for i, text in enumerate(DOCUMENTS)
)


SAVED_AS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: f"\n\n{text}\n \n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them(tokens, form):
    suffix = ".GZ" * (form == "gzip")
    assert tokens(f"mes données [1].TXT{suffix}", SAVED_AS[form](TEXT)) == list(TEXT.encode())
    assert tokens(f"mes données.JSONL{suffix}", SAVED_AS[form](LINES)) == list("\0".join(DOCUMENTS).encode())


@pytest.mark.parametrize(
    "text",
    [TEXT * 9000, "word " * 50000 + "end\n", "x" * 200000 + "\n", "a" + "\n" * 200000 + "b\n"],
    ids=range(4),
)
def test_long_text_is_cut_into_pieces_and_loses_nothing(tokens, text):
    assert bytes(tokens("long.txt", text)) == text.encode()


def test_a_named_encoding(tokens):
    assert tokens("a.txt", "café\n".encode("cp1252"), encoding="cp1252") == list("café\n".encode())


def test_folders_and_globs_go_in_order_and_skip_hidden_files(tokens, tmp_path):
    for name in ("b.txt", "a.md", ".hidden.txt", "picture.png"):
        tokens(f"corpus/{name}", name)
    assert bytes(tokens("corpus")) == b"a.md\n\0b.txt\n"
    assert bytes(tokens("cor*/*.txt")) == b"b.txt\n"


def test_parquet(tokens, tmp_path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(
        pyarrow.table({"body": DOCUMENTS, "gap": ["a", None, "c"]}), tmp_path / "a.parquet"
    )
    assert tokens("a.parquet", field="body") == tokens("a.jsonl", LINES)
    for field, complaint in (("text", "no column 'text'.*body"), ("gap", "row 2")):
        with pytest.raises(InputError, match=complaint):
            tokens("a.parquet", field=field)


def llm_c(magic, dtype, values, count=None):
    return (
        np.array([magic, 1, count or len(values), *[0] * 253], "<i4").tobytes()
        + np.array(values, dtype).tobytes()
    )


def test_token_files_of_nanogpt_and_llm_c(tokens):
    assert tokens("a.bin", np.array([1, 50256, 3], "<u2").tobytes(), vocab_size=50257) == [1, 50256, 3]
    assert tokens("b.bin", llm_c(20240520, "<u2", [4, 5]), vocab_size=50257) == [4, 5]
    assert tokens("c.bin", llm_c(20240801, "<u4", [128000, 7]), vocab_size=128256) == [128000, 7]


def test_a_hugging_face_tokenizer_with_its_end_token(tokens, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"?": 0, "one": 1, "two": 2, "three": 300, "<stop>": 4}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(1)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<stop>"}')
    assert tokens("a.jsonl", LINES, tokenizer=str(tmp_path)) == [1, 0, 4, 2, 0, 4, 300]


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.txt", "ok\nok\ncafé\n".encode("cp1252"), r"a\.txt, line 3, is not UTF-8.*data\.encoding"),
        ("a.txt", "no mark".encode("utf-16-le"), r"begins like utf-16-le text.*data\.encoding"),
        ("a.txt", " \n", "is empty"),
        ("a.txt.gz", gzip.compress(b"text" * 100)[:-12], "damaged gzip"),
        ("a.jsonl", LINES + '{"text": "torn', r"a\.jsonl, line 4, is not JSON"),
        ("a.jsonl", '\n{"txt": "a"}', r"line 2, has no field 'text'.*Did you mean txt"),
        ("a.jsonl", '{"text": null}', r"line 1, has None in 'text'"),
        ("a.jsonl", '["a"]', "line 1, is not an object"),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1, holds half"),
        ("a.jsonl", "[" * 10**6, "line 1, is past the limit of 500 levels"),
        ("a.bin", np.array([1, 2, 256], "<u2").tobytes(), r"token 3, is 256, outside the vocabulary"),
        ("a.bin", b"\1\0\1", "is cut short"),
        ("a.bin", llm_c(20240520, "<u2", [1, 2], count=9), "header says 9"),
        ("a.parquet", "not parquet", "not a readable Parquet"),
        ("absent.txt", None, "does not exist"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_input_names_the_file_and_the_place_and_leaves_no_store(
    tokens, tmp_path, name, content, complaint
):
    with pytest.raises(InputError, match=complaint):
        tokens(name, content)
    assert not [path for path in tmp_path.glob(".cache/*") if path.is_dir()]


def test_a_line_past_the_limit_is_refused(tokens):
    with pytest.raises(InputError, match="line 1, is past the limit"):
        tokens("a.jsonl", b"x" * (limits.LINE_CHARACTERS + 2))


def test_the_store_is_keyed_by_content_and_built_once_by_many(tmp_path):
    code = (
        "import sys, pathlib; from guardtrain.trainer.data.store import *;"
        "from guardtrain.trainer.data.tokenizer import *;"
        "p = build_store([pathlib.Path(sys.argv[1])], ByteTokenizer(), cache=pathlib.Path('cache'), vocab_size=256);"
        "print(p, (p / 'tokens.bin').stat().st_ino, len(open_store(p)))"
    )
    for name in "abc":
        (tmp_path / name).write_text(TEXT * 100_000, encoding="utf-8")
    builders = [
        subprocess.Popen([sys.executable, "-c", code, name], cwd=tmp_path, stdout=subprocess.PIPE)
        for name in "abc"
    ]
    (answer,) = {builder.communicate()[0] for builder in builders}
    assert int(answer.split()[-1]) == len(TEXT.encode()) * 100_000


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.integers(1, 600), st.text(max_size=3, alphabet="abc"))
def test_the_shuffle_is_a_permutation(count, key):
    assert sorted(shuffled(index, count, key) for index in range(count)) == list(range(count))


def test_batches_depend_on_the_seed_and_cursor_alone_and_never_touch_validation():
    training, validation = hold_out(np.arange(1000), 0.1, 8)
    sequences = Sequences(training, 8, seed=0)
    whole = sequences.take(0, 300)
    assert np.array_equal(
        whole[100:116], np.concatenate([sequences.take(100 + 4 * rank, 4) for rank in range(4)])
    )
    assert len(set(whole[: sequences.count, 0])) == sequences.count and whole.max() < validation.min()
    assert not np.array_equal(whole, Sequences(training, 8, seed=1).take(0, 300))


def test_a_folder_says_what_it_leaves_out(tmp_path, capsys):
    for name in ("a.txt", "b.csv"):
        (tmp_path / name).touch()
    assert readers.find_files([str(tmp_path)]) == [tmp_path / "a.txt"]
    assert f"Leaving out {tmp_path / 'b.csv'}" in capsys.readouterr().out
