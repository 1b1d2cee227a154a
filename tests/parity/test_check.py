"""`check_parity`, with real TE layers against blocks whose parameter names say nothing."""

import copy
from contextlib import nullcontext

import pytest
import torch
import transformers
from torch import nn

from guardtrain import check_parity, te_reference
from guardtrain.errors import InputError
from tests.support.blocks import GPT2, LENGTH, LLAMA, WIDTH, Block, te_layer
from tests.support.swaps import draw_swap, mistakes_in


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(2, LENGTH, WIDTH)


@pytest.mark.parametrize("seed", range(30))
def test_exactly_the_wrong_settings_are_named(te, seed):
    dtype, matmul = [(torch.float32, None), (torch.bfloat16, None), (torch.float32, "tf32")][seed // 3 % 3]
    swap = draw_swap(te, seed, dtype)
    with te_reference.emulate_tf32() if matmul else nullcontext():
        result = check_parity(swap.layer, swap.block, swap.x, matmul=matmul)
    assert mistakes_in(result) == (len(swap.fixes), swap.fixes), result
    assert result.agrees == bool(result) == (not swap.fixes)


def test_under_tf32_a_relus_kink_is_no_difference_and_a_wrong_gradient_is(te, x):
    class Steep(Block):
        def mlp(self, x):
            return super().mlp(1.2 * x - (0.2 * x).detach())

    settings = LLAMA | {"activation": "reglu"}
    with te_reference.emulate_tf32():
        for seed in (20085, 20097, 20292):  # two have a kink, and one a base that is rounded
            swap = draw_swap(te, seed)
            assert check_parity(swap.layer, swap.block, swap.x, matmul="tf32").agrees
        assert (
            "gradient"
            in check_parity(te_layer(te, settings), Steep(settings), x, matmul="tf32").differences[0]
        )


@pytest.mark.parametrize(
    ("seed", "dtype"),
    [(300000, torch.bfloat16), (200083, torch.float32)],
    ids=["a kink in bf16", "a window, transposed"],
)
def test_nothing_is_invented_for(te, seed, dtype):
    swap = draw_swap(te, seed, dtype)
    assert mistakes_in(check_parity(swap.layer, swap.block, swap.x)) == (len(swap.fixes), swap.fixes)


def test_the_report_has_both_values_and_the_fix(te, x):
    block = Block(LLAMA | {"rotary_base": 123_456.0, "layernorm_epsilon": 3e-6})
    assert str(check_parity(te_layer(te, LLAMA), block, x)).splitlines() == [
        "The TE layer and your block differ:",
        "1. The norms' epsilon is 1e-05 in the TE layer and 3e-06 in your block. Set layernorm_epsilon=3e-06.",
        "2. RoPE's base is 10,000 in the TE layer and 123,456 in your block. Set rotary_base=123456.0 in the "
        "RotaryPositionEmbedding that makes the layer's rotary_pos_emb.",
    ]


@pytest.mark.parametrize("settings", [LLAMA | {"num_gqa_groups": 2}, GPT2], ids=["llama", "gpt2"])
def test_it_changes_neither_module_and_its_weights_make_them_equal(te, x, settings):
    layer, block = te_layer(te, settings, fuse_qkv_params=True), Block(settings, layout=5).eval()
    before, stream = copy.deepcopy([[*layer.parameters()], [*block.parameters()]]), torch.get_rng_state()
    with torch.no_grad():
        result = check_parity(layer, block, x)
    assert result.agrees and "load_state_dict" in str(result)
    assert torch.equal(stream, torch.get_rng_state()) and layer.training and not block.training
    for module, weights in zip((layer, block), before, strict=True):
        assert all(
            torch.equal(w, old) and w.grad is None
            for w, old in zip(module.parameters(), weights, strict=True)
        )

    layer.load_state_dict(result.weights, strict=False)
    torch.testing.assert_close(layer(x), block(x))
    assert "load_state_dict" not in str(check_parity(layer, block, x))


def test_weights_without_a_partner_are_named_with_the_argument_that_removes_them(te, x):
    (text,) = check_parity(te_layer(te, LLAMA, bias=True), Block(LLAMA), x).differences
    assert "layernorm_mlp.fc1_bias" in text and "have no partner. Set bias=False" in text


class OtherScale(Block):
    def attend(self, x):
        return super().attend(x, scale=0.25)


class ScaledMlp(Block):
    def mlp(self, x):
        return 1.001 * super().mlp(x)


class Capped(Block):
    """On fresh weights, this cap changes less than rounding does."""

    def project(self, name, x):
        return 100 * torch.tanh(super().project(name, x) / 100) if name == "q" else super().project(name, x)


class Clamped(Block):
    def project(self, name, x):
        return super().project(name, x).clamp(-2, 2) if name in "qkv" else super().project(name, x)


@pytest.mark.parametrize(
    ("kind", "place"),
    [(OtherScale, "attention"), (ScaledMlp, "the MLP"), (Capped, "attention"), (Clamped, "attention")],
)
def test_what_no_setting_explains_is_said_to_be_so_and_placed(te, x, kind, place):
    result = check_parity(te_layer(te, LLAMA), kind(LLAMA), x)
    (text,) = result.differences
    assert "No setting that was measured explains" in text and f"lies in {place}" in text and not result.fixes


def test_an_inverted_mask_is_the_only_thing_named(te, x):
    settings = {"hidden_dropout": 0, "attention_dropout": 0, "attn_input_format": "bshd", "device": "cpu"}
    layer = te.TransformerLayer(WIDTH, 80, 4, self_attn_mask_type="arbitrary", **settings)
    kept = torch.ones(2, 1, LENGTH, LENGTH, dtype=torch.bool).tril()
    assert check_parity(layer, Block(GPT2), x, te_kwargs={"attention_mask": ~kept}).agrees
    (text,) = check_parity(layer, Block(GPT2), x, te_kwargs={"attention_mask": kept}).differences
    assert "invert the mask" in text


@pytest.mark.parametrize(("batch", "table"), [(8, 8), (12, 12), (2, 64)])
def test_ropes_table_is_not_taken_for_a_batch(te, batch, table):
    from transformer_engine.pytorch.attention import RotaryPositionEmbedding

    layer = te.TransformerLayer(
        WIDTH, device="cpu", **{k: v for k, v in LLAMA.items() if not k.startswith("rotary")}
    )
    rope = {"rotary_pos_emb": RotaryPositionEmbedding(12)(table)}
    assert check_parity(layer, Block(LLAMA), torch.randn(batch, 8, WIDTH), te_kwargs=rope).agrees


class Einsum(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        shapes = [(3, 4, WIDTH, 12), (3, 4, 1, 12), (4, 12, WIDTH), (WIDTH,)]
        self.p = nn.ParameterList(0.1 * torch.randn(shape) for shape in shapes)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 80), nn.ReLU(), nn.Linear(80, WIDTH))

    def forward(self, x):
        q, k, v = torch.einsum("btd,nhdk->nbhtk", self.first(x), self.p[0]) + self.p[1][:, None]
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + torch.einsum("bhtk,hkd->btd", mixed, self.p[2]) + self.p[3]
        return x + self.mlp(self.second(x))


