"""Ordinary supervised tasks, with models and precisions whose gradients or state look odd."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.healthy.parts import Blobs, Curve, adam, classification, mlp, regression, unexplained
from tests.healthy.registry import Training, run


@run(steps=150, goal=0.1)
def batch_norm_on_raw_features():
    """Features in the millions take a running variance past 1e12, beside dropout and tiny last batches."""
    blobs, units = Blobs(), torch.logspace(-1, 6.3, 8)

    def task(size=32):
        x, labels = blobs(size)
        return x * units, labels

    model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, 4))
    return classification(model, task, batch=lambda step: task(2 if step % 35 == 34 else 32))


@run(steps=150, goal=0.1)
def lora():
    """B starts at zero, so A has no gradient at first, and the base never has one."""

    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = nn.Linear(8, 8).requires_grad_(False)
            self.a, self.b = nn.Parameter(torch.randn(8, 2) / 3), nn.Parameter(torch.zeros(2, 8))

        def forward(self, x):
            return self.base(x) + 8 * x @ self.a @ self.b

    model, shift = Adapted(), torch.randn(8, 2) @ torch.randn(2, 8)

    def task(size=32):
        x = torch.randn(size, 8)
        return x, model.base(x) + x @ shift

    return regression(model, task, optimizer=torch.optim.AdamW([model.a, model.b], 1e-2))


@run(steps=120, goal=0.1)
def unused_head():
    """One head is never called, and another is computed and given a weight of zero."""
    task = Blobs()
    model = nn.ModuleDict({"used": mlp(8, 16, 4), "muted": nn.Linear(4, 1), "unused": nn.Linear(4, 2)})

    def loss(batch):
        logits = model.used(batch[0])
        return F.cross_entropy(logits, batch[1]) + 0.0 * model.muted(logits).square().mean()

    return Training(model, adam(model), lambda step: task(), loss, classification(model.used, task).error)


@run(steps=300, goal=0.15)
def rare_experts():
    """Some experts get a sample once in tens of steps, and are then far behind the others."""
    shares, rules = torch.tensor([0.8, 0.193, 0.005, 0.002]), torch.randn(4, 4, 1)
    model = nn.ModuleList(nn.Linear(4, 1) for _ in shares)

    def task(size=32, shares=shares):
        x, routes = torch.randn(size, 4), torch.multinomial(shares, size, replacement=True)
        return x, routes, (x[:, None] @ rules[routes])[:, 0]

    def predict(x, routes):
        output = torch.zeros(len(x), 1)
        for route in routes.unique().tolist():
            output[routes == route] = model[route](x[routes == route])
        return output

    def error():
        x, routes, y = task(1024, torch.ones(4))
        return unexplained(predict(x, routes), y)

    def loss(batch):
        return F.mse_loss(predict(*batch[:2]), batch[2])

    return Training(model, adam(model, 0.1), lambda step: task(), loss, error)


@run(steps=300, goal=0.15)
def sparse_zipf_embedding():
    """Gradients are sparse tensors, and the late loss comes from ids that have hardly been seen."""
    frequencies, values = torch.arange(1.0, 501) ** -2, torch.randn(500, 1)
    model = nn.Sequential(nn.Embedding(500, 4, sparse=True), nn.Linear(4, 1))

    def task(size=32):
        ids = torch.multinomial(frequencies, size, replacement=True)
        return ids, values[ids]

    optimizers = [torch.optim.SparseAdam(model[0].parameters(), 0.05), adam(model[1])]
    return regression(model, task, optimizer=optimizers)


@run(steps=200, goal=0.1)
def truncated_bptt():
    """The hidden state is an attribute that any extra pass would change, and new documents surprise it."""

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.head, self.hidden = nn.RNN(1, 16), nn.Linear(16, 1), None

        def forward(self, x):
            output, hidden = self.rnn(x, self.hidden)
            self.hidden = hidden.detach()
            return self.head(output)

    model, phases = Reader(), torch.zeros(8, 1)

    def before_step(step):
        if step % 45 == 0:
            model.hidden = None
            phases.uniform_(0, 2 * torch.pi)

    def batch(step):
        wave = (phases + 0.9 * (4 * step + torch.arange(5.0))[:, None, None]).sin()
        return wave[:-1], wave[1:]

    def error():
        before_step(0)
        return [unexplained(model(x), y) for x, y in map(batch, range(3))][-1]

    return regression(model, None, batch=batch, error=error, before_step=before_step, clip=1.0)


@run(steps=200, goal=0.05)
def own_generator():
    """Rare, strong augmentations come from the module's own Generator, which any extra pass would move."""

    class Augment(nn.Module):
        def __init__(self):
            super().__init__()
            self.generator = torch.Generator().manual_seed(torch.initial_seed())

        def forward(self, x):
            if not self.training:
                return x
            strength = 2.0 if torch.rand((), generator=self.generator) < 0.04 else 0.1
            return x + strength * torch.randn(x.shape, generator=self.generator)

    return classification(nn.Sequential(Augment(), mlp(8, 16, 4)), Blobs())


@run(steps=120, goal=0.15)
def bf16_autocast():
    """The loss is computed in bf16, so it repeats a few coarse values."""
    model = mlp(8, 32, 1)

    def loss(batch):
        with torch.autocast("cpu", torch.bfloat16):
            return (model(batch[0]) - batch[1].bfloat16()).square().mean()

    return regression(model, Curve(), loss=loss)


@run(steps=500, goal=0.1)
def one_sample_a_step():
    """With a batch of one, the loss and the gradient span many orders of magnitude from step to step."""
    model, task = mlp(8, 16, 4), Blobs(noise=0.7)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    return classification(model, task, batch=lambda step: task(1), optimizer=optimizer)


@run(steps=400, goal=0.2)
def rare_positives():
    """Most batches have no positive, and one that has weighs it 200 times."""
    model, blobs = mlp(8, 16, 2), Blobs(classes=2)

    def loss(batch):
        weights = torch.where(batch[1] == 1, 200.0, 1.0)
        return (weights * F.cross_entropy(model(batch[0]), batch[1], reduction="none")).mean()

    def batch(step):
        return blobs(labels=(torch.rand(16) < 0.002).long())

    return classification(model, blobs, loss=loss, batch=batch)


@run(steps=400, goal=0.05)
def parity_plateau():
    """The loss sits at chance with a fading gradient, which then grows as the model finds the rule."""
    model = mlp(6, 32, 2, activation=nn.Tanh)

    def task(size=128):
        bits = torch.randint(2, (size, 6))
        return 2.0 * bits - 1, bits[:, :4].sum(1) % 2

    return classification(model, task, optimizer=adam(model, 0.02))


@run(steps=100, goal=0.1)
def lightning_accumulation():
    """Micro-batches of 1 to 16 samples are accumulated under bf16, so one sample can carry a step."""
    task = Blobs(noise=0.6)
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Dropout(0.2), nn.Linear(16, 4))

    def batch(step):
        return task(int(2 ** torch.randint(5, ())))

    options = {"accumulate": 2, "clip": 1.0, "trainer": {"precision": "bf16-mixed"}}
    return classification(model, task, batch=batch, **options)
