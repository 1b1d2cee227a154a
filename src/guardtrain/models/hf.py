"""Reads and writes weights in the layout that Hugging Face's Llama, Mistral, Qwen2 and Qwen3 share."""

import re
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from guardtrain.errors import InputError
from guardtrain.models.config import ModelConfig
from guardtrain.models.hf_files import EMBEDDING, HEAD, WeightFiles
from guardtrain.models.weights import Source

_MODULES = {
    "embed": ["model.embed_tokens"],
    "head.norm": ["model.norm"],
    "head.out": ["lm_head"],
    "attention.norm": ["input_layernorm"],
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.q_norm": ["self_attn.q_norm"],
    "attention.k_norm": ["self_attn.k_norm"],
    "attention.out": ["self_attn.o_proj"],
    "mlp.norm": ["post_attention_layernorm"],
    "mlp.gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.down": ["mlp.down_proj"],
}


def hf_names(name: str) -> list[str]:
    """The Hugging Face weights that, one under the other, make the weight with this native name."""
    match = re.fullmatch(r"blocks\.(\d+)\.(.*)", name)
    prefix, rest = (f"model.layers.{match[1]}.", match[2]) if match else ("", name)
    module, _, kind = rest.rpartition(".")
    if module not in _MODULES:
        raise InputError(
            f"Hugging Face's models have no counterpart of {name}. Drop the model option that adds it."
        )
    return [f"{prefix}{part}.{kind}" for part in _MODULES[module]]


def to_hf(tensors: Mapping[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    converted: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        names = hf_names(name)
        parts = tensor.split(config.qkv_sizes) if len(names) == 3 else tensor.chunk(len(names))
        converted |= {hf: part.clone() for hf, part in zip(names, parts, strict=True)}
    return converted


def pretrained_weights(model: str, is_tied: bool = False) -> Source:
    """Reads one weight at a time, so no rank ever holds the whole model."""
    files = WeightFiles(model)
    # safetensors keeps either name of a tied pair.
    renamed = {EMBEDDING: HEAD} if is_tied and EMBEDDING not in files.homes else {}

    def source(name: str, shape: torch.Size) -> Tensor:
        weight = torch.cat([files.read(renamed.get(part, part)) for part in hf_names(name)])
        if weight.shape != shape:
            raise InputError(f"{name} is {list(weight.shape)} in {model}, and {list(shape)} in the model.")
        return weight

    return source


def refuse_unread(model: str, native_names: Iterable[str], n_layers: int) -> None:
    """A block's weight that nothing reads, such as a bias that the config denies, would be dropped silently."""
    read = {part for name in native_names for part in hf_names(name)}
    for name in WeightFiles(model).homes:
        # Layers past the config's number are left out on purpose, and RoPE's table is no weight.
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        if layer and int(layer[1]) < n_layers and name not in read and "rotary_emb" not in name:
            raise InputError(
                f"model.pretrained={model} has {name}, which the model that its config.json describes lacks. "
                "Correct the config, or save the model again without that weight."
            )
