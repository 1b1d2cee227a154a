"""`check_parity`, with real TE layers against blocks whose parameter names say nothing."""

import copy
from contextlib import nullcontext

import pytest
import torch
import transformers
from torch import nn

from guardtrain import check_parity, te_reference
from guardtrain.errors import InputError
from guardtrain.numerics.norms import floats
from guardtrain.parity.survey import differences
from tests.support.blocks import GPT2, LENGTH, LLAMA, WIDTH, Block, te_layer
from tests.support.swaps import draw_swap, mistakes_in


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(2, LENGTH, WIDTH)


@pytest.mark.parametrize("seed", [0, 2, 3, 4, 5, 6, 7, 8, 11, 13, 14, 16, 17, 18, 20, 26, 29])
def test_exactly_the_wrong_settings_are_named(te, seed):
    """Each of these seeds brings a wrong setting or a precision of its own. `benchmarks.parity` draws many more."""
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
    result = check_parity(te_layer(te, LLAMA), block, x)
    assert (result.layer_fixes, result.rope_fixes) == ({"layernorm_epsilon": 3e-6}, {"rotary_base": 123_456})
    assert result.matters and str(result).endswith("%, which matters.")
    assert str(result).splitlines()[:-1] == [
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
    [(ScaledMlp, "the MLP"), (Capped, "attention"), (Clamped, "attention")],
)
def test_what_no_setting_explains_is_said_to_be_so_and_placed(te, x, kind, place):
    result = check_parity(te_layer(te, LLAMA), kind(LLAMA), x)
    (text,) = result.differences
    assert "No setting that was measured explains" in text and f"lies in {place}" in text and not result.fixes


def test_the_scale_and_the_cap_of_attention_and_norms_after_the_branches_are_named(te, x):
    (text,) = check_parity(te_layer(te, LLAMA), OtherScale(LLAMA), x).differences
    assert text.startswith("The scale of attention's logits is 0.289 in the TE layer and 0.25 in your block.")
    gemma = hugging_face_layer("Gemma2", **GROUPED, query_pre_attn_scalar=12, attn_logit_softcapping=30.0)
    result = check_parity(te_layer(te, LLAMA, num_gqa_groups=2, layernorm_epsilon=1e-6), gemma, x)
    assert result.fixes == {"zero_centered_gamma": True, "activation": "geglu", "softcap": 30.0}
    assert (
        "before attention, after attention, before the MLP, after the MLP in your block"
        in result.differences[0]
    )


def test_exact_gelu_is_a_difference_that_does_not_matter(te, x):
    block = nn.TransformerEncoderLayer(WIDTH, 4, 80, 0.0, "gelu", batch_first=True, norm_first=True)
    result = check_parity(te_layer(te, GPT2, self_attn_mask_type="no_mask"), block, x)
    assert not result.agrees and not result.matters and "unlikely to matter" in str(result)


def test_a_fix_that_does_not_work_is_not_offered(te, x, monkeypatch):
    monkeypatch.setitem(differences.TE_ACTIVATIONS, "ReLU", ("srelu", "sreglu"))
    result = check_parity(te_layer(te, GPT2, layernorm_epsilon=1e-6), Block(GPT2 | {"activation": "relu"}), x)
    assert result.fixes == {"layernorm_epsilon": 1e-5} and "'srelu', TE does not end it" in str(result)


def test_the_fixes_include_what_another_difference_has_hidden(te, x):
    block = Block(
        LLAMA | {"num_attention_heads": 2, "num_gqa_groups": 2, "kv_channels": 24, "rotary_base": 500.0}
    )
    assert check_parity(te_layer(te, LLAMA), block, x).fixes == {
        "num_attention_heads": 2,
        "rotary_base": 500.0,
    }


@pytest.mark.parametrize(("layer", "table"), [(True, False), (False, True)])
def test_a_table_for_the_other_pairing_is_not_taken_for_another_base(te, x, layer, table):
    arguments = {k: v for k, v in LLAMA.items() if k not in ("rotary_base", "rotary_percent")}
    half_fixed = te.TransformerLayer(WIDTH, device="cpu", **arguments | {"rotary_pos_interleaved": layer})
    rope = {"rotary_pos_emb": te.RotaryPositionEmbedding(12, interleaved=table)(LENGTH)}
    result = check_parity(half_fixed, Block(LLAMA | {"rotary_pos_interleaved": layer}), x, te_kwargs=rope)
    assert result.rope_fixes == {"interleaved": layer} and len(result.differences) == 1


