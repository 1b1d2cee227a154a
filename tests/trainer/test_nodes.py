"""Launches by a cluster's tools, all on loopback."""

import os
import signal
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import lightning as L
import pytest

from guardtrain.trainer.checkpoint_files import damage, list_checkpoints
from tests.support.cli import COMMAND, QUICK, events, guardtrain, summary, wait_until
from tests.support.forks import FRESH
from tests.support.programs import stand_in
from tests.support.wandb_server import wandb_server


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_all(commands):
    processes = [subprocess.Popen(command, env=os.environ | extra) for command, extra in commands]
    try:
        return [process.wait(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.terminate()


class ChecksGroups(L.Callback):
    def __init__(self, api_key):
        pass

    def on_train_start(self, trainer, module):
        groups = module.embed.weight.device_mesh.get_all_groups()
        waits = [group._get_backend(module.device).options._timeout for group in groups]
        assert waits == [timedelta(minutes=7)] * 2


def test_two_torchrun_nodes_with_hybrid_sharding_skip_and_roll_back_together(tmp_path):
    faults = "faults=[{target:activation,where:blocks.1,step:2,until:2,lasting:true,rank:3},"
    faults += "{target:weight,where:blocks.0,step:5,rank:2}]"
    job = [
        "-m",
        "guardtrain",
        "recipe=te_llama",
        *QUICK,
        faults,
        "trainer.max_steps=8",
        f"output_dir={tmp_path}",
    ]
    job += ["trainer.num_nodes=2", "trainer.devices=2", "trainer.replicas=2", "guards.drift.every_n_steps=1"]
    job += [
        "trainer.timeout_minutes=7",
        "callbacks=[{_target_:tests.trainer.test_nodes.ChecksGroups,api_key:typed-in-clear}]",
    ]
    job += ["wandb.mode=offline"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"]
    assert run_all([([*torchrun, f"--node-rank={node}", *job], {}) for node in range(2)]) == [0, 0]
    # A replica that had not gone back with the others would show as drift.
    assert [(e["step"], e["action"], e["ranks"]) for e in events(tmp_path)] == [
        (2, "skip", [3]),
        (5, "rollback", [2]),
    ]
    assert (summary(tmp_path)["world_size"], summary(tmp_path)["steps"]) == (4, 8)
    # W&B records the command line of the first rank.
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("wandb/offline-*/*.wandb"))
    assert b"trainer.replicas=2" in stored and b"typed-in-clear" not in stored


def srun(*overrides):
    """The commands and environments that srun gives two nodes."""
    job = [*COMMAND, "recipe=native_llama", *QUICK, "trainer.num_nodes=2", *overrides]
    shared = {"SLURM_JOB_ID": "41", "SLURM_STEP_ID": "0", "SLURM_JOB_NAME": "train", "SLURM_NTASKS": "2"}
    shared |= {"SLURM_NNODES": "2", "SLURM_NTASKS_PER_NODE": "1", "SLURM_LOCALID": "0"}
    shared |= {"SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [(job, shared | {"SLURM_PROCID": node, "SLURM_NODEID": node}) for node in "01"]


class Signal(L.Callback):
    """Sends SIGUSR1 to the last rank, in the middle of a step or before the first."""

    def __init__(self, step):
        self.step = step

    def on_sanity_check_start(self, trainer, module):
        self._send(trainer, self.step is None)

    def on_before_backward(self, trainer, module, loss):
        self._send(trainer, self.step == trainer.global_step)

    def _send(self, trainer, is_due):
        if is_due and trainer.global_rank == trainer.world_size - 1:
            os.kill(os.getpid(), signal.SIGUSR1)


def signal_at(step):
    return f"callbacks=[{{_target_:tests.trainer.test_nodes.Signal,step:{step}}}]"


@pytest.fixture
def scontrol(tmp_path, monkeypatch):
    """The lines that it has been called with."""
    calls = tmp_path / "calls"
    calls.touch()
    stand_in("scontrol", f'echo "$@" >> "{calls}"', tmp_path, monkeypatch)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    return lambda: calls.read_text().splitlines()


def test_under_srun_a_requeued_job_ends_on_the_weights_of_a_whole_one(scontrol, tmp_path):
    folder, whole = tmp_path / "run", tmp_path / "whole"
    job = ("trainer.max_steps=8", "trainer.accumulate_grad_batches=2", "model.dropout=0.1")
    assert run_all(srun(*job, f"output_dir={folder}", signal_at(3))) == [128 + signal.SIGUSR1] * 2
    assert scontrol() == ["requeue 41"] and summary(folder)["status"] == "interrupted"
    saved = list_checkpoints(folder / "checkpoints")
    assert list(saved) == [4] and damage(saved[4]) is None and not list(folder.glob("hpc_*"))

    assert run_all(srun(*job, f"output_dir={folder}")) == run_all(srun(*job, f"output_dir={whole}")) == [0, 0]
    assert [summary(folder)[key] for key in ("world_size", "status", "resumed_from_step")] == [
        2,
        "finished",
        4,
    ]
    assert summary(folder)["weights_sha256"] == summary(whole)["weights_sha256"]


@pytest.mark.parametrize(
    ("folder", "calls"), [("run", ["requeue 40_2"]), ("null", []), ("run-${now:%S}", [])]
)
def test_a_single_task_is_requeued_only_if_it_would_resume(folder, calls, scontrol, tmp_path, monkeypatch):
    for name, value in (("JOB_ID", "41"), ("ARRAY_JOB_ID", "40"), ("ARRAY_TASK_ID", "2")):
        monkeypatch.setenv(f"SLURM_{name}", value)
    job = ("recipe=native_llama", *QUICK, f"output_dir={folder}", signal_at("null"))
    guardtrain(*job, cwd=tmp_path, code=128 + signal.SIGUSR1)
    assert scontrol() == calls and len(list(tmp_path.rglob("step-00000001"))) == 1


def test_a_requeue_waits_neither_for_wandb_nor_for_a_hash_or_a_report(scontrol, tmp_path, monkeypatch):
    with wandb_server(takes_uploads=False) as (runs, environment):
        for name, value in (environment | {"SLURM_JOB_ID": "41", "WANDB_CONFIG_DIR": str(tmp_path)}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.delenv("WANDB_SERVICE", raising=False)
        job = ("recipe=native_llama", *QUICK, "wandb.mode=online", "output_dir=run", signal_at(1))
        guardtrain(*job, cwd=tmp_path, code=128 + signal.SIGUSR1)
    assert scontrol() == ["requeue 41"] and [run.exit_code for run in runs.values()] == [None]
    assert summary(tmp_path / "run")["weights_sha256"] is None and not (tmp_path / "run/report.html").exists()


def test_a_sweep_that_is_signalled_between_two_jobs_is_requeued(scontrol, tmp_path):
    sweep = [
        "-m",
        "recipe=native_llama",
        *QUICK,
        "seed=0,1,2",
        "trainer.max_steps=3",
        "hydra.sweep.dir=sweep",
    ]
    launcher = subprocess.Popen(
        [*COMMAND, *sweep], cwd=tmp_path, env=os.environ | FRESH | {"SLURM_JOB_ID": "41"}
    )
    wait_until((tmp_path / "sweep/0/checkpoints/step-00000003").exists, launcher)
    launcher.send_signal(signal.SIGUSR1)
    assert launcher.wait(timeout=120) == 128 + signal.SIGUSR1 and scontrol() == ["requeue 41"]
    jobs = sorted(path.parent for path in tmp_path.glob("sweep/*/summary.json"))
    assert [summary(job)["status"] for job in jobs] == ["finished", "interrupted"]
