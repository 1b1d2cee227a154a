"""Reads and writes weights in the layout that Hugging Face's Llama, Mistral, Qwen2 and Qwen3 share."""

import re
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from guardtrain.errors import InputError
from guardtrain.trainer.models.config import ModelConfig
from guardtrain.trainer.models.hf_files import EMBEDDING, HEAD, WeightFiles
from guardtrain.trainer.models.weights import Source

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
"""For each of our modules, the Hugging Face modules that are fused in it."""


def hf_names(name: str) -> list[str]:
    """The Hugging Face weights that are concatenated to make our weight `name`."""
    match = re.fullmatch(r"blocks\.(\d+)\.(.*)", name)
    prefix, rest = (f"model.layers.{match[1]}.", match[2]) if match else ("", name)
    module, _, kind = rest.rpartition(".")
    if module not in _MODULES:
        raise InputError(
            f"Hugging Face's models have no counterpart of {name}. Drop the model option that adds it."
        )
    return [f"{prefix}{part}.{kind}" for part in _MODULES[module]]


def to_hf(tensors: Mapping[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """Our weights under Hugging Face's names, with the fused ones split."""
    converted: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        names = hf_names(name)
        parts = tensor.split(config.qkv_sizes) if len(names) == 3 else tensor.chunk(len(names))
        converted |= {hf: part.clone() for hf, part in zip(names, parts, strict=True)}
    return converted


def pretrained_weights(model: str, is_tied: bool = False, native_names: Iterable[str] = ()) -> Source:
    """A source of a Hugging Face model's weights. It reads one at a time, so no rank holds the whole model.

    Given the `native_names` of all weights that will be read, it refuses files that have more in those layers.
    """
    files = WeightFiles(model)
    _refuse_unread(model, files, native_names)
    # safetensors keeps either name of a tied pair.
    renamed = {EMBEDDING: HEAD} if is_tied and EMBEDDING not in files.paths else {}

    def source(name: str, shape: torch.Size) -> Tensor:
        weight = torch.cat([files.read(renamed.get(part, part)) for part in hf_names(name)])
        if weight.shape != shape:
            raise InputError(f"{name} is {list(weight.shape)} in {model}, and {list(shape)} in the model.")
        return weight

    return source


def _refuse_unread(model: str, files: WeightFiles, native_names: Iterable[str]) -> None:
    """A layer's weight that nothing reads, such as a bias that the config omits, would be dropped silently."""
    read = {part for name in native_names for part in hf_names(name)}
    # Layers past the config's number are left out on purpose, and RoPE's table is not a weight.
    layers = tuple({match[0] for name in read if (match := re.match(r"model\.layers\.\d+\.", name))})
    for name in files.paths:
        if name.startswith(layers) and name not in read and "rotary_emb" not in name:
            raise InputError(
                f"model.pretrained={model} has {name}, which the model that its config.json describes lacks. "
                "Correct the config, or save the model again without that weight."
            )
