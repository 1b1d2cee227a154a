"""Reads and writes weights in the layout of Hugging Face's Llama."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from guardtrain.errors import InputError
from guardtrain.hub import fetch
from guardtrain.models.config import ModelConfig
from guardtrain.models.weights import Source

_PARTS = {
    "embed.weight": ["model.embed_tokens"],
    "head.norm.weight": ["model.norm"],
    "head.out.weight": ["lm_head"],
    "attention.norm.weight": ["input_layernorm"],
    "attention.qkv.weight": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.out.weight": ["self_attn.o_proj"],
    "mlp.norm.weight": ["post_attention_layernorm"],
    "mlp.gate_up.weight": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.down.weight": ["mlp.down_proj"],
}


def hf_names(name: str) -> list[str]:
    """The Hugging Face weights that, one under the other, make the weight with this native name."""
    match = re.fullmatch(r"blocks\.(\d+)\.(.*)", name)
    prefix, rest = (f"model.layers.{match[1]}.", match[2]) if match else ("", name)
    if rest not in _PARTS:
        raise InputError(
            f"Hugging Face's Llama has no counterpart of {name}. Drop the model option that adds it."
        )
    return [f"{prefix}{part}.weight" for part in _PARTS[rest]]


def to_hf(tensors: Mapping[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    converted: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        names = hf_names(name)
        parts = tensor.split(config.qkv_sizes) if len(names) == 3 else tensor.chunk(len(names))
        converted |= {hf: part.clone() for hf, part in zip(names, parts, strict=True)}
    return converted


def pretrained_weights(model: str) -> Source:
    """Reads one weight at a time, so no rank ever holds the whole model."""
    file_of = _locator(model)

    def source(name: str, shape: torch.Size) -> Tensor:
        parts = []
        for hf_name in hf_names(name):
            try:
                with safe_open(file_of(hf_name), "pt") as file:
                    parts.append(file.get_tensor(hf_name))
            except (KeyError, SafetensorError) as error:
                raise InputError(f"Cannot read {hf_name} from model.pretrained={model}: {error}") from None
        weight = torch.cat(parts)
        if weight.shape != shape:
            raise InputError(f"{name} is {list(weight.shape)} in {model}, and {list(shape)} in the model.")
        return weight

    return source


def _locator(model: str) -> Callable[[str], Path]:
    try:
        single = fetch(model, "model.safetensors", "model.pretrained")
        return lambda name: single
    except InputError as no_single_file:
        try:
            index = json.loads(fetch(model, "model.safetensors.index.json", "model.pretrained").read_bytes())
        except InputError:
            raise no_single_file from None
    files = {name: fetch(model, name, "model.pretrained") for name in set(index["weight_map"].values())}
    return lambda name: files[index["weight_map"][name]]
