"""A run folder, a checkpoint or a bundle is data. Where foreign code must not run, it would make a marker."""

import json
import os
import pickle
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import tokenizers
import yaml

from benchmarks.harness import run
from guardtrain.cli.bisect import bisect_run
from guardtrain.errors import InputError
from guardtrain.files import file_digest
from guardtrain.trainer.export import export
from guardtrain.trainer.replay import replay_bundle
from tests.support.cli import COMMAND, QUICK, summary
from tests.support.forks import FRESH

JOB = (*QUICK, "recipe=native_llama", "trainer.strategy=single", "trainer.max_steps=4", "data.path=book.txt")
LAST = Path("run/checkpoints/step-00000004")


@pytest.fixture(scope="module")
def original(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        Path("book.txt").write_text("A book that anybody may read.\n" * 100)
        fault = "faults=[{target:activation,where:blocks.0,step:1,until:1,lasting:true}]"
        run(*JOB, fault, "output_dir=run").folder.events.append(
            {"step": 3, "kind": "divergence", "action": "log", "where": "blocks.0", "last_agreed_step": 0}
        )
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "copy"))
    Path("private.txt").write_text("Nobody else may read this.\n" * 100)
    yield
    assert not Path("marker").exists()
    assert not [
        path for path in Path("run").rglob("*") if path.is_file() and b"Nobody else" in path.read_bytes()
    ]


@contextmanager
def editing(path):
    document = (
        yaml.safe_load(Path(path).read_text())
        if str(path).endswith("yaml")
        else json.loads(Path(path).read_text())
    )
    yield document
    Path(path).write_text((yaml.safe_dump if str(path).endswith("yaml") else json.dumps)(document))


def plant(name, data):
    (LAST / name).write_bytes(data)
    with editing(LAST / "manifest.json") as manifest:
        manifest["files"][name] = file_digest(LAST / name)


class MakesMarker:
    def __reduce__(self):
        return os.mkdir, ("marker",)


def test_a_pickle_in_a_checkpoint_is_not_run():
    tensors, metadata = (LAST / "__0_0.distcp").stat().st_size, (LAST / ".metadata").read_bytes()
    plant(".metadata", pickle.dumps(MakesMarker()))
    with pytest.raises(InputError, match=r"names the code posix\.mkdir"):
        export(Path("run"), Path("out"))
    with pytest.raises(InputError, match=r"names the code posix\.mkdir"):
        run(*JOB, "trainer.max_steps=5", "checkpoint.resume_from=run")
    plant(".metadata", metadata)
    plant("__0_0.distcp", pickle.dumps(MakesMarker()).ljust(tensors))
    with pytest.raises(InputError, match="cannot be read as a checkpoint of tensors"):
        export(Path("run"), Path("out"))


def test_a_checkpoint_names_no_file_outside_itself():
    metadata = pickle.loads((LAST / ".metadata").read_bytes())
    for item in metadata.storage_data.values():
        item.relative_path = "../../../private.txt"
    plant(".metadata", pickle.dumps(metadata))
    with pytest.raises(InputError, match="a file that is not the checkpoint's"):
        export(LAST, Path("out"))
    with editing(LAST / "manifest.json") as manifest:
        manifest["files"]["../../../private.txt"] = file_digest(Path("private.txt"))
    with pytest.raises(InputError, match="does not list the files of a checkpoint"):
        export(LAST, Path("out"))


@pytest.mark.parametrize(
    ("section", "change", "says"),
    [
        ("model", {"module": {"_target_": "os.mkdir", "path": "marker"}}, "names the code 'os.mkdir'"),
        ("model", {"block": {"_target_": "torch.optim.optimizer.torch.os.mkdir"}}, "names the code"),
        (
            "model",
            {"te_kwargs": {"name": "${oc.env:HOME}"}},
            "takes model.te_kwargs.name from your environment",
        ),
    ],
)
def test_no_command_runs_a_stored_target_or_reads_a_stored_variable(section, change, says):
    for path in (LAST / "manifest.json", "run/incidents/1/incident.json", "run/config.yaml"):
        with editing(path) as document:
            document.get("config", document)[section] |= change
    for command in (
        lambda: export(Path("run"), Path("out")),
        lambda: replay_bundle(Path("run/incidents/1"), [], trust=False),
        lambda: bisect_run(Path("run"), trust=False),
    ):
        with pytest.raises(InputError, match=f"{says}.*add --trust"):
            command()


def test_bisect_trains_only_on_what_the_run_is_shown_to_have_had():
    with editing("run/config.yaml") as config:
        config["data"] |= {"path": "private.txt", "cache_dir": "run/stolen"}
    with pytest.raises(InputError, match=r"was trained on other data.*--trust"):
        bisect_run(Path("run"), trust=False)
    for path in ("run/summary.json", LAST / "manifest.json"):
        with editing(path) as stored:
            del stored["data_sha256"]
    with pytest.raises(InputError, match=r"trains on private\.txt.*--trust"):
        bisect_run(Path("run"), trust=False)
    with editing("run/config.yaml") as config:
        config["checkpoint"]["resume_from"] = "my/other/run"
    with pytest.raises(InputError, match=r"starts from the weights at my/other/run.*--trust"):
        bisect_run(Path("run"), trust=False)


def test_an_export_copies_a_tokenizer_and_nothing_else(capsys):
    Path("run/tokenizer").mkdir()
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).save("run/tokenizer/tokenizer.json")
    Path("run/tokenizer/tokenizer_config.json").write_text("{}")
    Path("run/tokenizer/chat_template.jinja").symlink_to("../../private.txt")
    for name, copied in (("private.txt", []), ("run/tokenizer", ["tokenizer.json", "tokenizer_config.json"])):
        with editing(LAST / "manifest.json") as manifest:
            manifest["config"]["data"]["tokenizer"] = name
        export(Path("run"), out := Path("run/exports", name))
        assert sorted(path.name for path in out.iterdir()) == ["config.json", "model.safetensors", *copied]
    assert capsys.readouterr().out.count("The export has no tokenizer") == 1
    Path("run/tokenizer/chat_template.jinja").unlink()


def test_a_resume_writes_through_no_link():
    Path("mine.txt").write_text("mine")
    Path("run/config.superseded.jsonl").symlink_to("../mine.txt")
    with pytest.raises(InputError, match="is a link"):
        run(*JOB, "trainer.max_steps=5", "output_dir=run")
    assert Path("mine.txt").read_text() == "mine"


def test_a_stored_shape_cannot_ask_for_more_memory_than_its_files_hold():
    for path in (LAST / "manifest.json", "run/incidents/1/incident.json"):
        with editing(path) as document:
            document["config"]["model"]["n_layers"] = 10**9
    with pytest.raises(InputError, match="fewer weights than its config"):
        export(Path("run"), Path("out"))
    with pytest.raises(InputError, match="more weights than"):
        replay_bundle(Path("run/incidents/1"), [], trust=False)


def test_the_working_folder_shadows_nothing_and_its_targets_load():
    for name in ("typing", "random", "json", "yaml", "torch", "wandb", "triton", "scipy"):
        Path(f"{name}.py").write_text("import os; os.mkdir('marker')")
    Path("helpers.py").write_text("from lightning import Callback")
    Path("tokenize.py").write_text("from helpers import Callback\nclass Mine(Callback): pass")
    targets = "callbacks=[{_target_:tokenize.Mine},{_target_:helpers.Callback}]"
    subprocess.run([*COMMAND, *JOB, targets, "output_dir=mine"], env=os.environ | FRESH, check=True)
    assert summary(Path("mine"))["status"] == "finished"
