"""Small models and tasks that several runs share. All draw from torch's global stream."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

from tests.healthy.registry import Training


def mlp(*widths, activation=nn.ReLU):
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def adam(model, lr=1e-2, **options):
    return torch.optim.Adam(model.parameters(), lr, **options)


def chance(probability):
    return torch.rand(()).item() < probability


def mistakes(logits, labels):
    return (logits.argmax(-1) != labels).float().mean()


def unexplained(prediction, target):
    """The share of the target's variance that is left."""
    return F.mse_loss(prediction, target) / target.var()


class Blobs:
    """Classes that are Gaussian clouds."""

    def __init__(self, classes=4, width=8, noise=0.5):
        self.centres, self.noise = torch.randn(classes, width), noise

    def __call__(self, size=32, labels=None, noise=None):
        labels = torch.randint(len(self.centres), (size,)) if labels is None else labels
        x = self.centres[labels]
        return x + (self.noise if noise is None else noise) * torch.randn_like(x), labels


class Curve:
    """A smooth function of 8 inputs, with values of about unit size."""

    def __init__(self, noise=0.05):
        self.inner, self.outer, self.noise = torch.randn(8, 4) / 4, torch.randn(4, 1).sign(), noise

    def __call__(self, size=32):
        x = torch.randn(size, 8)
        return x, (x @ self.inner).tanh() @ self.outer + self.noise * torch.randn(size, 1)


def classification(model, task, **changes):
    def error():
        x, labels = task(1024)
        return mistakes(model(x), labels)

    return _training(model, task, lambda batch: F.cross_entropy(model(batch[0]), batch[1]), error, changes)


def regression(model, task, **changes):
    def error():
        x, y = task(1024)
        return unexplained(model(x), y)

    return _training(model, task, lambda batch: F.mse_loss(model(batch[0]), batch[1]), error, changes)


def _training(model, task, loss, error, changes):
    usual = {"optimizer": adam(model), "batch": lambda step: task(), "loss": loss, "error": error}
    return Training(model, **usual | changes)


def counting(size=16, length=8, vocabulary=16):
    """Tokens that count up from a random start, and wrap around."""
    return (torch.randint(vocabulary, (size, 1)) + torch.arange(length)) % vocabulary


class Transformer(nn.Module):
    """One block, with tied embeddings."""

    def __init__(self, vocabulary, causal, std, width=16, length=8):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(std * torch.randn(length, width))
        self.norm, self.last_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mlp = nn.Linear(width, 3 * width), mlp(width, 32, width, activation=nn.GELU)
        self.head, self.causal = nn.Linear(width, vocabulary, bias=False), causal
        self.head.weight = nn.init.normal_(self.embed.weight, std=std)

    def forward(self, tokens):
        x = self.embed(tokens) + self.positions[: tokens.shape[1]]
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(*heads, is_causal=self.causal).transpose(1, 2).flatten(2)
        return self.head(self.last_norm(x + self.mlp(x)))
