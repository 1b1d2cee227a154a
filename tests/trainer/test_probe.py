"""Real TE against native, through the trainer."""

import pytest
import torch

from benchmarks.harness import SMALL, TINY, run
from guardtrain import te_reference
from guardtrain.trainer.models.rope import Rope

SHORT = (
    *SMALL,
    "data.seq_len=128",
    "data.batch_size=2",
    "trainer.max_steps=2",
    "trainer.val_batches=1",
    "guards.diagnosis.bundle_budget_gb=0",
)


def only_event(result):
    (event,) = result.events
    assert event["kind"] == "divergence"
    return event


@pytest.mark.parametrize(
    "argument",
    [
        "hidden_dropout=0.1",
        "attention_dropout=0.1",
        "qkv_weight_interleaved=true",
        "layernorm_epsilon=1e-6",
        "output_layernorm=true",
        "activation=gelu",
        "activation=geglu",
        "normalization=LayerNorm",
        "bias=true",
        "zero_centered_gamma=true",
        "parallel_attention_mlp=true",
        "apply_residual_connection_post_layernorm=true",
        "rotary_pos_interleaved=true",
        "self_attn_mask_type=no_mask",
        "window_size=[1000,0]",
        "drop_path_rate=0.1",
        "qk_norm_type=L2Normalization",
    ],
)
def test_an_argument_that_changes_the_function_is_named_at_step_0(argument):
    event = only_event(run(*SHORT, "trainer.max_steps=1", f"++model.te_kwargs.{argument}"))
    assert (event["step"], event["where"], event["cause"]) == (0, "blocks.0", "implementation")
    assert f"Set model.te_kwargs.{argument.partition('=')[0]}=" in event["message"]


@pytest.mark.parametrize(
    "overrides",
    [
        "++model.te_kwargs.fuse_qkv_params=false ++model.te_kwargs.attn_input_format=sbhd "
        "++model.te_kwargs.layer_number=3",
        "model.dropout=0.1 model.attention_dropout=0.2",
        "model.qk_norm=true model.logit_cap=15 model.tie_embeddings=true trainer.strategy=single "
        "trainer.accumulate_grad_batches=2",
        "model.loss_chunk_tokens=100 model.activation_checkpointing=true",
        "trainer.precision=fp32",
        "model.backend=native guards.probe.reference=te",
        "model.backend=native guards.probe.reference=te trainer.precision=fp32",
        "model.fp8=current",
        "model.fp8=delayed model.activation_checkpointing=true",
        "guards.probe.memory_budget_gb=0.001 data.batch_size=8",
    ],
)
def test_the_same_function_raises_nothing_and_the_run_is_unchanged(overrides):
    probed = run(*SHORT, *overrides.split())
    assert probed.events == []
    for name in ("blocks.0", "blocks.1", "head"):
        assert len(probed.series[f"divergence/{name}"].values) == 2
    assert probed.series["divergence/blocks.0"].values.min() > 0.3
    assert (
        probed.summary["weights_sha256"]
        == run(*SHORT, *overrides.split(), "guards=off").summary["weights_sha256"]
    )


@pytest.fixture
def break_block_1(te, monkeypatch):
    """Changes the second TE block after it is built, in ways that no argument shows."""
    from guardtrain.trainer.models.te import TEBlock

    def apply(change):
        build, built = TEBlock.__init__, []

        def build_then_change(self, config):
            build(self, config)
            built.append(self)
            if len(built) == 2:
                change(self)

        monkeypatch.setattr(TEBlock, "__init__", build_then_change)

    return apply


def wrong_rope_base(block):
    block.rope = Rope(block.config.model_copy(update={"rope_base": 500000.0}))


def rope_in_bf16(block):
    exact = block.rope.angles
    block.rope.angles = lambda *args: exact(*args).bfloat16().float()


def rope_in_the_dtype_of_the_input(block):
    def cast(module, args, kwargs):
        return args, kwargs | {"rotary_pos_emb": kwargs["rotary_pos_emb"].to(args[0].dtype).float()}

    block.self_attention.register_forward_pre_hook(cast, with_kwargs=True)


def wrong_epsilon(block):
    block.layernorm_mlp.eps = 1e-6
    block.audit = list


def swapped_gate_and_up(block):
    def swap(module, args):
        module._unswapped = module._parameters["fc1_weight"]
        module._parameters["fc1_weight"] = module._unswapped.roll(len(module._unswapped) // 2, 0)

    block.layernorm_mlp.register_forward_pre_hook(swap)
    block.layernorm_mlp.register_forward_hook(
        lambda m, *_: m._parameters.update(fc1_weight=m._parameters.pop("_unswapped"))
    )


@pytest.mark.parametrize(
    ("change", "part"),
    [
        (wrong_rope_base, "attention"),
        (rope_in_bf16, "attention"),
        (wrong_epsilon, "mlp"),
        (swapped_gate_and_up, "mlp"),
    ],
)
def test_a_fault_that_no_audit_sees_is_found_at_step_0(break_block_1, change, part):
    break_block_1(change)
    event = only_event(run(*SHORT))
    assert (event["step"], event["blocks"], event["part"]) == (0, ["blocks.1"], part)


def test_positions_that_collapse_only_in_bf16_are_found_at_length_1024(break_block_1):
    break_block_1(rope_in_the_dtype_of_the_input)
    event = only_event(run(*SHORT, "data.seq_len=1024", "trainer.max_steps=1"))
    assert (event["step"], event["where"], event["part"], event["cause"]) == (
        0,
        "blocks.1",
        "attention",
        "precision",
    )


def test_tf32_kernels_need_the_tf32_yardstick():
    short = (*SHORT, *TINY)
    overrides = (*short, "trainer.precision=fp32")
    with te_reference.emulate_tf32():
        assert only_event(run(*overrides))["step"] == 0
        assert run(*overrides, "guards.probe.matmul=tf32").events == []
        assert run(*short, "guards.probe.matmul=tf32").events == []
        wrong = "faults=[{target:activation,where:blocks.0.layernorm_mlp,kind:scale,factor:1.05,step:0,lasting:true}]"
        assert only_event(run(*overrides, "guards.probe.matmul=tf32", wrong))["where"] == "blocks.0"


def test_a_te_reference_gets_the_fp8_yardstick_although_its_kernels_are_opaque():
    probed = run(*SHORT, "model.fp8=current", "guards.probe.reference=te")
    assert probed.events == [] and 0.3 < probed.series["divergence/blocks.0"].values.max() < 3


def test_the_head_is_probed_chunk_by_chunk():
    planted = "faults=[{target:activation,where:head.out,kind:scale,factor:1.1,step:1,lasting:true}]"
    event = only_event(run(*SHORT, "model.loss_chunk_tokens=64", planted))
    assert (event["step"], event["where"]) == (1, "head")


def test_a_high_learning_rate_parts_te_from_native_in_mid_run():
    result = run(
        "recipe=te_llama_high_lr",
        "guards.probe.halt=true",
        "guards.probe.every_n_steps=5",
        "trainer.strategy=single",
    )
    event = next(event for event in result.events if event["kind"] == "divergence")
    assert event["step"] > 10 and event["part"] == "attention"
    assert torch.isfinite(torch.tensor(result.last("train/loss")))
