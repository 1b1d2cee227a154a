"""Private names of Lightning, Fabric and torchmetrics."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.fabric.wrappers import _FabricModule, _FabricOptimizer
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from torch import Tensor, nn
from torchmetrics import Metric

from guardtrain.compat.patching import assign, replaced

# The fit loop


def fast_forward(trainer: Trainer, step: int) -> None:
    """Start a fresh fit at `step`. Lightning offers this only through a checkpoint in its own format."""
    loop = trainer.fit_loop.epoch_loop
    loop.automatic_optimization.optim_progress.optimizer.step.total.increment_by(step)
    loop.batch_progress.total.increment_by(step * trainer.accumulate_grad_batches)
    assign(loop, "_batches_that_stepped", step)


AFTER_CLOSURE = "_after_closure"
"""The precision plugin's method that calls every `on_before_optimizer_step`, and then clips the gradients."""


def batch_runner(trainer: Trainer) -> Any:
    """The object whose `run` takes one batch, and returns its outputs."""
    loop = trainer.fit_loop.epoch_loop
    return (
        loop.automatic_optimization
        if trainer.lightning_module.automatic_optimization
        else loop.manual_optimization
    )


def batch_outputs(trainer: Trainer, output: Any) -> dict[str, Any]:
    """What `on_train_batch_end` gets for a `training_step` that returned `output`."""
    return ClosureResult.from_training_step_output(output, trainer.accumulate_grad_batches).asdict()


def batch_index(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_idx


def cluster_environment(trainer: Trainer) -> ClusterEnvironment:
    return trainer._accelerator_connector.cluster_environment


def wandb_init_arguments(logger: WandbLogger) -> dict[str, Any]:
    return logger._wandb_init


# What `self.log` has collected. Each name has an accumulator, whose tensors are replaced and never changed.


def accumulators(trainer: Trainer) -> dict[str, Any]:
    """Those of the loop that is running."""
    results = trainer._results
    return {} if results is None else results


def value_reader(trainer: Trainer) -> Any:
    """The object whose `on_batch_end` hands a batch's values on, after every hook that can log one."""
    return trainer._logger_connector


def logged_names(trainer: Trainer) -> set[str]:
    return {accumulator.meta.name for accumulator in accumulators(trainer).values()}


def accumulated(accumulator: Any) -> list[Tensor]:
    return [
        value
        for value in (vars(accumulator).get("value"), accumulator._forward_cache)
        if isinstance(value, Tensor)
    ]


def rewound(accumulator: Any, earlier: Mapping[str, Any] | None) -> Any:
    """A copy with the sums that `vars(accumulator)` had `earlier`, and no value for the current step."""
    copied = copy.copy(accumulator)
    for name, default in accumulator._defaults.items():
        setattr(copied, name, earlier[name] if earlier else default.to(getattr(accumulator, name), copy=True))
    assign(copied, "_forward_cache", None)
    return copied


def latest_values(trainer: Trainer) -> list[dict[str, Any]]:
    """What callbacks and the progress bar have been given so far."""
    connector = trainer._logger_connector
    return [connector._callback_metrics, connector._progress_bar_metrics]


@contextmanager
def logging_elsewhere(trainer: Trainer, hook: str) -> Iterator[Any]:
    """Send `self.log` to new accumulators, which are yielded, and direct calls of the loggers nowhere.

    Replacing the method would make a compiled step recompile.
    """
    training = hook == "training_step"
    loop = trainer.fit_loop.epoch_loop if training else trainer.fit_loop.epoch_loop.val_loop
    scratch, connector = _ResultCollection(training=training), trainer._logger_connector
    scratch.batch, scratch.dataloader_idx = loop._results.batch, loop._results.dataloader_idx
    with ExitStack() as stack:
        stack.enter_context(replaced(loop, "_results", scratch))
        stack.enter_context(replaced(trainer, "_loggers", [DummyLogger() for _ in trainer.loggers]))
        stack.enter_context(replaced(trainer.lightning_module, "_current_fx_name", hook))
        stack.enter_context(replaced(connector, "_current_fx", connector._current_fx))
        yield scratch


def set_logged_batch(trainer: Trainer, batch: Any) -> None:
    """`self.log` takes the batch size from this."""
    if trainer._results is not None:
        assign(trainer._results, "batch", batch)
        assign(trainer._results, "batch_size", None)


# torchmetrics


def metric_fields(metric: Metric) -> tuple[str, ...]:
    """The attributes that an update changes."""
    return (*metric._defaults, "_update_count", "_computed", "_forward_cache")


def value_for_batch(value: Any) -> Any:
    return value._forward_cache if isinstance(value, Metric) else value


# Fabric


def without_fabric(model: nn.Module) -> nn.Module:
    """What Fabric's wrapper calls, which may be compiled or wrapped in DDP."""
    return model._forward_module if isinstance(model, _FabricModule) else model


def optimizer_without_fabric(optimizer: Any) -> Any:
    return optimizer.optimizer if isinstance(optimizer, _FabricOptimizer) else optimizer


def fabric_strategy(wrapped: Any) -> Any:
    """The strategy of a model or an optimizer that Fabric has set up, or else None."""
    return wrapped._strategy if isinstance(wrapped, _FabricModule | _FabricOptimizer) else None
