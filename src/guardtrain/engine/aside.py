"""Puts a healthy step's results aside, so that extra passes can run and leave no trace.

A failed step needs none of this, since its results are thrown away. But a step that is run again only to answer
a question must go on exactly as if it had not been. The loop hides what is logged, and `Passes.replay` the global
random streams. This file covers the rest: gradients, buffers, a GradScaler, the modules' own attributes, and the
few weights that a forward pass writes to.
"""

import copy
import pickle
import random
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from guardtrain.compat import pytorch
from guardtrain.engine.state import TrainingState
from guardtrain.numerics.buffers import Buffers
from guardtrain.numerics.graphs import leaves_of
from guardtrain.numerics.norms import is_dense, is_readable
from guardtrain.numerics.shards import local

_SMALL = 2**20
"""A tensor attribute with more elements is taken for a dataset, which no pass writes to, and is not copied."""
_TABLES = (nn.Embedding, nn.EmbeddingBag)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


class Aside:
    """Closing `undo` puts everything back. To keep the new results, empty it first."""

    def __init__(
        self, state: TrainingState, scaler: torch.amp.GradScaler | None, written: Iterable[str]
    ) -> None:
        """`written` names the weights that a forward pass may change. Copying all would take too much memory."""
        self.undo = ExitStack()
        self._known = set(state.names)
        self._generators: list[tuple[Any, bytes]] = []
        buffers = Buffers(state.model.module)
        buffers.save()
        self.undo.callback(buffers.restore)
        for module in state.model.module.modules():
            self._keep_attributes(module)
        if scaler is not None:
            self.undo.callback(pytorch.remember_step(scaler))
        for weight in state.model.parameters.values():
            self._keep_gradient(weight)
        renormed = [
            m.weight
            for m in state.model.module.modules()
            if getattr(m, "max_norm", None) and isinstance(m, _TABLES)
        ]
        for weight in [*map(state.model.parameters.__getitem__, written), *renormed]:
            self.undo.callback(_restore_weight, weight, local(weight).detach().to("cpu", copy=True))

    def protect(self, loss: Tensor) -> None:
        """Before a backward pass. It may also reach tensors outside the model, whose gradients nothing clears."""
        for leaf in leaves_of(loss):
            if id(leaf) not in self._known:
                self._known.add(id(leaf))
                self.undo.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None

    def has_drawn_privately(self) -> bool:
        """Whether a pass has used a random generator of a module's own. Such a step cannot be repeated."""
        return any(pickle.dumps(_state_of(generator)) != state for generator, state in self._generators)

    def _keep_gradient(self, weight: Tensor) -> None:
        """The copy is on the host, so that a device never holds two sets of gradients."""
        grad = weight.grad
        if grad is not None and grad.requires_grad:  # the optimizer needs its graph
            self.undo.callback(setattr, weight, "grad", grad)
            weight.grad = None
        elif grad is not None and is_dense(grad):
            self.undo.callback(_restore_gradient, weight, local(grad).detach().to("cpu", copy=True))
        elif weight.is_leaf:
            self.undo.callback(setattr, weight, "grad", None if grad is None else grad.clone())

    def _keep_attributes(self, module: nn.Module) -> None:
        own = {name: value for name, value in vars(module).items() if name not in _MODULE_INTERNALS}
        self.undo.callback(vars(module).update, own)
        self.undo.callback(pytorch.own_buffers(module).update, dict(pytorch.own_buffers(module)))
        for value in own.values():
            if type(value) in (list, deque, dict, set):
                self.undo.callback(_refill, value, copy.copy(value))
            elif type(value) is Tensor and is_dense(value) and is_readable(value):
                if value.numel() <= _SMALL and not value.requires_grad:
                    self.undo.callback(_restore_values, value, value.clone())
            elif type(value) in (torch.Generator, random.Random, np.random.Generator, np.random.RandomState):
                self._generators.append((value, pickle.dumps(_state_of(value))))
                self.undo.callback(_set_state, value, _state_of(value))


@torch.no_grad()
def _restore_gradient(weight: Tensor, saved: Tensor) -> None:
    if weight.grad is None or not is_dense(weight.grad):
        weight.grad = torch.empty_like(weight, dtype=saved.dtype)
    local(weight.grad).copy_(saved)


def _restore_weight(weight: Tensor, saved: Tensor) -> None:
    local(weight).data.copy_(saved)


def _restore_values(tensor: Tensor, saved: Tensor) -> None:
    if tensor.shape == saved.shape and not torch.equal(tensor, saved) and not tensor.is_inference():
        tensor.copy_(saved)


def _refill(container: Any, saved: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(saved)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return (
        generator.get_state().numpy() if isinstance(generator, torch.Generator) else generator.__getstate__()
    )


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    else:
        generator.__setstate__(state)
