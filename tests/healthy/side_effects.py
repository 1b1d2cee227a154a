"""Steps that must not run twice, and runs that look broken to whoever guesses at what they mean.

Each has hard batches, which tempt a guard to look closer.
"""

import copy
import random

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.healthy.parts import Blobs, Curve, adam, classification, mlp, regression
from tests.healthy.registry import run


def with_hard_batches(model, extra=lambda x: 0, **changes):
    """`extra` adds a term to the loss."""
    task = Curve()

    def batch(step):
        x, y = task()
        return x, y + 5 * (step in (40, 70))

    def loss(batch):
        return F.mse_loss(model(batch[0]), batch[1]) + extra(batch[0])

    return regression(model, task, batch=batch, loss=loss, **changes)


@run(steps=150, goal=0.15)
def a_second_iterator():
    """The step draws unlabelled data from an iterator."""
    model, unlabelled = mlp(8, 32, 1), iter(torch.randn(600, 32, 8))
    return with_hard_batches(model, lambda x: 0.01 * model(next(unlabelled)).square().mean())


@run(steps=150, goal=0.15)
def counters_and_own_random_streams():
    """A penalty is annealed by a count of the calls, and jittered from streams that nothing else can reach."""
    model, calls = mlp(8, 32, 1), []
    streams = random.Random(0), np.random.default_rng(0)

    def penalty(x):
        calls.append(sum(stream.random() for stream in streams))
        return 0.1 * calls[-1] / len(calls) * model(x).square().mean()

    return with_hard_batches(model, penalty)


@run(steps=150, goal=0.15)
def a_teacher_outside_the_model():
    """The step itself moves an average of the weights, which the guards cannot see."""
    model = mlp(8, 32, 1)
    teacher = copy.deepcopy(model).requires_grad_(False)

    def consistency(x):
        for average, weight in zip(teacher.parameters(), model.parameters(), strict=True):
            average.lerp_(weight.detach(), 0.1)
        return 0.1 * F.mse_loss(model(x), teacher(x))

    return with_hard_batches(model, consistency)


@run(steps=150, goal=0.15)
def a_queue_in_a_plain_attribute():
    """Each step pushes its outputs into a large tensor that is neither a weight nor a buffer."""
    model = mlp(8, 32, 1)
    model.queue = torch.zeros(2**21)

    def repulsion(x):
        output = model(x).flatten()
        overlap = (output * model.queue[32:64].clone()).mean().square()
        model.queue[:64] = torch.cat([output.detach(), model.queue[:32]])
        return 0.01 * overlap

    return with_hard_batches(model, repulsion)


@run(steps=150, goal=0.15)
def bookkeeping_in_buffers():
    """A best loss is reset to infinity, a metric is NaN until it is known, and a frozen table is filled late."""
    model = mlp(8, 32, 1)
    model.best, model.metric = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(()))
    model.table = nn.Parameter(torch.zeros(1024, 32), requires_grad=False)

    def keep_books(step):
        model.best.fill_(torch.inf if step % 25 == 24 else 1.0)
        model.metric.fill_(torch.nan if step % 30 > 20 else 0.5)
        if step == 30:
            model.table.normal_(std=10)

    return with_hard_batches(model, before_step=keep_books)


@run(steps=150, goal=0.15)
def a_late_initialisation_beside_odd_frozen_statistics():
    """A trained table starts near zero and is filled at step 10. A frozen norm has come with an infinite variance."""
    model = nn.Sequential(mlp(8, 32, 1), nn.BatchNorm1d(1).eval())
    model[0].insert(1, nn.BatchNorm1d(32).eval())
    model[0][1].running_var[0] = torch.inf
    model.table = nn.Parameter(torch.zeros(512, 64))

    def fill(step):
        if step == 10:
            model.table.data.normal_()

    return with_hard_batches(model, lambda x: 1e-3 * model.table.square().mean(), before_step=fill)


@run(steps=100, goal=0.05)
def a_micro_batch_with_no_targets():
    """One micro-batch of each step has all its targets ignored, so the loss is always NaN."""
    task, drawn = Blobs(), []

    def batch(step):
        x, labels = task()
        drawn.append(step)
        return x, labels if len(drawn) % 3 else torch.full_like(labels, -100)

    return classification(mlp(8, 32, 4), task, batch=batch, accumulate=3)


@run(steps=150, goal=0.15)
def lightning_mends_its_own_gradients():
    """A square root at zero gives one weight a NaN gradient in one step of six, and a callback cleans it."""

    class Clean(L.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            for weight in module.parameters():
                weight.grad.nan_to_num_(0, 1e5, -1e5)

    model = mlp(8, 32, 1)
    model.gain = nn.Parameter(torch.ones(()))

    def root(x):
        return 1e-3 * (model.gain.exp() * (x[0, 0] > -1)).sqrt()

    return with_hard_batches(model, root, optimizer=adam(model), trainer={"callbacks": [Clean()]})
