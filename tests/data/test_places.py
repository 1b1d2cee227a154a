"""From a token back to its line or row, and to an excerpt."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from guardtrain.trainer.data import token_files
from guardtrain.trainer.data.excerpts import excerpt
from guardtrain.trainer.data.places import Place, Places
from guardtrain.trainer.data.store import build_store, open_store
from guardtrain.trainer.data.tokenizer import ByteTokenizer, load_tokenizer


@pytest.fixture(params=["bytes", "BPE", "no line ends"])
def tokenizer(request, tmp_path):
    if request.param == "bytes":
        return ByteTokenizer()
    if request.param == "BPE":
        made = Tokenizer(models.BPE())
        made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(special_tokens=["</s>"], show_progress=False)
    else:
        made = Tokenizer(models.WordLevel(unk_token="?"))
        made.pre_tokenizer = pre_tokenizers.Whitespace()
        trainer = trainers.WordLevelTrainer(special_tokens=["?"], show_progress=False)
    made.train_from_iterator(["é é hay\n\nZ\n"], trainer)
    made.save(str(tmp_path / "tokenizer.json"))
    return load_tokenizer(str(tmp_path))


def opened(files, tokenizer, tmp_path):
    store = build_store(files, tokenizer, cache=tmp_path / "cache", vocab_size=256)
    return (tokens := open_store(store)), Places(store, len(tokens))


def test_a_token_is_traced_to_its_file_and_line(tokenizer, tmp_path):
    contents = {
        "a.txt": "\r\n\r\n" + "é é hay\r\n\r\n" * 20_000 + "Z hay\r\nhay",  # several pieces long
        "b.jsonl": "\n\n".join(json.dumps({"text": text}) for text in ("hay\nhay", "", "hay\nZ", "hay")),
        "c.csv": 'id,text\n1,"hay\nhay"\n2,"hay\nZ"\n',
        "d.txt": "Z",
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content.encode())
    tokens, places = opened([tmp_path / name for name in contents], tokenizer, tmp_path)
    needles = np.flatnonzero(tokens == tokenizer.encode(["Z"])[0][0]).tolist()
    found = [places.at(token) for token in needles]
    assert [(place.file, place.number) for place in found] == [(0, 40_003), (1, 5), (2, 4), (3, 1)]
    assert excerpt(tokens, found[0], needles[0], tokenizer, tokenizer.separator) == "Z hay"
    assert [place.number for place in places.between(needles[1], needles[2] + 1)] == [5, 7, 2, 4]


def test_an_array_of_tokens_has_rows_if_it_has_two_dimensions(tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "_TOKENS", 50)
    np.save(tmp_path / "a.npy", np.arange(120))
    np.save(tmp_path / "b.npy", np.arange(120).reshape(-1, 12))
    _, places = opened([tmp_path / "a.npy", tmp_path / "b.npy"], ByteTokenizer(), tmp_path)
    assert places.between(119, 240) == [
        Place(0, 0, 0, 120),
        *(Place(1, row + 1, 120 + 12 * row, 132 + 12 * row) for row in range(10)),
    ]


def quoted(text, at=0):
    tokens = np.frombuffer(f"before\0{text}\0after".encode(), np.uint8)
    return excerpt(tokens, Place(0, 1, 7, len(tokens) - 5), 7 + at, ByteTokenizer(), 0)


def test_an_excerpt_is_short_plain_and_stays_in_its_document():
    assert quoted("\x1b[2J\a\u202e[red]é\r\n.", at=3) == r"\x1b[2J\x07\u202e[red]é\r\n."
    assert quoted("a" * 500 + "b" * 500, at=500) == f"...{'b' * 80}..."
    assert quoted("é" * 500 + "b", at=1000) == f"...{'é' * 79}b"
    assert quoted("é" * 500, at=301) == f"...{'é' * 80}..."


def test_tokens_that_the_tokenizer_does_not_know_are_shown_as_numbers():
    assert excerpt(np.array([50256, 7, 300]), Place(0, 0, 0, 3), 1, ByteTokenizer(), 0) == "50256 7 300"
