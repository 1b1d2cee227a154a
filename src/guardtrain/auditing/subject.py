"""The step under audit. It may be run as often as a check likes, and the model is left as it was."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from guardtrain.compat import pytorch
from guardtrain.errors import InputError
from guardtrain.numerics import rng, shards
from guardtrain.numerics.blocks import plain_name
from guardtrain.numerics.buffers import Buffers
from guardtrain.numerics.graphs import nodes_of
from guardtrain.numerics.norms import is_opaque, norms
from guardtrain.numerics.trees import copy_tensors


class CannotTell(Exception):
    """A check does not apply to this step. Its text says why."""


@dataclass(frozen=True)
class Result:
    """What a run has given on each rank."""

    losses: list[float]
    grad_norms: list[dict[str, float]]

    def has_gradient(self, name: str) -> bool:
        return any(each.get(name) for each in self.grad_norms)


class Subject:
    """All ranks call its methods together."""

    def __init__(self, model: nn.Module, loss_fn: Callable[[Any], Tensor], batches: Sequence[Any]) -> None:
        self.model, self.batches, self._loss_fn = model, batches, loss_fn
        shards.reshard(model)
        self.weights = {plain_name(name): w for name, w in model.named_parameters() if w.requires_grad}
        if not self.weights or any(map(nn.parameter.is_lazy, self.weights.values())):
            raise InputError(
                "The audit needs a model with trainable weights that have their values. Check requires_grad, and "
                "call a model with lazy layers once before."
            )
        self.device = next(iter(self.weights.values())).device

    def run(self, batches: Sequence[Any], inside: AbstractContextManager[object] | None = None) -> Result:
        """Forward and backward, uncompiled, and each time from the same buffers and random state."""
        total = 0.0
        with (
            self._putting_back() as undo,
            rng.forked(self.device),
            torch.enable_grad(),
            torch.compiler.set_stance("force_eager"),
        ):
            known: set[Tensor] = set(self.model.parameters())
            for batch in batches:
                with inside or nullcontext():
                    loss = self._loss_fn(copy_tensors(batch))
                if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
                    raise InputError(
                        "loss_fn must return the loss as a tensor with one element and a gradient."
                    )
                for leaf in {node.variable for node in nodes_of(loss) if hasattr(node, "variable")} - known:
                    known.add(_without_gradient(leaf, undo))
                loss.backward()
                total += shards.local(loss).item()
            found = {name: shards.local(w.grad) for name, w in self.weights.items() if w.grad is not None}
            sizes = dict(zip(found, norms(list(found.values()), self.device).tolist(), strict=True))
        return Result(*map(list, zip(*shards.gather((total, sizes)), strict=True)))

    @contextmanager
    def _putting_back(self) -> Iterator[ExitStack]:
        """A pass may write to weights too, and add, resize or replace buffers. So it gets copies of those."""
        with ExitStack() as undo:
            scales = Buffers(self.model)  # for FP8's state, which is in no module's buffers
            scales.save()
            undo.callback(scales.restore)
            for module in self.model.modules():
                buffers = pytorch.own_buffers(module)
                undo.callback(vars(module).update, dict(vars(module)))
                undo.callback(buffers.update, dict(buffers))
                buffers.update(
                    {n: b.clone() for n, b in buffers.items() if b is not None and not is_opaque(b)}
                )
            for weight in self.model.parameters():
                if not is_opaque(weight):
                    undo.callback(_write, weight, shards.local(weight).detach().to("cpu", copy=True))
                _without_gradient(weight, undo)
            undo.callback(shards.reshard, self.model)
            undo.callback(torch.clear_autocast_cache)
            torch.clear_autocast_cache()
            yield undo

    @contextmanager
    def nudged(self, names: Sequence[str]) -> Iterator[None]:
        """For a while, add noise of a tenth of their size to these weights."""
        parts = [shards.local(self.weights[name]).data for name in names]
        saved, generator = [part.to("cpu", copy=True) for part in parts], torch.Generator().manual_seed(0)
        try:
            for part, old in zip(parts, saved, strict=True):
                size = old.abs().float().mean().item() / 10 or 0.01
                part.copy_(old + size * torch.randn(old.shape, generator=generator))
            yield
        finally:
            for part, old in zip(parts, saved, strict=True):
                part.copy_(old)


def _write(weight: Tensor, values: Tensor) -> None:
    shards.local(weight).data.copy_(values)


def _without_gradient(weight: Tensor, undo: ExitStack) -> Tensor:
    undo.callback(setattr, weight, "grad", weight.grad)
    weight.grad = None
    return weight
