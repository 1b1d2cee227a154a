"""Scripts that change their weights or learning rate on purpose, and pay with a higher loss for a while."""

import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelPruning
from torch import nn
from torch.optim import lr_scheduler

from tests.healthy.parts import Blobs, Curve, adam, classification, mlp, regression
from tests.healthy.registry import run


def at(steps, change):
    """A `before_step` that makes the change at these steps."""
    return lambda step: torch.no_grad()(change)() if step in steps else None


@run(steps=300, goal=0.1)
def magnitude_pruning():
    """At step 130, 85% of the first layer is set to zero and then held there."""
    model = mlp(8, 24, 1, activation=nn.Tanh)
    weight, optimizer = model[0].weight, adam(model)
    mask = torch.ones_like(weight)

    def prune():
        weight.mul_(mask.copy_(weight.abs() > weight.abs().quantile(0.85)))

    @torch.no_grad()
    def update(step):
        optimizer.step()
        weight.mul_(mask)

    return regression(model, Curve(), optimizer=optimizer, before_step=at({130}, prune), update=update)


@run(steps=250, goal=0.05)
def head_reset():
    """The last layer is drawn anew twice, and its optimizer state is dropped."""
    model = mlp(8, 32, 4)
    optimizer = adam(model)

    def reset():
        model[-1].reset_parameters()
        for weight in model[-1].parameters():
            optimizer.state.pop(weight, None)

    return classification(model, Blobs(), optimizer=optimizer, before_step=at({90, 173}, reset))


@run(steps=300, goal=0.15)
def shrink_and_perturb():
    """Every 100 steps all weights shrink to 40% and get noise, which looks just like corruption."""
    model = mlp(8, 32, 1)

    def shrink():
        for weight in model.parameters():
            weight.mul_(0.4).add_(0.05 * torch.randn_like(weight))

    return regression(model, Curve(), before_step=at({100, 200}, shrink))


@run(steps=300, goal=0.03)
def cosine_warm_restarts():
    """The learning rate leaps from nothing to its peak, so the update itself throws the loss up."""
    model, task = mlp(8, 32, 1, activation=nn.Tanh), Curve(noise=0.01)
    optimizer = adam(model, 0.1, betas=(0.9, 0.95))
    scheduler = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 100)
    return regression(model, task, batch=lambda step: task(128), optimizer=optimizer, scheduler=scheduler)


@run(steps=300, goal=0.15)
def long_warm_up():
    """The learning rate starts at 0, so for 100 steps the loss is flat and the weights hardly move."""
    model = mlp(8, 32, 1)
    optimizer = adam(model)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 240, 1) ** 6)
    return regression(model, Curve(), optimizer=optimizer, scheduler=scheduler)


@run(steps=240, goal=0.1)
def gradual_unfreezing():
    """Layers that have never had a gradient join the optimizer one by one, each with fresh state."""
    model = mlp(8, 32, 32, 1)
    model[:-1].requires_grad_(False)
    optimizer, frozen = adam(model[-1], 0.02), [model[0], model[2]]

    def unfreeze():
        optimizer.add_param_group({"params": list(frozen.pop().requires_grad_().parameters())})

    return regression(model, Curve(), optimizer=optimizer, before_step=at({80, 160}, unfreeze))


@run(steps=250, goal=0.05)
def growing_depth():
    """A new, untrained layer is put into the middle of a trained model."""
    model = mlp(8, 16, 4)
    optimizer = adam(model)

    def grow():
        model.insert(2, nn.Sequential(nn.Linear(16, 16), nn.ReLU()))
        optimizer.add_param_group({"params": list(model[2].parameters())})

    return classification(model, Blobs(), optimizer=optimizer, before_step=at({110}, grow))


@run(steps=300, goal=0.15)
def quantisation_switched_on():
    """From step 120 the forward pass rounds the weights, so old batches get worse with no weight changed."""

    class Ternary(nn.Linear):
        rounding = False

        def forward(self, x):
            weight = self.weight
            if self.rounding:
                unit = weight.detach().abs().mean()
                weight = weight + ((weight / unit).round().clamp(-1, 1) * unit - weight).detach()
            return nn.functional.linear(x, weight, self.bias)

    model = nn.Sequential(Ternary(8, 32), nn.Tanh(), Ternary(32, 1))

    def switch():
        model[0].rounding = model[2].rounding = True

    return regression(model, Curve(), before_step=at({120}, switch))


@run(steps=180, goal=0.05)
def lightning_lottery_ticket():
    """After each of two epochs, Lightning prunes half of the weights and rewinds the rest to step 0."""
    pruning = ModelPruning(
        "l1_unstructured",
        parameter_names=["weight"],
        amount=0.5,
        apply_pruning=lambda epoch: epoch < 2,
        make_pruning_permanent=True,
    )
    return classification(mlp(8, 64, 4), Blobs(), trainer={"max_epochs": 3, "callbacks": [pruning]})


@run(steps=180, goal=0.05)
def lightning_restart():
    """A callback starts the model and its optimizer afresh for the last epoch."""
    model = mlp(8, 32, 4)
    optimizer = adam(model)

    def restart(trainer, module):
        if trainer.current_epoch == 2:
            optimizer.state.clear()
            for layer in model[::2]:
                layer.reset_parameters()

    trainer = {"max_epochs": 3, "callbacks": [LambdaCallback(on_train_epoch_start=restart)]}
    return classification(model, Blobs(), optimizer=optimizer, trainer=trainer)
