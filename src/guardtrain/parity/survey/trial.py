"""Tries the fixes before they are offered: it builds a TE layer with them, and surveys that.

TE's layer does not keep its arguments, so those of the user's layer are taken from its survey too.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from guardtrain.parity.rerun import Refusal, refusing
from guardtrain.parity.survey import Survey
from guardtrain.parity.survey.black_box import Unrecognised
from guardtrain.parity.survey.config import STREAM_SITES
from guardtrain.parity.survey.contrast import Difference, Side, spell
from guardtrain.parity.survey.differences import TE_ACTIVATIONS, differences
from guardtrain.parity.survey.rope_differences import TABLE_ARGUMENTS, table_arguments

_ROUNDS = 3
"""One difference can hide another, as a wrong size of the heads hides RoPE's base."""


def tried(
    found: list[Difference], te: Side, goal: Side, survey_of: Callable[[nn.Module], Survey]
) -> list[Difference]:
    """`found`, without the fixes that fail, and with any difference that shows only once the others are mended."""
    for _ in range(_ROUNDS if te.is_te_layer and any(each.fix for each in found) else 0):
        found, layer = _build(found, _arguments_of(te, goal))
        left = []
        with suppress(Unrecognised, Refusal):
            left = differences(replace(te, survey=survey_of(layer)), goal) if layer else []
        known = {each.setting for each in found}
        failed = {each.setting for each in left} & known
        found = [_withdrawn(each, "does not end it") if each.setting in failed else each for each in found]
        # Otherwise its arguments were guessed.
        is_read = te.config.sees_first_token and "attn_input_format" not in known
        if not (hidden := [each for each in left if each.fix and each.setting not in known and is_read]):
            break
        found += hidden
    return found


def _withdrawn(difference: Difference, why: str) -> Difference:
    if not difference.fix:
        return difference
    text = f"{difference.text.partition('. ')[0]}. With {spell(difference.fix)}, TE {why}"
    return Difference(difference.setting, text)


def _build(found: list[Difference], arguments: dict[str, Any]) -> tuple[list[Difference], nn.Module | None]:
    """If TE refuses the fixes together, the last one that is to blame is withdrawn."""
    for left_out in [None, *(each for each in reversed(found) if each.fix)]:
        fixes = {name: value for each in found if each is not left_out for name, value in each.fix.items()}
        with suppress(Refusal), refusing():
            layer = _Layer(arguments, fixes)
            return [
                _withdrawn(each, "refuses the others") if each is left_out else each for each in found
            ], layer
    return found, None


def _arguments_of(side: Side, goal: Side) -> dict[str, Any]:
    config, layout = side.config, side.survey.layout
    size, site = config.wiring.head_size, next((each for each in STREAM_SITES if each in config.norms), "mlp")
    reach, qk = config.mask.reach or (-1, 0), config.norms.get("qk")
    # Angles that are no rotation cannot be read.
    rope = config.rope if not config.rope or config.rope.is_rotation else goal.config.rope
    return {
        "hidden_size": layout.width,
        "ffn_hidden_size": side.size("down"),
        "num_attention_heads": side.size("query") // size,
        "num_gqa_groups": side.size("key") // size,
        "kv_channels": size,
        "attn_input_format": "sbhd" if config.time_first else "bshd",
        "normalization": config.norms[site].kind,
        "layernorm_epsilon": config.norms[site].eps,
        "zero_centered_gamma": layout.is_zero_centred(f"{site}_gain"),
        "output_layernorm": "output" in config.norms,
        "apply_residual_connection_post_layernorm": bool(config.wiring.on_stream - {"output"}),
        "parallel_attention_mlp": config.wiring.is_parallel,
        "activation": TE_ACTIVATIONS[config.activation or "SiLU"][bool(side.size("gate"))],
        "bias": bool(side.size("down_bias")),
        "self_attn_mask_type": "no_mask" if reach[1] else "causal",
        "window_size": reach if max(reach) > 0 else None,
        "softcap": config.logit_cap or 0.0,
        "attention_dropout": max(config.dropouts.attention, default=0.0),
        "hidden_dropout": max(config.dropouts.hidden, default=0.0),
        "qk_norm_type": qk and ("L2Normalization" if qk.summed > 1 else qk.kind),
        "qk_norm_eps": qk.eps if qk else 1e-6,
        "qk_norm_before_rope": bool(config.qk_norm_before_rope),
        "rotary_pos_interleaved": bool(config.rope and config.rope.is_interleaved),
        **(table_arguments(rope, size) if rope else {}),
    }


class _Layer(nn.Module):
    def __init__(self, arguments: dict[str, Any], fixes: dict[str, Any]) -> None:
        super().__init__()
        te, arguments = sys.modules["transformer_engine.pytorch"], arguments | fixes
        if "num_attention_heads" in fixes and "kv_channels" not in fixes:
            # As when they are left to their defaults.
            arguments["kv_channels"] = arguments["hidden_size"] // arguments["num_attention_heads"]
        if "num_attention_heads" in fixes and "num_gqa_groups" not in fixes:
            arguments["num_gqa_groups"] = arguments["num_attention_heads"]
        table = {name: arguments.pop(name) for name in TABLE_ARGUMENTS if name in arguments}
        has_rope = table and "rotary_pos_emb" not in table
        self._table = [te.RotaryPositionEmbedding(arguments["kv_channels"], **table)] if has_rope else []
        self._time = arguments["attn_input_format"].index("s")
        self.layer = te.TransformerLayer(**arguments, device="meta", fuse_qkv_params=True)

    def forward(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        angles = [table(x.shape[self._time]).to(x.device) for table in self._table]
        return self.layer(x, rotary_pos_emb=angles[0] if angles else None)
