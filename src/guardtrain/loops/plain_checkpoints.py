"""The one checkpoint that the guards write in a plain loop: the healthy state at a halt."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from guardtrain.compat.pytorch import tree_map_only
from guardtrain.core.loop import Loop
from guardtrain.core.recorder import Recorder
from guardtrain.files import atomic
from guardtrain.numerics import shards


class HaltCheckpoint:
    """A `torch.save` file with the whole, unsharded `model` and `optimizer`, and the `loop`'s own state."""

    def __init__(self, loop: Loop, recorder: Recorder, own_state: Callable[[], dict[str, Any]]) -> None:
        self._loop, self._recorder, self._own_state = loop, recorder, own_state

    def latest_step(self) -> None:
        """The user's own checkpoints are in a form that only the user knows, so none can be gone back to."""

    def restore_latest(self) -> None:
        raise FileNotFoundError("A plain loop has no checkpoint that the guards can load.")

    def save_now(self) -> str:
        destination, problem = self._recorder.destination, None
        name = self._recorder.name_for_checkpoint(self._loop.step(), ".pt")
        shards.reshard(self._loop.model)
        optimizers = [_state_of(optimizer) for optimizer in self._loop.optimizers()]
        state = {
            "model": self._loop.model.state_dict(),
            "optimizer": optimizers if optimizers[1:] else optimizers[0],
        }
        state = tree_map_only(DTensor, _whole_on_first_rank, state) | {"loop": self._own_state()}
        if shards.rank() == 0:
            try:
                with atomic(destination.folder.checkpoints / name) as scratch:
                    torch.save(state, scratch)
                destination.hand_over(destination.folder.checkpoints)
            except Exception as error:
                problem = str(error)
        if problem := shards.gather(problem)[0]:
            raise OSError(problem)
        return destination.address_of(destination.folder.checkpoints.name, name)


def _state_of(optimizer: Optimizer) -> dict[str, Any]:
    if hasattr(optimizer, "consolidate_state_dict"):  # ZeRO
        optimizer.consolidate_state_dict(0)
        return optimizer.state_dict() if shards.rank() == 0 else {}
    return optimizer.state_dict()


def _whole_on_first_rank(tensor: DTensor) -> torch.Tensor | None:
    whole = shards.full(tensor)
    return whole.cpu() if shards.rank() == 0 else None
