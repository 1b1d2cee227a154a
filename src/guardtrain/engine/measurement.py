"""The one look at a step that all guards share: one collective, and one read by the host.

It takes the norm of every weight, gradient and buffer. The optimizer's state is often as large as all of those, and
can do no harm before it has moved a weight. So most healthy steps leave it out, and `Engine._look` says which.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from guardtrain.engine.inventory import Inventory
from guardtrain.engine.state import TrainingState
from guardtrain.numerics import shards
from guardtrain.numerics.norms import Sweep

CATEGORIES = ("weights", "optimizer", "buffers", "settings", "loss", "touched buffers", "gradients")
"""In the order in which damage spreads. A step begins with `buffers`, and its passes leave `touched buffers`."""
_LAYOUTS = 16
_LARGEST = torch.finfo(torch.float32).max
_Scalars = dict[str, list[Tensor | float]]


@dataclass(frozen=True)
class Measurement:
    """A step before its update, as a `Detector` gets it. It holds plain numbers, the same on every rank."""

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
    """For each of `CATEGORIES`, its norm on each rank. A detector of your own always gets them all."""
    scaler_overflowed: bool = False
    """Whether a GradScaler is only finding its scale, and will leave out this update on all ranks."""

    def ranks_beyond(self, category: str, limit: float) -> list[int]:
        """The ranks on which the norm of `category` is NaN, or at least `limit`."""
        return [rank for rank, size in enumerate(self.by_rank.get(category, ())) if not abs(size) < limit]


class _Numbers(NamedTuple):
    weight_norms: list[float]
    grad_norms: list[float]
    by_rank: dict[str, list[float]]
    """For the loss and the settings, sums. For the other categories, norms."""
    signals: list[float]


def _total(norms: list[float]) -> float:
    total = math.hypot(*norms)
    return total if total < math.inf else sum(norms)  # to `hypot`, an infinity outweighs a NaN


class Meter:
    def __init__(self, state: TrainingState) -> None:
        self.inventory, self._device = Inventory(state), state.device
        self._sweeps = {category: Sweep(state.device) for category in CATEGORIES}
        self._slots_by_layout: dict[object, Tensor] = {}
        self._shares: tuple[object, np.ndarray] = None, np.zeros(0)

    def measure(
        self,
        step: int,
        losses: Sequence[Tensor] | None = None,
        grad_scale: Tensor | None = None,
        signals: Mapping[str, Tensor | float] | None = None,
        with_optimizer: bool = True,
    ) -> Measurement:
        """Without `losses`, measure only the state. All ranks call this together."""
        inventory, signals = self.inventory, signals or {}
        inventory.has_passes, names = losses is not None, inventory.parameters
        tensors = {"weights": inventory.weights(), "gradients": inventory.gradients()}
        for category in ("buffers", "touched buffers"):
            tensors[category] = list(inventory.buffers(category).values())
        if with_optimizer:
            tensors["optimizer"] = inventory.optimizer_state()
        norms = {category: self._sweeps[category].norms(each) for category, each in tensors.items() if each}
        if grad_scale is not None:
            norms["gradients"] /= grad_scale
        lengths = {category: len(each) for category, each in tensors.items()}
        scalars: _Scalars = {
            "loss": [*(losses or ())],
            "settings": self._sizes_of_settings(),
            "signals": [*signals.values()],
        }

        read = self._read_alone if shards.world_size() == 1 else self._read_with_other_ranks
        numbers = read([*norms.values()], lengths, scalars)
        by_rank = numbers.by_rank
        by_rank["loss"] = [total / max(len(losses or ()), 1) for total in by_rank["loss"]]
        return Measurement(
            step=step,
            loss=sum(by_rank["loss"]) / len(by_rank["loss"]) if losses else None,
            grad_norm=_total(numbers.grad_norms),
            grad_norms=dict(zip(names, numbers.grad_norms, strict=True)),
            weight_norms=dict(zip(names, numbers.weight_norms, strict=True)),
            signals=dict(zip(signals, numbers.signals, strict=True)),
            by_rank=by_rank,
        )

    def _read_alone(self, norms: list[Tensor], lengths: dict[str, int], scalars: _Scalars) -> _Numbers:
        """With no other rank, the sums are quicker on the host, and Python's numbers need not visit the device."""
        on_device = [self._scalar(value) for value in chain(*scalars.values()) if isinstance(value, Tensor)]
        values = iter(torch.cat([*norms, *on_device]).tolist())
        sizes = {category: [*islice(values, length)] for category, length in lengths.items()}
        loss, settings, signals = (
            [next(values) if isinstance(value, Tensor) else float(value) for value in each]
            for each in scalars.values()
        )
        by_rank = {category: [_total(each)] for category, each in sizes.items()}
        by_rank |= {"loss": [sum(loss)], "settings": [sum(settings)]}
        return _Numbers(sizes["weights"], sizes["gradients"], by_rank, signals)

    def _read_with_other_ranks(
        self, norms: list[Tensor], lengths: dict[str, int], scalars: _Scalars
    ) -> _Numbers:
        """One sum over the ranks of: each weight's square, each gradient's, a row for each rank, and the signals.

        A rank adds its totals by category into its own row. A maximum would be simpler, but gloo's can drop a NaN.
        """
        world, start = shards.world_size(), 2 * lengths["weights"]
        end = start + world * len(CATEGORIES)
        counts = lengths | {name: len(each) for name, each in scalars.items()}
        mine = torch.cat([*(each.square_() for each in norms), *map(self._scalar, chain(*scalars.values()))])
        mine = mine.double()  # sums of fp32 numbers are then exact, in whatever order the ranks are added
        packed = mine.new_zeros(end + counts["signals"]).index_add_(0, self._slots(counts, start, end), mine)
        packed[:start] = mine[:start]
        dist.all_reduce(packed)
        values = np.array(packed.tolist())

        weights, gradients = np.sqrt(values[:start].reshape(2, -1) * self._share_of_each_rank()).tolist()
        rows = dict(zip(CATEGORIES, values[start:end].reshape(world, -1).T.tolist(), strict=True))
        by_rank = {category: [*map(math.sqrt, rows[category])] for category in lengths}
        by_rank |= {"loss": rows["loss"], "settings": rows["settings"]}
        return _Numbers(weights, gradients, by_rank, (values[end:] / world).tolist())

    def _share_of_each_rank(self) -> np.ndarray:
        """Each rank adds its squares, so a part that several ranks hold would count several times."""
        parameters = self.inventory.parameters
        if self._shares[0] is not parameters:
            counts = np.array([shards.shard_count(p) for p in parameters.values()])
            self._shares = parameters, counts / shards.world_size()
        return self._shares[1]

    def _slots(self, counts: dict[str, int], start: int, end: int) -> Tensor:
        """Where each of this rank's numbers is added. It is cached for each layout, since those differ by step."""
        known, layout = self._slots_by_layout, tuple(counts.items())
        if layout not in known:
            row = start + shards.rank() * len(CATEGORIES)
            slots = [
                row + CATEGORIES.index(name) for name, n in layout if name != "signals" for _ in range(n)
            ]
            if len(known) >= _LAYOUTS:
                known.clear()
            known[layout] = torch.tensor([*slots, *range(end, end + counts["signals"])], device=self._device)
        return known[layout]

    def _scalar(self, value: Tensor | float) -> Tensor:
        if isinstance(value, Tensor):
            return shards.local(value).detach().reshape(1).to(self._device, torch.float32)
        return torch.full(
            (1,), value, device=self._device
        )  # unlike torch.tensor, this does not wait for a GPU

    def _sizes_of_settings(self) -> list[Tensor | float]:
        values = [value for _, _, value in self.inventory.settings()]
        size = sum(abs(value) for value in values if isinstance(value, float))
        return [
            math.inf if size > _LARGEST else size,
            *(v.abs().sum() for v in values if isinstance(v, Tensor)),
        ]
