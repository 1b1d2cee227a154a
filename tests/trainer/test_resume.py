import os
import random
import resource
import shutil
import signal
import subprocess

import psutil
import pytest

from benchmarks.harness import run
from guardtrain.errors import InputError
from guardtrain.trainer.checkpoint_files import damage, list_checkpoints
from guardtrain.trainer.checkpoint_io import read_weights
from tests.support.cli import COMMAND, QUICK, events, guardtrain, refused, steps_done, summary, wait_until
from tests.support.forks import FRESH
from tests.support.toy import read_lines

JOB = (
    *QUICK,
    "recipe=native_llama",
    "trainer.max_steps=60",
    "trainer.val_every_n_steps=10",
    "trainer.accumulate_grad_batches=2",
    "checkpoint.every_n_steps=5",
    "model.dropout=0.1",
    "faults=[{target:activation,where:blocks.0,step:7,until:7,lasting:true},{target:activation,where:blocks.1,step:33}]",
)


@pytest.fixture(scope="module")
def whole():
    return run(*JOB)


@pytest.fixture
def copy(whole, tmp_path):
    """Of the finished run. It has the checkpoints of steps 50, 55 and 60."""
    return shutil.copytree(whole.folder.path, tmp_path / "run")


def assert_as_if_uninterrupted(folder, whole):
    for key in ("weights_sha256", "steps", "val_loss", "train_loss", "retries", "skips", "status"):
        assert summary(folder)[key] == whole.summary[key], key
    assert [(e["step"], e["action"]) for e in events(folder)] == [(7, "skip"), (33, "retry")]
    rows, expected = (read_lines(path / "metrics.jsonl") for path in (folder, whole.folder.path))
    assert [(r["step"], r.get("train/loss"), r.get("val/loss")) for r in rows] == [
        (r["step"], r.get("train/loss"), r.get("val/loss")) for r in expected
    ]


@pytest.fixture(autouse=True)
def no_run_outlives_its_test():
    yield
    for child in psutil.Process().children():
        if "guardtrain" in child.cmdline():
            child.kill()


def start(folder, *overrides):
    command = [*COMMAND, *JOB, f"output_dir={folder}", *overrides]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | FRESH, text=True, start_new_session=True, **pipes)


def assert_gone(processes):
    psutil.wait_procs(processes, timeout=5)
    assert [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []


def test_kill_9_always_resumes_to_the_same_weights(whole, tmp_path):
    def is_saving():
        return any(tmp_path.glob("checkpoints/.step-*[0-9].partial"))

    for moment in (
        lambda: steps_done(tmp_path) > 8 + random.Random(0).randrange(5),
        lambda: steps_done(tmp_path) > 30 and is_saving(),
    ):
        launcher = start(tmp_path)
        wait_until(moment, launcher)
        os.killpg(launcher.pid, signal.SIGKILL)
        launcher.communicate()
    run(*JOB, f"output_dir={tmp_path}")
    assert summary(tmp_path)["resumed_from_step"] >= 25
    assert_as_if_uninterrupted(tmp_path, whole)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        f"step-000000{n}" for n in (50, 55, 60)
    ]


@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGTERM, 2), (signal.SIGINT, 1), (signal.SIGUSR1, 1)])
def test_a_signal_saves_and_leaves_no_process(number, ranks, tmp_path):
    launcher = start(
        tmp_path,
        f"trainer.devices={ranks}",
        "trainer.max_steps=100000",
        "checkpoint.every_n_steps=null",
        "wandb.mode=offline",
    )
    wait_until(lambda: steps_done(tmp_path) > 3, launcher)
    children = psutil.Process(launcher.pid).children(recursive=True)
    assert "Another live run holds" in refused(*JOB, f"output_dir={tmp_path}", cwd=tmp_path)
    # A terminal sends Ctrl-C to the whole group, and a scheduler sends SIGTERM to the launcher.
    (os.killpg if number == signal.SIGINT else os.kill)(launcher.pid, number)
    _, errors = launcher.communicate(timeout=60)
    assert (launcher.returncode, errors, summary(tmp_path)["status"]) == (128 + number, "", "interrupted")
    assert list(list_checkpoints(tmp_path / "checkpoints")) == [steps_done(tmp_path)]
    assert_gone(children)


@pytest.mark.parametrize(("victim", "ranks"), [("rank 1", 2), ("launcher", 1)])
def test_when_one_process_dies_all_end(victim, ranks, tmp_path):
    launcher = start(tmp_path, f"trainer.devices={ranks}", "trainer.max_steps=100000")
    wait_until(lambda: steps_done(tmp_path) > 3, launcher)
    workers = psutil.Process(launcher.pid).children()
    (launcher if victim == "launcher" else next(w for w in workers if w.environ()["RANK"] == "1")).kill()
    _, errors = launcher.communicate(timeout=30)
    assert_gone(workers)
    if victim == "rank 1":
        assert "Rank 1 was killed by SIGKILL" in errors and (
            launcher.returncode,
            summary(tmp_path)["status"],
        ) == (1, "crashed")
    else:
        assert "is running, or was killed" in guardtrain("report", tmp_path).stdout


