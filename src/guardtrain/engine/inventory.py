"""Lists the tensors of each category that a measurement covers, and names the bad ones after a failure."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from guardtrain.engine.optimizers import HYPERPARAMETERS
from guardtrain.engine.state import TrainingState
from guardtrain.numerics import shards
from guardtrain.numerics.norms import floats, indices_along, is_opaque, norms, out_of_range, peak
from guardtrain.numerics.shards import local


@dataclass
class Suspect:
    name: str
    part: str | None
    """Which of a parameter's optimizer states, or which hyperparameter."""
    value: float
    rows: list[int]
    ranks: list[int]


class Inventory:
    """Its lists hold this rank's part of each tensor."""

    def __init__(self, state: TrainingState) -> None:
        self._state, self._empty = state, torch.zeros(0, device=state.device)
        self.masks: dict[tuple[str, torch.Size], bool] = {}
        """Whether a buffer or frozen weight held infinities when first seen, which makes them part of its design."""
        self.has_passes = False
        """Whether the latest measurement was of a step, with gradients, and not only of the state."""
        self._frozen: tuple[object, dict[int, str]] = None, {}
        """The frozen weights that are masks, by their place in a list of parameters."""

    @property
    def parameters(self) -> Mapping[str, Tensor]:
        return self._state.model.parameters

    def weights(self) -> list[Tensor]:
        weights = [
            p if type(p) is nn.Parameter else self._empty if nn.parameter.is_lazy(p) else local(p)
            for p in self.parameters.values()
        ]
        if self._frozen[0] is not self.parameters:
            named = enumerate(zip(self.parameters.items(), weights, strict=True))
            frozen = [(index, name, part) for index, ((name, p), part) in named if not p.requires_grad]
            self._frozen = (
                self.parameters,
                {
                    index: name
                    for index, name, part in frozen
                    if self._is_mask(name, part) and peak(part) != math.inf
                },
            )
        for index, name in self._frozen[1].items():
            weights[index] = self._without_mask(name, weights[index])
        return weights

    def gradients(self) -> list[Tensor]:
        optimized = self._state.optimized if self.has_passes else ()
        grads = (p.grad if id(p) in optimized else None for p in self.parameters.values())
        return [
            grad if type(grad) is Tensor else self._empty if grad is None else local(grad) for grad in grads
        ]

    def optimizer_state(self) -> list[Tensor]:
        tensors: list[Tensor] = []
        for _, state in self._state.optimizer_state():
            for value in state.values() if isinstance(state, dict) else [state]:
                if type(value) is Tensor:  # nearly all are
                    tensors.append(value)
                else:
                    tensors += map(local, [value] if isinstance(value, Tensor) else floats(value))
        return tensors

    def buffers(self, category: str) -> dict[str, Tensor]:
        """`buffers` are those that the step began with, `touched buffers` what its passes made of them."""
        if not self.has_passes:
            found = self._state.buffers.live() if category == "buffers" else {}
        elif category == "buffers":
            found = {name: saved.value for name, saved in self._state.buffers.saved.items()}
        else:
            found = self._state.buffers.live()
        return {
            name: self._without_mask(name, local(b)) for name, b in found.items() if b.is_floating_point()
        }

    def _without_mask(self, name: str, buffer: Tensor) -> Tensor:
        return torch.where(buffer.isnan().any(), math.nan, 0.0) if self._is_mask(name, buffer) else buffer

    def _is_mask(self, name: str, tensor: Tensor) -> bool:
        if (name, tensor.shape) not in self.masks:
            self.masks[name, tensor.shape] = is_mask(tensor)
        return self.masks[name, tensor.shape]

    def settings(self) -> list[tuple[str, str, Any]]:
        return [
            (f"optimizer.param_groups.{index}", key, value)
            for optimizer in self._state.optimizers
            for index, group in enumerate(optimizer.param_groups)
            for key, values in group.items()
            for value in (values if isinstance(values, tuple) else (values,))
            if isinstance(value, float | Tensor)
            # Another optimizer's setting may be infinite by design, as a limit that is turned off is.
            and (key in HYPERPARAMETERS or (isinstance(value, float) and math.isnan(value)))
        ]

    def inspect(self, category: str, limit: float | Mapping[str, float]) -> list[Suspect]:
        """The second look, after a failure: which tensors reach `limit`. All ranks call this together."""
        found = []
        for name, part, tensor in self._named(category):
            bound = limit.get(name, math.inf) if isinstance(limit, Mapping) else limit
            mine = local(tensor).detach()
            if norms([mine], mine.device).item() < bound:
                continue
            value = peak(mine)
            bad = out_of_range(mine.to_dense(), abs(value) / 1e3 if math.isfinite(value) else math.inf)
            rows = [row + shards.offset(tensor)[0] for row in indices_along(bad, 0)] if mine.ndim else []
            found.append(Suspect(name, part, value, rows, [shards.rank()]))
        merged: dict[tuple[str, str | None], Suspect] = {}
        for suspect in (suspect for each in shards.gather(found) for suspect in each):
            first = merged.setdefault((suspect.name, suspect.part), suspect)
            first.ranks, first.rows = (
                sorted({*first.ranks, *suspect.ranks}),
                sorted({*first.rows, *suspect.rows}),
            )
        return list(merged.values())

    def _named(self, category: str) -> list[tuple[str, str | None, Tensor]]:
        if category == "weights":
            masks = {
                name: self._without_mask(name, local(self.parameters[name]))
                for name in self._frozen[1].values()
            }
            return [
                (n, None, masks.get(n, p)) for n, p in self.parameters.items() if not nn.parameter.is_lazy(p)
            ]
        if category == "gradients":
            optimized = self._state.optimized
            return [
                (n, None, p.grad)
                for n, p in self.parameters.items()
                if p.grad is not None and id(p) in optimized
            ]
        if category == "optimizer":
            return [
                (self._state.names.get(id(parameter), "optimizer"), str(key), tensor)
                for parameter, state in self._state.optimizer_state()
                for key, value in (state if isinstance(state, dict) else {_label(parameter): state}).items()
                for tensor in floats(value)
            ]
        if category == "settings":
            return [(name, key, torch.as_tensor(v, dtype=torch.float64)) for name, key, v in self.settings()]
        return [(name, None, buffer) for name, buffer in self.buffers(category).items()]


def _label(key: Any) -> str:
    return "state" if isinstance(key, Tensor) else str(key)


def is_mask(buffer: Tensor) -> bool:
    """Whether it holds a stand-in for infinity, as an attention mask or a running minimum does."""
    if not floats(buffer) or is_opaque(buffer):
        return False
    value = peak(buffer)
    return abs(value) >= 1e9
