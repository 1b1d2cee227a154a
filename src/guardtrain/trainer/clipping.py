"""Clips the gradients by the norm that the guards have measured, which saves reading them again and a collective."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from guardtrain.compat import pytorch
from guardtrain.compat.patching import inherits, wrapped
from guardtrain.core.measurement import Measurement
from guardtrain.loops.callbacks import Guard
from guardtrain.loops.lightning import Supervisor

_EPSILON = 1e-6
"""What torch adds to the norm."""


class MeasuredClipping(Guard):
    """The two norms differ in their last bits, so only our own trainer does this, with its guards on or off."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trainer = trainer

    @contextmanager
    def attached(self) -> Iterator[None]:
        callbacks = self._trainer.callbacks  # type: ignore[attr-defined]
        later = callbacks[[isinstance(each, Supervisor) for each in callbacks].index(True) + 1 :]
        self._norm: float | None = None
        self._holds = all(inherits(each, "on_before_optimizer_step", Callback) for each in later)
        """Whether no callback can change the gradients once they have been measured."""
        with wrapped(self._trainer.precision_plugin, "clip_grad_by_norm", self._clip):
            yield

    def accept(self, measurement: Measurement) -> None:
        self._norm = measurement.grad_norm if self._holds else None

    def _clip(self, original: Callable[..., None], optimizer: Optimizer, limit: float) -> None:
        norm, self._norm = self._norm, None
        if norm is None:
            original(optimizer, limit)
        elif norm + _EPSILON > limit:
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            gradients = [pytorch.local(weight.grad) for weight in weights if weight.grad is not None]
            pytorch.foreach_scale(gradients, limit / (norm + _EPSILON))
