"""Translates between our model settings and a Hugging Face `config.json`."""

import json
from typing import Any

from guardtrain.errors import InputError
from guardtrain.hub import fetch
from guardtrain.models.config import ModelConfig, RopeScaling

_NAMES = {
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn_dim": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
_REQUIRED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "quantization_config": None,
}


def read_hf_config(model: str) -> dict[str, Any]:
    path = fetch(model, "config.json", "model.pretrained")
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is not a model's config ({error}).") from None


def from_hf_config(model: str) -> dict[str, Any]:
    """The settings that a pretrained Llama fixes."""
    hf = read_hf_config(model)
    rope = hf.get("rope_parameters") or hf.get("rope_scaling") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    found = {"model_type": None} | hf
    unsupported = [
        f"{key}={found[key]}" for key, value in _REQUIRED.items() if found.get(key, value) != value
    ]
    if unsupported or kind not in ("default", "llama3"):
        raise InputError(
            f"model.pretrained={model} has {(unsupported or [f'RoPE of type {kind}'])[0]}. Only unquantised Llama "
            "models are supported: SwiGLU, no biases, and plain or Llama 3 RoPE."
        )
    defaults = {"head_dim": None, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
    hf = (
        defaults
        | hf
        | {"num_key_value_heads": hf.get("num_key_value_heads") or hf.get("num_attention_heads")}
    )
    try:
        return {ours: hf[theirs] for ours, theirs in _NAMES.items()} | {
            "rope_base": rope.get("rope_theta", hf.get("rope_theta", 10000.0)),
            "rope_scaling": {key: rope[key] for key in RopeScaling.model_fields}
            if kind == "llama3"
            else None,
        }
    except KeyError as error:
        raise InputError(f"The config.json of model.pretrained={model} lacks {error}.") from None


def to_hf_config(config: ModelConfig, max_length: int) -> dict[str, Any]:
    if config.qk_norm or config.logit_cap:
        raise InputError(
            "Hugging Face's Llama has neither QK norm nor capped logits, so this model cannot be one."
        )
    scaling = config.rope_scaling and {"rope_type": "llama3", **config.rope_scaling.model_dump()}
    inherited = read_hf_config(config.pretrained) if config.pretrained else {}
    return {
        "architectures": ["LlamaForCausalLM"],
        **{key: value for key, value in _REQUIRED.items() if value is not None},
        **{theirs: getattr(config, ours) for ours, theirs in _NAMES.items()},
        **{key: inherited.get(key) for key in ("bos_token_id", "eos_token_id")},
        "head_dim": config.head_size,
        "max_position_embeddings": max(max_length, inherited.get("max_position_embeddings", 0)),
        "rope_theta": config.rope_base,
        "rope_scaling": scaling,
        "torch_dtype": "float32",
    }
