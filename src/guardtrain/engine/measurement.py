"""The one look at a step that all guards share: one collective, one read by the host."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from guardtrain.compat import pytorch
from guardtrain.engine.optimizers import HYPERPARAMETERS
from guardtrain.engine.state import TrainingState
from guardtrain.numerics import shards
from guardtrain.numerics.norms import floats, indices_along, norms, out_of_range, peak
from guardtrain.numerics.shards import local

CATEGORIES = ("weights", "optimizer", "buffers", "settings", "loss", "touched buffers", "gradients")


@dataclass
class Suspect:
    name: str
    part: str | None
    """Which of a parameter's optimizer states, or which hyperparameter."""
    value: float
    rows: list[int]
    ranks: list[int]


@dataclass(frozen=True)
class Measurement:
    """A step before its update. Every rank holds the same numbers."""

    step: int
    loss: float | None
    """The mean over micro-batches and ranks. None when only the state is measured, as before a save."""
    grad_norm: float
    """Before clipping, and without a GradScaler's scale."""
    grad_norms: Mapping[str, float]
    """By parameter name, as is `weight_norms`."""
    weight_norms: Mapping[str, float]
    signals: Mapping[str, float]
    by_rank: Mapping[str, Sequence[float]] = field(repr=False)
    """For each category of tensor, its norm on each rank."""
    scaler_overflowed: bool = False
    """Whether a GradScaler is only finding its scale, and will leave out this update on all ranks."""

    def ranks_beyond(self, category: str, limit: float) -> list[int]:
        return [rank for rank, size in enumerate(self.by_rank[category]) if not abs(size) < limit]


