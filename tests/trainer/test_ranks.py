"""The trainer on real ranks: how often FSDP2 reduces gradients, and SLURM's signal in a user's own Trainer."""

import os
import signal
from collections import Counter
from functools import partial
from typing import ClassVar
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.harness import TINY, job_for
from guardtrain import default_guards
from guardtrain.trainer.checkpoint_io import read_weights
from guardtrain.trainer.run import train
from tests.support.cli import events
from tests.support.ranks import run_on_ranks
from tests.support.toy import Toy, batches, fit

UNITS = 3  # two blocks and the rest


class Collectives(L.Callback, TorchDispatchMode):
    """Counts those in the backward passes of step 1."""

    seen: ClassVar = Counter()

    def on_before_backward(self, trainer, *_):
        if trainer.global_step == 1:
            self.__enter__()

    def on_after_backward(self, trainer, *_):
        if trainer.global_step == 1:
            self.__exit__(None, None, None)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen["reduce_scatter"] += "reduce_scatter" in str(func)
        self.seen["allreduce"] += "allreduce" in str(func)
        return func(*args, **kwargs or {})


def trained(root, *overrides):
    fixed = (
        "trainer.devices=2",
        "trainer.accumulate_grad_batches=4",
        "trainer.max_steps=6",
        "trainer.val_batches=1",
    )
    return train(job_for(*TINY, *fixed, "guards.probe.every_n_steps=4", f"output_dir={root}", *overrides))


def collectives(root, *overrides):
    Collectives.seen.clear()
    trained(
        root,
        "callbacks=[{_target_:tests.trainer.test_ranks.Collectives}]",
        "trainer.precision=fp32",
        *overrides,
    )
    return +Collectives.seen


def gradients_are_reduced_once_a_step(root):
    assert collectives(root / "once") == {"reduce_scatter": UNITS}
    assert collectives(root / "each", "trainer.reduce_gradients=micro_batch") == {"reduce_scatter": 4 * UNITS}
    assert collectives(root / "replicas", "trainer.replicas=2") == {"allreduce": UNITS}
    once, *others = (
        read_weights(root / name / "checkpoints/step-00000006") for name in ("once", "each", "replicas")
    )
    for other in others:
        torch.testing.assert_close(other, once, rtol=0, atol=1e-5)


def recovery_stays_exact(layout, root):
    retried = "{target:activation,where:blocks.1,step:1,rank:1}"
    skipped = "{target:activation_gradient,where:blocks.0,step:4,until:4,lasting:true,rank:0}"
    rolled_back = "{target:weight,where:blocks.0,step:4,rank:1}"
    options = (layout, "guards.recovery.snapshot_every_n_steps=1")
    first = trained(root / "a", *options, f"faults=[{retried},{skipped},{skipped.replace('4', '3')}]")
    second = trained(root / "b", *options, f"faults=[{rolled_back}]")
    dist.barrier()
    assert [(e["action"], e["ranks"]) for e in events(root / "a")] == [
        ("retry", [1]),
        ("skip", [0]),
        ("skip", [0]),
    ]
    assert [(e["action"], e["restored_step"]) for e in events(root / "b")] == [("rollback", 3)]
    assert first["weights_sha256"] == second["weights_sha256"]


def lightnings_requeue_waits_for_the_end_of_the_step(root):
    class Signalled(Toy):
        def training_step(self, batch, batch_idx):
            if batch_idx == 6 and dist.get_rank() == 1:  # between the two micro-batches of step 3
                os.kill(os.getpid(), signal.SIGUSR1)
            return super().training_step(batch, batch_idx)

    def run(module, folder, steps):
        options = {
            "plugins": SLURMEnvironment(),
            "devices": 2,
            "accumulate_grad_batches": 2,
            "max_steps": steps,
        }
        data = batches(seed=dist.get_rank())
        return fit(module, default_guards(), data, root=root / folder, strategy=DDPStrategy(), **options)

    rank = str(dist.get_rank())
    job = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_NODEID": "0"}
    with (
        mock.patch.dict(os.environ, job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}),
        mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call", return_value=0) as call,
    ):
        run(Signalled(), "signalled", 6)
        expected = run(Toy(), "plain", 4)
    saved = torch.load(root / "signalled/hpc_ckpt_1.ckpt", weights_only=False)
    assert saved["global_step"] == 4
    assert all(torch.equal(saved["state_dict"][n], p) for n, p in expected.module.named_parameters())
    assert call.call_args_list == [mock.call(["scontrol", "requeue", "77"])] * (rank == "0")


SCENARIOS = {
    "reduced_once": gradients_are_reduced_once_a_step,
    "recovery-sharded": partial(recovery_stays_exact, "trainer.replicas=1"),
    "recovery-replicated": partial(recovery_stays_exact, "trainer.replicas=2"),
    "requeue": lightnings_requeue_waits_for_the_end_of_the_step,
}


@pytest.fixture(scope="module")
def results():
    return run_on_ranks("tests.trainer.test_ranks:SCENARIOS")


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(results, name):
    assert results[name] == "ok", results[name]
