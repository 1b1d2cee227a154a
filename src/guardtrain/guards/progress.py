"""Starts a fresh fit at a later step."""

from lightning.pytorch import Trainer


def fast_forward(trainer: Trainer, step: int) -> None:
    """Call before the first batch. Lightning offers this only through a checkpoint in its own format."""
    loop = trainer.fit_loop.epoch_loop
    loop.automatic_optimization.optim_progress.optimizer.step.total.increment_by(step)
    loop.batch_progress.total.increment_by(step * trainer.accumulate_grad_batches)
    loop._batches_that_stepped = step
