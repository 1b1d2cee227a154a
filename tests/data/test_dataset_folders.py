"""Hugging Face dataset folders, as downloaded and as saved."""

import glob
import gzip
import json
import sys
from pathlib import Path

import datasets
import pyarrow.parquet
import pytest

from guardtrain.errors import InputError
from guardtrain.trainer.data.dataset_folders import Selection, find_data
from guardtrain.trainer.data.formats import Reading
from guardtrain.trainer.data.readers import read_documents

CARD = "---\nlicense: mit\n---\nA card.\n"
CONFIGS = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: [en/b.jsonl, en/a*]}
  - {split: validation, path: en/c.jsonl}
- config_name: de
  data_dir: de
---
"""
ROOT = Path("my data [1]")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*names, readme=None):
    """Each file holds one document, which is its name."""
    for name in names:
        (path := ROOT / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".parquet":
            pyarrow.parquet.write_table(pyarrow.table({"text": [name]}), path)
            continue
        path.write_text(
            {".csv": f"text\n{name}", ".jsonl": json.dumps({"text": name})}.get(path.suffix, name)
        )
    if readme:
        (ROOT / "README.md").write_text(readme)


def read(path=ROOT, val_path=None, **selection):
    found = find_data([str(path)], [str(val_path)] if val_path else [], Reading(), Selection(**selection))
    return [[p.text.strip() for file in files for p in read_documents(file, Reading())] for files in found]


SHARD = "data/{}-0000{}-of-00002.parquet".format
LAYOUTS = {
    "shards": (CARD, [SHARD("train", 0), SHARD("train", 1)], [SHARD("validation", 0)], [SHARD("test", 0)]),
    "names": (None, ["my_train.csv"], ["dev.csv"], ["test.csv"]),
    "folders": ("No card.", ["train/a.jsonl", "train/b.jsonl"], ["val/a.jsonl"], ["test/a.jsonl"]),
    "text": (CARD, ["train.txt"], ["valid.txt"], ["test.txt", "LICENSE.txt"]),
    "no splits": (CARD, ["a.jsonl", "b.jsonl"], [], ["x.json", "dataset_infos.json", "script.py"]),
    "plain README": ("No card.", ["corpus.csv"], [], []),
    "one config downloaded": (CONFIGS, ["en/b.jsonl", "en/a.jsonl"], ["en/c.jsonl"], ["en/d.jsonl"]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_download_gives_its_training_and_validation_splits_and_nothing_else(layout, capsys):
    readme, training, validation, others = LAYOUTS[layout]
    write(*training, *validation, *others, readme=readme)
    assert read() == [training, validation]
    left_out = capsys.readouterr().out.partition("Leaving out")[2]
    assert ("README.md" in left_out) == bool(readme)
    assert ("the split test" in left_out) == ("test" in str(others))


def test_a_snapshot_in_the_hubs_cache_is_links_to_files_with_no_extension():
    write("train.jsonl", "test.jsonl", readme=CARD)
    (snapshot := Path(".cache/snapshots/abc")).mkdir(parents=True)
    for index, file in enumerate(sorted(ROOT.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(f".cache/{index}").absolute())
    assert read(snapshot) == [["train.jsonl"], []]


def test_of_several_configs_it_takes_the_default_or_the_one_that_is_named():
    write("en/a.jsonl", "de/train.jsonl", "de/test.jsonl", readme=CONFIGS)
    with pytest.raises(InputError, match=r"several configs\. Set data\.subset to one of en, de"):
        read()
    with pytest.raises(InputError, match="no config 'den'"):
        read(subset="den")
    assert read(subset="de", val_split="test") == [["de/train.jsonl"], ["de/test.jsonl"]]
    write(readme=CONFIGS.replace("data_dir: de", "data_dir: de\n  default: true"))
    assert read() == [["de/train.jsonl"], []]


def test_splits_with_other_names_are_chosen_by_the_user():
    write(SHARD("train_sft", 0), SHARD("test_sft", 0), readme=CARD)
    with pytest.raises(InputError, match=r"no split 'train'\. Set data\.split,.*test_sft, train_sft"):
        read()
    assert read(split="train_sft") == [[SHARD("train_sft", 0)], []]


def test_val_path_takes_the_place_of_the_validation_split_and_may_be_a_dataset():
    write("train.jsonl", "validation.jsonl", "test.jsonl", readme=CARD)
    assert read(val_path=ROOT / "test.jsonl") == [["train.jsonl"], ["test.jsonl"]]
    assert read(val_path=ROOT) == [["train.jsonl"], ["validation.jsonl"]]


def test_what_save_to_disk_writes():
    texts = {name: [f"{name} {i}" for i in range(30)] for name in ("train", "validation", "test")}
    splits = datasets.DatasetDict(
        {name: datasets.Dataset.from_dict({"text": t}) for name, t in texts.items()}
    )
    splits.save_to_disk("saved", num_shards={"train": 3})
    datasets.load_from_disk("saved").map(lambda row: {"text": "in a cache file beside the shards"})
    assert list(Path("saved/train").glob("cache-*.arrow"))
    assert read("saved") == [texts["train"], texts["validation"]]
    assert read("saved/train", "saved/test") == [texts["train"], texts["test"]]


def test_a_folder_of_text_is_no_dataset_without_a_card(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets.data_files", None)
    write("a.txt", "train.txt", readme="---\ntitle: Notes\n---")
    assert read() == [["---\ntitle: Notes\n---", "a.txt", "train.txt"], []]
    with pytest.raises(InputError, match=r"data\.split chooses a part of a Hugging Face dataset"):
        read(split="train")
    write(readme=CARD)
    with pytest.raises(InputError, match="`datasets` extra"):
        read()


DAMAGE = {
    "only a test split": ("test.jsonl", "{}", CARD, "no split 'train'"),
    "pointer": ("train.txt", "version https://git-lfs.github.com/spec/v1\n", CARD, "train.txt is a Git LFS"),
    "overlap": ("train_val.txt", "a", CARD, "train_val.txt is in both"),
    "YAML": ("a.txt", "a", "---\nconfigs: [\n---\n", "README.md is damaged"),
    "configs": ("a.txt", "a", "---\nconfigs: [a]\n---\n", "Fix the `configs`"),
    "absent": ("a.txt", "a", CONFIGS, "holds none of the files"),
    "saved": ("dataset_dict.json", '{"splits": ["train"]}', None, "damaged saved dataset.*state.json"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_folder_that_cannot_be_used_says_why(case):
    name, content, readme, complaint = DAMAGE[case]
    write(name, readme=readme)
    (ROOT / name).write_text(content)
    with pytest.raises(InputError, match=complaint):
        read()


@pytest.mark.parametrize(
    ("training", "validation", "others"),
    [
        (["train.bin"], ["val.bin"], ["input.txt"]),
        (["web_train_001.bin", "web_train_002.bin"], ["web_val_000.bin"], []),
        (["train/a.txt", "train/b.txt"], ["valid/a.txt"], ["test/a.txt"]),
        (["wiki.train.txt"], [], ["wiki.test.txt"]),
        (["night_train.txt", "the_test.txt"], [], []),
    ],
)
def test_a_plain_folder_with_splits_trains_on_the_training_files_alone(training, validation, others, capsys):
    write(*training, *validation, *others)
    found = find_data([str(ROOT)], [], Reading(), Selection())
    assert found == ([ROOT / name for name in training], [ROOT / name for name in validation])
    assert ("not trained on" in capsys.readouterr().out) == bool(validation or others)


def test_files_that_the_user_names_are_read_whatever_their_names():
    write("train.txt", "val.txt", "v.txt")
    assert read(Path(glob.escape(str(ROOT)), "*.txt")) == [["train.txt", "v.txt", "val.txt"], []]
    assert read(val_path=ROOT / "v.txt") == [["train.txt"], ["v.txt"]]
    assert read(ROOT / "val.txt", ROOT / "val.txt") == [["val.txt"], ["val.txt"]]


@pytest.mark.parametrize("readme", [None, CARD])
@pytest.mark.parametrize("pattern", ["", "*.txt*"])
def test_a_file_beside_its_compressed_twin_is_read_once_and_is_held_out_with_it(readme, pattern, capsys):
    write("a.txt", "b.txt", "v.txt", readme=readme)
    for name in ("a.txt", "b.txt", "v.txt"):
        (ROOT / f"{name}.gz").write_bytes(gzip.compress(name.encode()))
    (ROOT / "b.txt").write_text("another text")
    path = Path(glob.escape(str(ROOT)), pattern) if pattern else ROOT
    assert read(path, ROOT / "v.txt") == [["a.txt", "another text", "b.txt"], ["v.txt"]]
    assert "a.txt.gz and others, as a copy" in capsys.readouterr().out
