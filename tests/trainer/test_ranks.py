"""The trainer on real ranks, and SLURM's signal in a user's own Trainer. `tests/exact` has its recovery."""

import os
import signal
from collections import Counter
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
from guardtrain.errors import InputError
from guardtrain.reports.run import Run
from guardtrain.trainer.checkpoint_io import read_weights
from guardtrain.trainer.run import train
from tests.support.cli import QUICK, events, guardtrain, summary
from tests.support.overrides import MODULE
from tests.support.ranks import run_on_ranks
from tests.support.toy import Toy, batches, fit
from tests.test_docs import ROOT, blocks, commands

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


def briefly(root, *overrides):
    fixed = ("trainer.devices=2", "trainer.max_steps=3", "trainer.val_batches=1")
    train(job_for(*TINY, *fixed, f"output_dir={root}", *overrides))
    dist.barrier()


def sharded_muon_is_muon(root):
    """On matrices whose rows do not split evenly, up to the rounding of Muon's bf16.

    Each iteration magnifies that rounding. After two it is under 2% of the update, and a Muon that treats
    each shard on its own is off by 40%.
    """
    job = (
        "recipe=native_llama",
        "optimizer=muon",
        "++optimizer.matrices.ns_steps=2",
        "trainer.precision=fp32",
        "model.dim=33",
        "model.head_dim=16",
        "model.ffn_dim=45",
    )
    ends = {"start": ["optimizer.lr=0"], "fsdp": [], "ddp": ["trainer.strategy=ddp"]}
    for name, words in ends.items():
        briefly(root / name, *job, "trainer.max_steps=1", *words)
    start, fsdp, ddp = (read_weights(root / name / "checkpoints/step-00000001") for name in ends)
    for name in (name for name in start if start[name].ndim == 2):
        assert torch.dist(fsdp[name], ddp[name]) < 0.05 * torch.dist(start[name], ddp[name]), name


def layer_drop_is_refused(root):
    with pytest.raises(InputError, match="every rank must call the same"):
        briefly(root, "recipe=native_llama", f"{MODULE}LayerDrop")


def fp8_in_blocks_is_sharded(root):
    """The MLP is one block of 128 wide and part of another."""
    job = ("recipe=te_llama", "model.fp8=block", "model.ffn_dim=144", "model.activation_checkpointing=true")
    briefly(root, *job, "trainer.strategy=fsdp")
    result = Run.load(root)
    loss = result.series["train/loss"].values
    assert result.events == [] and len(loss) == 3 and loss[-1] < loss[0]


SCENARIOS = {
    "reduced once": gradients_are_reduced_once_a_step,
    "layer drop": layer_drop_is_refused,
    "sharded muon": sharded_muon_is_muon,
    "fp8 in blocks": fp8_in_blocks_is_sharded,
    "requeue": lightnings_requeue_waits_for_the_end_of_the_step,
}


@pytest.fixture(scope="module")
def results():
    return run_on_ranks("tests.trainer.test_ranks:SCENARIOS")


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(results, name):
    assert results[name] == "ok", results[name]


def test_the_block_in_the_docs_trains_and_recovers_with_the_command_beside_it(tmp_path):
    (source,) = blocks(ROOT / "docs/trainer.md", "python")
    (command,) = [words for words in commands() if "model.block._target_=my_block.GatedConv" in words]
    (tmp_path / "my_block.py").write_text(source)
    faults = "faults=[{target:activation,where:blocks.1,step:1,rank:1},{target:weight,where:blocks.0,step:3,rank:1}]"
    guardtrain(
        *command, *QUICK, faults, "model.dropout=0.1", "trainer.max_steps=5", "output_dir=run", cwd=tmp_path
    )
    found, outcome = events(tmp_path / "run"), summary(tmp_path / "run")
    assert [(event["action"], event["ranks"]) for event in found] == [("retry", [1]), ("rollback", [1])]
    assert (outcome["strategy"], outcome["world_size"], outcome["health"]) == ("fsdp", 2, "recovered")