def test_weights_may_have_an_axis_for_the_heads(te, x):
    layer, block = te_layer(te, GPT2, activation="relu"), Einsum()
    layer.load_state_dict(check_parity(layer, block, x).weights, strict=False)
    torch.testing.assert_close(layer(x), block(x))


def test_angles_in_bf16_are_found_under_tf32_and_exact_ones_agree_at_length(te, x):
    class Coarse(Block):
        def angles(self, length, count):
            return super().angles(length, count).bfloat16().float()

    long = torch.randn(1, 512, WIDTH)
    assert check_parity(te_layer(te, LLAMA), Block(LLAMA), long).agrees
    with te_reference.emulate_tf32():
        assert "fp32 on both sides" in str(
            check_parity(te_layer(te, LLAMA), Coarse(LLAMA), long, matmul="tf32")
        )


def test_a_mapping_that_mixes_up_queries_and_keys_is_blamed(te, x):
    layer, other = te_layer(te, LLAMA), te_layer(te, LLAMA)
    query, key = (f"self_attention.layernorm_qkv.{name}_weight" for name in ("query", "key"))
    assert check_parity(layer, other, x, mapping={}).agrees
    assert "weights of query, key do not arrive" in str(
        check_parity(layer, other, x, mapping={query: key, key: query})
    )


