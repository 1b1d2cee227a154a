"""Private names of Hugging Face's Trainer and of accelerate."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from guardtrain.compat.patching import assign, replaced

TRAINING_LOOP = "_inner_training_loop"
"""What `Trainer.train` calls however it was itself called, with the path of any checkpoint to resume from."""


def save_checkpoint(trainer: Any, folder: Path) -> None:
    """Write `checkpoint-N` in `folder`, as the Trainer does at its own intervals, but delete no earlier one."""
    with (
        replaced(trainer, "_get_output_dir", lambda trial: str(folder)),
        replaced(trainer.args, "save_total_limit", None),
    ):
        trainer._save_checkpoint(trainer.model_wrapped, None)


def load_weights(trainer: Any, folder: str) -> None:
    trainer._load_from_checkpoint(folder)


def summed_loss(trainer: Any) -> Tensor:
    """The Trainer adds each micro-batch's loss to this, until it logs their mean."""
    return trainer._tr_loss


def clip_gradients(trainer: Any) -> None:
    """What the Trainer does to the gradients before it shows them to its callbacks."""
    model = trainer.model_wrapped
    trainer._get_grad_norm(model, trainer._clip_grad_norm(model) if trainer.args.max_grad_norm > 0 else None)


def accumulating(trainer: Any) -> AbstractContextManager[None]:
    """What the Trainer puts around each micro-batch but the last."""
    if trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch"):
        return nullcontext()
    if trainer.is_distributed_loading_by_transformers and isinstance(trainer.model, FSDPModule):
        return trainer._defer_fsdp_gradient_reduction()
    return trainer.accelerator.no_sync(trainer.model_wrapped)


def clear_overflow(optimizer: Any) -> None:
    """The Trainer holds its schedule back after an overflow, and goes by the last step that the scaler saw."""
    assign(optimizer, "_is_overflow", False)


# TRL


def collected_metrics(trainer: Any) -> dict[str, list[Any]]:
    """The values whose means go into the next log. Other trainers have none."""
    metrics = vars(trainer).get("_metrics")
    return metrics["train"] if isinstance(metrics, dict) and isinstance(metrics.get("train"), dict) else {}


def count_tokens(trainer: Any, more: int = 0) -> int:
    if more:
        trainer._total_train_tokens += more
    return vars(trainer).get("_total_train_tokens", 0)


PREPARE_INPUTS = "_prepare_inputs"


def generates(trainer: Any) -> bool:
    """Whether its `training_step` makes its own batch with the model, and so cannot be taken twice."""
    return any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__) and (
        "generation_config" in vars(trainer) or "_buffered_inputs" in vars(trainer)
    )


def drop_generations(trainer: Any) -> None:
    """Between two steps. The next one then generates anew, and keeps its place in the cycle."""
    if "_buffered_inputs" in vars(trainer):
        trainer._buffered_inputs = None
