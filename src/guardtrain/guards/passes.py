"""Remembers the forward and backward passes of a step, and runs them again exactly."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from lightning_utilities import apply_to_collection
from torch import Tensor
from torchmetrics import Metric

from guardtrain.numerics import rng
from guardtrain.numerics.shards import local


@dataclass
class Pass:
    """The arguments of one `training_step` or `validation_step`, and the random state that it began in."""

    args: tuple[Any, ...]
    rng: rng.RngState

    @classmethod
    def record(cls, args: tuple[Any, ...], device: torch.device) -> "Pass":
        return cls(_copy(args), rng.capture(device))

    def rewind(self, device: torch.device) -> tuple[Any, ...]:
        """Put the random streams back, and return arguments that the step is free to change."""
        rng.restore(self.rng, device)
        return _copy(self.args)


def _copy(args: tuple[Any, ...]) -> tuple[Any, ...]:
    def clone(tensor: Tensor) -> Tensor:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    def copied(argument: Any) -> Any:
        with suppress(Exception):  # a container with a constructor of its own cannot be rebuilt
            return apply_to_collection(argument, Tensor, clone, allow_frozen=True)
        with suppress(Exception):
            return copy.deepcopy(argument)
        return argument

    return tuple(map(copied, args))


def loss_of(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if isinstance(loss, Tensor) else None


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of one object for a while."""
    own = vars(owner)
    had, old = name in own, own.get(name)
    own[name] = value
    try:
        yield
    finally:
        if had:
            own[name] = old
        else:
            own.pop(name, None)


@contextmanager
def off_the_record(trainer: Trainer, hook: str) -> Iterator[_ResultCollection]:
    """Run steps that log nothing and leave torchmetrics, lists and the random streams as they are.

    `self.log` writes to a scratch collection. Replacing the method would make a compiled step recompile.
    """
    module, training = trainer.lightning_module, hook == "training_step"
    loop = trainer.fit_loop.epoch_loop if training else trainer.fit_loop.epoch_loop.val_loop
    scratch = _ResultCollection(training=training)
    with ExitStack() as stack:
        stack.enter_context(rng.forked(trainer.strategy.root_device))
        stack.enter_context(replaced(loop, "_results", scratch))
        stack.enter_context(replaced(trainer, "_loggers", [DummyLogger() for _ in trainer.loggers]))
        stack.enter_context(replaced(module, "_current_fx_name", hook))
        connector = trainer._logger_connector
        stack.enter_context(replaced(connector, "_current_fx", connector._current_fx))
        for outputs in (value for value in vars(module).values() if type(value) is list):
            stack.callback(
                outputs.__setitem__, slice(None), list(outputs)
            )  # where steps collect their outputs
        for metric in (m for m in module.modules() if isinstance(m, Metric)):
            for name in (*metric._defaults, "_update_count", "_computed", "_forward_cache"):
                value = getattr(metric, name)
                stack.callback(setattr, metric, name, value)
                setattr(metric, name, value.clone() if isinstance(value, Tensor) else copy.copy(value))
        yield scratch


class Replayer:
    def __init__(self, trainer: Trainer, training_step: Callable[..., Any]) -> None:
        self._trainer, self._training_step = trainer, training_step
        self.scaler: torch.amp.GradScaler | None = getattr(trainer.precision_plugin, "scaler", None)
        if self.scaler is not None and not self.scaler.is_enabled():
            self.scaler = None

    @property
    def _gradients_stay_scaled(self) -> bool:
        """A fused optimizer unscales inside its step. For the others, Lightning has done so before."""
        return getattr(self._trainer.optimizers[0], "_step_supports_amp_scaling", False)

    def grad_scale(self) -> Tensor | None:
        if self.scaler is None or not self._gradients_stay_scaled:
            return None
        return self.scaler.scale(torch.ones((), device=self._trainer.strategy.root_device))

    def drop_gradients(self) -> None:
        trainer = self._trainer
        batch_index = trainer.fit_loop.epoch_loop.batch_idx
        trainer.lightning_module.optimizer_zero_grad(
            trainer.current_epoch, batch_index, trainer.optimizers[0]
        )
        if self.scaler is not None and self.scaler._scale is not None:
            self.scaler.update(self.scaler.get_scale())  # forgets what it saw, and keeps its scale

    def run(
        self,
        passes: Sequence[Pass],
        watching: Callable[[int, tuple[Any, ...]], AbstractContextManager[Any]],
        on_loss: Callable[[Tensor | None], None] | None = None,
        then: Callable[[], None] | None = None,
    ) -> list[Tensor]:
        """Leave the gradients as Lightning's own passes would have, and return the losses."""
        trainer, strategy = self._trainer, self._trainer.strategy
        optimizer, losses = trainer.optimizers[0], []
        self.drop_gradients()
        with off_the_record(trainer, "training_step") as results, torch.enable_grad():
            for index, recorded in enumerate(passes):
                args = recorded.rewind(strategy.root_device)
                results.batch = args[0]
                accumulating = index < len(passes) - 1 and isinstance(strategy, ParallelStrategy)
                with strategy.block_backward_sync() if accumulating else nullcontext(), watching(index, args):  # type: ignore[attr-defined]
                    loss = loss_of(self._training_step(*args))
                    if on_loss:
                        on_loss(loss)
                    if loss is not None:
                        losses.append(local(loss.detach()))
                        strategy.backward(loss / trainer.accumulate_grad_batches, optimizer)
            if self.scaler is not None and losses and not self._gradients_stay_scaled:
                self.scaler.unscale_(optimizer)
            if then:
                then()
        return losses
