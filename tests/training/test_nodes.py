"""Launches by a cluster's tools, all on loopback."""

import os
import socket
import subprocess
import sys

from tests.support.cli import QUICK, events, summary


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
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"]
    assert run_all([([*torchrun, f"--node-rank={node}", *job], {}) for node in range(2)]) == [0, 0]
    # A replica that had not gone back with the others would show as drift.
    assert [(e["step"], e["action"], e["ranks"]) for e in events(tmp_path)] == [
        (2, "skip", [3]),
        (5, "rollback", [2]),
    ]
    assert (summary(tmp_path)["world_size"], summary(tmp_path)["steps"]) == (4, 8)


def test_the_environment_that_srun_gives_two_nodes(tmp_path):
    job = [
        sys.executable,
        "-m",
        "guardtrain",
        "recipe=native_llama",
        *QUICK,
        "trainer.max_steps=3",
        "trainer.num_nodes=2",
        f"output_dir={tmp_path}",
    ]
    shared = {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_ID": "0",
        "SLURM_JOB_NAME": "train",
        "SLURM_NTASKS": "2",
        "SLURM_NNODES": "2",
    }
    shared |= {
        "SLURM_NTASKS_PER_NODE": "1",
        "SLURM_LOCALID": "0",
        "SLURM_NODELIST": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    assert run_all([(job, shared | {"SLURM_PROCID": node, "SLURM_NODEID": node}) for node in "01"]) == [0, 0]
    assert (summary(tmp_path)["world_size"], summary(tmp_path)["status"]) == (2, "finished")
