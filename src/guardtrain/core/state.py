"""The one description of state: each tensor that a step reads or changes, with its name and its role.

Runs grow new layers, unfreeze old ones and replace their optimizer. So each rank compares its list with the live
objects at every step. Ranks may hold different weights, and tell each other of theirs whenever a list changes.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter, eq, is_
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from guardtrain.compat import pytorch
from guardtrain.core.loop import Loop
from guardtrain.core.optimizers import HYPERPARAMETERS, MovingNumbers, own_states, with_inner
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import find_blocks, hookable, is_compiled, plain_name
from guardtrain.numerics.buffers import Buffers
from guardtrain.numerics.norms import floats, is_opaque

Role = Literal["weights", "frozen", "gradients", "optimizer", "statistics", "earlier statistics"]
"""`weights` are those that an optimizer trains, and `statistics` the buffers that torch's norm layers and TE keep
for themselves, with `earlier statistics` as they were when the step began. The guards answer for all of those.

`frozen` weights and all other buffers are the user's, who may keep masks, sentinels or NaN in them. They are saved
and restored with the rest, and blamed only for a step that fails."""


class Part(NamedTuple):
    name: str
    tensor: Tensor
    """If it is sharded, `shards.local` gives this rank's elements."""
    entry: str | None = None
    """For an optimizer's state, its key, such as `exp_avg`."""


class Weight(NamedTuple):
    """A weight as all ranks know it, whether they hold it or not."""

    shape: tuple[int, ...]
    copies: float
    """How many ranks hold each of its elements."""
    is_trained: bool


@dataclass(frozen=True)
class Model:
    """This rank's model, as guards see it. A new one is made whenever the model changes."""

    module: nn.Module
    outermost: nn.Module
    """`module` inside its wrappers, such as DDP and `torch.compile`."""
    parameters: Mapping[str, Tensor]
    """By name, with any that only an optimizer holds, and without those that cannot be read."""
    blocks: Mapping[str, nn.Module]

    def hookable(self) -> set[nn.Module]:
        return hookable(self.outermost)

    def is_compiled(self) -> bool:
        return is_compiled(self.outermost)


