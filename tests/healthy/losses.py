"""Losses whose size, sign or spread is unlike that of a language model."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.healthy.parts import Blobs, Curve, adam, chance, classification, mlp, regression, unexplained
from tests.healthy.registry import Training, run


def line(scale, offset=0.0):
    slope = torch.randn(8, 1)

    def task(size=32):
        x = torch.randn(size, 8)
        return x, offset + scale * (x @ slope + 0.1 * torch.randn(size, 1))

    return task


@run(steps=400, goal=0.2)
def heavy_tailed_targets():
    """The noise is Student's t with two degrees of freedom, so the squared error has no mean."""
    model, task, noise = mlp(8, 16, 1), Curve(), torch.distributions.StudentT(2.0, scale=0.3)

    def batch(step):
        x, y = task()
        return x, y + noise.sample(y.shape)

    return regression(model, task, batch=batch, clip=1.0)


@run(steps=150, goal=0.01)
def targets_in_millions():
    """The loss starts above 1e13, and the first update multiplies the weights by a million."""
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
    return regression(model, line(1e6, offset=5e6), optimizer=optimizer)


@run(steps=200, goal=0.02)
def targets_in_millionths():
    """The loss ends near 1e-14, with weights and gradients to match."""
    model = nn.Linear(8, 1)
    return regression(model, line(1e-6), optimizer=torch.optim.SGD(model.parameters(), 0.1))


@run(steps=250, goal=0.2)
def summed_over_varying_batches():
    """The loss is a sum, and the odd batch has 100 times the usual samples."""
    model, task = mlp(8, 16, 1), Curve(noise=0.1)

    def batch(step):
        return task(800 if chance(0.03) else int(torch.randint(4, 13, ())))

    def loss(batch):
        return F.mse_loss(model(batch[0]), batch[1], reduction="sum")

    return regression(model, task, batch=batch, loss=loss, clip=1.0)


@run(steps=400, goal=0.02)
def gaussian_likelihood():
    """The loss falls through zero, and gradients grow as the predicted variance shrinks."""
    model, task = mlp(8, 32, 2, activation=nn.Tanh), Curve(noise=0.02)

    def loss(batch):
        mean, log_variance = model(batch[0]).chunk(2, 1)
        return F.gaussian_nll_loss(mean, batch[1], log_variance.exp(), full=True)

    def error():
        x, y = task(1024)
        return unexplained(model(x)[:, :1], y)

    return regression(model, task, loss=loss, error=error)


@run(steps=300, goal=0.02)
def hinge_reaches_zero():
    """The loss and the gradient are exactly zero on most steps, and not when a sample falls in the margin."""
    model = mlp(8, 16, 4)
    return classification(model, Blobs(noise=0.4), loss=lambda b: F.multi_margin_loss(model(b[0]), b[1]))


@run(steps=500, goal=0.01)
def bursts_after_convergence():
    """Full-batch Adam gets the loss to nearly nothing, and loses that in bursts as its moments decay."""
    model, x = nn.Linear(8, 1), torch.randn(64, 8)
    data = x, x @ torch.randn(8, 1)
    return regression(model, lambda size=None: data, optimizer=adam(model, 0.1, betas=(0.8, 0.96)))


@run(steps=300, goal=0.05)
def penalty_method():
    """A constraint's weight grows tenfold every 60 steps, and the loss and the gradient jump with it."""
    model, target = nn.ParameterList([torch.randn(4, 4) / 2]), 2 * torch.randn(4, 4)

    def violation():
        return (model[0].T @ model[0] - torch.eye(4)).square().sum()

    def loss(weight):
        return (model[0] - target).square().sum() + weight * violation()

    def batch(step):
        return torch.tensor(10.0 ** (step // 60 - 1))

    return Training(model, adam(model, 0.03), batch, loss, violation)


@run(steps=250, goal=0.05)
def lazy_regularisation():
    """A gradient penalty, with its double backward pass, comes every 32nd step at 32 times its weight."""
    model, task = mlp(8, 16, 4, activation=nn.Softplus), Blobs()

    def loss(batch):
        x, labels, penalise = batch
        x = x.detach().requires_grad_(penalise)
        logits = model(x)
        value = F.cross_entropy(logits, labels)
        if penalise:
            (slope,) = torch.autograd.grad(logits.gather(1, labels[:, None]).sum(), x, create_graph=True)
            value = value + 32 * 0.01 * slope.square().sum(1).mean()
        return value

    return classification(model, task, loss=loss, batch=lambda step: (*task(), step % 32 == 31))


@run(steps=300, goal=0.1)
def poisson_counts():
    """Without its constant the likelihood is negative, and a rare large count moves it far down."""
    model, slope = nn.Linear(4, 1), torch.tensor([[1.0], [-0.8], [0.6], [0.3]])

    def task(size=16):
        x = torch.randn(size, 4)
        return x, torch.poisson((x @ slope + 1).exp())

    def loss(batch):
        return F.poisson_nll_loss(model(batch[0]), batch[1])

    def error():
        return (model.weight.T - slope).abs().max()

    return regression(model, task, loss=loss, error=error, optimizer=adam(model, 0.02), clip=10.0)


@run(steps=300, goal=0.5)
def weight_of_a_term_ramps_up():
    """A term that nothing can lower gets ever more weight, so every batch, old or new, has a higher loss."""
    model, task, weight = mlp(8, 32, 2), Curve(), torch.zeros(())

    def loss(batch):
        output = model(batch[0])
        return F.mse_loss(output[:, :1], batch[1]) + weight * F.mse_loss(
            output[:, 1], torch.randn(len(output))
        )

    def error():
        x, y = task(1024)
        return F.mse_loss(model(x)[:, :1], y) / y.var()

    return regression(model, task, loss=loss, error=error, before_step=lambda step: weight.fill_(step / 60))
