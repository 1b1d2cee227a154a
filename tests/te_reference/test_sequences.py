"""Packed (`thd`) sequences, against each sequence on its own."""

import sys
from importlib import metadata

import pytest
import torch
import torch.nn.functional as F
from packaging.version import Version
from torch.nn.utils.rnn import pad_sequence

LENGTHS = [3, 7, 0, 5]
STARTS = torch.tensor([0, 3, 10, 10, 15], dtype=torch.int32)


def assert_same_with_gradients(ours, theirs, inputs):
    weight = torch.randn_like(theirs)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, inputs, weight)] for y in (ours, theirs)))


def test_padding_and_packing_put_zeros_where_there_is_no_token(te):
    kernels = sys.modules["transformer_engine_torch"]
    packed = torch.arange(1.0, 1 + 17 * 8).view(17, 2, 4)  # the last two tokens are in no sequence
    padded = kernels.convert_thd_to_bshd(packed, STARTS, 4, 9)
    want = pad_sequence(packed[:15].split(LENGTHS), batch_first=True)
    assert torch.equal(padded, F.pad(want, (0, 0, 0, 0, 0, 2)))
    repacked = kernels.convert_bshd_to_thd(padded.where(padded != 0, -1), STARTS, 17)
    assert torch.equal(repacked, F.pad(packed[:15], (0, 0, 0, 0, 0, 2)))


@pytest.mark.skipif(
    Version(metadata.version("transformer-engine")).release[:2] == (2, 10),
    reason="TE 2.10 has no unfused attention for packed sequences",
)
def test_packed_attention_keeps_the_sequences_apart(te):
    torch.manual_seed(0)
    lengths, starts = [3, 7, 5], STARTS.unique()
    qkv = [torch.randn(15, 2, 8, requires_grad=True) for _ in range(3)]
    attention = te.DotProductAttention(2, 8, qkv_format="thd", attn_mask_type="padding_causal")
    y = attention(*qkv, cu_seqlens_q=starts, cu_seqlens_kv=starts, max_seqlen_q=7, max_seqlen_kv=7)
    apart = [
        F.scaled_dot_product_attention(*sequence, is_causal=True)
        for sequence in zip(*(x.transpose(0, 1).split(lengths, 1) for x in qkv), strict=True)
    ]
    assert_same_with_gradients(y, torch.cat(apart, 1).transpose(0, 1).flatten(1), qkv)


@pytest.mark.parametrize("layout", ["thd", "bshd", "sbhd"])
@pytest.mark.parametrize("offsets", [None, [4, 0, 1, 2]], ids=["from 0", "offset"])
def test_rope_counts_from_the_start_of_each_sequence(te, layout, offsets):
    from transformer_engine.pytorch.attention.rope import RotaryPositionEmbedding, apply_rotary_pos_emb

    torch.manual_seed(0)
    lengths = LENGTHS if layout == "thd" else [5] * 4
    x = torch.randn(sum(lengths), 2, 8, requires_grad=True)
    position = torch.cat([torch.arange(n) + at for n, at in zip(lengths, offsets or [0] * 4, strict=True)])
    angle = position[:, None, None] * 10000 ** -(torch.arange(4) / 4)
    turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angle), angle)

    def laid_out(tokens):
        batch = tokens if layout == "thd" else tokens.view(4, 5, 2, 8)
        return batch.transpose(0, 1) if layout == "sbhd" else batch

    y = apply_rotary_pos_emb(
        laid_out(x),
        RotaryPositionEmbedding(8)(12),
        layout,
        start_positions=offsets and torch.tensor(offsets, dtype=torch.int32),
        fused=True,
        cu_seqlens=STARTS if layout == "thd" else None,
    )
    assert_same_with_gradients(y, laid_out(torch.cat([turned.real, turned.imag], -1)), [x])