class State:
    model: Model

    def __init__(self, loop: Loop) -> None:
        """All ranks call this together."""
        self._loop, self.device = loop, loop.device
        self.buffers = Buffers(loop.model)
        self.moving_numbers = MovingNumbers()
        self.weights: dict[str, Weight] = {}
        """Those of all ranks, as of the last `share`."""
        self.generation = 0
        """Rises when a trained weight or an optimizer is added, replaced or resized, which older snapshots lack."""
        self._trained: list[Part] = []
        self._known: set[object] = set()
        self._has_grown = False
        shards.reshard(loop.model)
        self._make_list()
        self.share()

    def parts(self, role: Role) -> list[Part]:
        """This rank's tensors in a role."""
        match role:
            case "weights":
                return self._trained
            case "frozen":
                return self._frozen
            case "gradients":
                return [Part(name, w.grad) for name, w, _ in self._trained if w.grad is not None]
            case "optimizer":
                return list(self._optimizer_parts())
            case "statistics":
                return [Part(*pair) for pair in self.buffers.statistics().items()]
            case "earlier statistics":
                saved = self.buffers.saved
                return [Part(name, saved[name].value) for name in self.buffers.statistics() if name in saved]

    def _optimizer_parts(self) -> Iterator[Part]:
        for state in own_states(self.all_optimizers).values():
            for key, entries in state.items():
                name = self.names.get(id(key), "optimizer")
                if not isinstance(entries, dict):
                    entries = {"state" if isinstance(key, Tensor) else key: entries}
                for entry, value in entries.items():
                    for tensor in (value,) if isinstance(value, Tensor) else floats(value):
                        yield Part(name, tensor, str(entry))

    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def settings(self) -> dict[str, list[float | Tensor]]:
        """The hyperparameters. One that we do not know may be infinite by design, as a limit that is turned off is."""
        found: dict[str, list[float | Tensor]] = {}
        for optimizer in self.optimizers:
            for index, group in enumerate(optimizer.param_groups):
                for key, values in group.items():
                    for value in values if isinstance(values, tuple) else (values,):
                        is_nan = isinstance(value, float) and math.isnan(value)
                        if is_nan or (key in HYPERPARAMETERS and isinstance(value, float | Tensor)):
                            found.setdefault(f"optimizer.param_groups.{index}.{key}", []).append(value)
        return found

    def follow(self) -> None:
        """Bring this rank's list up to date. It does not talk to other ranks."""
        if not self._is_up_to_date():
            # Weights that FSDP has gathered stand in the place of the shards.
            shards.reshard(self._loop.model)
            if not self._is_up_to_date():
                self._make_list()

    def share(self) -> None:
        """Learn what the other ranks hold. All call this together, once any of them is not `is_shared`."""
        trained = {part.name for part in self._trained}
        mine = {
            name: (tuple(weight.shape), shards.shard_count(weight), name in trained)
            for name, weight in self.model.parameters.items()
        }
        lists, have_grown = zip(*shards.gather((mine, self._has_grown)), strict=True)
        holders = Counter(name for each in lists for name in each)
        self.weights = {
            name: Weight(shape, holders[name] / shard_count, is_trained)
            for each in lists
            for name, (shape, shard_count, is_trained) in each.items()
        }
        self.places = {name: index for index, name in enumerate(self.weights)}
        self.copies = np.array([weight.copies for weight in self.weights.values()])
        self.generation += any(have_grown)
        self.is_shared, self._has_grown = True, False

    def _live_objects(self) -> list[Any]:
        optimizers = self._loop.optimizers()
        held = (group["params"] for optimizer in optimizers for group in optimizer.param_groups)
        return [*chain.from_iterable(self._members), *optimizers, *chain.from_iterable(held)]

    def _is_up_to_date(self) -> bool:
        """It runs in every step, on perhaps thousands of weights, so it has no loop in Python."""
        objects = self._live_objects()
        return (
            len(objects) == len(self._objects)
            and all(map(is_, objects, self._objects))
            and all(map(eq, map(Tensor.size, self._every_weight), self._sizes))
            and all(map(is_, map(attrgetter("dtype"), self._every_weight), self._dtypes))
            and not any(map(attrgetter("requires_grad"), self._may_thaw))
        )

    def _make_list(self) -> None:
        module, self.optimizers = self._loop.model, list(self._loop.optimizers())
        self.all_optimizers: list[Optimizer] = with_inner(self.optimizers)
        self.moving_numbers.follow(self.all_optimizers)
        self.buffers.find_in(module)

        named: dict[str, Tensor] = {plain_name(name): weight for name, weight in module.named_parameters()}
        held = {
            id(w): w for each in self.all_optimizers for group in each.param_groups for w in group["params"]
        }
        in_model = {id(weight): weight for weight in named.values()}
        for key, weight in held.items():
            if key not in in_model:
                named[f"optimizer.params.{len(named)}"] = weight
        # A weight stays trained while it is frozen for a moment, as each half of a GAN is in turn.
        trained = {id(part.tensor) for part in self._trained} & held.keys()
        if held.keys().isdisjoint(in_model):  # it trains master copies, from the model's gradients
            trained = set(held)
            held |= in_model
        trained |= {key for key, weight in held.items() if weight.requires_grad}

        parameters = {name: weight for name, weight in named.items() if _can_read(weight)}
        self.model = Model(module, self._loop.outermost, parameters, find_blocks(module))
        self.names = {id(weight): name for name, weight in parameters.items()}
        self._trained = [Part(name, w) for name, w in parameters.items() if id(w) in trained]
        self._frozen = [Part(name, w) for name, w in parameters.items() if id(w) not in trained]

        identity = {id(w): (id(w), w.size(), w.dtype) for w in parameters.values()}
        needed = {*(identity[id(part.tensor)] for part in self._trained), *self.all_optimizers}
        self._has_grown |= not needed <= self._known
        self._known, self.is_shared = {*identity.values(), *self.all_optimizers}, False

        # What `_is_up_to_date` compares with
        self._members = [
            own(m).values()
            for m in module.modules()
            for own in (pytorch.own_children, pytorch.own_parameters)
        ]
        self._objects, self._every_weight = self._live_objects(), list(named.values())
        self._sizes = [weight.size() for weight in self._every_weight]
        self._dtypes = [weight.dtype for weight in self._every_weight]
        self._may_thaw = [weight for key, weight in held.items() if key not in trained]


def _can_read(weight: Tensor) -> bool:
    """A lazy weight has no values yet. The frozen 4-bit base of QLoRA has none that torch can read."""
    return not nn.parameter.is_lazy(weight) and (weight.requires_grad or not is_opaque(weight))