SIZES = {"vocab_size": 8, "hidden_size": WIDTH, "num_attention_heads": 4, "num_hidden_layers": 1}
GROUPED = {"intermediate_size": 80, "num_key_value_heads": 2, "head_dim": 12}
FAMILIES = {
    "Llama": (GROUPED, {"num_gqa_groups": 2, "layernorm_epsilon": 1e-6}),
    "Mistral": (
        GROUPED | {"sliding_window": 9},
        {"num_gqa_groups": 2, "layernorm_epsilon": 1e-6, "window_size": (8, 0)},
    ),
    "Qwen3": (
        GROUPED,
        {
            "num_gqa_groups": 2,
            "layernorm_epsilon": 1e-6,
            "qk_norm_type": "RMSNorm",
            "qk_norm_eps": 1e-6,
            "qk_norm_before_rope": True,
        },
    ),
    "Gemma": (
        GROUPED,
        {"num_gqa_groups": 2, "layernorm_epsilon": 1e-6, "zero_centered_gamma": True, "activation": "geglu"},
    ),
    "GPT2": (
        {"n_inner": 80},
        {"normalization": "LayerNorm", "activation": "gelu", "bias": True, "rotary_pos_emb": None}
        | {"attention_dropout": 0.1, "hidden_dropout": 0.1},
    ),
}


def hugging_face_layer(family, **settings):
    model = transformers.AutoModel.from_config(getattr(transformers, f"{family}Config")(**SIZES | settings))
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_fixes_for_a_hugging_face_layer_make_it_agree(te, x, family):
    settings, fixes = FAMILIES[family]
    block = hugging_face_layer(family, **settings)
    assert check_parity(te_layer(te, LLAMA), block, x).fixes == fixes
    arguments = {"rotary_base" if name == "rotary_pos_emb" else name: value for name, value in fixes.items()}
    assert check_parity(te_layer(te, LLAMA | arguments), block, x).agrees


def test_llama_3s_scaled_frequencies_are_told_from_its_base(te, x):
    scaling = {
        "rope_type": "llama3",
        "rope_theta": 5e5,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    }
    scaling |= {"original_max_position_embeddings": 8192}
    block = hugging_face_layer("Llama", **GROUPED, rope_parameters=scaling, rms_norm_eps=1e-5)
    result = check_parity(te_layer(te, LLAMA, num_gqa_groups=2), block, x)
    assert result.fixes == {"rotary_base": 5e5} and "scaled, as Llama 3" in result.differences[1]


def test_torchs_own_encoder_layer(te):
    """At this width, a bias of -1 turns every ReLU off, as a zero-centred gain of -1 would."""
    block, x = nn.TransformerEncoderLayer(32, 4, 80, dropout=0.0, batch_first=True), torch.randn(2, 8, 32)
    fixes = check_parity(te_layer(te, GPT2, 32, kv_channels=8), block, x).fixes
    assert fixes == {
        "output_layernorm": True,
        "apply_residual_connection_post_layernorm": True,
        "activation": "relu",
        "self_attn_mask_type": "no_mask",
    }
    assert check_parity(te_layer(te, GPT2 | fixes, 32, kv_channels=8), block, x).agrees


def test_a_block_may_take_more_arguments(te, x):
    class Scaled(Block):
        def forward(self, x, factor, *, shift):
            return super().forward(x) * factor + shift

    assert check_parity(
        te_layer(te, LLAMA), Scaled(LLAMA), (x, torch.ones(())), block_kwargs={"shift": 0}
    ).agrees
    with pytest.raises(InputError, match=r"Your block does not run.*factor.*block_kwargs"):
        check_parity(te_layer(te, LLAMA), Scaled(LLAMA), x)


def test_a_module_that_is_no_transformer_block_is_said_to_be_none(te, x):
    result = check_parity(te_layer(te, LLAMA), nn.Linear(WIDTH, WIDTH), x)
    assert "could not be compared" in str(result) and not result.was_compared
    assert not result.agrees and "in your block, no token of its input sees another" in str(result)


@pytest.mark.parametrize(
    ("example", "words"),
    [
        (torch.ones(2, 8, dtype=torch.long), "finite hidden states.*int64"),
        (torch.full((2, 8, WIDTH), torch.nan), "finite hidden states"),
        (None, "got NoneType"),
        (torch.ones(2, 8, WIDTH + 8), "does not run on example_input"),
    ],
    ids=["tokens", "nan", "none", "width"],
)
def test_a_bad_example_is_refused(te, example, words):
    with pytest.raises(InputError, match=words):
        check_parity(te_layer(te, LLAMA), Block(LLAMA), example)


def test_modules_in_the_wrong_order_are_refused(te, x):
    with pytest.raises(InputError, match="TE layer first"):
        check_parity(Block(LLAMA), te_layer(te, LLAMA), x)
