"""Both backends against transformers, on the same weights: after loading, and after training and export."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from benchmarks.harness import TINY, job_for, run
from guardtrain.errors import InputError
from guardtrain.trainer.checkpoint_io import read_weights
from guardtrain.trainer.defaults import stored_config
from guardtrain.trainer.export import export
from guardtrain.trainer.models.config import ModelConfig
from guardtrain.trainer.models.hf import pretrained_weights, to_hf
from guardtrain.trainer.models.hf_config import from_hf_config
from guardtrain.trainer.models.hf_files import WeightFiles
from tests.support.llama import TOKENS, build, gradients, relative

pytestmark = pytest.mark.usefixtures("te")
SHAPE = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
MODELS = {
    "llama": {},
    "llama tied": {"tie_word_embeddings": True, "num_key_value_heads": 4},
    "llama 3": {"rope_parameters": LLAMA_3, "head_dim": 32},
    "mistral": {"sliding_window": 9, "head_dim": 8},
    "mistral without a window": {"sliding_window": None},
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "qwen2 with a window": LATE_WINDOW,
    "qwen3": {"head_dim": 32},
    "qwen3 with a window": LATE_WINDOW,
}
SHORT = (
    "data.tokenizer=bytes",
    "data.seq_len=32",
    "data.batch_size=2",
    "trainer.max_steps=2",
    "trainer.val_batches=1",
)


def save(folder, name="llama", shard="1GB", **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(name.split()[0], **SHAPE | MODELS[name] | options)
    )
    for key, weight in model.named_parameters():
        if weight.ndim == 1:
            torch.nn.init.normal_(weight, float("norm" in key), 0.2)
    model.save_pretrained(folder, max_shard_size=shard)
    return model


def reloaded(folder):
    from transformers import AutoModelForCausalLM

    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    return model


def edit(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def trained_logits(result):
    config = stored_config(result.folder.read_config()).model
    saved = read_weights(max(result.folder.checkpoints.glob("step-*")))
    return build(config, lambda name, shape: saved[name])(TOKENS)


@pytest.mark.parametrize("backend", ["native", "te"])
@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients_match_transformers(backend, name, tmp_path):
    theirs = save(tmp_path, name, shard="1GB" if name == "llama" else "100KB")
    config = ModelConfig(backend=backend, **from_hf_config(str(tmp_path)))
    ours = build(config, pretrained_weights(str(tmp_path)))

    logits = theirs(TOKENS[:, :-1]).logits
    F.cross_entropy(logits.flatten(0, 1), TOKENS[:, 1:].flatten()).backward()
    assert (ours(TOKENS[:, :-1]) - logits).abs().max() < 1e-4
    assert relative(ours(TOKENS[:, :-1]), logits) < 1e-5
    grads = to_hf(gradients(ours), config)
    assert max(relative(grads[name], p.grad) for name, p in theirs.named_parameters()) < 1e-5


@pytest.mark.parametrize("backend", ["native", "te"])
@pytest.mark.parametrize("name", ["mistral", "mistral without a window", "qwen2 with a window", "qwen3"])
def test_the_export_is_the_trained_model_in_its_family(backend, name, tmp_path):
    before = save(tmp_path / "base", name)
    result = run(*SHORT, f"model.backend={backend}", f"model.pretrained={tmp_path / 'base'}")
    export(result.folder.path, tmp_path / "out")
    after = reloaded(tmp_path / "out")
    assert type(after) is type(before) and not result.events
    assert (after(TOKENS).logits - trained_logits(result)).abs().max() < 1e-4
    assert (after(TOKENS).logits - before(TOKENS).logits).abs().max() > 1e-2


@pytest.mark.parametrize(
    "words",
    [
        "model.qk_norm=true",
        "model.sliding_window=5 model.full_attention_layers=[1]",
        "model.qkv_bias=true model.backend=te ++model.te_kwargs.fuse_qkv_params=false",
    ],
)
def test_a_model_from_scratch_is_exported_too(words, tmp_path):
    result = run(*TINY, *SHORT, "model.init_std=0.2", *words.split())
    export(result.folder.path, tmp_path / "out")
    config = stored_config(result.folder.read_config()).model
    ours = build(config.model_copy(update={"backend": "native"}), pretrained_weights(str(tmp_path / "out")))
    assert (reloaded(tmp_path / "out")(TOKENS).logits - ours(TOKENS)).abs().max() < 1e-4
    assert not result.events


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_key_that_the_config_lacks_has_the_default_of_transformers(family, tmp_path):
    from transformers import AutoConfig

    shape = {key: value for key, value in SHAPE.items() if key != "num_key_value_heads"}
    shape |= {
        "model_type": family,
        "num_attention_heads": 32,
        "num_hidden_layers": 30,
        "use_sliding_window": True,
    }
    (tmp_path / "config.json").write_text(json.dumps(shape))
    sparse = ModelConfig(**from_hf_config(str(tmp_path)))
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    full = ModelConfig(**from_hf_config(str(tmp_path)))
    assert (
        sparse.head_size == full.head_size and sparse.model_copy(update={"head_dim": full.head_dim}) == full
    )


def test_the_probe_names_a_window_that_te_lacks():
    (event,) = run(*TINY, *SHORT, "model.sliding_window=8", "++model.te_kwargs.window_size=[-1,0]").events
    assert "Set model.te_kwargs.window_size=[7,0]" in event["message"]


@pytest.mark.parametrize("head", ["own", "differs in its last value", "copy", "alone"])
def test_a_tied_config_with_a_head_in_the_file(head, tmp_path, capsys):
    theirs = save(tmp_path, "llama tied", vocab_size=4100)
    table = theirs.lm_head.weight.detach().clone()
    table[-1, -1] += head.startswith("differs")
    edit(tmp_path, lambda file: file.update({"lm_head.weight": table.flip(0) if head == "own" else table}))
    if head == "alone":
        edit(tmp_path, lambda file: file.pop("model.embed_tokens.weight"))
    config = job_for(*SHORT, f"model.pretrained={tmp_path}").config.model
    assert config.tie_embeddings == (head in ("copy", "alone")) == ("lm_head" not in capsys.readouterr().out)
    ours = build(config, pretrained_weights(str(tmp_path), config.tie_embeddings))
    assert ours.head.out.weight.equal(WeightFiles(str(tmp_path)).read("lm_head.weight"))
    assert ours.embed.weight.equal(theirs.lm_head.weight)


def test_a_run_that_began_tied_resumes_tied(tmp_path):
    save(tmp_path / "base", "llama tied")
    job = (
        *SHORT,
        "recipe=native_llama",
        f"model.pretrained={tmp_path / 'base'}",
        f"output_dir={tmp_path / 'run'}",
    )
    run(*job, "trainer.stop_after_step=0")
    edit(tmp_path / "base", lambda file: file.update({"lm_head.weight": torch.ones(256, 64)}))
    assert run(*job).summary["resumed_from_step"] == 1


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (
            lambda file: file.update({"model.layers.1.self_attn.q_proj.bias": torch.ones(64)}),
            "has .*q_proj.bias",
        ),
        (lambda file: file.pop("lm_head.weight"), "Cannot read lm_head.weight"),
    ],
    ids=["a weight too many", "a weight too few"],
)
def test_files_that_do_not_fit_their_config_are_refused(spoil, complaint, tmp_path):
    save(tmp_path)
    edit(tmp_path, spoil)
    with pytest.raises(InputError, match=complaint):
        run(*SHORT, f"model.pretrained={tmp_path}")


@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.index.json"])
def test_a_damaged_file_is_named(name, tmp_path):
    Path(tmp_path, name).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match=f"{name}.*download it again"):
        WeightFiles(str(tmp_path))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"model_type": "gpt2"}, "model_type=gpt2"),
        ({"model_type": "qwen3_moe"}, "model_type=qwen3_moe"),
        ({"model_type": "qwen3", "attention_bias": True}, "attention_bias"),
        ({"rope_scaling": {"type": "yarn"}}, "yarn"),
        ({}, "lacks"),
    ],
)
def test_other_architectures_are_refused(change, complaint, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | change))
    with pytest.raises(InputError, match=complaint):
        from_hf_config(str(tmp_path))