@pytest.mark.parametrize("harm", ["flip a byte", "lose the manifest"])
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(harm, whole, copy):
    newest = copy / "checkpoints/step-00000060"
    if harm == "flip a byte":
        data = bytearray((shard := next(newest.glob("*.distcp"))).read_bytes())
        data[len(data) // 2] ^= 1
        shard.write_bytes(data)
    else:
        (newest / "manifest.json").unlink()
    assert "step-00000060 is damaged" in guardtrain(*JOB, f"output_dir={copy}").stdout
    assert summary(copy)["resumed_from_step"] == 55 and list(copy.glob("checkpoints/*.damaged-*"))
    assert_as_if_uninterrupted(copy, whole)


def test_a_full_disk_costs_no_earlier_checkpoint_and_unsaved_weights_are_no_success(copy):
    launcher = start(copy, "trainer.max_steps=70")
    # Writes fail, as on a full disk.
    resource.prlimit(launcher.pid, resource.RLIMIT_FSIZE, (200_000, 200_000))
    output, _ = launcher.communicate(timeout=120)
    assert "last weights could not be saved" in output and launcher.returncode == 1
    assert summary(copy)["status"] == "crashed"
    assert {path.name: damage(path) for path in (copy / "checkpoints").iterdir()} == {
        f"step-000000{n}": None for n in (50, 55, 60)
    }


def test_a_finished_run_is_left_as_it_is_and_a_changed_shape_is_refused(whole, copy):
    run(*JOB, f"output_dir={copy}")
    assert_as_if_uninterrupted(copy, whole)
    config = (copy / "config.yaml").read_text()
    with pytest.raises(InputError, match=r"model\.ffn_dim is 64, and .* was saved with 96"):
        run(*JOB, f"output_dir={copy}", "model.ffn_dim=64")
    with pytest.raises(InputError, match=r"nothing would be trained, with seed=7 \(was 0\)"):
        run(*JOB, f"output_dir={copy}", "seed=7")
    with pytest.raises(InputError, match="step-00000060 already has 60 steps"):
        run(*JOB, f"checkpoint.resume_from={copy}")
    assert (copy / "config.yaml").read_text() == config


def test_a_run_that_stopped_early_takes_no_more_steps_until_it_is_asked_to(tmp_path):
    job = (*JOB, f"output_dir={tmp_path}", "name=early", "trainer.stop_after_step=2")
    first, again = (run(*job).summary for _ in range(2))
    assert (again["steps"], again["weights_sha256"]) == (3, first["weights_sha256"])
    output = guardtrain(*job, "trainer.stop_after_step=3").stdout
    assert "Resuming from step 3, with trainer.stop_after_step=3 (was 2)." in output


@pytest.mark.parametrize("step", [0, 2])
def test_a_run_that_the_probe_halted_halts_again(step, tmp_path):
    fault = f"faults=[{{target:activation,where:blocks.1,kind:scale,factor:2,step:{step},lasting:true}}]"
    job = (*QUICK, "recipe=te_llama", fault, "trainer.max_steps=4", f"output_dir={tmp_path}")
    for _ in range(2):
        assert run(*job, "guards.probe.halt=true").failure()[1] == step
    logged = run(*job)
    assert (logged.status, logged.events[-1]["action"], logged.events[-1]["step"]) == (
        "finished",
        "log",
        step,
    )
    assert run(*job, "guards.probe.halt=true", "trainer.max_steps=6").failure()[1] == 4


def test_ranks_strategies_and_backends_agree_and_resume_each_other(tmp_path):
    job = (
        *QUICK,
        "trainer.max_steps=12",
        "trainer.precision=fp32",
        "model.tie_embeddings=true",
        "optimizer.eps=1e-4",
    )
    alone = run(*job, "recipe=native_llama", "trainer.strategy=single")
    guardtrain(
        *job, "recipe=te_llama", "trainer.devices=2", "trainer.stop_after_step=3", f"output_dir={tmp_path}"
    )
    run(
        *job,
        "recipe=native_llama",
        "trainer.accumulate_grad_batches=4",
        "trainer.stop_after_step=7",
        f"output_dir={tmp_path}",
    )
    guardtrain(*job, "recipe=te_llama", "trainer.devices=2", "trainer.strategy=ddp", f"output_dir={tmp_path}")
    assert (summary(tmp_path)["resumed_from_step"], events(tmp_path)) == (8, [])
    for key in ("train/loss", "grad_norm/total", "grad_norm/blocks.1", "train/lr"):
        values = [row[key] for row in read_lines(tmp_path / "metrics.jsonl") if key in row]
        assert values == pytest.approx(alone.series[key].values.tolist(), rel=1e-5)
    ours, theirs = (
        read_weights(folder / "checkpoints/step-00000012") for folder in (tmp_path, alone.folder.path)
    )
    assert max((ours[name] - theirs[name]).abs().max() for name in theirs) < 1e-5


def test_without_snapshots_a_rollback_uses_the_trainers_checkpoint():
    job = (*JOB, "faults=[{target:weight,where:head,step:22}]", "trainer.max_steps=25")
    with pytest.warns(UserWarning, match="last checkpoint"):
        from_disk = run(*job, "guards.recovery.snapshot_budget_gb=0")
    assert from_disk.events[0]["restored_step"] == 20
    assert from_disk.summary["weights_sha256"] == run(*job).summary["weights_sha256"]


def test_the_schedule_follows_max_steps(whole):
    rates = whole.series["train/lr"].values
    assert (rates[0], rates.argmax(), rates.max(), rates[-1]) == pytest.approx((3e-3 / 6, 5, 3e-3, 3e-4))


def test_a_resume_draws_no_weights_and_each_rank_checks_its_own_share_of_the_files(whole, copy, monkeypatch):
    shutil.rmtree(copy / "checkpoints/step-00000060")
    monkeypatch.setattr("guardtrain.trainer.models.weights.fill", None)
    assert run(*JOB, f"output_dir={copy}").summary["resumed_from_step"] == 55
    assert_as_if_uninterrupted(copy, whole)
    (newest := copy / "checkpoints/step-00000060").joinpath("__0_0.distcp").write_bytes(b"damaged")
    assert [bool(damage(newest, rank, 2)) for rank in range(2)] == [False, True]
