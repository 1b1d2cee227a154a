"""Sound data in an order that makes some steps look nothing like those before them."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.healthy.parts import Blobs, Curve, adam, chance, classification, mlp, regression, unexplained
from tests.healthy.registry import Training, run


def two_domains(rare, **changes):
    """Classes 4 to 7 come only at the steps that `rare` picks, and count for half of the error."""
    task = Blobs(classes=8, width=16)

    def batch(step):
        return task(labels=torch.randint(4, (32,)) + 4 * rare(step))

    return classification(mlp(16, 32, 8), task, batch=batch, **changes)


@run(steps=500, goal=0.1)
def rare_domain():
    """One batch in 30 is from a second domain, which the model can learn only from those batches."""
    return two_domains(lambda step: chance(1 / 30))


@run(steps=300, goal=0.1)
def late_domain():
    """A second domain joins at step 150, in every fifth batch, when the first is long since learned."""
    return two_domains(lambda step: step >= 150 and step % 5 == 0)


@run(steps=200, goal=0.1)
def lightning_rare_shard():
    """Each epoch ends with a shard of five batches from another domain."""
    return two_domains(lambda step: step >= 45, trainer={"max_epochs": 4})


@run(steps=300, goal=0.2)
def mixed_tasks():
    """One step in eight trains a second head, whose loss is a thousand times the first's."""
    heads = nn.ModuleList(nn.Linear(16, 1) for _ in range(2))
    model = nn.ModuleDict({"trunk": mlp(8, 32, 16), "heads": heads})
    tasks, scales = [Curve(), Curve(noise=0.2)], [1, 10]

    def sample(head, size):
        x, y = tasks[head](size)
        return x, scales[head] * y, head

    def predict(x, y, head):
        return model.heads[head](model.trunk(x)), y

    def batch(step):
        return sample(int(chance(1 / 8)), 32)

    def error():
        return max(unexplained(*predict(*sample(head, 512))) for head in range(2))

    return Training(model, adam(model), batch, lambda batch: F.mse_loss(*predict(*batch)), error, clip=1.0)


@run(steps=320, goal=0.2)
def curriculum():
    """Every 80 steps the examples get harder, and the loss never returns to where it was."""
    task, noises = Blobs(width=16, noise=1.4), (0.1, 0.5, 1.0, 1.4)
    return classification(mlp(16, 32, 4), task, batch=lambda step: task(noise=noises[step // 80]))


@run(steps=400, goal=0.1)
def sorted_by_class():
    """The data is never shuffled, so the loss leaps after each 25 batches of one class."""
    model, task = nn.Linear(16, 4), Blobs(width=16)

    def batch(step):
        return task(labels=torch.full((16,), step // 25 % 4))

    return classification(model, task, batch=batch, optimizer=torch.optim.SGD(model.parameters(), 0.1))


@run(steps=300, goal=0.1)
def task_switch():
    """The labels change their meaning at step 150, so the model must get worse on all that it has seen."""
    blobs = Blobs()

    def task(size=32, shift=1):
        x, labels = blobs(size)
        return x, (labels + shift) % 4

    return classification(mlp(8, 32, 4), task, batch=lambda step: task(shift=int(step >= 150)))


@run(steps=300, goal=0.1)
def label_noise_bursts():
    """Bursts of one, three and eight batches have random labels for half of their samples."""
    task, bursts = Blobs(), {60, *range(120, 123), *range(190, 198)}

    def batch(step):
        x, labels = task()
        if step in bursts:
            labels[:16] = torch.randint(4, (16,))
        return x, labels

    return classification(mlp(8, 32, 4), task, batch=batch)


@run(steps=250, goal=0.15)
def hard_example_mining():
    """Every 30th batch is the 32 worst of 2,000 samples."""
    model, task = mlp(8, 32, 1), Curve()

    @torch.no_grad()
    def batch(step):
        if step % 30 < 29:
            return task()
        x, y = task(2000)
        worst = (model(x) - y)[:, 0].abs().topk(32).indices
        return x[worst], y[worst]

    return regression(model, task, batch=batch)


@run(steps=300, goal=0.1)
def memorised_then_extended():
    """Four batches are learned by heart until the loss is nearly zero, and then fresh data arrives."""
    model, task = mlp(8, 48, 1), Curve()
    first = [task(4) for _ in range(4)]
    return regression(model, task, batch=lambda step: first[step % 4] if step < 160 else task(), accumulate=2)
