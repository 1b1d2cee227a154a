"""The docs' example of a user's own block, and other code and optimizers, on two real ranks."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from benchmarks.harness import TINY, job_for
from guardtrain.errors import InputError
from guardtrain.trainer.checkpoint_io import read_weights
from guardtrain.trainer.run import train
from tests.support.cli import QUICK, events, guardtrain, summary
from tests.support.ranks import run_on_ranks
from tests.test_docs import ROOT, blocks, commands

STEPS = ("trainer.max_steps=12", "trainer.val_batches=1", "guards.recovery.snapshot_every_n_steps=2")
FAULTS = (
    "faults=[{target:activation,where:blocks.1,step:2,rank:1},{target:weight,where:blocks.0,step:9,rank:1}]"
)
ORACLE = "callbacks=[{{_target_:tests.support.toy.LeaveOut,steps:{}}}]".format


def left_out(found):
    assert [event["action"] for event in found] == ["retry", "rollback"] and found[0]["ranks"] == [1]
    return list(range(found[1]["restored_step"], found[1]["step"] + 1))


def test_the_block_in_the_docs_recovers_and_resumes_exactly(tmp_path, monkeypatch):
    (source,) = blocks(ROOT / "docs/models.md", "python")
    (command,) = [words for words in commands() if "model.block._target_=my_block.GatedConv" in words]
    (tmp_path / "my_block.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    job = (*command, *QUICK, *STEPS, "model.dropout=0.1")
    guardtrain(*job, FAULTS, "output_dir=drill", "trainer.stop_after_step=4", cwd=tmp_path)
    guardtrain(*job, FAULTS, "output_dir=drill", cwd=tmp_path)
    guardtrain(
        *job, "guards=off", ORACLE(left_out(events(tmp_path / "drill"))), "output_dir=plain", cwd=tmp_path
    )
    drill = summary(tmp_path / "drill")
    assert (drill["strategy"], drill["world_size"], drill["resumed_from_step"]) == ("fsdp", 2, 5)
    assert drill["weights_sha256"] == summary(tmp_path / "plain")["weights_sha256"]


def trained(root, *overrides):
    result = train(
        job_for(*TINY, "recipe=native_llama", "trainer.devices=2", *STEPS, f"output_dir={root}", *overrides)
    )
    dist.barrier()
    return result


def drilled(words, root):
    job = (*words.split(), "data.batch_size=4")
    faults = FAULTS.replace("blocks.1", "model.layers.0.1").replace("blocks.0", "model.layers.0.1")
    faults = faults if "model.module" in words else FAULTS
    trained(root / "drill", *job, faults, "trainer.stop_after_step=4")
    drill = trained(root / "drill", *job, faults)
    plain = trained(root / "plain", *job, "guards=off", ORACLE(left_out(events(root / "drill"))))
    assert drill["resumed_from_step"] == 5 and drill["weights_sha256"] == plain["weights_sha256"]


def sharded_muon_is_muon(root):
    """On matrices whose rows do not split evenly, up to the rounding of Muon's bf16.

    Each iteration magnifies that rounding. After two it is under 2% of the update, and a Muon that treats
    each shard on its own is off by 40%.
    """
    job = (
        "optimizer=muon",
        "++optimizer.matrices.ns_steps=2",
        "trainer.precision=fp32",
        "model.dim=33",
        "model.head_dim=16",
        "model.ffn_dim=45",
    )
    ends = {"start": ["optimizer.lr=0"], "fsdp": [], "ddp": ["trainer.strategy=ddp"]}
    for name, words in ends.items():
        trained(root / name, *job, "trainer.max_steps=1", *words)
    start, fsdp, ddp = (read_weights(root / name / "checkpoints/step-00000001") for name in ends)
    for name in (name for name in start if start[name].ndim == 2):
        assert torch.dist(fsdp[name], ddp[name]) < 0.05 * torch.dist(start[name], ddp[name]), name


def layer_drop_is_refused(root):
    with pytest.raises(InputError, match="every rank must call the same"):
        trained(root, f"model.module.{OWN}LayerDrop")


OWN = "_target_=tests.support.own."
SCENARIOS = {
    "experts under fsdp": partial(drilled, f"model.block.{OWN}Experts trainer.accumulate_grad_batches=2"),
    "experts under ddp": partial(drilled, f"model.block.{OWN}Experts trainer.strategy=ddp"),
    "a whole model": partial(drilled, f"model.module.{OWN}Shared"),
    "muon with te": partial(drilled, "optimizer=muon model.backend=te model.qkv_bias=true schedule=wsd"),
    "layer drop": layer_drop_is_refused,
    "sharded muon": sharded_muon_is_muon,
}


@pytest.fixture(scope="module")
def outcomes():
    return run_on_ranks("tests.trainer.test_own_code_on_ranks:SCENARIOS")


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(outcomes, name):
    assert outcomes[name] == "ok"
