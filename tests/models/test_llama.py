"""Both backends against Hugging Face's Llama, on the same weights."""

import json

import pytest
import torch
import torch.nn.functional as F

from benchmarks.harness import job_for
from guardtrain.errors import InputError
from guardtrain.models import weights
from guardtrain.models.config import ModelConfig
from guardtrain.models.hf import pretrained_weights, to_hf
from guardtrain.models.hf_config import from_hf_config
from guardtrain.models.llama import Llama
from guardtrain.training.module import LlamaModule

pytestmark = pytest.mark.usefixtures("te")
SHAPE = {"dim": 64, "n_layers": 2, "ffn_dim": 96}
TOKENS = torch.randint(256, (3, 49), generator=torch.Generator().manual_seed(0))
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def build(config, source=None, device="meta", dtype=torch.float32):
    with torch.device(device):
        model = Llama(config, dtype)
    model.to_empty(device="cpu").tie()
    weights.fill(model, config, source or weights.random_weights(config, 0))
    return model


def relative(ours, theirs):
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()


def gradients(model):
    model(TOKENS[:, :-1], TOKENS[:, 1:]).mean().backward()
    return weights.to_native({name: p.grad for name, p in model.named_parameters()})


@pytest.mark.parametrize("backend", ["native", "te"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tie_word_embeddings": True, "num_key_value_heads": 4},
        {"rope_parameters": LLAMA_3, "head_dim": 32},
    ],
    ids=["grouped queries", "tied", "Llama 3 RoPE"],
)
def test_logits_and_gradients_match_transformers(backend, options, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    shape = {
        "vocab_size": 256,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    theirs = LlamaForCausalLM(
        LlamaConfig(**shape | {"num_key_value_heads": 2, "initializer_range": 0.1} | options)
    )
    for name, gain in theirs.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(gain, 1, 0.2)
    theirs.save_pretrained(tmp_path, max_shard_size="100KB" if options else "1GB")
    config = ModelConfig(backend=backend, **from_hf_config(str(tmp_path)))
    ours = build(config, pretrained_weights(str(tmp_path)))

    logits = theirs(TOKENS[:, :-1]).logits
    F.cross_entropy(logits.flatten(0, 1), TOKENS[:, 1:].flatten()).backward()
    assert relative(ours(TOKENS[:, :-1]), logits) < 1e-5
    grads = to_hf(gradients(ours), config)
    assert max(relative(grads[name], p.grad) for name, p in theirs.named_parameters()) < 1e-5


def test_te_blocks_are_transformer_layers(te):
    assert all(
        isinstance(block, te.TransformerLayer) for block in build(ModelConfig(backend="te", **SHAPE)).blocks
    )


def test_the_mapping_is_exact_both_ways_and_the_seed_alone_sets_the_weights():
    native = build(ModelConfig(qk_norm=True, **SHAPE), device="cpu")
    other = build(ModelConfig(qk_norm=True, backend="te", **SHAPE))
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
        monkeypatch.setattr("guardtrain.models.layers._CPU_HAS_FAST_BF16", is_fast)
        results.append(model(TOKENS))
    assert relative(*results) < 2e-2


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"model_type": "gpt2"}, "model_type=gpt2"),
        ({"attention_bias": True}, "attention_bias"),
        ({"rope_scaling": {"type": "yarn"}}, "yarn"),
        ({}, "lacks"),
    ],
)
def test_other_architectures_are_refused(change, complaint, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | change))
    with pytest.raises(InputError, match=complaint):
        from_hf_config(str(tmp_path))


def test_te_llama_1b_builds_on_the_meta_device():
    module = LlamaModule(
        job_for("recipe=te_llama_1b", "data.tokenizer=bytes", "trainer.check_memory=false").config
    )
    assert all(p.is_meta for p in module.parameters())
    assert 1.0e9 < sum(p.numel() for p in module.parameters()) < 1.2e9
