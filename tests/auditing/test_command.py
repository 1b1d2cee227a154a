"""`guardtrain audit`, in front of real commands."""

import json
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks.harness import TINY, free_port
from tests.support import forks
from tests.support.cli import COMMAND, guardtrain, refused, wait_until

SCRIPT = Path(__file__).with_name("train.py")


@pytest.fixture
def audit(tmp_path, monkeypatch):
    monkeypatch.setenv(forks.VARIABLE, "")  # the audit begins as torch is imported

    def run(*command, code):
        printed = guardtrain("audit", "--json", "audit.json", *command, cwd=tmp_path, code=code).stdout
        report = json.loads((tmp_path / "audit.json").read_text())
        assert "Checked: " in printed and "raised" not in str(report), report
        assert not [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(tmp_path)]
        return report, [(each["topic"], each["where"]) for each in report["findings"]]

    return run


def test_a_scripts_own_loss_is_audited_and_its_save_is_prevented(audit, tmp_path):
    (tmp_path / "weights.pt").write_text("of last week")
    report, found = audit(sys.executable, SCRIPT, "saving_each_step", code=3)
    assert found == [("derivative", None), ("micro-batches", None)]
    assert "about to save" in report["not_checked"]["old gradients"]
    assert (tmp_path / "weights.pt").read_text() == "of last week" and (tmp_path / "cache.pt").exists()


def test_what_only_a_run_shows_is_found_and_a_shell_does_not_go_on(audit, tmp_path):
    report, found = audit("sh", "-c", f"{sys.executable} {SCRIPT} careless; touch uploaded", code=3)
    assert (
        sorted(found) == [("old gradients", "embed.weight"), ("workers", None)]
        and "compiler" in report["checked"]
    )
    assert [path.name for path in tmp_path.iterdir()] == ["audit.json"]


def test_a_gan_is_clean_and_a_topic_can_be_left_out(audit):
    report, _ = audit("--ignore", "samples", sys.executable, SCRIPT, "gan", code=0)
    assert {"derivative", "no gradient", "workers", "old gradients"} <= {*report["checked"]}
    assert "samples" not in [*report["checked"], *report["not_checked"]]


def test_replicas_that_drift_apart_are_found(audit):
    launcher = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    )
    report, found = audit(sys.executable, *launcher, SCRIPT, "around_ddp", code=3)
    assert found == [("replicas", "embed.weight")] and "same data" in report["checked"]


def test_lightning_on_two_ranks(audit):
    _, found = audit(sys.executable, SCRIPT, "lightning_with_the_same_data", code=3)
    assert found == [("later tokens", "blocks.1.mix"), ("same data", None)]


def test_the_trainer_of_transformers_is_clean_and_saves_nothing(audit, tmp_path):
    report, _ = audit(sys.executable, SCRIPT, "trainer_of_transformers", code=0)
    assert {"micro-batches", "precision", "recomputation", "labels", "old gradients"} <= {*report["checked"]}
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (("recipe=incident_bf16_cast",), [("not finite", "blocks.0.attention.norm")]),
        (
            ("recipe=incident_compiled_head", "compile.backend.limit=65536", "compile.backend.garbage=3.0"),
            [("compiler", "head.out")],
        ),
        (("recipe=te_llama_fp8", "trainer.devices=2"), []),
    ],
)
def test_a_recipe_is_audited_and_leaves_no_run(audit, tmp_path, overrides, expected):
    report, found = audit(*overrides, *TINY, "trainer.accelerator=cpu", code=3 if expected else 0)
    assert found == expected and {"derivative", "later tokens"} <= {*report["checked"]}
    assert [path.name for path in tmp_path.iterdir()] == ["audit.json"]


def test_a_signal_ends_the_script_too(tmp_path):
    with psutil.Popen([*COMMAND, "audit", "sh", "-c", "touch began; sleep 100"], cwd=tmp_path) as process:
        wait_until((tmp_path / "began").exists, process)
        children = process.children(recursive=True)
        process.terminate()
        assert process.wait() == 143 and children
    assert [path.name for path in tmp_path.iterdir()] == ["began"]
    assert not [each for each in psutil.wait_procs(children, 2)[1] if each.status() != psutil.STATUS_ZOMBIE]


def test_a_command_that_trains_nothing_is_no_pass_and_bad_input_is_refused(tmp_path):
    assert "Nothing was audited" in refused("audit", "true", cwd=tmp_path)
    assert "Nothing was audited" in guardtrain("audit", "sh", "-c", "exit 7", cwd=tmp_path, code=7).stderr
    assert "guardtrain audit python train.py" in refused("audit", "train.py", cwd=tmp_path)
    assert "Did you mean padding" in refused("audit", "--ignore", "paddng", "true", cwd=tmp_path)
    assert "folder that exists" in refused("audit", "--json", "no/such.json", "true", cwd=tmp_path)


CLEARS_ITS_OUTPUT = """
import os, shutil, torch
shutil.rmtree("out")
os.remove("removed")
for name in ("log", "log", "new"):
    with open(name, "w") as file:
        file.write("lost")
os.replace(shutil.copy("new", "other"), "replaced")
torch.save(torch.ones(1), "model.pt")
"""


def test_what_a_script_deletes_or_overwrites_before_any_step_is_put_back(tmp_path):
    names = ("out/deep/checkpoint", "removed", "log", "replaced", "model.pt")
    (tmp_path / "out/deep").mkdir(parents=True)
    for name in names:
        (tmp_path / name).write_text(name)
    done = guardtrain("audit", sys.executable, "-c", CLEARS_ITS_OUTPUT, cwd=tmp_path, code=2)
    files = {
        str(path.relative_to(tmp_path)): path.read_text() for path in tmp_path.rglob("*") if path.is_file()
    }
    assert files == {name: name for name in names} | {"new": "lost"} and "Put back" in done.stdout
