"""Hooks on each block that note the size of its output and of its gradient, in every training pass.

A transient fault is gone when the step runs again, so these readings are the only evidence of it. They stay
on the device, and are read only when a step fails.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from guardtrain.diagnosis.origin import Origin
from guardtrain.numerics.blocks import Hook, has_fused_path, plain_name
from guardtrain.numerics.norms import ABSURD, floats, is_dense, out_of_range, peak
from guardtrain.numerics.shards import local
from guardtrain.shield import Shield

_JUMP = 5.0
"""A finite reading is suspect at this many times its size in the last healthy step."""


class _Reading(NamedTuple):
    micro_batch: int
    side: str  # "output", "gradient" (of the output) or "weight" (a weight's gradient)
    name: str
    size: Tensor


class ActivationHooks:
    def __init__(self, model: nn.Module, blocks: Mapping[str, nn.Module], shield: Shield) -> None:
        """`blocks` must all be hookable."""
        self._model = model
        self._shielded = partial(shield.wrap, "A hook on a block")
        self._on_gradient = self._shielded(self._record)
        self._readings: list[_Reading] = []
        self._healthy: list[_Reading] = []
        self._hooked_weights = WeakIdKeyDictionary()
        self._micro_batch: int | None = None
        self._hooks = {b: Hook(self._shielded(partial(self._on_output, name))) for name, b in blocks.items()}

    @contextmanager
    def on_weights(self) -> Iterator[None]:
        """Also read each weight's gradient, before it is averaged with the other ranks'."""
        with ExitStack() as hooks:
            self._hook_weights(hooks, "", self._model)
            for name, module in self._model.named_modules():
                if isinstance(module, FSDPModule):
                    self._hook_gathered_weights(hooks, name, module)
            yield

    @contextmanager
    def recording(self, micro_batch: int) -> Iterator[None]:
        """Hooked anew for each pass, they come after all other hooks, and validation never meets them."""
        handles = [b.register_forward_hook(hook) for b, hook in self._hooks.items() if not has_fused_path(b)]
        self._micro_batch = micro_batch
        try:
            yield
        finally:
            self._micro_batch = None
            for handle in handles:
                handle.remove()

    def finish_step(self, healthy: bool) -> None:
        if healthy:
            self._healthy = self._readings
        self._readings = []

    def saw_bad_output(self) -> bool:
        """Whether a block has put out NaN, or an infinity that it did not in the last healthy step."""
        usual = {r.name for r in self._healthy if r.side == "output" and not math.isfinite(peak(r.size))}
        outputs = [r for r in self._readings if r.side == "output" and r.name not in usual]
        has_history = bool(self._healthy)
        return any(
            math.isnan(size) or (has_history and math.isinf(size)) for size in (peak(r.size) for r in outputs)
        )

    def origin(self, loss_is_bad: bool, finite: bool) -> Origin | None:
        """Where this rank's pass went wrong. With `finite`, look for a jump and not for absurd values."""
        usual = {(r.side, r.name): peak(r.size) for r in self._healthy} if finite else {}
        for micro_batch in sorted({reading.micro_batch for reading in self._readings}):
            readings = [r for r in self._readings if r.micro_batch == micro_batch]
            limits = [min(ABSURD, _JUMP * usual.get((r.side, r.name), ABSURD) or ABSURD) for r in readings]
            bad = [not abs(peak(r.size)) < limit for r, limit in zip(readings, limits, strict=True)]
            if (found := self._first_cause(readings, bad, loss_is_bad or finite, loss_is_bad)) is not None:
                index, phase, where = found
                origin = Origin(phase, where, peak(readings[index].size), micro_batch, is_norm=True)
                if readings[index].side == "output":
                    origin.locate(out_of_range(readings[index].size, limits[index]))
                return origin
        return None

    @staticmethod
    def _first_cause(
        readings: list[_Reading], bad: list[bool], blame_forward: bool, loss_is_bad: bool
    ) -> tuple[int, str, str | None] | None:
        outputs = [i for i, reading in enumerate(readings) if reading.side == "output"]
        for position, index in enumerate(outputs):
            # An infinity that the next block absorbs, such as a mask, is no fault.
            spreads = bad[outputs[position + 1]] if position + 1 < len(outputs) else loss_is_bad
            if bad[index] and (math.isnan(peak(readings[index].size)) or (blame_forward and spreads)):
                return index, "forward", readings[index].name
        entered = None  # the block whose backward is running
        for index, reading in enumerate(readings):
            if reading.side == "output":
                continue
            if bad[index] and loss_is_bad:
                return index, "loss", None
            if bad[index]:
                return (
                    index,
                    "backward",
                    reading.name if reading.side == "weight" else entered or reading.name,
                )
            if reading.side == "gradient":
                entered = reading.name
        return None

    def _on_output(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        for tensor in floats(output)[:1]:
            self._record("output", name, tensor)
            if tensor.requires_grad and not tensor.is_leaf:
                tensor.register_hook(partial(self._on_gradient, "gradient", name))

    def _on_weight_gradient(self, name: str, weight: Tensor) -> None:
        self._record("weight", name, weight.grad)

    def _record(self, side: str, name: str, tensor: Tensor | None) -> None:
        if self._micro_batch is None or tensor is None or (side != "output" and not is_dense(tensor)):
            return
        tensor = local(tensor)
        tensor = tensor.detach() if tensor.requires_grad else tensor
        # One norm for each token of [sample, position, width], or else for each sample.
        dims = (
            None
            if side != "output" or tensor.ndim < 2
            else [2]
            if tensor.ndim == 3
            else [*range(1, tensor.ndim)]
        )
        dtype = torch.float32 if tensor.dtype == torch.float16 else None
        size = torch.linalg.vector_norm(tensor, dim=dims, dtype=dtype)
        self._readings.append(_Reading(self._micro_batch, side, name, size))

    def _hook_weights(self, hooks: ExitStack, prefix: str, module: nn.Module) -> None:
        for name, weight in module.named_parameters(prefix):
            is_hookable = (
                weight.requires_grad and not isinstance(weight, DTensor) and not nn.parameter.is_lazy(weight)
            )
            if is_hookable and weight not in self._hooked_weights:
                self._hooked_weights[weight] = True
                hook = Hook(self._shielded(partial(self._on_weight_gradient, plain_name(name))))
                hooks.enter_context(weight.register_post_accumulate_grad_hook(hook))

    def _hook_gathered_weights(self, hooks: ExitStack, name: str, module: Any) -> None:
        """FSDP makes the gathered weights in its first forward pass, and reuses them ever after."""

        def once(module: nn.Module, args: Any) -> None:
            self._hook_weights(hooks, name, module)
            handle.remove()

        handle = hooks.enter_context(module.register_forward_pre_hook(Hook(self._shielded(once))))
