"""A script as the engine's loop. There is no step function, so a rerun is the model's recorded call."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from guardtrain.compat.stacks import stacks_of
from guardtrain.core.loop import Coverage, Forward, Loop
from guardtrain.core.optimizers import held_by
from guardtrain.numerics import shards
from guardtrain.numerics.norms import floats

NAME = "script"
AUTOCAST = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


class ScriptLoop(Loop):
    name, replay_arguments = NAME, "model"
    gradients_are_scaled = False
    loads_checkpoints = checks_before_saves = False

    def __init__(
        self,
        model: nn.Module,
        outermost: nn.Module,
        optimizers: Callable[[], Sequence[Optimizer]],
        step: Callable[[], int],
        setup: str,
    ) -> None:
        """`setup` says for the user what keeps the guards from running a whole step, as in "In a script"."""
        self.model, self.outermost, self._optimizers, self._step = model, outermost, optimizers, step
        self.device, self.precision = shards.device_of(model, held_by(optimizers())), "32-true"
        self.called = outermost
        """The module whose call has been recorded."""
        self.host: Loop | None = None
        self.clear: Callable[[], None] = lambda: None
        self.remeasure: Callable[[], None] = lambda: None
        stacks = stacks_of(optimizers())
        self.coverage = Coverage(
            reruns=not stacks,
            retries=False,
            notice=f"{setup}, a bad step is skipped or rolled back, and is not retried."
            + (" Its block is named, and not its operation." if stacks else ""),
        )
        if not all(stack.is_in_memory for stack in stacks):
            self.coverage = Coverage.watch_only("offloading to NVMe")

    @classmethod
    def inside(cls, host: Loop, setup: str) -> "ScriptLoop":
        """For a trainer that counts and saves the steps, and does not show their passes."""
        loop = cls(host.model, host.outermost, host.optimizers, host.step, setup)
        loop.device, loop.checkpoints, loop.libraries = host.device, host.checkpoints, host.libraries
        loop.loads_checkpoints, loop.checks_before_saves = host.loads_checkpoints, host.checks_before_saves
        loop.publishes_its_folder, loop.host = host.publishes_its_folder, host
        loop.coverage = replace(loop.coverage, reruns=False)  # the trainer's hooks and logs would see it
        return loop

    def step(self) -> int:
        return self._step()

    def optimizers(self) -> Sequence[Optimizer]:
        return self._optimizers()

    def callbacks(self) -> list[Any]:
        return self.host.callbacks() if self.host else []

    def clear_gradients(self) -> None:
        self.clear()

    def finish_gradients(self) -> bool:
        self.remeasure()
        return True

    def run_micro_batch(
        self, args: tuple[Any, ...], index: int, count: int, forward: Forward
    ) -> Tensor | None:
        with autocast(self.precision, self.device):
            loss = forward(lambda: loss_of_call(self.called, args[0]))
        loss.backward()
        return loss


def autocast(precision: str, device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, AUTOCAST[precision]) if precision in AUTOCAST else nullcontext()


def precision_now(device: torch.device) -> str | None:
    """That of the autocast which is in force, if any."""
    if not torch.is_autocast_enabled(device.type):
        return None
    return "16-mixed" if torch.get_autocast_dtype(device.type) == torch.float16 else "bf16-mixed"


def loss_of_call(module: nn.Module, call: Mapping[str, Any]) -> Tensor:
    """The script's own loss is out of reach. Any that depends on all outputs carries a NaN forward and backward."""
    outputs = [tensor for tensor in floats(module(*call["args"], **call["kwargs"])) if tensor.requires_grad]
    return torch.stack([tensor.float().mean() for tensor in outputs if tensor.numel()]).sum()
