"""Real sweeps under Hydra's launchers and Optuna's sweeper. Invalid jobs stand in where they can."""

import json
import os
import signal
import sqlite3
import subprocess
from contextlib import closing

import psutil
import pytest
import yaml

from guardtrain.trainer.checkpoint_files import list_checkpoints
from tests.support.cli import COMMAND, QUICK, guardtrain, refused, steps_done, summary, wait_until
from tests.support.forks import FRESH
from tests.support.programs import stand_in

JOB = ("-m", "recipe=native_llama", *QUICK, "trainer.strategy=single", "hydra.sweep.dir=sweep")
JOBLIB = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
SUBMITIT = "hydra/launcher=submitit_local"
OPTUNA = (
    "hydra/sweeper=optuna",
    "hydra/sweeper/sampler=random",
    "hydra.sweeper.sampler.seed=2",
    "hydra.sweeper.n_trials=3",
)
ENDLESS = "trainer.max_steps=100000"


def statuses(sweep):
    return [summary(path.parent)["status"] for path in sorted(sweep.glob("*/summary.json"))]


@pytest.fixture
def start(tmp_path):
    """Starts the command in a process group of its own, as a shell does."""
    started = []

    def popen(*arguments, **environment):
        command, environment = [*COMMAND, *arguments], os.environ | FRESH | environment
        started.append(subprocess.Popen(command, cwd=tmp_path, env=environment, process_group=0))
        return started[-1]

    yield popen
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def launcher_of_the_worker(command):
    children = psutil.Process(command.pid).children(recursive=True)
    return next(child for child in children if "guardtrain.cli.worker" in child.cmdline()).parent()


def test_optuna_under_joblib_gets_the_loss_and_goes_on_after_a_failed_trial(tmp_path):
    one_at_a_time = ("hydra.sweeper.n_jobs=1", "trainer.max_steps=2", "trainer.replicas=choice(3,1,5)")
    stored = "hydra.sweeper.storage=sqlite:///study.db"
    done = guardtrain(*JOB, *JOBLIB, *OPTUNA, *one_at_a_time, stored, cwd=tmp_path, code=2)
    sweep = tmp_path / "sweep"
    assert statuses(sweep) == ["invalid", "invalid", "finished"] and "Traceback" not in done.stderr
    with closing(sqlite3.connect(tmp_path / "study.db")) as study:
        assert [state for (state,) in study.execute("select state from trials")] == [
            "FAIL",
            "FAIL",
            "COMPLETE",
        ]
    best = yaml.safe_load((sweep / "optimization_results.yaml").read_text())
    winner = sweep / "2"
    assert (best["best_params"], best["best_value"]) == ({"trainer.replicas": 1}, summary(winner)["val_loss"])
    assert "2 of 3 runs " in (sweep / "comparison.html").read_text() and not list(sweep.glob(".jobs-*"))

    before, other = summary(winner), ("seed=4,5", f"hydra.sweep.subdir={winner.name}")
    assert "holds another job" in refused(*JOB, *JOBLIB, *other, cwd=tmp_path)
    assert summary(winner) == before


def test_optuna_with_no_good_trial_still_ends_with_the_comparison(tmp_path):
    done = guardtrain(*JOB, *OPTUNA, "trainer.replicas=3,5", cwd=tmp_path, code=2)
    assert statuses(tmp_path / "sweep") == ["invalid"] * 3 and (tmp_path / "sweep/comparison.html").exists()
    assert "Traceback" not in done.stderr


def test_under_submitit_a_users_recipes_and_the_default_folder_reach_the_jobs(tmp_path):
    (tmp_path / "recipes").mkdir()
    for name, dim in (("narrow", 32), ("wide", 64)):
        text = f"model:\n  dim: {dim}\n  n_heads: 3\n  ffn_dim: ${{model.dim}}\n"
        (tmp_path / f"recipes/{name}.yaml").write_text(text)
    done = guardtrain("-m", SUBMITIT, "recipe=narrow,wide", cwd=tmp_path, code=2)
    (sweep,) = tmp_path.glob("runs/sweep-*")
    assert statuses(sweep) == ["invalid"] * 2 and (sweep / "comparison.html").exists()
    assert summary(sweep / "1")["error"] in done.stderr  # its own output is in submitit's logs
    origin = json.loads((sweep / "1/origin.json").read_text())
    assert (origin["choices"]["recipe"], origin["derived"]) == ("wide", ["model.ffn_dim"])


def test_several_local_tasks_are_refused(tmp_path):
    assert "trainer.devices" in refused(*JOB, SUBMITIT, "hydra.launcher.tasks_per_node=2", cwd=tmp_path)


def test_submitits_warning_has_the_job_save_first(start, tmp_path):
    command, folder = start(*JOB, SUBMITIT, ENDLESS, "checkpoint.every_n_steps=null"), tmp_path / "sweep/0"
    wait_until(lambda: steps_done(folder), command)
    launcher = launcher_of_the_worker(command)
    for process in (launcher, *launcher.children()):  # SLURM may signal them all
        process.send_signal(signal.SIGUSR2)
    # That is too early for a time-out, so submitit starts the job again.
    wait_until(lambda: list_checkpoints(folder / "checkpoints"), command)
    (saved,) = list_checkpoints(folder / "checkpoints")
    wait_until(lambda: steps_done(folder) > saved, command)
    command.terminate()
    assert command.wait(timeout=120) == 128 + signal.SIGTERM
    assert (summary(folder)["status"], summary(folder)["resumed_from_step"]) == ("interrupted", saved)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1], ids=["ctrl-c", "requeue"])
def test_a_signal_has_joblibs_jobs_save(number, start, tmp_path, monkeypatch):
    stand_in("scontrol", f'echo "$@" >> "{tmp_path}/calls"', tmp_path, monkeypatch)
    command = start(
        *JOB, *JOBLIB, "hydra.launcher.n_jobs=3", ENDLESS, "trainer.replicas=3,1", SLURM_JOB_ID="41"
    )
    folder = tmp_path / "sweep/1"
    wait_until(lambda: steps_done(folder), command)
    (os.killpg if number == signal.SIGINT else os.kill)(command.pid, number)
    assert command.wait(timeout=120) == 128 + number
    assert (
        statuses(folder.parent) == ["invalid", "interrupted"] and (folder.parent / "comparison.html").exists()
    )
    assert summary(folder)["steps"] in list_checkpoints(folder / "checkpoints")
    calls = [path.read_text() for path in tmp_path.glob("calls")]
    assert calls == ["requeue 41\n"] * (number == signal.SIGUSR1)


def test_a_job_whose_process_is_killed_is_a_crash(start, tmp_path):
    command, folder = start(*JOB, *JOBLIB, ENDLESS), tmp_path / "sweep/0"
    wait_until(lambda: steps_done(folder), command)
    launcher_of_the_worker(command).kill()
    assert command.wait(timeout=120) == 1 and summary(folder)["status"] == "crashed"
    assert "1 of 1 runs crashed" in (folder.parent / "comparison.html").read_text()
