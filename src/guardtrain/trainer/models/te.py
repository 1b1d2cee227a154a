"""A Llama block that is Transformer Engine's `TransformerLayer`. Import it after `load_te`."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import transformer_engine.pytorch as te
from torch import Tensor, nn
from transformer_engine.common import recipe

from guardtrain.errors import InputError, choices
from guardtrain.trainer.models.config import ModelConfig
from guardtrain.trainer.models.rope import Rope

_DEFAULTS = {name: p.default for name, p in inspect.signature(te.TransformerLayer).parameters.items()}

# Arguments that change how the function is computed, or that apply only to parts that a Llama lacks.
_HARMLESS_PREFIXES = ("ub_", "enc_dec_", "tp_", "fuse_")
_HARMLESS = {
    "attn_input_format",
    "bottom_right_diagonal",
    "device",
    "get_rng_state_tracker",
    "init_method",
    "layer_number",
    "micro_batch_size",
    "name",
    "output_layer_init_method",
    "params_dtype",
    "seq_length",
    "sequence_parallel",
    "set_parallel_mode",
}
_EFFECTS = {"output_layernorm": ", which moves the first norm to the end"}
_SYNONYMS: dict[str, list[Any]] = {
    "window_size": [(-1, 0), (-1, -1)],
    "self_attn_mask_type": ["causal_bottom_right"],
}


def llama_arguments(config: ModelConfig) -> dict[str, Any]:
    """The arguments that make `TransformerLayer` the function that the native block is."""
    arguments = {
        "hidden_size": config.dim,
        "ffn_hidden_size": config.ffn_dim,
        "num_attention_heads": config.n_heads,
        "num_gqa_groups": config.n_kv_heads,
        "kv_channels": config.head_size,
        "layernorm_epsilon": config.norm_eps,
        "hidden_dropout": config.dropout,
        "attention_dropout": config.attention_dropout,
        "normalization": "RMSNorm",
        "activation": "swiglu",
        "bias": False,
        "fuse_qkv_params": True,
        "qkv_weight_interleaved": False,
        "attn_input_format": "bshd",
    }
    if config.qk_norm:
        arguments |= {"qk_norm_type": "RMSNorm", "qk_norm_eps": config.norm_eps, "qk_norm_before_rope": True}
    if config.sliding_window:
        arguments["window_size"] = (config.sliding_window - 1, 0)  # TE does not count the token itself
    return arguments


class TEBlock(te.TransformerLayer):
    def __init__(self, config: ModelConfig) -> None:
        given = config.te_kwargs | config.te_last_kwargs
        for name in given.keys() - _DEFAULTS.keys():
            raise InputError(f"{_key(config, name)} is no argument of TE's layer. {choices(name, _DEFAULTS)}")
        overrides = {k: tuple(v) if isinstance(v, list) else v for k, v in given.items()}
        # TE defers allocation only for the string "meta".
        arguments = llama_arguments(config) | overrides | {"device": torch.get_default_device().type}
        try:
            super().__init__(**arguments)
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"TE refuses model.te_kwargs={given}: {error}") from None
        if config.qkv_bias:
            # TE has one switch for all biases, so this projection comes from a layer that has them.
            name = "qkv" if self.output_layernorm else "layernorm_qkv"
            donor = te.TransformerLayer(**arguments | {"bias": True}).self_attention
            setattr(self.self_attention, name, getattr(donor, name))
        self.config, self.arguments, self.rope = config, arguments, Rope(config)

    def forward(self, x: Tensor) -> Tensor:
        angles = self.rope.angles(x.shape[1], x.device)[:, None, None]
        time_first = self.arguments["attn_input_format"] == "sbhd"
        # Outside FSDP the weights stay fp32, and TE casts them only under autocast.
        mixed = x.dtype != self.layernorm_mlp.fc1_weight.dtype
        with torch.autocast(x.device.type, x.dtype) if mixed else nullcontext():
            y = super().forward(x.transpose(0, 1) if time_first else x, rotary_pos_emb=angles)
        return y.transpose(0, 1) if time_first else y

    def audit(self) -> list[str]:
        """A sentence for each argument of the built layer that makes it another function than native."""
        wanted = _DEFAULTS | llama_arguments(self.config)
        built = _DEFAULTS | self.arguments
        built["hidden_dropout"] = self.hidden_dropout
        built["attention_dropout"] = self.self_attention.core_attention.attention_dropout
        first_norm: Any = getattr(self.self_attention, "layernorm_qkv", self.layernorm_mlp)
        eps = {self.layernorm_mlp.eps, first_norm.eps}
        built["layernorm_epsilon"] = max(eps, key=lambda value: value != self.config.norm_eps)
        inert = set() if built["qk_norm_type"] else {"qk_norm_eps", "qk_norm_before_rope"}
        if not built["fuse_qkv_params"]:
            inert.add("qkv_weight_interleaved")
        return [
            f"Set {_key(self.config, name)}={_spell(wanted[name])} (not {_spell(value)}{_EFFECTS.get(name, '')})"
            for name, value in built.items()
            if value != wanted[name]
            and (wanted[name] != _DEFAULTS[name] or value not in _SYNONYMS.get(name, []))
            and name not in _HARMLESS | inert
            and not name.startswith(_HARMLESS_PREFIXES)
        ]


def _key(config: ModelConfig, name: str) -> str:
    return f"model.{'te_last_kwargs' if name in config.te_last_kwargs else 'te_kwargs'}.{name}"


def _spell(value: Any) -> str:
    """A value as it is typed on the command line."""
    if value is None:
        return "null"
    if isinstance(value, tuple):
        return f"[{','.join(map(_spell, value))}]"
    if isinstance(value, float):
        return f"{value:g}"
    return str(value).lower() if isinstance(value, bool) else str(value)


class Fp8:
    """FP8 for a whole model, with `current`, `delayed` or `block` scaling.

    Only delayed scaling has state: TE updates every layer's scales when its context exits.
    """

    def __init__(self, scaling: str) -> None:
        is_available = te.is_fp8_block_scaling_available if scaling == "block" else te.is_fp8_available
        available, reason = is_available(return_reason=True)
        if not available:
            instead = "current" if te.is_fp8_available() else "null"
            raise InputError(
                f"model.fp8={scaling} cannot run on this GPU: {reason.rstrip('.')}. Set model.fp8={instead}."
            )
        if scaling == "delayed":
            self.recipe = recipe.DelayedScaling(amax_history_len=16)
        else:
            self.recipe = recipe.Float8BlockScaling() if scaling == "block" else recipe.Float8CurrentScaling()

    def context(self) -> AbstractContextManager[None]:
        return te.autocast(enabled=True, recipe=self.recipe)

    def checkpoint(self, block: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """TE's checkpoint recomputes with the scales that the forward pass had."""
        return te.checkpoint(block, x, use_reentrant=False)

    def create_state(self, model: nn.Module) -> None:
        """Create the scaling state that TE leaves to the first forward, so that it can be loaded."""
        with self.context():
            for module in model.modules():
                if isinstance(module, te.Linear | te.LayerNormLinear | te.LayerNormMLP):
                    module.init_fp8_metadata(num_gemms=2 if isinstance(module, te.LayerNormMLP) else 1)
