"""The mapping between native and TE weights, and filling a model of either kind, sharded or not.

Native names are the canonical ones: initial weights, checkpoints and hashes all go by them.
"""

import hashlib
import math
import re
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from guardtrain.numerics.shards import copy_shard, full
from guardtrain.trainer.models.config import ModelConfig

_TO_TE = {
    "attention.norm.weight": "self_attention.layernorm_qkv.layer_norm_weight",
    "attention.qkv.weight": "self_attention.layernorm_qkv.weight",
    "attention.qkv.bias": "self_attention.layernorm_qkv.bias",
    "attention.q_norm.weight": "self_attention.q_norm.weight",
    "attention.k_norm.weight": "self_attention.k_norm.weight",
    "attention.out.weight": "self_attention.proj.weight",
    "mlp.norm.weight": "layernorm_mlp.layer_norm_weight",
    "mlp.gate_up.weight": "layernorm_mlp.fc1_weight",
    "mlp.down.weight": "layernorm_mlp.fc2_weight",
}
_TO_NATIVE = {te: native for native, te in _TO_TE.items()}
# With fuse_qkv_params=false, TE keeps the three parts of the fused weight apart.
_UNFUSED = {
    f"attention.qkv.{kind}": [
        f"self_attention.layernorm_qkv.{part}_{kind}" for part in ("query", "key", "value")
    ]
    for kind in ("weight", "bias")
}
_FUSED = {part: fused for fused, parts in _UNFUSED.items() for part in parts}

Source = Callable[[str, torch.Size], Tensor]
"""The whole weight with a canonical name and a shape."""


def _split(name: str) -> tuple[str, str]:
    match = re.match(r"blocks\.\d+\.", name)
    return (match[0], name[match.end() :]) if match else ("", name)


def _renamed(name: str, names: Mapping[str, str]) -> str:
    block, rest = _split(name)
    return block + names.get(rest, rest)


def canonical(name: str) -> str:
    """A parameter's native name. One that has no native counterpart keeps its own."""
    return _renamed(name, _TO_NATIVE)


def parameters_of(model: nn.Module) -> dict[str, Tensor]:
    """The parameters by their canonical names."""
    return {canonical(name): parameter for name, parameter in model.named_parameters()}


def to_native(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights or gradients of a block or a whole model, in the native layout."""
    mapped = {canonical(name): tensor for name, tensor in tensors.items()}
    for block, rest in [_split(name) for name in mapped]:
        if (fused := _FUSED.get(rest)) and block + fused not in mapped:
            mapped[block + fused] = torch.cat([mapped.pop(block + part) for part in _UNFUSED[fused]])
    return mapped


def to_te(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `to_native`."""
    return {_renamed(name, _TO_TE): tensor for name, tensor in tensors.items()}


def random_weights(config: ModelConfig, seed: int) -> Source:
    """Each weight has a stream of its own, so the backend and the number of ranks do not matter."""

    def source(name: str, shape: torch.Size) -> Tensor:
        if len(shape) == 1:
            return torch.ones(shape) if name.endswith("weight") else torch.zeros(shape)
        digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
        joins_residual = name.endswith(("attention.out.weight", "mlp.down.weight"))
        std = config.init_std / math.sqrt(2 * config.n_layers) if joins_residual else config.init_std
        return torch.randn(shape, generator=generator, device="cpu") * std

    return source


def fill(model: nn.Module, config: ModelConfig, source: Source) -> None:
    """Set every parameter. A rank holds one whole weight at a time, and keeps its shard of it."""
    for name, parameter in model.named_parameters():
        block, rest = _split(name)
        if fused := _FUSED.get(rest):
            whole = source(block + fused, torch.Size([sum(config.qkv_sizes), *parameter.shape[1:]]))
            weight = whole.split(config.qkv_sizes)[_UNFUSED[fused].index(rest)]
        else:
            weight = source(canonical(name), parameter.shape)
        copy_shard(parameter, weight)


def sha256(model: nn.Module) -> str:
    """A hash of the weights that does not depend on the backend or the sharding. All ranks call it."""
    digest = hashlib.sha256()
    for name, parameter in sorted(parameters_of(model).items()):
        digest.update(name.encode())
        digest.update(full(parameter).float().cpu().contiguous().numpy().data)
    return digest.hexdigest()
