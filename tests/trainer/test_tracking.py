"""The trainer's W&B run across a resume, with W&B's own client against a stand-in for its server."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import wandb

from benchmarks.harness import TINY, run
from guardtrain.errors import InputError
from guardtrain.records.event import Event
from guardtrain.records.views import SharedWandbView
from tests.support.wandb_file import WandbFile
from tests.support.wandb_server import wandb_server

JOB = (
    "recipe=native_llama",
    *TINY,
    "trainer.strategy=single",
    "trainer.val_batches=1",
    "trainer.max_steps=6",
)
JOB += ("trainer.log_every_n_steps=1", "checkpoint.every_n_steps=2")


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """Those on the server."""
    wandb.teardown()  # the client reads its environment once
    with wandb_server() as (stored, environment):
        for name, value in (environment | {"WANDB_CONFIG_DIR": str(tmp_path)}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.chdir(tmp_path)
        yield stored
        wandb.teardown()


def steps(stored):
    return [row["trainer/global_step"] for row in stored.history if "train/loss" in row]


def sync(folder):
    environment = {key: value for key, value in os.environ.items() if key != "WANDB_SERVICE"}
    subprocess.run([sys.executable, "-m", "wandb", "sync", folder], env=environment, check=True, timeout=120)


def ids(folder):
    return {part.stem for part in folder.glob("wandb/*run-[0-9]*/*.wandb")}


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_a_resume_continues_the_run_and_repeats_the_steps_that_were_lost(mode, runs, tmp_path):
    job = (*JOB, f"wandb.mode={mode}", "output_dir=a")
    run(*job, "trainer.stop_after_step=2")
    shutil.rmtree(tmp_path / "a/checkpoints/step-00000003")  # as after a kill
    run(*job)
    with pytest.raises(InputError, match="Keep the model's shape"):
        run(*job, "model.dim=64")
    if mode == "offline":
        assert not runs
        sync("a/wandb")
    (stored,) = runs.values()
    assert steps(stored) == [0, 1, 2, 2, 3, 4, 5]
    assert [row["_step"] for row in stored.history] == list(range(len(stored.history)))
    assert (stored.summary["status"], stored.summary["steps"], stored.exit_code) == ("finished", 6, 0)
    assert json.loads(stored.config)["model"]["value"]["dim"] == 32


def test_only_the_same_folder_continues_a_run(runs, tmp_path):
    def ids_after(name, last_step, *more):
        run(*JOB, "wandb.mode=offline", f"output_dir={name}", f"trainer.stop_after_step={last_step}", *more)
        return ids(tmp_path / name)

    first = ids_after("a", 0)
    assert ids_after("b", 1, "checkpoint.resume_from=a").isdisjoint(first)
    shutil.copytree(tmp_path / "a", tmp_path / "copy", symlinks=True)
    assert len(ids_after("copy", 1)) == 2
    (tmp_path / "a").rename(tmp_path / "moved")
    assert ids_after("moved", 1) == first
    (tmp_path / "moved/wandb/run.json").unlink()  # as an earlier release left it
    assert ids_after("moved", 2) == first
    shutil.rmtree(tmp_path / "moved/checkpoints")
    assert len(ids_after("moved", 0)) == 2


def test_an_offline_resume_keeps_its_events_and_their_counts(runs, tmp_path):
    job = (*JOB, "wandb.mode=offline", "output_dir=a", "faults=[{target:activation,where:blocks.0,step:0}]")
    run(*job, "trainer.stop_after_step=2")
    for part in tmp_path.glob("a/wandb/offline-run-*"):
        shutil.rmtree(part)
    events = run(*job).events
    file = WandbFile(tmp_path / "a")
    assert events[0]["action"] == "retry" and [row["message"] for row in file.table()] == [
        event["message"] for event in events
    ]
    last = [row for row in file.history if "train/loss" in row][-1]
    assert [last[f"guards/{key}"] for key in ("retries", "regressions", "degraded")] == [1, 0, 0]


def test_the_table_shows_every_event_however_many_there_are_and_is_not_sent_for_each(tmp_path):
    with wandb.init(
        dir=tmp_path, mode="offline", settings=wandb.Settings(silent=True, console="off")
    ) as active:
        view = SharedWandbView(active)
        view.recall([Event(step=step, kind="spike").record() for step in range(98)])
        for step in range(98, 250):
            view.event(Event(step=step, kind="spike").record(), False)
        view.summarise({"status": "finished"})
    file = WandbFile(tmp_path)
    assert [row["step"] for row in file.table()] == list(range(250))
    assert len(list(file.files.glob("media/table/**/*.json"))) == 4


def test_a_run_in_wandbs_shared_mode_gets_its_rows(runs, tmp_path):
    with wandb.init(dir=tmp_path, id="both", settings=wandb.Settings(mode="shared", silent=True)) as active:
        view = SharedWandbView(active)
        for step in range(3):
            view.metrics({"train/loss": 1.0}, step)
    assert steps(runs["both"]) == [0, 1, 2]


def test_mfu_is_the_share_of_a_known_devices_peak(monkeypatch):
    monkeypatch.setattr("guardtrain.trainer.pacing.peak_flops", lambda device: 4e12)
    series = run(*JOB).series
    assert len(series["train/mfu"].values) == 6
    assert series["train/mfu"].values == pytest.approx(series["train/tflops"].values / 4)
