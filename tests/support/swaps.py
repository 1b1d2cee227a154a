"""Draws a block and a TE layer that has up to two settings wrong."""

import random
from dataclasses import dataclass

import torch

from tests.support.blocks import LENGTH, WIDTH, Block, draw_change, draw_settings, te_layer

# One of each pair can make the other meaningless, so the two are never wrong together.
ENTANGLED = [
    {"self_attn_mask_type", "window_size"},
    {"qk_norm_type", "qk_norm_eps"},
    {"qk_norm_type", "qk_norm_before_rope"},
    {"rotary_base", "qk_norm_before_rope"},
    {"rotary_base", "rotary_percent"},
    {"rotary_base", "rotary_pos_interleaved"},
]


@dataclass
class Swap:
    layer: torch.nn.Module
    block: Block
    x: torch.Tensor
    fixes: dict
    """The block's value of each setting that the layer has wrong."""


def draw_swap(te, seed, dtype=torch.float32):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    right, wrong = draw_settings(draw), {}
    while len(wrong) < seed % 3:
        change = draw_change(draw, right | wrong)
        if not change.keys() & wrong.keys() and not any(pair <= {*wrong, *change} for pair in ENTANGLED):
            wrong |= change
    packing = {"fuse_qkv_params": draw.random() < 0.5, "qkv_weight_interleaved": draw.random() < 0.5}
    block = Block(right, seed).to(dtype)
    x = torch.randn((LENGTH, 2, WIDTH) if right["attn_input_format"] == "sbhd" else (2, LENGTH, WIDTH))
    layer = te_layer(te, right | wrong, **packing, params_dtype=dtype)
    return Swap(layer, block, x, {name: right[name] for name in wrong})


def mistakes_in(result):
    """How many differences it names, and their fixes as `Swap.fixes` has them."""
    fixes = dict(result.fixes)
    if "rotary_pos_emb" in fixes:
        fixes["rotary_base"] = fixes.pop("rotary_pos_emb")
    if fixes.get("window_size", (0,))[0] == -1:
        fixes["window_size"] = None
    # A norm or a RoPE that is added comes with all of its settings.
    details = {"interleaved"}
    details |= {"qk_norm_eps", "qk_norm_before_rope"} if "qk_norm_type" in fixes else set()
    details |= {"window_size"} if "self_attn_mask_type" in fixes else set()
    if any(text.startswith("RoPE is absent") for text in result.differences):
        details |= {"rotary_percent", "rotary_pos_interleaved"}
    return len(result.differences), {name: value for name, value in fixes.items() if name not in details}
