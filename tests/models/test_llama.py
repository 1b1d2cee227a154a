"""Our Llama, in both backends."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness import job_for
from guardtrain.trainer.models import weights
from guardtrain.trainer.models.config import ModelConfig
from guardtrain.trainer.models.sizes import flops_per_token
from guardtrain.trainer.module import LlamaModule
from tests.support.llama import TOKENS, build, gradients, relative

pytestmark = pytest.mark.usefixtures("te")
SHAPE = {"dim": 64, "n_layers": 2, "ffn_dim": 96}


def test_te_blocks_are_transformer_layers(te):
    assert all(
        isinstance(block, te.TransformerLayer) for block in build(ModelConfig(backend="te", **SHAPE)).blocks
    )


def test_the_mapping_is_exact_both_ways_and_the_seed_alone_sets_the_weights():
    native = build(ModelConfig(qk_norm=True, qkv_bias=True, **SHAPE), device="cpu")
    other = build(ModelConfig(qk_norm=True, qkv_bias=True, backend="te", **SHAPE))
    ours, theirs = dict(native.named_parameters()), dict(other.named_parameters())
    for mapped, wanted in ((weights.to_native(theirs), ours), (weights.to_te(ours), theirs)):
        assert mapped.keys() == wanted.keys() and all(
            torch.equal(mapped[name], wanted[name]) for name in wanted
        )
    assert weights.sha256(native) == weights.sha256(other)
    assert weights.sha256(native) != weights.sha256(
        build(native.config, weights.random_weights(native.config, 1))
    )


@pytest.mark.parametrize("backend", ["native", "te"])
def test_chunks_and_recomputation_give_the_same_gradients(backend):
    plain = gradients(build(ModelConfig(backend=backend, **SHAPE)))
    lean = gradients(
        build(ModelConfig(backend=backend, loss_chunk_tokens=50, activation_checkpointing=True, **SHAPE))
    )
    assert max(relative(lean[name], plain[name]) for name in plain) < 1e-5


def test_the_flops_are_those_that_torch_counts_less_what_the_mask_hides():
    config = ModelConfig(**SHAPE)
    model, tokens = build(config), TOKENS[:, :-1]
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model(tokens, TOKENS[:, 1:]).sum().backward()
    hidden = 6 * config.n_layers * config.qkv_sizes[0] * tokens.shape[1]
    assert counter.get_total_flops() / tokens.numel() == flops_per_token(config, tokens.shape[1]) + hidden


def test_initial_weights_ignore_the_default_device():
    with torch.device("meta"):  # as Lightning sets a GPU while a model is built
        assert weights.random_weights(ModelConfig(), 0)("embed.weight", torch.Size([4, 4])).is_cpu


def test_a_chunked_loss_keeps_no_logits_for_backward():
    def kept(chunk):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.shape[-1:]) or t, lambda t: t):
            build(ModelConfig(vocab_size=1000, loss_chunk_tokens=chunk, **SHAPE))(
                TOKENS[:, :-1], TOKENS[:, 1:]
            )
        return sizes.count((1000,))

    assert kept(50) == 0 < kept(None)


def test_widening_bf16_on_a_slow_cpu_keeps_the_result(monkeypatch):
    model = build(ModelConfig(**SHAPE), dtype=torch.bfloat16)
    results = []
    for is_fast in (True, False):
        monkeypatch.setattr("guardtrain.trainer.models.layers._CPU_HAS_FAST_BF16", is_fast)
        results.append(model(TOKENS))
    assert relative(*results) < 2e-2


def test_te_llama_1b_builds_on_the_meta_device():
    module = LlamaModule(
        job_for("recipe=te_llama_1b", "data.tokenizer=bytes", "trainer.check_memory=false").config
    )
    assert all(p.is_meta for p in module.parameters())
    assert 1.0e9 < sum(p.numel() for p in module.parameters()) < 1.2e9
