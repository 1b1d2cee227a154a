"""What a training loop supplies to the engine: only that which differs between frameworks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

Purpose = Literal["training", "retry", "experiment", "trial"]
"""Why a micro-batch is running. An experiment looks into a failed step, and a trial into one that is applied."""
Forward = Callable[[Callable[[], Any]], Any]
"""Calls the user's forward pass, and returns its result. An adapter never calls that pass directly."""


@dataclass(frozen=True)
class Coverage:
    """How much the guards can do in a set-up. `notice` tells the user at the start if that is not everything."""

    judges_steps: bool = True
    """Whether the loss and gradients are looked at before each update. If not, the state is, after it."""
    replays: bool = True
    acts: bool = True
    notice: str | None = None

    @classmethod
    def watch_only(cls, setup: str) -> "Coverage":
        return cls(
            replays=False,
            acts=False,
            notice=f"Under {setup} the guards log what they find in the loss and in the tensors that the "
            "module exposes. They do not retry, skip, roll back or halt. One device, DDP and FSDP2 are "
            "covered in full.",
        )


@runtime_checkable
class Checkpoints(Protocol):
    """The checkpoints of a run. All ranks call these together."""

    def latest_step(self) -> int | None: ...

    def restore_latest(self) -> None:
        """Load the weights, optimizer state and buffers, and nothing else."""

    def save_now(self) -> object:
        """Save the run, and return where it went."""


class Loop(ABC):
    name: str
    model: nn.Module
    """The module whose qualified names the events use."""
    outermost: nn.Module
    """`model` inside its wrappers, such as DDP and `torch.compile`."""
    device: torch.device
    coverage: Coverage
    checkpoints: Checkpoints
    precision: str
    """In Lightning's words, such as `bf16-mixed`. A bundle is replayed with it."""
    scaler: torch.amp.GradScaler | None = None
    gradients_are_scaled = True
    """Whether the gradients still carry the scaler's factor when the step is judged."""
    publishes_its_folder = False
    """Whether the framework may upload the folder that it gives for the records."""
    libraries: tuple[str, ...] = ("torch",)
    """Those whose private names the adapter relies on."""
    loads_checkpoints = True
    """Whether a rollback can fall back on `checkpoints`."""
    checks_before_saves = True
    """Whether the state can be checked whenever the user saves it. If not, all of it is read in every step."""
    replay_arguments = "module"
    """What `guardtrain.replay` needs beside a bundle of this loop, for the event's message."""

    @abstractmethod
    def step(self) -> int:
        """The number of steps taken so far, which is the number of the one that is running."""

    @abstractmethod
    def optimizers(self) -> Sequence[Optimizer]:
        """Asked at every step, because they may be replaced."""

    @abstractmethod
    def clear_gradients(self) -> None: ...

    @abstractmethod
    def run_micro_batch(
        self, args: tuple[Any, ...], index: int, count: int, forward: Forward
    ) -> Tensor | None:
        """Run forward and backward as training does, and return the loss. `args[0]` is the batch."""

    def replaying(self, purpose: Purpose | Literal["validation"]) -> AbstractContextManager[object]:
        """Surrounds a replay, and hides its side effects as far as the loop can."""
        return nullcontext()

    def finish_replay(self, has_gradients: bool) -> None:  # noqa: B027
        """Do whatever the loop does between the last backward pass and the moment when a step is judged."""