class Meter:
    def __init__(self, state: TrainingState) -> None:
        self._state, self.device, self.buffers = state, state.device, state.buffers
        self.masks: dict[tuple[str, torch.Size], bool] = {}
        """Whether a buffer or frozen weight held infinities when first seen, which makes them part of its design."""
        self._empty = torch.zeros(0, device=self.device)
        self._has_passes = False
        self._layout: object = None
        self._frozen: tuple[object, dict[int, str]] = None, {}
        """The frozen weights that are masks, by their place in a list of parameters."""
        self._shares: tuple[object, np.ndarray] = None, np.zeros(0)

    @property
    def parameters(self) -> Mapping[str, Tensor]:
        return self._state.model.parameters

    def measure(
        self,
        step: int,
        losses: Sequence[Tensor] | None = None,
        grad_scale: Tensor | None = None,
        signals: Mapping[str, Tensor | float] | None = None,
    ) -> Measurement:
        """Without `losses`, measure only the state. All ranks call this together."""
        self._has_passes, signals = losses is not None, signals or {}
        count, world = len(self.parameters), shards.world_size()
        groups = {
            "weights": self._weights(),
            "gradients": self._gradients(),
            "optimizer": self._optimizer_state(),
        }
        groups |= {
            category: list(self._buffers(category).values()) for category in ("buffers", "touched buffers")
        }
        sizes = norms([tensor for group in groups.values() for tensor in group], self.device)
        if grad_scale is not None:
            sizes[count : 2 * count] /= grad_scale
        scalars = [*(losses or ()), self._settings_size(), *signals.values()]
        mine = torch.cat([sizes.square_(), torch.stack([self._scalar(value) for value in scalars])])

        # Sums only: gloo's MAX can drop a NaN. Each rank adds into a row of its own, by category.
        lengths = {name: len(group) for name, group in groups.items()} | {
            "loss": len(losses or ()),
            "settings": 1,
        }
        slots = self._slots(tuple(lengths.items()), len(signals))
        end = 2 * count + world * len(CATEGORIES)
        packed = mine.new_zeros(end + len(signals)).index_add_(0, slots, mine)
        packed[: 2 * count] = mine[: 2 * count]
        if world > 1:
            dist.all_reduce(packed)
        values = np.array(packed.tolist())

        squares = values[: 2 * count].reshape(2, count) * self._share_of_each_rank()
        weight_norms, grad_norms = (
            dict(zip(self.parameters, row, strict=True)) for row in np.sqrt(squares).tolist()
        )
        by_rank = dict(zip(CATEGORIES, values[2 * count : end].reshape(world, -1).T.tolist(), strict=True))
        by_rank |= {category: [math.sqrt(total) for total in by_rank[category]] for category in groups}
        by_rank["loss"] = [total / max(len(losses or ()), 1) for total in by_rank["loss"]]
        return Measurement(
            step=step,
            loss=sum(by_rank["loss"]) / world if losses else None,
            grad_norm=math.sqrt(squares[1].sum()),
            grad_norms=grad_norms,
            weight_norms=weight_norms,
            signals=dict(zip(signals, (values[end:] / world).tolist(), strict=True)),
            by_rank=by_rank,
        )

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

    def _share_of_each_rank(self) -> np.ndarray:
        """Each rank adds its squares, so a part that several ranks hold would count several times."""
        if self._shares[0] is not self.parameters:
            counts = np.array([shards.shard_count(p) for p in self.parameters.values()])
            self._shares = self.parameters, counts / shards.world_size()
        return self._shares[1]

    def _slots(self, lengths: tuple[tuple[str, int], ...], signals: int) -> Tensor:
        """Where each of this rank's numbers is added. It is rebuilt only when their layout changes."""
        if self._layout != (lengths, signals):
            first, width = 2 * len(self.parameters), len(CATEGORIES)
            row = first + shards.rank() * width
            slots = [row + CATEGORIES.index(category) for category, length in lengths for _ in range(length)]
            slots += [first + shards.world_size() * width + index for index in range(signals)]
            self._layout, self._slot_indices = (lengths, signals), torch.tensor(slots, device=self.device)
        return self._slot_indices

    def _scalar(self, value: Tensor | float) -> Tensor:
        if isinstance(value, Tensor):
            return local(value).detach().reshape(()).to(self.device, torch.float32)
        return torch.full((), value, device=self.device)  # unlike torch.tensor, this does not wait for a GPU

    def _weights(self) -> list[Tensor]:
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

    def _gradients(self) -> list[Tensor]:
        optimized = self._state.optimized if self._has_passes else ()
        grads = (p.grad if id(p) in optimized else None for p in self.parameters.values())
        return [
            grad if type(grad) is Tensor else self._empty if grad is None else local(grad) for grad in grads
        ]

    def _optimizer_state(self) -> list[Tensor]:
        """With scalars, such as step counts, stacked: they would double the number of calls."""
        tensors: list[Tensor] = []
        scalars: list[Tensor] = []
        for _, state in self._state.optimizer_state():
            for value in state.values() if isinstance(state, dict) else [state]:
                if type(value) is Tensor:  # nearly all are
                    (tensors if value.ndim else scalars).append(value)
                else:
                    tensors += map(local, [value] if isinstance(value, Tensor) else floats(value))
        kinds = pytorch.indices_by_kind(scalars) if scalars else []
        return tensors + [torch.stack([scalars[index] for index in kind]) for kind in kinds]

    def _buffers(self, category: str) -> dict[str, Tensor]:
        """`buffers` are those that the step began with, `touched buffers` what its passes made of them."""
        if not self._has_passes:
            found = self.buffers.live() if category == "buffers" else {}
        elif category == "buffers":
            found = {name: saved.value for name, saved in self.buffers.saved.items()}
        else:
            found = self.buffers.live()
        return {
            name: self._without_mask(name, local(b)) for name, b in found.items() if b.is_floating_point()
        }

    def _without_mask(self, name: str, buffer: Tensor) -> Tensor:
        return torch.where(buffer.isnan().any(), math.nan, 0.0) if self._is_mask(name, buffer) else buffer

    def _is_mask(self, name: str, tensor: Tensor) -> bool:
        if (name, tensor.shape) not in self.masks:
            self.masks[name, tensor.shape] = is_mask(tensor)
        return self.masks[name, tensor.shape]

    def _settings(self) -> list[tuple[str, str, Any]]:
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

    def _settings_size(self) -> Tensor | float:
        values = [value for _, _, value in self._settings()]
        size = sum(abs(value) for value in values if isinstance(value, float))
        size = math.inf if size > torch.finfo().max else size
        return sum((self._scalar(v.abs().sum()) for v in values if isinstance(v, Tensor)), size)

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
            return [(name, key, torch.as_tensor(v, dtype=torch.float64)) for name, key, v in self._settings()]
        return [(name, None, buffer) for name, buffer in self._buffers(category).items()]


def _label(key: Any) -> str:
    return "state" if isinstance(key, Tensor) else str(key)


def is_mask(buffer: Tensor) -> bool:
    """Whether it holds a stand-in for infinity, as an attention mask or a running minimum does."""
    if buffer.is_meta or not floats(buffer):
        return False
    value = peak(buffer)
    return abs(value) >= 1e9
