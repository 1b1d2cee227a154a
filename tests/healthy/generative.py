"""Generative and self-supervised models, whose losses are noisy, negative or not meant to fall."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from tests.healthy.parts import Blobs, Transformer, adam, chance, counting, mistakes, mlp, unexplained
from tests.healthy.registry import Training, run


@run(steps=200, goal=0.05)
def causal_lm():
    """The loss falls to zero, as it would with a leak, and a rare batch of random tokens is far above it."""
    model = Transformer(16, causal=True, std=0.3)

    def batch(step):
        return torch.randint(16, (16, 8)) if chance(0.03) else counting()

    def loss(tokens):
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    def error():
        tokens = counting(64)
        return mistakes(model(tokens[:, :-1]), tokens[:, 1:])

    return Training(model, torch.optim.AdamW(model.parameters(), 1e-2), batch, loss, error, clip=1.0)


@run(steps=350, goal=0.2)
def masked_lm():
    """Attention looks both ways by design, and the share of masked tokens is drawn anew for each batch."""
    model = Transformer(9, causal=False, std=0.3)

    def masked(size, share):
        tokens = counting(size, vocabulary=8)
        hidden = torch.rand(tokens.shape) < share
        hidden[0, 0] = True
        return tokens.masked_fill(hidden, 8), tokens.masked_fill(~hidden, -100)

    def loss(batch):
        return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())

    def error():
        tokens, labels = masked(128, 0.15)
        return mistakes(model(tokens)[labels >= 0], labels[labels >= 0])

    return Training(model, adam(model), lambda step: masked(32, torch.rand(()) ** 2), loss, error, clip=1.0)


@run(steps=300, goal=0.3)
def vae_kl_warm_up():
    """The KL term is off for 100 steps, by when it is large, and then its weight climbs to 1 in 20."""
    model = nn.ModuleDict({"encoder": mlp(8, 16, 4), "decoder": nn.Linear(2, 8)})
    mixing = torch.randn(2, 8)

    def data(size):
        return torch.randn(size, 2) @ mixing + 0.1 * torch.randn(size, 8)

    def loss(batch):
        x, beta = batch
        mean, log_variance = model.encoder(x).chunk(2, -1)
        z = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        kl = (mean.square() + log_variance.exp() - log_variance - 1).sum(-1) / 2
        return ((model.decoder(z) - x).square().sum(-1) + beta * kl).mean()

    def error():
        x = data(512)
        return unexplained(model.decoder(model.encoder(x)[:, :2]), x)

    def batch(step):
        return data(32), min(max(step - 100, 0) / 20, 1.0)

    return Training(model, adam(model), batch, loss, error)


@run(steps=400, goal=0.4)
def diffusion():
    """A batch shares one random timestep, and the loss at low noise is many times that at high noise."""
    model, data = mlp(5, 48, 4), Blobs(classes=2, width=4, noise=0.1)

    def noised(size, time):
        x, noise, angle = data(size)[0], torch.randn(size, 4), time * torch.pi / 2
        return torch.cat([angle.cos() * x + angle.sin() * noise, time.expand(size, 1)], 1), noise

    def loss(batch):
        return F.mse_loss(model(batch[0]), batch[1])

    def error():
        return loss(noised(1024, torch.rand(1024, 1)))

    return Training(model, adam(model), lambda step: noised(32, torch.rand(1, 1)), loss, error)


@run(steps=250, goal=-2.0)
def normalizing_flow():
    """The likelihood of narrow data takes the loss through zero to well below it."""
    model = nn.ModuleList(mlp(1, 8, 2, activation=nn.Tanh) for _ in range(2))

    def data(size):
        first = 0.3 * torch.randn(size, 1)
        return torch.cat([first, first.sin() + 0.01 * torch.randn(size, 1)], 1)

    def loss(x):
        (kept, moved), volume = x.chunk(2, 1), 0
        for coupling in model:
            shift, log_scale = coupling(kept).chunk(2, 1)
            kept, moved, volume = (moved - shift) * log_scale.exp(), kept, volume + log_scale
        return ((kept.square() + moved.square()) / 2 - volume).mean()

    return Training(model, adam(model), lambda step: data(64), loss, lambda: loss(data(1024)), clip=5.0)


@run(steps=500, goal=0.6)
def gan():
    """Steps take turns between two opposed losses and two optimizers, five for the critic to one."""
    model = nn.ModuleDict({"generator": nn.Linear(2, 2), "critic": mlp(2, 16, 1)})
    optimizers = [adam(model.critic, 1e-2, betas=(0.5, 0.9)), adam(model.generator, 4e-2, betas=(0.5, 0.9))]
    centre = torch.tensor([2.0, -1.5])

    def batch(step):
        return centre + 0.5 * torch.randn(32, 2), torch.randn(32, 2), step % 6 == 5

    def loss(batch):
        real, z, generators_turn = batch
        if generators_turn:
            return F.softplus(-model.critic(model.generator(z))).mean()
        fake = model.generator(z).detach()
        return (F.softplus(-model.critic(real)) + F.softplus(model.critic(fake))).mean()

    def error():
        return (model.generator(torch.randn(1024, 2)).mean(0) - centre).norm()

    def update(step):
        optimizers[step % 6 == 5].step()

    return Training(model, optimizers, batch, loss, error, update=update)


@run(steps=200, goal=0.15)
def contrastive_with_ema_target():
    """The target's weights move without gradients, and the loss rises as the queue of negatives fills."""
    online = mlp(8, 32, 8)
    model = nn.ModuleDict({"online": online, "target": copy.deepcopy(online).requires_grad_(False)})
    model.queue, optimizer = nn.Buffer(torch.zeros(0, 8)), adam(online)

    def views(size):
        """The first four features are the content, and the others are noise."""
        content = torch.randn(size, 4)
        return [torch.cat([content, torch.randn(size, 4)], 1) for _ in range(2)]

    def logits(batch, negatives):
        keys = torch.cat([F.normalize(model.target(batch[1])), negatives])
        return F.normalize(online(batch[0])) @ keys.T / 0.1

    def loss(batch):
        return F.cross_entropy(logits(batch, model.queue), torch.arange(len(batch[0])))

    @torch.no_grad()
    def update(step):
        optimizer.step()
        for average, weight in zip(model.target.parameters(), online.parameters(), strict=True):
            average.lerp_(weight, 0.1)
        if step >= 80:
            model.queue = torch.cat([F.normalize(model.target(views(32)[0])), model.queue])[:256]

    def error():
        return mistakes(logits(views(64), model.queue[:0]), torch.arange(64))

    return Training(model, optimizer, lambda step: views(32), loss, error, update=update)
