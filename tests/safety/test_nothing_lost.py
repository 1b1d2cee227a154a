"""No run, export or halt overwrites or deletes what another made, and what was asked is done or refused."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest
import torch

from benchmarks.harness import run
from guardtrain import Fault, GuardedLoop, Recovery, default_guards
from guardtrain.cli.commands import run_command
from guardtrain.cli.jobs import default_folder
from guardtrain.errors import InputError
from guardtrain.records import destination
from guardtrain.records.folder import RunFolder
from guardtrain.trainer.checkpoint_files import list_checkpoints
from guardtrain.trainer.export import export
from tests.support.cli import QUICK, guardtrain, summary
from tests.support.loops import Net, Run, hf_trainer

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
THREE_LOOPS = ("lightning", "plain", "transformers")
JOB = (*QUICK, "recipe=native_llama", "trainer.strategy=single", "checkpoint.every_n_steps=2")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def steps_in(folder):
    return [row["step"] for row in RunFolder(folder).metrics if "train/loss" in row]


# In your own loop


@pytest.mark.parametrize("loop", THREE_LOOPS)
def test_a_second_run_changes_no_file_of_the_first_although_both_halt_at_one_step(loop, tmp_path):
    def halted():
        guards = [Fault(target="batch", step=3), *default_guards(Recovery(max_skips=0))]
        return Run(guards, root=tmp_path).under(loop).halt.event

    first, before = halted(), contents(tmp_path)
    with pytest.warns(UserWarning, match="holds another run, so records go to .*run-2"):
        second = halted()
    assert contents(tmp_path).items() >= before.items()
    for key in ("checkpoint", "bundle"):
        assert first[key] != second[key] and Path(second[key]).exists()
    assert [summary(each)["status"] for each in tmp_path.glob("*run-2")] == ["halted"]


@pytest.mark.filterwarnings("ignore:guardtrain")
@pytest.mark.parametrize("loop", THREE_LOOPS)
def test_a_resume_goes_on_with_its_own_records_among_those_of_others(loop, tmp_path):
    Run(default_guards(), steps=3, root=tmp_path).under(loop)
    Run(default_guards(), steps=5, save_at=4, root=tmp_path).under(loop)
    Run(default_guards(), steps=2, root=tmp_path).under(loop)
    Run(default_guards(), steps=7, root=tmp_path, resume=True).under(loop)
    places = [tmp_path, *sorted(tmp_path.glob("*run-*"))]
    assert [steps_in(place) for place in places] == [list(range(steps)) for steps in (3, 7, 2)]
    if loop != "transformers":  # which saves at its end too, and so takes no step again
        assert json.loads((places[1] / "summary.superseded.jsonl").read_text())["steps"] == 5


def plain_loop(folder, **options):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters())
    return GuardedLoop(model, optimizer, lambda b: model.loss(model(b["x"]), b["y"]), folder, **options)


def take(loop, steps):
    for _ in range(steps):
        loop.forward_backward(Run().batch(loop.step))


@pytest.mark.filterwarnings("ignore:guardtrain")
def test_two_live_resumes_of_one_checkpoint_part_ways_for_good(tmp_path, capsys):
    with plain_loop(tmp_path) as first:
        take(first, 2)
        with plain_loop(tmp_path) as branch:
            branch.load_state_dict(first.state_dict())
            take(branch, 3)
        take(first, 1)
    with plain_loop(tmp_path) as again:
        again.load_state_dict(branch.state_dict())
        take(again, 1)
    assert (steps_in(tmp_path), steps_in(tmp_path / "run-2")) == ([0, 1, 2], [2, 3, 4, 5])
    run_command(["compare", str(tmp_path)])
    run_command(["report", str(tmp_path)])
    said = capsys.readouterr().out
    assert (
        "1 of 2 runs ended suspect (resumed weights)" in said
        and f"also holds later runs: {tmp_path}/run-2" in said
    )


def test_a_run_that_failed_before_its_first_step_leaves_the_folder_free(tmp_path):
    with pytest.raises(KeyError), plain_loop(tmp_path) as loop:
        loop.forward_backward({})
    with plain_loop(tmp_path) as loop:
        take(loop, 1)
    assert steps_in(tmp_path) == [0]


def test_a_run_that_halts_again_after_a_resume_keeps_its_first_checkpoint(tmp_path):
    saved, paths = None, []
    for _ in range(2):
        guards = [Fault(target="batch", step=2, lasting=True), *default_guards(Recovery(max_skips=0))]
        with pytest.raises(Exception, match="Halted") as halt, plain_loop(tmp_path, guards=guards) as loop:
            if saved:
                loop.load_state_dict(saved)
            take(loop, 3)
        paths.append(Path(halt.value.event["checkpoint"]))
        saved = torch.load(paths[-1])["loop"]
    assert sorted((tmp_path / "checkpoints").iterdir()) == sorted(set(paths)) and paths[0] != paths[1]


def test_a_remote_folder_gets_each_metric_once_from_another_thread_and_a_killed_run_keeps_them(
    tmp_path, monkeypatch
):
    files, root, sent = fsspec.filesystem("memory"), f"memory://bucket/{tmp_path.name}", []
    pipe_file = type(files).pipe_file

    def noting(self, path, value):
        sent.append((threading.current_thread(), len(value)))
        pipe_file(self, path, value)

    monkeypatch.setattr(type(files), "pipe_file", noting)
    monkeypatch.setattr(destination, "_SECONDS_BETWEEN_COPIES", -1)
    with plain_loop(root) as loop:
        for _ in range(4):
            take(loop, 1)
            for thread in (each for each in threading.enumerate() if each.name.startswith("ThreadPool")):
                thread.join(5)
        files.get(root, str(tmp_path / "live"), recursive=True)
        files.copy(root, f"{root}-killed", recursive=True)
    assert steps_in(tmp_path / "live") == [0, 1, 2, 3]
    threads, sizes = zip(*sent, strict=True)
    assert threading.main_thread() not in threads and sum(sizes) == files.size(f"{root}/metrics.jsonl")

    with plain_loop(f"{root}-killed") as resumed:
        resumed.load_state_dict(loop.state_dict())
        take(resumed, 1)
    with pytest.warns(UserWarning, match="run-2"), plain_loop(f"{root}-killed") as other:
        take(other, 1)
    files.get(f"{root}-killed", str(tmp_path / "end"), recursive=True)
    assert steps_in(tmp_path / "end") == [0, 1, 2, 3, 4] and not list(tmp_path.glob("end/metrics.jsonl.*"))


@pytest.mark.parametrize("save_at", [None, 3], ids=["saved_by_the_halt", "saved_by_the_trainer"])
def test_a_later_run_of_hugging_faces_trainer_does_not_rotate_a_halts_checkpoint_away(save_at, tmp_path):
    guards = [Fault(target="batch", step=3), *default_guards(Recovery(max_skips=0))]
    halted = Run(guards, save_at=save_at, root=tmp_path).under("transformers")
    kept = contents(Path(halted.halt.event["checkpoint"]))
    assert (tmp_path / "checkpoint-3/guardtrain.pt").exists()
    hf_trainer(Run(steps=6, save_at=3, root=tmp_path), save_total_limit=1).train()
    assert kept and contents(tmp_path).items() >= kept.items()


def test_a_page_of_the_users_own_is_not_replaced_by_a_report(tmp_path):
    with plain_loop(tmp_path) as loop:
        take(loop, 1)
    (tmp_path / "report.html").write_text("mine")
    for _ in range(2):
        run_command(["report", str(tmp_path)])
    assert (tmp_path / "report.html").read_text() == "mine"
    assert sorted(page.name for page in tmp_path.glob("*.html")) == ["report-2.html", "report.html"]


# In the trainer


@pytest.fixture(scope="module")
def finished(folder):
    run(*JOB, "trainer.max_steps=6", f"output_dir={folder}/run")
    return folder / "run"


@pytest.fixture
def copy(finished, tmp_path):
    """It has the checkpoints of steps 2, 4 and 6."""
    return shutil.copytree(finished, tmp_path / "run")


def test_retention_deletes_only_the_files_of_its_own_checkpoints(copy, finished, tmp_path):
    export(copy / "checkpoints/step-00000002", copy / "checkpoints/step-00000002/export")
    linked = (copy / "checkpoints/step-00000004").rename(tmp_path / "elsewhere")
    (copy / "checkpoints/step-00000004").symlink_to(linked)
    kept = contents(linked) | contents(copy / "checkpoints/step-00000002/export")
    run(*JOB, "trainer.max_steps=10", "checkpoint.keep=2", f"output_dir={copy}")
    assert (
        list(list_checkpoints(copy / "checkpoints")) == [8, 10] and contents(tmp_path).items() >= kept.items()
    )


def test_a_run_that_left_no_checkpoint_is_moved_aside_whole(copy):
    shutil.rmtree(copy / "checkpoints")
    before = {path.name: data for path, data in contents(copy).items()}
    assert (
        f"Its files move to {copy}/earlier"
        in guardtrain(*JOB, "trainer.max_steps=1", f"output_dir={copy}").stdout
    )
    assert {path.name: data for path, data in contents(copy / "earlier").items()} == before
    assert steps_in(copy) == [0]


def test_commands_that_start_in_the_same_second_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(default_folder, ["llama-120000"] * 8))) == 8


def test_resume_from_is_obeyed_or_refused(copy, tmp_path):
    longer, second = "trainer.max_steps=8", f"checkpoint.resume_from={copy}/checkpoints/step-00000002"
    before = contents(copy)
    with pytest.raises(InputError, match=r"choose a new output_dir\. To go on from step-00000006"):
        run(*JOB, longer, second, f"output_dir={copy}")
    assert contents(copy) == before

    branch = (*JOB, longer, second, f"output_dir={tmp_path}/branch")
    assert run(*branch, "trainer.stop_after_step=3").summary["resumed_from_step"] == 2
    with pytest.raises(InputError, match="has checkpoints of its own"):
        run(*branch, "optimizer.lr=1e-4")
    assert run(*branch).summary["resumed_from_step"] == 4  # as after a requeue
    assert run(*JOB, longer, f"checkpoint.resume_from={copy}", f"output_dir={copy}").summary["steps"] == 8


@pytest.mark.parametrize("changed", ["train.txt", "val.txt"])
def test_changed_data_is_not_reported_as_trained_on(changed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = (*JOB, "trainer.max_steps=2", "data.path=train.txt", "data.val_path=val.txt", "output_dir=run")
    for name in ("train.txt", "val.txt"):
        Path(name).write_text("one two three\n" * 100)
    first = run(*job).summary
    Path(changed).write_bytes(b"one two three\r\n" * 100)  # other bytes, and the same tokens
    assert run(*job).summary["weights_sha256"] == first["weights_sha256"]
    Path(changed).write_text("one two threE\n" * 100)
    with pytest.raises(InputError, match="nothing would be trained, with data whose tokens have changed"):
        run(*job)
    assert run(*job, "trainer.max_steps=3").summary["data_sha256"] != first["data_sha256"]


def test_resume_from_is_refused_if_its_variable_now_names_another_checkpoint(copy, tmp_path, monkeypatch):
    job = (*JOB, "trainer.max_steps=8", "checkpoint.resume_from=${oc.env:START}", f"output_dir={tmp_path}/b")
    monkeypatch.setenv("START", f"{copy}/checkpoints/step-00000002")
    guardtrain(*job, "trainer.stop_after_step=2")
    monkeypatch.setenv("START", f"{copy}/checkpoints/step-00000004")
    assert "has checkpoints of its own" in guardtrain(*job, code=2).stderr


def test_the_export_of_a_halted_run_takes_the_checkpoint_that_the_halt_called_healthy(tmp_path):
    fault = "faults=[{target:activation,where:blocks.0,step:3,lasting:true}]"
    halted = run(*JOB, fault, "guards.recovery.max_skips=0", "checkpoint.every_n_steps=null")
    assert str(export(halted.folder.path, tmp_path / "a")) == halted.events[-1]["checkpoint"]


def test_the_export_of_a_degraded_run_takes_its_last_healthy_checkpoint(tmp_path, capsys):
    fault = "faults=[{target:weight,where:head.out,kind:scale,factor:50,step:25}]"
    sick = (fault, "guards.regression.roll_back=false", "checkpoint.every_n_steps=10", "trainer.max_steps=45")
    folder = run(*JOB, *sick).folder
    assert export(folder.path, tmp_path / "a").name == "step-00000020"
    assert "is degraded, so this takes its last healthy checkpoint, step-00000020" in capsys.readouterr().out

    folder.write_summary({"status": "running"})  # as a kill leaves it
    assert export(folder.path, tmp_path / "b").name == "step-00000020"
    assert export(folder.checkpoints / "step-00000045", tmp_path / "c").name == "step-00000045"
    shutil.rmtree(folder.checkpoints / "step-00000020")
    with pytest.raises(InputError, match="none of its checkpoints was measured healthy"):
        export(folder.path, tmp_path / "d")
