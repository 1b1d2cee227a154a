"""A plain transformer block with any settings and any layout of weights, and TE's layer with the same settings.

Settings have the names of TE's arguments. The block's parameters have names that say nothing.
"""

import random

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

WIDTH, LENGTH, VOCABULARY = 48, 24, 1024
LLAMA = {
    "num_attention_heads": 4,
    "num_gqa_groups": 4,
    "kv_channels": 12,
    "ffn_hidden_size": 80,
    "normalization": "RMSNorm",
    "layernorm_epsilon": 1e-5,
    "zero_centered_gamma": False,
    "bias": False,
    "activation": "swiglu",
    "output_layernorm": False,
    "apply_residual_connection_post_layernorm": False,
    "parallel_attention_mlp": False,
    "self_attn_mask_type": "causal",
    "window_size": None,
    "qk_norm_type": None,
    "qk_norm_eps": 1e-6,
    "qk_norm_before_rope": True,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "attn_input_format": "bshd",
    "rotary_base": 10000.0,  # None for no RoPE
    "rotary_percent": 1.0,
    "rotary_pos_interleaved": False,
}
GPT2 = LLAMA | {"normalization": "LayerNorm", "bias": True, "activation": "gelu", "rotary_base": None}
ACTIVATIONS = {
    ("gelu", "geglu"): lambda x: F.gelu(x, approximate="tanh"),
    ("silu", "swiglu"): F.silu,
    ("relu", "reglu"): F.relu,
    ("srelu", "sreglu"): lambda x: F.relu(x) ** 2,
    ("qgelu", "qgeglu"): lambda x: x * torch.sigmoid(1.702 * x),
}


def te_layer(te, settings, width=WIDTH, **more):
    from transformer_engine.pytorch.attention import RotaryPositionEmbedding

    arguments = settings | more
    base, percent = arguments.pop("rotary_base"), arguments.pop("rotary_percent")
    options = {
        "rotary_base": base,
        "rotary_percent": percent,
        "interleaved": arguments["rotary_pos_interleaved"],
    }
    table = base and RotaryPositionEmbedding(arguments["kv_channels"], **options)

    class Layer(te.TransformerLayer):
        def forward(self, x, *args, **kwargs):
            length = x.shape[arguments["attn_input_format"].index("s")]
            return super().forward(x, rotary_pos_emb=table(length) if base else None)

    return Layer(width, device="cpu", **arguments)


