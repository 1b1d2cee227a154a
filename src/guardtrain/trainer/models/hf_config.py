"""Translates between our model settings and a Hugging Face `config.json`.

Mistral is a Llama with a sliding window, Qwen2 one with a bias on queries, keys and values, and Qwen3 one
with a norm on queries and keys.
"""

import json
from typing import Any

from guardtrain.errors import InputError
from guardtrain.hub import fetch
from guardtrain.trainer.models.config import ModelConfig, RopeScaling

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
"""Our name for each setting, and Hugging Face's."""
_REQUIRED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "quantization_config": None}
"""Settings for which our model supports only this value."""
_LLAMA = {"num_key_value_heads": None, "head_dim": None, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
_QWEN = _LLAMA | {
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
"""What transformers takes for a key that a config of each family lacks."""
_QWEN_SWITCHES = {"qwen2": "qkv_bias", "qwen3": "qk_norm"}
"""The setting of ours that makes a Llama one of the Qwen families."""
_FULL, _SLIDING = "full_attention", "sliding_attention"


def read_hf_config(model: str) -> dict[str, Any]:
    path = fetch(model, "config.json", "model.pretrained")
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is not a model's config ({error}).") from None


def from_hf_config(model: str) -> dict[str, Any]:
    """The values of `ModelConfig` that a pretrained model's `config.json` dictates."""
    hf = read_hf_config(model)
    family, rope = str(hf.get("model_type")), hf.get("rope_parameters") or hf.get("rope_scaling") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    unsupported = [
        *([] if family in _DEFAULTS else [f"model_type={family}"]),
        *(
            f"{key}={hf[key]}"
            for key, value in _REQUIRED.items()
            if _applies(key, family) and hf.get(key, value) != value
        ),
        *([] if kind in ("default", "llama3") else [f"RoPE of type {kind}"]),
    ]
    if unsupported:
        raise InputError(
            f"model.pretrained={model} has {unsupported[0]}. It takes unquantised Llama, Mistral, Qwen2 and Qwen3 "
            "models with plain or Llama 3 RoPE. Another model can be trained as model.module."
        )
    hf = _DEFAULTS[family] | hf
    try:
        hf["num_key_value_heads"] = hf["num_key_value_heads"] or hf["num_attention_heads"]
        return {
            **{ours: hf[theirs] for ours, theirs in _NAMES.items()},
            "rope_base": rope.get("rope_theta", hf.get("rope_theta", 10000.0)),
            "rope_scaling": {key: rope[key] for key in RopeScaling.model_fields}
            if kind == "llama3"
            else None,
            **({_QWEN_SWITCHES[family]: True} if family in _QWEN_SWITCHES else {}),
            **_window(hf, family),
        }
    except KeyError as error:
        raise InputError(f"The config.json of model.pretrained={model} lacks {error}.") from None


def _applies(key: str, family: str) -> bool:
    """Whether a key of `_REQUIRED` applies to a family. Qwen2 has its biases whatever `attention_bias` says."""
    return (key, family) != ("attention_bias", "qwen2")


def _window(hf: dict[str, Any], family: str) -> dict[str, Any]:
    """Our settings for sliding-window attention, if the model uses it."""
    is_qwen = family in _QWEN_SWITCHES
    if family == "llama" or not hf["sliding_window"] or (is_qwen and not hf["use_sliding_window"]):
        return {}
    first, layers = hf["max_window_layers"] if is_qwen else 0, range(hf["num_hidden_layers"])
    kinds = hf.get("layer_types") or [_FULL if index < first else _SLIDING for index in layers]
    full = [index for index, kind in enumerate(kinds) if kind != _SLIDING]
    return {"sliding_window": hf["sliding_window"], "full_attention_layers": full}


def to_hf_config(config: ModelConfig, max_length: int) -> dict[str, Any]:
    """The `config.json` with which transformers computes the same function as our model."""
    inherited = read_hf_config(config.pretrained) if config.pretrained else {}
    family = _family(config, inherited.get("model_type"))
    scaling = config.rope_scaling and {"rope_type": "llama3", **config.rope_scaling.model_dump()}
    windows = [config.of_layer(index).sliding_window for index in range(config.n_layers)]
    window: dict[str, Any] = {} if family == "llama" else {"sliding_window": config.sliding_window}
    if family in _QWEN_SWITCHES:
        window["use_sliding_window"] = any(windows)
    if config.sliding_window and (family in _QWEN_SWITCHES or not all(windows)):
        window["layer_types"] = [_SLIDING if size else _FULL for size in windows]
        window["max_window_layers"] = windows.count(None)  # for readers that know no `layer_types`
    return {
        "architectures": [f"{family.capitalize()}ForCausalLM"],
        "model_type": family,
        **{key: value for key, value in _REQUIRED.items() if value is not None and _applies(key, family)},
        **{theirs: getattr(config, ours) for ours, theirs in _NAMES.items()},
        **{key: inherited.get(key) for key in ("bos_token_id", "eos_token_id")},
        **window,
        "head_dim": config.head_size,
        "max_position_embeddings": max(max_length, inherited.get("max_position_embeddings", 0)),
        "rope_theta": config.rope_base,
        "rope_scaling": scaling,
        "torch_dtype": "float32",
    }


def _family(config: ModelConfig, inherited: str | None) -> str:
    families = [family for family, switch in _QWEN_SWITCHES.items() if getattr(config, switch)]
    if config.logit_cap or len(families) > 1:
        odd = "capped logits" if config.logit_cap else "both model.qkv_bias and model.qk_norm"
        raise InputError(f"None of Llama, Mistral, Qwen2 and Qwen3 has {odd}, so this model cannot be one.")
    if families:
        return families[0]
    return "mistral" if config.sliding_window or inherited == "mistral" else "llama"
