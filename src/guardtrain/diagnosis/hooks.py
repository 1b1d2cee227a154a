"""Hooks on each block that take the norm of its output and of its gradient, in every training pass.

A transient fault is gone when the step runs again, so this is the only evidence of it. The norms stay on the
device, and the host reads none until a step fails. `readings.py` then finds the block at fault.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from guardtrain.core.origin import Origin
from guardtrain.core.state import Model
from guardtrain.diagnosis.readings import Reading, Side, first_bad, has_bad_output, size_of
from guardtrain.numerics.blocks import Hook, has_fused_path, plain_name
from guardtrain.numerics.norms import floats, is_dense
from guardtrain.numerics.shards import local
from guardtrain.shield import Shield


class ActivationHooks:
    def __init__(self, model: Model, shield: Shield) -> None:
        self.model = model
        self._shielded = partial(shield.wrap, "A hook on a block")
        self._on_gradient = self._shielded(self._record)
        allowed = model.hookable()
        self._hooks = {
            block: Hook(self._shielded(partial(self._on_output, name)))
            for name, block in model.blocks.items()
            if block in allowed
        }
        self._micro_batch: int | None = None
        """The one that is running, if any."""
        self._readings: list[Reading] = []
        self._healthy: list[Reading] = []
        """Those of the last step that passed, to compare with."""
        self._hooked_weights = WeakIdKeyDictionary()

    @contextmanager
    def recording(self, micro_batch: int) -> Iterator[None]:
        """Hooked anew for each pass, they come after all other hooks, and validation never meets them."""
        if micro_batch == 0:
            self._readings = []
        handles = [
            block.register_forward_hook(hook)
            for block, hook in self._hooks.items()
            if not has_fused_path(block)
        ]
        self._micro_batch = micro_batch
        try:
            yield
        finally:
            self._micro_batch = None
            for handle in handles:
                handle.remove()

    def take_as_healthy(self) -> None:
        self._healthy = self._readings or self._healthy

    def saw_bad_output(self) -> bool:
        """Whether a block has put out NaN, or an infinity that it did not in a healthy step."""
        return has_bad_output(self._readings, self._healthy)

    def origin(self, loss_is_bad: bool, finite: bool) -> Origin | None:
        """Where this rank's pass went wrong. With `finite`, look for a jump and not for absurd values."""
        readings, self._readings = self._readings, []  # they are no yardstick for later steps
        return first_bad(readings, self._healthy if finite else None, loss_is_bad)

    def _on_output(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        for tensor in floats(output)[:1]:
            self._record("output", name, tensor)
            if tensor.grad_fn is not None:
                tensor.register_hook(partial(self._on_gradient, "gradient", name))

    def _record(self, side: Side, name: str, tensor: Tensor | None) -> None:
        if self._micro_batch is not None and tensor is not None and is_dense(tensor):
            self._readings.append(Reading(self._micro_batch, side, name, size_of(side, local(tensor))))

    @contextmanager
    def on_weights(self) -> Iterator[None]:
        """Also read each weight's gradient, before it is averaged with the other ranks'."""
        with ExitStack() as hooks:
            self._hook_weights(hooks, "", self.model.module)
            for name, module in self.model.module.named_modules():
                if isinstance(module, FSDPModule):
                    self._hook_gathered_weights(hooks, name, module)
            yield

    def _on_weight_gradient(self, name: str, weight: Tensor) -> None:
        self._record("weight", name, weight.grad)

    def _hook_weights(self, hooks: ExitStack, prefix: str, module: nn.Module) -> None:
        for name, weight in module.named_parameters(prefix):
            is_hookable = (
                weight.requires_grad and not isinstance(weight, DTensor) and not nn.parameter.is_lazy(weight)
            )
            if is_hookable and weight not in self._hooked_weights:
                self._hooked_weights[weight] = True
                record = self._shielded(partial(self._on_weight_gradient, plain_name(name)))
                hooks.enter_context(weight.register_post_accumulate_grad_hook(Hook(record)))

    def _hook_gathered_weights(self, hooks: ExitStack, name: str, module: Any) -> None:
        """FSDP makes the gathered weights in its first forward pass, and reuses them ever after."""

        def once(module: nn.Module, args: Any) -> None:
            self._hook_weights(hooks, name, module)
            handle.remove()

        handle = hooks.enter_context(module.register_forward_pre_hook(Hook(self._shielded(once))))