class Block(nn.Module):
    """`layout` seeds which projections are fused, in what order, which way round, and the parameters' order."""

    def __init__(self, settings, layout=0, width=WIDTH):
        super().__init__()
        self.settings, draw = dict(settings), random.Random(layout)
        s = self.settings
        size, groups, inner = s["kv_channels"], s["num_gqa_groups"], s["ffn_hidden_size"]
        rows = {"q": s["num_attention_heads"] * size, "k": groups * size, "v": groups * size, "up": inner}
        rows |= {"out": width, "down": width} | ({"gate": inner} if s["activation"].endswith("glu") else {})
        qkv, mlp = draw.sample("qkv", 3), [name for name in draw.sample(["gate", "up"], 2) if name in rows]
        fused = draw.choice([[qkv], [qkv], [qkv[:1], qkv[1:]], [[name] for name in qkv]])
        fused += [*draw.choice([[mlp], [[name] for name in mlp]]), ["out"], ["down"]]
        shapes, self.homes, self.transposed = {}, {}, draw.random() < 0.3
        for members in fused:
            key, total = "+".join(members), sum(rows[name] for name in members)
            columns = {"out": rows["q"], "down": inner}.get(key, width)
            shapes[key] = (columns, total) if self.transposed else (total, columns)
            shapes |= {f"{key} bias": (total,)} if s["bias"] else {}
            chunks = draw.choice([1, groups if members[0] in "qkv" else inner]) if members[1:] else 1
            split = torch.arange(total).view(chunks, -1).split([rows[name] // chunks for name in members], 1)
            self.homes |= {name: (key, index.flatten()) for name, index in zip(members, split, strict=True)}
        norms = dict.fromkeys(
            ["last" if s["output_layernorm"] else "first", "second"], (width, s["normalization"])
        )
        if s["qk_norm_type"] in ("RMSNorm", "LayerNorm"):
            norms |= dict.fromkeys(["of q", "of k"], (size, s["qk_norm_type"]))
        for name, (count, kind) in norms.items():
            shapes |= {f"{name} {part}": (count,) for part in ["gain", "shift"][: 1 + (kind == "LayerNorm")]}
        self.names = {key: f"p{i}" for i, key in enumerate(draw.sample(list(shapes), len(shapes)))}
        for key, name in self.names.items():
            is_one = key.endswith("gain") and (key.startswith("of") or not s["zero_centered_gamma"])
            self.register_parameter(name, nn.Parameter(0.1 * torch.randn(shapes[key]) + is_one))

    def weight(self, key):
        return getattr(self, self.names[key]) if key in self.names else None

    def project(self, name, x):
        key, index = self.homes[name]
        matrix = self.weight(key)
        return F.linear(x, matrix.T if self.transposed else matrix, self.weight(f"{key} bias"))[..., index]

    def norm(self, name, x):
        s, gain, shift = self.settings, self.weight(f"{name} gain"), self.weight(f"{name} shift")
        eps = s["qk_norm_eps" if name.startswith("of") else "layernorm_epsilon"]
        if gain is not None and s["zero_centered_gamma"] and not name.startswith("of"):
            gain = gain + 1
        if gain is None:
            return x * (x.square().sum(-1, keepdim=True) + eps).rsqrt()
        if shift is None:
            return F.rms_norm(x, x.shape[-1:], gain, eps)
        return F.layer_norm(x, x.shape[-1:], gain, shift, eps)

    def angles(self, length, count):
        frequencies = self.settings["rotary_base"] ** (-torch.arange(0, count, 2) / count)
        return torch.outer(torch.arange(length).float(), frequencies)

    def rotate(self, x):
        s = self.settings
        if not s["rotary_base"]:
            return x
        count = int(x.shape[-1] * s["rotary_percent"])
        angles, x, rest = self.angles(x.shape[2], count).to(x.device), x[..., :count], x[..., count:]
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        a, b = (x[..., 0::2], x[..., 1::2]) if s["rotary_pos_interleaved"] else x.chunk(2, -1)
        halves = [a * cos - b * sin, b * cos + a * sin]
        turned = torch.stack(halves, -1).flatten(-2) if s["rotary_pos_interleaved"] else torch.cat(halves, -1)
        return torch.cat([turned, rest], -1)

    def attend(self, x, scale=None):
        s, length = self.settings, x.shape[1]
        q, k, v = (self.project(n, x).unflatten(-1, (-1, s["kv_channels"])).transpose(1, 2) for n in "qkv")
        if not s["qk_norm_before_rope"]:
            q, k = self.rotate(q), self.rotate(k)
        if s["qk_norm_type"]:
            q, k = self.norm("of q", q), self.norm("of k", k)
        if s["qk_norm_before_rope"]:
            q, k = self.rotate(q), self.rotate(k)
        back, ahead = s["window_size"] or (length, 0 if s["self_attn_mask_type"] == "causal" else length)
        seen = torch.ones(length, length, dtype=torch.bool, device=x.device).tril(ahead).triu(-back)
        rate = s["attention_dropout"] * self.training
        mixed = F.scaled_dot_product_attention(q, k, v, seen, rate, scale=scale, enable_gqa=True)
        return self.project("out", mixed.transpose(1, 2).flatten(2))

    def mlp(self, x):
        activate = next(f for names, f in ACTIVATIONS.items() if self.settings["activation"] in names)
        up = self.project("up", x)
        return self.project(
            "down", activate(self.project("gate", x)) * up if "gate" in self.homes else activate(up)
        )

    def forward(self, x):
        s = self.settings
        x = x.transpose(0, 1) if s["attn_input_format"] == "sbhd" else x
        from_norm, is_post = s["apply_residual_connection_post_layernorm"], s["output_layernorm"]
        normed = x if is_post else self.norm("first", x)
        attended = F.dropout(self.attend(normed), s["hidden_dropout"], self.training)
        stream = (normed if from_norm else x) + attended
        normed = self.norm("second", x if s["parallel_attention_mlp"] else stream)
        x = (normed if from_norm else stream) + F.dropout(
            self.mlp(normed), s["hidden_dropout"], self.training
        )
        x = self.norm("last", x) if is_post else x
        return x.transpose(0, 1) if s["attn_input_format"] == "sbhd" else x


class Model(L.LightningModule):
    def __init__(self, *blocks, call=lambda block, x: block(x)):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.blocks, self.call = nn.ModuleList(blocks), call

    def training_step(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = self.call(block, x)
        return F.cross_entropy(self.head(x)[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


def draw_settings(draw):
    heads = draw.choice([2, 4, 6])
    settings = draw.choice([LLAMA, LLAMA, GPT2]) | {
        "num_attention_heads": heads,
        "num_gqa_groups": draw.choice([heads, heads // 2, 1]),
        "kv_channels": draw.choice([WIDTH // heads, 16]),
        "ffn_hidden_size": draw.choice([WIDTH, 80, 2 * WIDTH]),
        "bias": draw.random() < 0.4,
    }
    for _ in range(draw.randrange(4)):
        settings |= draw_change(draw, settings)
    return settings


def draw_change(draw, s):
    """One setting with another value that changes the function, and that TE accepts."""
    has_rope, is_causal = bool(s["rotary_base"]), s["self_attn_mask_type"] == "causal"
    is_moved = s["output_layernorm"] or s["apply_residual_connection_post_layernorm"]
    has_qk_gain = s["qk_norm_type"] in ("RMSNorm", "LayerNorm")
    options = {
        "normalization": ["RMSNorm", "LayerNorm"],
        "layernorm_epsilon": [1e-5, 1e-6, 3e-4, 1e-8],
        "zero_centered_gamma": [True, False] * (not has_qk_gain),
        "bias": [True, False],
        "activation": [name for names in ACTIVATIONS for name in names],
        "output_layernorm": [True, False] * (not s["parallel_attention_mlp"]),
        "apply_residual_connection_post_layernorm": [True, False] * (not s["parallel_attention_mlp"]),
        "parallel_attention_mlp": [True, False] * (not is_moved),
        "self_attn_mask_type": ["causal", "no_mask"] * (not s["window_size"]),
        "window_size": [None, (draw.randrange(2, LENGTH - 2), 0)] * is_causal,
        "qk_norm_type": [None, "L2Normalization"] + ["RMSNorm", "LayerNorm"] * (not s["zero_centered_gamma"]),
        "qk_norm_eps": [1e-6, 1e-5] * bool(s["qk_norm_type"]),
        "qk_norm_before_rope": [True, False] * (has_qk_gain and has_rope),
        "hidden_dropout": [0.0, 0.1, 0.25],
        "attention_dropout": [0.0, 0.1, 0.25],
        "attn_input_format": ["bshd", "sbhd"],
        "rotary_base": [None, 10000.0, 500000.0, float(draw.randrange(2, 999) * 1000)],
        "rotary_percent": [1.0, 0.5] * (has_rope and s["kv_channels"] >= 12),
        "rotary_pos_interleaved": [True, False] * has_rope,
    }
    options = {name: [value for value in values if value != s[name]] for name, values in options.items()}
    name = draw.choice([name for name, values in options.items() if values])
    return {name: draw.choice(options[name])}
