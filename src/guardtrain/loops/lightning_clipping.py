"""Spares Lightning's gradient clipping from taking a norm that the guards have just measured.

Clipping reads all gradients a second time, with a collective if they are sharded, and then multiplies them. Our
norm differs from its own in the last bits, so using ours would change a user's run. But below the limit the factor
is exactly 1, and then the clipping can be left out. Our own trainer measures every step even with its guards off,
so it always clips by that measurement.

Both are safe only if none of the user's code runs between the measurement and the clipping.
"""

from collections.abc import Callable, Sequence

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import Precision
from torch.optim import Optimizer

from guardtrain.compat import pytorch
from guardtrain.compat.patching import inherits
from guardtrain.engine.measurement import Measurement

_MARGIN = 0.95
"""Lightning's norm may differ from ours by rounding, which in bf16 is about 1%."""
_EPSILON = 1e-6
"""What torch adds to the norm."""
_HOOK = "on_before_optimizer_step"


class Clipping:
    """Its methods stand in front of the precision plugin's `clip_grad_by_norm`."""

    def __init__(self, trainer: Trainer, later: Sequence[Callback]) -> None:
        """`later` are the callbacks whose `on_before_optimizer_step` runs after a step has been judged."""
        module, plugin = trainer.lightning_module, trainer.precision_plugin
        hooks = (_HOOK, "configure_gradient_clipping", "clip_gradients")
        self.follows_measurement = (
            bool(trainer.gradient_clip_val)
            and all(inherits(callback, _HOOK, Callback) for callback in later)
            and all(inherits(module, name, LightningModule) for name in hooks)
            and type(plugin).__module__.startswith("lightning.")
            and inherits(plugin, "clip_grad_by_norm", Precision)
        )
        self.measured: Measurement | None = None
        """That of the gradients in place. It is None before they are judged, since a user may clip them earlier."""

    def only_if_needed(self, original: Callable[..., None], optimizer: Optimizer, limit: float) -> None:
        now, self.measured = self.measured, None
        # If the gradients are not averaged, each rank clips by its own norm.
        if now is None or not max(now.grad_norm, *now.by_rank["gradients"]) + _EPSILON < _MARGIN * limit:
            original(optimizer, limit)

    def by_measured_norm(self, original: Callable[..., None], optimizer: Optimizer, limit: float) -> None:
        now, self.measured = self.measured, None
        if now is None:
            original(optimizer, limit)
        elif not (factor := limit / (now.grad_norm + _EPSILON)) >= 1:
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            pytorch.foreach_scale([pytorch.local(w.grad) for w in weights if w.grad is not None], factor)
