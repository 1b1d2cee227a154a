"""Lightning's checkpoints, as something to roll back to when there is no room for snapshots."""

import weakref
from contextlib import ExitStack
from typing import Any, NamedTuple

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from guardtrain.core.optimizers import loading_state_only, own_states, with_inner
from guardtrain.core.recorder import Recorder

_REMEMBERED = 8


class _Saved(NamedTuple):
    step: int
    path: str
    groups: "weakref.WeakKeyDictionary[Optimizer, list[list[Tensor]]]"
    """The weights in each optimizer's groups at that time. Unfreezing adds groups."""


class LightningCheckpoints:
    """Whatever `Trainer.save_checkpoint` wrote last, or the run was resumed from."""

    def __init__(self, trainer: Trainer, recorder: Recorder) -> None:
        self._trainer, self._recorder = trainer, recorder
        self._known: list[_Saved] = []
        if trainer.ckpt_path:
            self.saved(trainer.ckpt_path)

    def saved(self, path: Any) -> None:
        groups = {o: [list(group["params"]) for group in o.param_groups] for o in self._trainer.optimizers}
        self._known = [old for old in self._known[1 - _REMEMBERED :] if old.path != str(path)]
        self._known.append(_Saved(self._trainer.global_step, str(path), weakref.WeakKeyDictionary(groups)))

    def latest_step(self) -> int | None:
        exist = self._trainer.strategy.broadcast(
            [get_filesystem(old.path).exists(old.path) for old in self._known]
        )
        self._known = [old for old, exists in zip(self._known, exist, strict=True) if exists]
        return self._known[-1].step if self._known else None

    def restore_latest(self) -> None:
        """A weight that is newer than the checkpoint keeps its value, and a newer optimizer starts afresh."""
        strategy, optimizers, latest = self._trainer.strategy, self._trainer.optimizers, self._known[-1]
        with ExitStack() as stack:
            for optimizer in optimizers:
                stack.enter_context(loading_state_only(optimizer, latest.groups.get(optimizer)))
            checkpoint = strategy.load_checkpoint(latest.path)
            if "current_model_state" in checkpoint:
                # `WeightAveraging` has put its average in the model's place.
                checkpoint["state_dict"] = checkpoint["current_model_state"]
            strategy.load_model_state_dict(checkpoint, strict=False)
            if all(optimizer in latest.groups for optimizer in optimizers):
                strategy.load_optimizer_state_dict(checkpoint)
            else:
                for state in own_states(with_inner(optimizers)).values():
                    state.clear()

    def save_now(self) -> str:
        name = self._recorder.name_for_checkpoint(self._trainer.global_step, ".ckpt")
        path = self._recorder.destination.address_of(self._recorder.folder.checkpoints.name, name)
        self._trainer.save_checkpoint(path, weights_only=False)
        return path
