"""What a training loop supplies to the engine: only that which differs between frameworks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

Purpose = Literal["training", "retry", "experiment"]
"""Why a micro-batch is running. The results of a retry may take the step's place, and an experiment's never do."""
Scope = Literal["whole", "first call", "later call", "backward"]
"""How much of a pass the guards surround. In a script they get each call of the model and the backward pass by
itself, so that no hook is on the model while the script's own code runs."""
Forward = Callable[[Callable[[], Any]], Any]
"""Calls the user's forward pass, and returns its result. An adapter never calls that pass directly."""


@dataclass
class Pass:
    """The forward and backward pass of one micro-batch, as it is shown to whatever surrounds it."""

    index: int
    batch: Any
    purpose: Purpose
    scope: Scope = "whole"
    after_forward: list[Callable[[Any, bool], None]] = field(default_factory=list)
    """Each is called with the loss and True or, if the forward pass raised, with its bad tensors and False."""
    suspect: str | None = None
    """In a retry, the module in which the step went wrong, if that is known."""

    @property
    def begins_step(self) -> bool:
        return self.index == 0 and self.scope in ("whole", "first call")

    @property
    def is_first_forward(self) -> bool:
        return self.purpose == "training" and self.index == 0 and self.scope != "backward"


@dataclass(frozen=True)
class Coverage:
    """How much the guards can do in a set-up. `notice` tells the user at the start if that is not everything."""

    reruns: bool = True
    retries: bool = True
    """Whether a rerun has the step's true loss. If not, it serves only to find where a bad value was born."""
    acts: bool = True
    notice: str | None = None

    @classmethod
    def watch_only(cls, setup: str) -> "Coverage":
        return cls(
            reruns=False,
            acts=False,
            notice=f"Under {setup} the guards log what they find in the loss and in the tensors that the "
            "module exposes. They do not retry, skip, roll back or halt.",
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
    """A model, its optimizers and a count of steps. A loop that can also run the user's step says how."""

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
    """Whether the gradients still carry the scaler's factor when they are measured."""
    publishes_its_folder = False
    """Whether the framework may upload the folder that it gives for the records."""
    libraries: tuple[str, ...] = ("torch",)
    """Those whose private names the adapter relies on."""
    checks_before_saves = True
    """Whether the adapter gets to call `Engine.check_state` before the user's code saves."""
    loads_checkpoints = True
    """Whether a rollback can fall back on `checkpoints`."""
    replay_arguments = "module"
    """What `guardtrain.replay` needs beside a bundle of this loop, for the event's message."""

    @abstractmethod
    def step(self) -> int:
        """The number of steps taken so far, which is the number of the one that is running."""

    @abstractmethod
    def optimizers(self) -> Sequence[Optimizer]:
        """Asked at every step, because they may be replaced."""

    def callbacks(self) -> list[Any]:
        """The user's callbacks that act during training, and so may keep an average of the weights."""
        return []

    def clear_gradients(self) -> None:
        for optimizer in self.optimizers():
            optimizer.zero_grad()

    def finish_gradients(self) -> bool:
        """Run now what the user's code would do to the gradients before the update. False if there is no way to.

        It is called for gradients that are not finite, since that code may mend them.
        """
        return False

    # Only for a loop whose `coverage` has reruns

    def run_micro_batch(
        self, args: tuple[Any, ...], index: int, count: int, forward: Forward
    ) -> Tensor | None:
        """Run forward and backward as training does, and return the loss. `args[0]` is the batch."""
        raise NotImplementedError

    def rerunning(self, purpose: Purpose | Literal["validation"]) -> AbstractContextManager[object]:
        """Surrounds a rerun, and hides what it logs."""
        return nullcontext()

    def finish_rerun(self, has_gradients: bool) -> None:  # noqa: B027
        """Do whatever the loop does between the last backward pass and the look before the update."""
