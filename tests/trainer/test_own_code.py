"""A user's own block or model, on one rank."""

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.harness import TINY, run
from guardtrain.errors import InputError
from guardtrain.trainer.checkpoint_io import read_weights
from guardtrain.trainer.export import export
from guardtrain.trainer.replay import replay_bundle
from tests.support import own
from tests.support.overrides import BLOCK, MODULE, from_transformers

JOB = (*TINY, "recipe=native_llama", "data.batch_size=2", "trainer.max_steps=6", "trainer.val_batches=1")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        *(
            (f"{BLOCK}Broken ++model.block.how={how}", complaint)
            for how, complaint in {
                "lazy": "leaves linear.weight without values",
                "list": "plain list others",
                "scalar": r"blocks.0.gain.*shape \[1\]",
                "init": r"KeyError at .*own.py:\d+",
                "shape": r"returned shape \[1, 32\]",
                "dict": "returned a dict",
                "detached": "no gradient",
                "raises": r"RuntimeError at .*own.py:\d+",
                "conv": "not causal",
                "ranked": "not causal",
                "counter": "another result for the same input",
            }.items()
        ),
        (f"{BLOCK}Attention ++model.block.is_causal=false data.seq_len=4", r"not causal.* in blocks\.0"),
        (from_transformers("bert", ",intermediate_size:32"), "not causal"),
        (f"{MODULE}LastOnly", "logits of every position"),
        (from_transformers("gpt2") + " model.vocab_size=300", "gives 256 logits|IndexError"),
        (f"{BLOCK}Broken", "missing a required argument: 'how'"),
        (f"{BLOCK}Missing", "cannot be imported"),
        ("model.block._target_=argparse.Namespace", "gave a Namespace"),
        ("++model.block.kernel=3", "Set model.block._target_"),
        (f"{BLOCK}Attention {MODULE}Shared", "both set"),
        (f"{MODULE}Shared model.loss_chunk_tokens=8", "no effect on model.module"),
        (f"{BLOCK}Attention guards.probe.reference={{_target_:no.Such}}", "guards.probe.reference._target_"),
    ],
)
def test_a_breach_of_the_contract_is_refused_before_the_first_step(words, complaint, tmp_path):
    with pytest.raises(InputError, match=complaint):
        run(*JOB, *words.split(), f"output_dir={tmp_path}")
    assert not list(tmp_path.glob("metrics.jsonl"))


@pytest.mark.parametrize("block", ["Experts", "spectral"])
def test_recomputation_and_the_strategy_change_nothing(block):
    job = (*JOB, f"{BLOCK}{block}", "optimizer.weight_decay=0", "trainer.max_steps=3")
    others = ["model.activation_checkpointing=true", *["trainer.strategy=single"] * (block == "spectral")]
    assert {run(*job, words).summary["weights_sha256"] for words in others} == {
        run(*job).summary["weights_sha256"]
    }


def test_the_check_can_be_overruled():
    assert run(*JOB, f"{BLOCK}Broken", "++model.block.how=conv", "model.check=false").summary["steps"] == 6


def test_our_block_as_their_own_trains_to_the_same_weights():
    job = (*JOB, "trainer.precision=fp32", "model.qkv_bias=true", "model.tie_embeddings=true")
    theirs = run(*job, "model.block._target_=guardtrain.trainer.models.native.NativeBlock")
    assert theirs.summary["backend"] == "own"
    assert theirs.summary["weights_sha256"] == run(*job).summary["weights_sha256"]


def test_their_initial_weights_are_kept_and_follow_the_seed_and_the_layer():
    def first(seed):
        result = run(*JOB, f"{BLOCK}Recurrent", "optimizer.lr=0", "trainer.max_steps=1", f"seed={seed}")
        return read_weights(max(result.folder.checkpoints.glob("step-*")))

    one, other, name = first(0), first(1), "blocks.{}.gru.weight_hh_l0".format
    assert one["blocks.1.gain"] == 0.5
    assert not one[name(0)].equal(one[name(1)]) and not one[name(0)].equal(other[name(0)])


@pytest.mark.parametrize(
    ("words", "diverged"),
    [
        (f"{BLOCK}Attention guards.probe.reference={{_target_:tests.support.own.Attention}}", []),
        (
            f"{BLOCK}Attention guards.probe.reference={{_target_:tests.support.own.Attention,slope:0.3}}",
            ["blocks.0"],
        ),
        ("model.block._target_=guardtrain.trainer.models.native.NativeBlock guards.probe.reference=te", []),
        (f"{MODULE}Shared compile.blocks=true compile.backend=eager", []),
        (
            f"{MODULE}Shared compile.blocks=true compile.backend={{_target_:tests.support.own.wrong_gelu}}",
            ["model.layers.0.1"],
        ),
    ],
)
def test_the_probe(words, diverged):
    result = run(*JOB, "trainer.max_steps=2", *words.split())
    assert [event["where"] for event in result.events] == diverged
    assert result.summary["probed"] and all(each["checked"] for each in result.summary["probed"].values())


def test_a_bundle_is_replayed_only_if_their_code_is_trusted():
    result = run(
        *JOB,
        f"{BLOCK}LongConvolution",
        "faults=[{target:activation,where:blocks.1,step:3,until:3,lasting:true}]",
    )
    (bundle,) = (result.folder.path / "incidents").iterdir()
    with pytest.raises(InputError, match=r"tests\.support\.own\.LongConvolution.*--trust"):
        replay_bundle(bundle, [], trust=False)
    assert replay_bundle(bundle, [], trust=True)[1]["where"] == "blocks.1"


def test_the_export_loads_into_their_class(tmp_path):
    from transformers import AutoModelForCausalLM

    for name, words in {"shared": f"{MODULE}Shared", "gpt2": from_transformers("gpt2")}.items():
        result = run(*JOB, *words.split())
        saved = read_weights(export(result.folder.path, tmp_path / name, trust=True))
        if name == "gpt2":
            model = AutoModelForCausalLM.from_pretrained(tmp_path / name)
        else:
            (model := own.Shared(256, 32, 2, 32)).load_state_dict(
                load_file(tmp_path / name / "model.safetensors")
            )
        assert all(torch.equal(weight, saved[f"model.{key}"]) for key, weight in model.named_parameters())
