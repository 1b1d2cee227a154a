"""The list of everything that a step changes: weights, optimizer state and buffers.

Runs grow new layers, unfreeze old ones and replace their optimizer. So the list is compared with the live
objects at every step, and made again when they differ.
"""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter, eq, is_
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from guardtrain.compat import pytorch
from guardtrain.engine.loop import Loop
from guardtrain.engine.optimizers import MovingNumbers, Place, extras, own_states, own_tensors, with_inner
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import find_blocks, hookable, is_compiled, plain_name
from guardtrain.numerics.buffers import Buffers
from guardtrain.numerics.norms import all_sound, floats, is_opaque


@dataclass(frozen=True)
class Model:
    """The model, as guards see it."""

    module: nn.Module
    outermost: nn.Module
    """`module` inside its wrappers, such as DDP and `torch.compile`."""
    parameters: Mapping[str, Tensor]
    """By name, with any that only an optimizer holds, and without frozen ones that cannot be read."""
    blocks: Mapping[str, nn.Module]

    def hookable(self) -> set[nn.Module]:
        return hookable(self.outermost)

    def is_compiled(self) -> bool:
        return is_compiled(self.outermost)


def _is_state(weight: Tensor) -> bool:
    """A frozen weight that cannot be read, such as the 4-bit base of QLoRA, is neither checked nor copied."""
    return weight.requires_grad or not is_opaque(weight)


class TrainingState:
    def __init__(self, loop: Loop) -> None:
        self._loop, self.device = loop, loop.device
        self.buffers = Buffers(loop.model)
        self.generation = 0
        """Rises when a weight or an optimizer is added, replaced or resized, which older snapshots lack."""
        self.moving_numbers = MovingNumbers()
        self._scratch: dict[tuple[int, Place], bool] = {}
        self._identity: object = None
        self._trained: Container[int] = ()
        shards.reshard(loop.model)
        self._make_list()

    def follow_changes(self) -> bool:
        """Bring the list up to date, and say whether it had changed."""
        if self._is_up_to_date():
            return False
        shards.reshard(self._loop.model)  # weights that FSDP has gathered stand in the place of the shards
        if self._is_up_to_date():
            return False
        self._make_list()
        return True

    def has_new_optimized_weights(self) -> bool:
        """A much cheaper test than `follow_changes`, for what a forward pass may have added."""
        return sum(len(group["params"]) for group in self.groups()) != self._optimized_count

    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def optimizer_state(self) -> Iterator[tuple[Any, Any]]:
        """Pairs of a key, which is usually a weight, and what the optimizers keep for it."""
        for state in own_states(self.all_optimizers).values():
            yield from state.items()
        yield from self.optimizer_extras()

    def optimizer_extras(self) -> list[tuple[str, list[Tensor]]]:
        """The tensors that optimizers keep outside their `state`. Call it in every step, so that none is met late."""
        found = []
        for optimizer in self.all_optimizers:
            for place, value in extras(optimizer).items():
                # A lone scalar may be infinite by design, as the best loss so far is.
                tensors = [tensor for tensor in floats(own_tensors(value, self.names)) if tensor.ndim]
                if tensors and not self._is_scratch(optimizer, place, tensors):
                    found.append((place[1], tensors))
        return found

    def _is_scratch(self, optimizer: Optimizer, place: Place, tensors: list[Tensor]) -> bool:
        """A tensor that holds bad values when it is first seen is taken for scratch space, and is never checked."""
        if (id(optimizer), place) not in self._scratch:
            self._scratch[id(optimizer), place] = not all_sound(list(map(shards.local, tensors)))
        return self._scratch[id(optimizer), place]

    def _live_parts(self) -> list[Any]:
        optimizers = self._loop.optimizers()
        trained = (group["params"] for optimizer in optimizers for group in optimizer.param_groups)
        return [*chain.from_iterable(self._members), *optimizers, *chain.from_iterable(trained)]

    def _is_up_to_date(self) -> bool:
        """It runs in every step, on perhaps thousands of weights, so it has no loop in Python."""
        parts, weights = self._live_parts(), self.model.parameters.values()
        return (
            len(parts) == len(self._parts)
            and all(map(is_, parts, self._parts))
            and all(map(eq, map(Tensor.size, weights), self._sizes))
            and all(map(is_, map(attrgetter("dtype"), weights), self._dtypes))
        )

    def _make_list(self) -> None:
        self.model: Model
        module, self.optimizers = self._loop.model, list(self._loop.optimizers())
        self.all_optimizers: list[Optimizer] = with_inner(self.optimizers)
        self.moving_numbers.follow(self.all_optimizers)
        self._modules = list(module.modules())
        self._members = [
            own(m).values() for m in self._modules for own in (pytorch.own_children, pytorch.own_parameters)
        ]
        parameters: dict[str, Tensor] = {
            plain_name(name): p for name, p in module.named_parameters() if _is_state(p)
        }
        held = (p for o in self.all_optimizers for group in o.param_groups for p in group["params"])
        trained = {id(p): p for p in held if _is_state(p)}
        if self._identity and shards.world_size() > 1:
            parameters = self._common_to_all_ranks(parameters, trained)
        self.names = {id(parameter): name for name, parameter in parameters.items()}
        self.optimized = set(trained)
        """The ids of the weights whose gradients count. Nothing clears the others', and they change nothing."""
        if self.optimized.isdisjoint(self.names):  # it trains master copies, from the model's gradients
            self.optimized |= self.names.keys()
        for parameter in [p for key, p in trained.items() if key not in self.names]:
            name = self.names[id(parameter)] = f"optimizer.params.{len(parameters)}"
            parameters[name] = parameter
        self._optimized_count = sum(len(group["params"]) for group in self.groups())
        self.model = Model(module, self._loop.outermost, parameters, find_blocks(module))
        self.buffers.find_in(module)
        self._parts = self._live_parts()
        self._sizes = [weight.size() for weight in parameters.values()]
        self._dtypes = [weight.dtype for weight in parameters.values()]
        counted = parameters.values() if shards.world_size() == 1 else trained.values()
        identity = [(id(p), p.size(), p.dtype) for p in counted], list(map(id, self.all_optimizers))
        self.generation += identity != self._identity
        self._identity = identity
        self._trained = trained

    def _common_to_all_ranks(self, live: dict[str, Tensor], trained: Container[int]) -> dict[str, Tensor]:
        """The ranks must measure one list, and one of them alone may gain or lose a frozen model, as for samples."""
        kept = {
            name: live.get(name, old)
            for name, old in self.model.parameters.items()
            if name in live or id(old) not in self._trained
        }
        return kept | {name: weight for name, weight in live.items() if id(weight) in trained}
