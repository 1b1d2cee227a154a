"""Puts a model back as it was, whatever a pass has done to it."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from guardtrain.compat import kernels
from guardtrain.numerics import rng, shards
from guardtrain.numerics.buffers import Buffers
from guardtrain.numerics.norms import is_opaque


class Backup:
    """Of each module's attributes, and of what is in those that are containers: weights, buffers and hooks among them.

    Every object keeps its identity, since the user's code may hold it under another name.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._scales = model, Buffers(model)  # FP8's state is deeper down
        self._scales.save()
        self._undo: list[Callable[[], object]] = [partial(rng.restore, rng.capture(device), device)]
        self._kept: dict[int, object] = {}
        for module in model.modules():
            self.keep(vars(module), depth=2)
        self.keep(kernels.fp8_registry(), depth=3)

    def keep(self, value: Any, depth: int = 0) -> None:
        """From now on, `restore` also puts this back as it is now."""
        if id(value) in self._kept:
            return
        self._kept[id(value)] = value
        if isinstance(value, Tensor) and not is_opaque(value):
            part = shards.local(value)
            self._undo.append(partial(_write, part, part.data, part.detach().to("cpu", copy=True)))
            if value.is_leaf:
                self._undo.append(partial(_set_gradient, value, value.requires_grad, value.grad))
        elif isinstance(value, torch.Generator | np.random.RandomState):
            self._undo.append(partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            self._undo.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif isinstance(value, random.Random):
            self._undo.append(partial(value.setstate, value.getstate()))
        elif depth and isinstance(value, dict | list | set):
            contents = dict(value) if isinstance(value, dict) else list(value)
            self._undo.append(partial(_refill, value, contents))
            for member in contents.values() if isinstance(contents, dict) else contents:
                self.keep(member, depth - 1)

    def restore(self) -> None:
        shards.abandon_pass(self._model)  # FSDP still waits for the backward pass, if there was none
        self._scales.restore()
        for undo in self._undo:
            undo()
        torch.clear_autocast_cache()


def _write(tensor: Tensor, memory: Tensor, values: Tensor) -> None:
    if not tensor.is_set_to(memory):
        tensor.data = memory
    if not torch.equal(memory, values := values.to(memory.device)):  # some tensors cannot be written to
        memory.copy_(values)


def _set_gradient(tensor: Tensor, requires_grad: bool, gradient: Tensor | None) -> None:
    tensor.requires_grad, tensor.grad = requires_grad, gradient


def _refill(container: Any, contents: Any) -> None:
    """Only if it has changed, since some containers are frozen."""

    def ids(each: Any) -> list[int]:
        return list(map(id, [*each, *each.values()] if isinstance(each, dict) else each))

    if ids(container) != ids(contents):
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(contents)
