"""Loops as people write them, as set-ups of a `Trial`."""

import torch
from torch.nn.utils import clip_grad_norm_

from tests.scripts.trial import (
    CLIP,
    Tower,
    loss_on,
)


def accumulating(trial):
    model = trial.watch(Tower())
    optimizer = trial.adamw(model.parameters())
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, 1.0, 30)
    for step in trial.steps(model, optimizer):
        losses = [loss_on(model, step, part) / 3 for part in range(3)]
        for loss in losses:
            loss.backward()
        trial.note(sum(losses), clip_grad_norm_(model.parameters(), CLIP))
        optimizer.step()
        schedule.step()
        model.zero_grad()
        loss_on(model.eval(), 99)  # an evaluation that leaves gradients on
        model.train()


def clipping_by_hand(trial):
    model = trial.watch(Tower())
    optimizer = trial.adamw(model.parameters())
    for step in trial.steps(model, optimizer):
        optimizer.zero_grad(set_to_none=False)
        (loss := loss_on(model, step)).backward()
        norm = torch.stack([weight.grad.norm() for weight in model.parameters()]).norm()
        for weight in model.parameters():
            weight.grad *= CLIP / norm
        trial.note(loss, norm)
        optimizer.step()


def with_closure(trial):
    model = trial.watch(Tower())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

    def closure():
        optimizer.zero_grad()
        (loss := loss_on(model, trial.step)).backward()
        trial.note(loss, clip_grad_norm_(model.parameters(), CLIP))
        return loss

    for step in trial.steps(model, optimizer):
        assert (closure() if step in trial.leave_out else optimizer.step(closure)) is not None


def two_optimizers(trial):
    model = trial.watch(Tower())
    matrices, rest = ([w for w in model.parameters() if (w.ndim == 2) == wanted] for wanted in (True, False))
    optimizers = [trial.updating(torch.optim.Muon(matrices)), trial.adamw(rest)]
    for step in trial.steps(model, optimizers):
        (loss := loss_on(model, step)).backward()
        trial.note(loss, clip_grad_norm_(model.parameters(), CLIP))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def scaled(trial, scale=2.0**10):
    model = trial.watch(Tower())
    optimizer, scaler = trial.adamw(model.parameters()), torch.amp.GradScaler("cpu", scale)
    for step in trial.steps(model, optimizer):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_on(model, step)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        trial.note(loss, clip_grad_norm_(model.parameters(), CLIP))
        scaler.step(optimizer)
        scaler.update()


def with_master_weights(trial):
    model = trial.watch(Tower().bfloat16())
    masters = [weight.detach().float().requires_grad_() for weight in model.parameters()]
    optimizer = trial.adamw(masters)
    for step in trial.steps(model, optimizer):
        model.zero_grad()
        (loss := loss_on(model, step, dtype=torch.bfloat16)).backward()
        for master, weight in zip(masters, model.parameters(), strict=True):
            master.grad = weight.grad.float()
        trial.note(loss, clip_grad_norm_(masters, CLIP))
        optimizer.step()
        for master, weight in zip(masters, model.parameters(), strict=True):
            weight.data.copy_(master)


def accelerated(trial):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = trial.watch(Tower())
    model, optimizer = accelerator.prepare(model, trial.adamw(model.parameters()))
    for step in trial.steps(model, optimizer):
        total = 0
        for part in range(2):
            with accelerator.accumulate(model):
                accelerator.backward(loss := loss_on(model, step, part))
                total += loss / 2
                if accelerator.sync_gradients:
                    trial.note(total, accelerator.clip_grad_norm_(model.parameters(), CLIP))
                optimizer.step()
                optimizer.zero_grad()
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


def under_fabric(trial):
    import lightning

    fabric = lightning.Fabric(accelerator="cpu", precision="bf16-mixed")
    model = trial.watch(Tower())
    model, optimizer = fabric.setup(model, trial.adamw(model.parameters()))
    for step in trial.steps(model, optimizer):
        optimizer.zero_grad()
        fabric.backward(loss := loss_on(model, step))
        trial.note(loss, fabric.clip_gradients(model, optimizer, max_norm=CLIP, error_if_nonfinite=False))
        optimizer.step()
