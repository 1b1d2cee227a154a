"""A small language model, whose mixing of positions and whose activation a test can choose."""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, LENGTH, PAD = 40, 16, 12, 0


def attend(x, **options):
    x = x.unflatten(-1, (2, -1)).transpose(1, 2)
    return F.scaled_dot_product_attention(x, x, x, **options).transpose(1, 2).flatten(2)


def causal(x):
    return attend(x, is_causal=True)


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Block(nn.Module):
    def __init__(self, mix=causal, activation=F.gelu, dropout=0.0):
        super().__init__()
        self.norm, self.mix, self.out = nn.LayerNorm(WIDTH), Applying(mix), nn.Linear(WIDTH, WIDTH)
        self.up, self.activation, self.down = nn.Linear(WIDTH, 32), Applying(activation), nn.Linear(32, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, *rest):
        x = x + self.out(self.mix(self.norm(x), *rest))
        return x + self.dropout(self.down(self.activation(self.up(x))))


class Model(nn.Module):
    """`second` is the block under test, between others."""

    def __init__(self, second=None, depth=3, block=Block):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList(second if second and i == 1 else block() for i in range(depth))

    def hidden(self, tokens, *rest):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, *rest)
        return x

    def forward(self, tokens, *rest):
        return self.head(self.hidden(tokens, *rest))


def text(rows=4, length=LENGTH, seed=0):
    return torch.randint(1, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))


def real(side="right"):
    mask = torch.arange(LENGTH) < torch.tensor([[12], [9], [7], [5]])
    return mask.flip(1) if side == "left" else mask


def entropy(logits, targets, **options):
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), **options)


def language(model, tokens=None):
    """The arguments of an audit."""
    return model, lambda t: entropy(model(t[:, :-1]), t[:, 1:]), text() if tokens is None else tokens


def cubing(factor=3):
    """A custom kernel for x ** 3, whose backward is right with a factor of 3."""

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3 / 10

        @staticmethod
        def backward(ctx, gradient):
            return gradient * factor * ctx.saved_tensors[0] ** 2 / 10

    return Cube.apply


def told(report):
    return [(each["topic"], each["where"]) for each in report.findings]
