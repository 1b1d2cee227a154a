"""The one checkpoint that the guards write in a plain loop or a script: the sound state at a halt."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from guardtrain.compat.pytorch import tree_map_only
from guardtrain.files import atomic
from guardtrain.loops.session import Session
from guardtrain.numerics import shards


class HaltCheckpoint:
    """A `torch.save` file with the whole, unsharded `model` and `optimizer`, and the `loop`'s own state.

    Stages, slices and flat shards can be put together only by their framework, so there each rank writes its own.
    """

    def __init__(self, session: Session, own_state: Callable[[], dict[str, Any]]) -> None:
        self._session, self._own_state = session, own_state

    def latest_step(self) -> None:
        """The user's own checkpoints are in a form that only the user knows, so none can be gone back to."""

    def restore_latest(self) -> None:
        raise FileNotFoundError("A plain loop has no checkpoint that the guards can load.")

    def save_now(self) -> str:
        engine, recorder = self._session.engine, self._session.recorder
        assert engine
        state, destination = engine.state, recorder.destination
        is_one_file = state.is_whole and not state.stacks
        name = recorder.name_for_checkpoint(engine.loop.step(), ".pt" if is_one_file else "")
        path = destination.folder.checkpoints / name
        shards.reshard(state.model.module)
        optimizers = [_state_of(optimizer) for optimizer in state.optimizers]
        saved: dict[str, Any] = {"optimizer": optimizers if optimizers[1:] else optimizers[0]}
        if is_one_file:
            saved = tree_map_only(
                DTensor, _whole_on_first_rank, saved | {"model": state.model.module.state_dict()}
            )
        else:
            tensors = {**state.model.parameters, **state.buffers.live()}
            saved["model"] = {name: shards.local(tensor).detach() for name, tensor in tensors.items()}
            saved, path = tree_map_only(DTensor, shards.local, saved), path / f"rank-{shards.rank()}.pt"

        problem = None
        if shards.rank() == 0 or not is_one_file:
            try:
                with atomic(path) as scratch:
                    torch.save(saved | {"loop": self._own_state()}, scratch)
                destination.hand_over(destination.folder.checkpoints)
            except Exception as error:
                problem = str(error)
        if problem := next(filter(None, shards.gather(problem)), None):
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
