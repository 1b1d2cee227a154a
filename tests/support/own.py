"""Blocks and models as users write them, and some that break the contract."""

import random

import torch
import torch.nn.functional as F
from torch import nn


class Attention(nn.Module):
    """It has a buffer that is not saved, fp32 tables, and no casts."""

    def __init__(self, dim, n_heads, seq_len, is_causal=True, slope=0.1):
        super().__init__()
        self.n_heads, self.norm = n_heads, nn.LayerNorm(dim)
        self.qkv, self.out = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        for layer in (self.qkv, self.out):
            nn.init.normal_(layer.weight, std=0.02)
        distance = torch.arange(seq_len)[:, None] - torch.arange(seq_len)
        bias = (-slope * distance.abs().float()).masked_fill((distance < 0) & is_causal, -torch.inf)
        self.register_buffer("bias", bias, persistent=False)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.n_heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT / q.shape[-1] ** 0.5 + self.bias[: x.shape[1], : x.shape[1]]
        return x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class Recurrent(nn.Module):
    def __init__(self, config, layer_index):
        super().__init__()
        self.index, self.gru = layer_index, nn.GRU(config.dim, config.dim, batch_first=True)
        self.gain = nn.Parameter(torch.full([1], 0.5))

    def forward(self, x):
        mixed, state = self.gru(x)
        return x + self.gain * mixed, state


class Experts(nn.Module):
    """Some experts get no tokens, and a running count that differs between ranks steers the routing."""

    def __init__(self, dim, count=24):
        super().__init__()
        self.router = nn.Linear(dim, count, bias=False)
        self.experts = nn.ModuleList(nn.Linear(dim, dim) for _ in range(count))
        self.register_buffer("load", torch.zeros(count))

    def forward(self, x):
        gate, chosen = (self.router(F.rms_norm(x, x.shape[-1:])).softmax(-1) - 0.05 * self.load).max(-1)
        y = torch.zeros_like(x)
        for index in chosen.unique().tolist():
            y[chosen == index] = self.experts[index](x[chosen == index]).to(y.dtype)
        if self.training:
            self.load.lerp_(F.one_hot(chosen, len(self.experts)).float().mean((0, 1)), 0.1)
            y = y * random.uniform(0.9, 1.1)
        return x + gate[..., None] * y


class Shared(nn.Module):
    """A whole model whose list holds one layer twice, and a pair that is never called as one."""

    def __init__(self, vocab_size, dim, n_heads, seq_len):
        super().__init__()
        self.embed, twice = nn.Embedding(vocab_size + 7, dim), Attention(dim, n_heads, seq_len)
        nn.init.normal_(self.embed.weight, std=0.02)
        mlp = nn.Sequential(nn.Linear(dim, 33), nn.GELU(), nn.Linear(33, dim))
        self.layers = nn.ModuleList([nn.ModuleList([twice, mlp]), nn.ModuleList([twice])])

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in (layer for pair in self.layers for layer in pair):
            x = x + layer(x)
        return x @ self.embed.weight.T


class LongConvolution(nn.Module):
    """Causal, but for the rounding of its FFT."""

    def __init__(self, dim, seq_len):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(seq_len, dim) / seq_len)

    def forward(self, x):
        size = 2 * len(self.kernel)
        spectrum = torch.fft.rfft(x.float(), size, 1) * torch.fft.rfft(self.kernel.float(), size, 0)
        return x + torch.fft.irfft(spectrum, size, 1)[:, : x.shape[1]]


def spectral(dim):
    """Each pass changes its fp32 buffers, through operations that autocast leaves alone."""
    return nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(dim, dim)), nn.Tanh())


def the_same(dim, n_heads, seq_len, layer_index, _built=[]):  # noqa: B006
    if layer_index == 0:
        _built[:] = [Attention(dim, n_heads, seq_len)]
    return _built[0]


class LayerDrop(Shared):
    def forward(self, tokens):
        x = self.embed(tokens)
        x = x if self.training and torch.rand(()) < 0.3 else x + self.layers[0][1](x)
        return x @ self.embed.weight.T


class Broken(nn.Module):
    def __init__(self, dim, how):
        super().__init__()
        self.how, self.calls, self.conv = how, 0, nn.Conv1d(dim, dim, 3, padding="same", groups=dim)
        self.linear = nn.LazyLinear(dim) if how == "lazy" else nn.Linear(dim, dim)
        if how == "list":
            self.others = [nn.Linear(dim, dim)]
        if how == "scalar":
            self.gain = nn.Parameter(torch.tensor(1.0))
        if how == "init":
            raise KeyError("width")

    def forward(self, x):
        self.calls += 1
        y = self.linear(x)
        return {
            "shape": lambda: y[:, -1],
            "dict": lambda: {"hidden": y},
            "detached": y.detach,
            "raises": lambda: y @ y[0, :3],
            "conv": lambda: x + self.conv(x.mT).mT,
            "ranked": lambda: x + 4 * y * (y > y[:, -1:]),  # a leak with no gradient
            "counter": lambda: x + y * min(self.calls / 100, 1),
        }.get(self.how, lambda: y)()


class LastOnly(Shared):
    def forward(self, tokens):
        return super().forward(tokens)[:, -1:], None


def te_layer(dim, n_heads):
    import transformer_engine.pytorch as te

    return te.TransformerLayer(dim, 2 * dim, n_heads, attn_input_format="bshd", device="cpu")


def wrong_gelu():
    """A compiler's backend that makes a ReLU of each GELU."""

    def backend(graph, inputs):
        for node in graph.graph.nodes:
            if node.target is F.gelu:
                node.target, node.kwargs = F.relu, {}
        graph.recompile()
        return graph

    return backend
