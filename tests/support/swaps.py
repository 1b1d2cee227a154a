"""Draws a block and a TE layer with up to two wrong settings, and says which of them must be named."""

import random

import torch

from tests.support.blocks import LENGTH, WIDTH, Block, draw_change, draw_settings, te_layer

# What TE's arguments are called in the report, where that is not their own name.
COMPANIONS = {
    "interleaved": "rotary_pos_interleaved",
    "rotary_pos_emb": "rotary_base",
}
# A setting that means nothing unless both sides have the one that it depends on.
DEPENDS = {
    "qk_norm_eps": "qk_norm_type",
    "qk_norm_before_rope": "qk_norm_type",
    "rotary_percent": "rotary_base",
    "rotary_pos_interleaved": "rotary_base",
}
GROUPS = [{"self_attn_mask_type", "window_size"}, {"rotary_base", "qk_norm_before_rope"}]
GROUPS += [{name, needed} for name, needed in DEPENDS.items()]


def draw_swap(te, seed):
    """The TE layer, the block, an input, and the block's value of each setting that the TE layer has wrong."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    right, wrong = draw_settings(draw), {}
    while len(wrong) < seed % 3:
        change = draw_change(draw, right | wrong)
        names = {*wrong, *change}
        if not (change.keys() & wrong.keys()) and not any(group <= names for group in GROUPS):
            wrong |= change
    fused = draw.random() < 0.5
    packing = {"fuse_qkv_params": fused, "qkv_weight_interleaved": draw.random() < 0.5}
    block = Block(right, seed)
    x = torch.randn((LENGTH, 2, WIDTH) if right["attn_input_format"] == "sbhd" else (2, LENGTH, WIDTH))
    return te_layer(te, right | wrong, **packing), block, x, right, wrong