def test_the_fix_for_stretched_positions_holds_for_a_longer_table(te, x):
    rope = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
    block = hugging_face_layer("Llama", intermediate_size=80, rope_parameters=rope, rms_norm_eps=1e-5)
    layer = te.TransformerLayer(
        WIDTH, device="cpu", **{k: v for k, v in LLAMA.items() if not k.startswith("rotary")}
    )

    def check(**table):
        return check_parity(
            layer, block, x, te_kwargs={"rotary_pos_emb": te.RotaryPositionEmbedding(12, **table)(8192)}
        )

    assert check(**check().rope_fixes).agrees


def test_the_mask_of_cross_attention_is_named_without_a_mapping(te, x):
    options = {"layer_type": "decoder", "attn_input_format": "bshd", "device": "cpu"}
    layer = te.TransformerLayer(WIDTH, 80, 4, enc_dec_attn_mask_type="causal", **options)
    block, memory = nn.TransformerDecoderLayer(WIDTH, 4, 80, batch_first=True), torch.randn_like(x)
    result = check_parity(layer, block, (x, memory), te_kwargs={"encoder_output": memory})
    assert result.fixes == {"enc_dec_attn_mask_type": "no_mask"} and "see 1 of the encoder's" in str(result)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.norm = nn.Linear(80, WIDTH, bias=False), nn.RMSNorm(WIDTH, 1e-5)
        self.up, self.gate = (nn.Linear(WIDTH, 80, bias=False) for _ in range(2))

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(self.norm(x))) * self.up(self.norm(x)))


SMALL_MODULES = {
    "norm": (lambda te, **k: te.RMSNorm(WIDTH, **k), lambda: nn.RMSNorm(WIDTH, 1e-5), {"eps": 0.1}),
    "linear": (
        lambda te, **k: te.LayerNormLinear(WIDTH, WIDTH, **k),
        lambda: nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)),
        {"zero_centered_gamma": True},
    ),
    "mlp": (
        lambda te, activation="swiglu", **k: te.LayerNormMLP(
            WIDTH, 80, bias=False, normalization="RMSNorm", activation=activation, **k
        ),
        Gated,
        {"activation": "geglu"},
    ),
    "attention": (
        lambda te, attn_mask_type="no_mask", **k: te.MultiheadAttention(
            WIDTH, 4, attention_dropout=0.0, qkv_format="bshd", attn_mask_type=attn_mask_type, **k
        ),
        lambda: nn.MultiheadAttention(WIDTH, 4, batch_first=True),
        {"attn_mask_type": "causal"},
    ),
}


@pytest.mark.parametrize("name", SMALL_MODULES)
def test_tes_smaller_modules_need_no_mapping(te, x, name):
    build, build_mine, mistake = SMALL_MODULES[name]
    ours, mine, example = build(te, device="cpu"), build_mine(), (x,) * (3 if name == "attention" else 1)
    result = check_parity(ours, mine, example)
    assert result.agrees, result
    ours.load_state_dict(result.weights, strict=False)
    torch.testing.assert_close(ours(x), floats(mine(*example))[0])
    wrong = check_parity(build(te, device="cpu", **mistake), mine, example)
    assert wrong.was_compared and wrong.matters and len(wrong.differences) == 1, wrong


def test_a_layer_in_fp8_is_compared_without_it_and_keeps_its_scales(te, x):
    from transformer_engine.common.recipe import DelayedScaling

    class InFp8(nn.Sequential):
        def forward(self, x):
            with te.autocast(recipe=recipe):
                return super().forward(x)

    recipe, settings, x = DelayedScaling(), LLAMA | {"kv_channels": 16, "ffn_hidden_size": 96}, x[:, :16]
    layer = InFp8(te_layer(te, settings))
    layer(x).sum().backward()
    history = layer[0].layernorm_mlp.fp8_meta["scaling_fwd"].amax_history
    before = history.clone()
    result = check_parity(layer, Block(settings), x)
    assert result.agrees and "FP8 was turned off" in str(result) and torch.equal(history, before)


def test_an_index_is_never_out_of_range_and_a_lack_of_memory_is_no_difference(te, x):
    class Reordered(Block):
        def forward(self, x, order):
            if order.max() >= x.shape[1] or len(order) != len(x):
                pytest.fail("A GPU would not survive this.")
            return super().forward(x)

    order = torch.arange(LENGTH).flip(0).expand(2, -1)
    assert check_parity(te_layer(te, LLAMA), Reordered(LLAMA), (x, order)).agrees

    class Hungry(Block):
        def forward(self, x):
            return super().forward(x) + torch.empty(2**60, dtype=torch.uint8)[0]

    with pytest.raises(RuntimeError, match="allocate"):
        check_parity(te_layer(te, LLAMA), Hungry(LLAMA), x)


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
