"""How much of the ladder a trainer's set-up allows."""

from dataclasses import dataclass

import torch
from lightning.pytorch import Trainer, strategies
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature


@dataclass(frozen=True)
class Coverage:
    judges_steps: bool = True
    """Whether the loss and gradients are looked at before each update. If not, the state is, after it."""
    replays: bool = True
    acts: bool = True
    notice: str | None = None


def coverage_of(trainer: Trainer) -> Coverage:
    strategy, module = trainer.strategy, trainer.lightning_module
    known = (strategies.SingleDeviceStrategy, strategies.DDPStrategy, strategies.ModelParallelStrategy)
    foreign = (strategies.DeepSpeedStrategy, strategies.XLAStrategy, strategies.SingleDeviceXLAStrategy)
    if not isinstance(strategy, known) or isinstance(strategy, foreign):
        return Coverage(
            replays=False,
            acts=False,
            notice=f"Under {type(strategy).__name__} the guards log what they find in the loss and in the "
            "tensors that the module exposes. They do not retry, skip, roll back or halt. Single-device, "
            "DDP and ModelParallelStrategy (FSDP2) runs are covered in full.",
        )
    closure_based = any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in trainer.optimizers)
    if closure_based or not module.automatic_optimization:
        return Coverage(
            judges_steps=False,
            replays=False,
            notice=f"With {'LBFGS' if closure_based else 'manual optimisation'} the guards check weights, "
            "optimizer state and buffers after each batch, roll back, halt, and watch validation. They do "
            "not see the loss or gradients, so there are no retries, skips, spike tests or probes.",
        )
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        return Coverage(
            replays=False,
            notice="training_step takes dataloader_iter, so a step cannot be run again. The guards skip, "
            "roll back and halt, but do not retry or run experiments.",
        )
    return Coverage()
