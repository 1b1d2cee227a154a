"""`model.fp8=block` in the trainer."""

import pytest

from benchmarks.harness import TINY, job_for, run
from guardtrain.errors import InputError

# The MLP is one block of 128 wide and part of another.
JOB = (
    *TINY,
    "recipe=te_llama",
    "model.fp8=block",
    "model.ffn_dim=144",
    "trainer.max_steps=6",
    "trainer.val_batches=1",
)


def weights(*overrides):
    return run(*JOB, "guards=off", *overrides).summary["weights_sha256"]


@pytest.fixture(scope="module")
def whole():
    return run(*JOB)


def test_it_learns_in_blocks_and_the_probe_raises_nothing(whole):
    loss = whole.series["train/loss"].values
    assert loss[-1] < loss[0] - 0.3
    assert whole.events == [] and len(whole.series["divergence/blocks.0"].values) == 6
    assert whole.summary["weights_sha256"] not in (weights("model.fp8=null"), weights("model.fp8=current"))


def test_activation_checkpointing_changes_no_bit(whole):
    assert weights("model.activation_checkpointing=true") == whole.summary["weights_sha256"]


def test_a_resume_changes_no_bit(whole, tmp_path):
    run(*JOB, f"output_dir={tmp_path}", "trainer.stop_after_step=2")
    resumed = run(*JOB, f"output_dir={tmp_path}").summary
    assert (resumed["resumed_from_step"], resumed["weights_sha256"]) == (3, whole.summary["weights_sha256"])


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ("model.dim=40", "multiples of 16, and model.dim is 40. Set model.dim=48"),
        ("model.ffn_dim=100", "multiples of 16, and model.ffn_dim is 100. Set model.ffn_dim=112"),
        ("model.head_dim=8", "model.n_kv_heads=1 with heads of 8 makes 8. Set model.head_dim=16"),
        ("data.batch_size=1 data.seq_len=24", "multiple of 16 tokens in a micro-batch. Change data.seq_len"),
    ],
    ids=["dim", "ffn_dim", "heads", "tokens"],
)
def test_a_size_that_it_cannot_take_is_refused_with_the_fix(sizes, message):
    with pytest.raises(InputError, match=message):
        job_for(*JOB, *sizes.split())


@pytest.mark.parametrize(("has_fp8", "instead"), [(True, "current"), (False, "null")])
def test_a_gpu_without_block_scaling_is_refused_with_the_fix(te, monkeypatch, has_fp8, instead):
    from guardtrain.trainer.models.te import Fp8

    monkeypatch.setattr(te, "is_fp8_block_scaling_available", lambda return_reason: (False, "It is too old."))
    monkeypatch.setattr(te, "is_fp8_available", lambda: has_fp8)
    with pytest.raises(InputError, match=f"cannot run on this GPU: It is too old. Set model.fp8={instead}"):
        Fp8("block")
