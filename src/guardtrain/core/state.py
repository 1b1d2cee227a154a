"""The one description of state: each tensor that a step reads or changes, with its name and its role.

Runs grow new layers, unfreeze old ones and replace their optimizer. So each rank compares its list with the live
objects at every step. Ranks may hold different weights, and tell each other of theirs whenever a list changes.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from operator import attrgetter, eq, is_
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from guardtrain.compat import pytorch
from guardtrain.compat.stacks import Stack, expert_of, stack_of
from guardtrain.core.layout import Held, Weight, checksums, lay_out
from guardtrain.core.loop import Loop
from guardtrain.core.optimizers import HYPERPARAMETERS, MovingNumbers, held_by, own_states, with_inner
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import find_blocks, hookable, is_compiled, weights_of
from guardtrain.numerics.buffers import Buffers
from guardtrain.numerics.norms import floats, is_opaque

Role = Literal["weights", "frozen", "gradients", "optimizer", "statistics", "earlier statistics"]
"""`weights` are those that an optimizer trains, and `statistics` the buffers that torch's norm layers and TE keep
for themselves, with `earlier statistics` as they were when the step began. The guards answer for all of those.

`frozen` weights and all other buffers are the user's, who may keep masks, sentinels or NaN in them. They are saved
and restored with the rest, and blamed only for a step that fails."""

MASTER, OUTSIDE = "optimizer.masters.", "optimizer.params."


class Part(NamedTuple):
    name: str
    tensor: Tensor
    """If it is sharded, `shards.local` gives this rank's elements."""
    entry: str | None = None
    """For an optimizer's state, its key, such as `exp_avg`."""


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
        """It does not talk to other ranks. They all call `share` before the first look."""
        self._loop, self.device = loop, loop.device
        self.buffers, self.callbacks = Buffers(loop.model), loop.callbacks
        self.moving_numbers = MovingNumbers()
        self.weights: dict[str, Weight] = {}
        """Those of all ranks, as of the last `share`."""
        self.generation = 0
        """Rises when a trained weight or an optimizer is added, replaced or resized, which older snapshots lack."""
        self.gradient_norms: list[Part] | None = None
        """If the gradients have been clipped before the look, the loop leaves their earlier norms here."""
        self._trained: list[Part] = []
        self._known: set[object] = set()
        self._has_grown = False
        shards.reshard(loop.model)
        self._make_list()
        self._take_in([self._describe()])

    def parts(self, role: Role) -> list[Part]:
        """This rank's tensors in a role."""
        match role:
            case "weights":
                return self._trained
            case "frozen":
                return self._frozen
            case "gradients":
                return self.gradients(self._trained) if self.gradient_norms is None else self.gradient_norms
            case "optimizer":
                return list(self._optimizer_parts())
            case "statistics":
                return [Part(*pair) for pair in self.buffers.statistics().items()]
            case "earlier statistics":
                saved = self.buffers.saved
                return [Part(name, saved[name].value) for name in self.buffers.statistics() if name in saved]

    def gradients(self, weights: Iterable[Part]) -> list[Part]:
        """This rank's gradients, wherever they are kept."""
        stacks = self._stack_of
        found = (
            Part(name, stacks[id(weight)].gradient(weight) if id(weight) in stacks else weight.grad)  # type: ignore[arg-type]
            for name, weight, _ in weights
            if name not in self.masters
        )
        return [part for part in found if part.tensor is not None]

    def local_gradients(self, gradients: Iterable[Part]) -> list[Tensor]:
        """The ranks that share a weight call this together."""
        weights = self.model.parameters
        return [shards.local_gradient(tensor, weights.get(name)) for name, tensor, _ in gradients]

    def zero_gradients(self, weights: list[Part]) -> None:
        """In place, and wherever they are kept."""
        for stack in self.stacks:
            stack.zero_gradients(w for _, w, _ in weights if self._stack_of.get(id(w)) is stack)
        for part in self.gradients(part for part in weights if id(part.tensor) not in self._stack_of):
            shards.local(part.tensor).detach().zero_()

    def drain_stacks(self) -> None:
        """Where their own `step` is left out. Only that resets what they have collected."""
        for stack in self.stacks:
            self.zero_gradients(self.trained_by(stack.optimizer))
            stack.step_idle()

    def trained_by(self, optimizer: Any) -> list[Part]:
        """The weights whose gradients one of the loop's optimizers applies."""
        if stack := next((each for each in self.stacks if each.optimizer is optimizer), None):
            return [part for part in self._trained if self._stack_of.get(id(part.tensor)) is stack]
        held = set(map(id, held_by(with_inner([optimizer]))))
        return [part for part in self._trained if id(part.tensor) in held or self.trains_copies]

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
        if not self.is_up_to_date():
            # Weights that FSDP has gathered stand in the place of the shards.
            shards.reshard(self._loop.model)
            if not self.is_up_to_date():
                self._make_list()

    def share(self) -> None:
        """Learn what the other ranks hold. All call this together, once any of them is not `is_shared`."""
        mine = self._describe()
        unmarked = [Part(name, w) for name, w in self.model.parameters.items() if self._mark(name, w) is None]
        values = checksums({name: weight for name, weight, _ in unmarked}, self.device)
        whole = [part for part in unmarked if mine[part.name].gradient_shares == 1]
        gradients = checksums({name: each for name, each, _ in self.gradients(whole)}, self.device)
        mine = {
            name: replace(held, values=values.get(name), gradient=gradients.get(name))
            for name, held in mine.items()
        }
        lists, have_grown = zip(*shards.gather((mine, self._has_grown)), strict=True)
        self._take_in(lists)
        self.generation += any(have_grown)
        self.is_shared, self._has_grown = True, False

    def _describe(self) -> dict[str, Held]:
        trained, stacks = {part.name for part in self._trained}, self._stack_of
        return {
            name: Held(
                tuple(getattr(weight, "ds_shape", weight.shape)),
                name in trained,
                self._mark(name, weight) or shards.place(weight),
                shards.shard_count(weight) > 1,
                stacks[id(weight)].gradient_shares(weight) if id(weight) in stacks else 1,
            )
            for name, weight in self.model.parameters.items()
        }

    def _mark(self, name: str, weight: Tensor) -> Hashable:
        """None unless a framework says all that there is to know about which part this is."""
        if name in self.masters:
            return "master", shards.rank()
        if id(weight) in self._stack_of and (part := self._stack_of[id(weight)].part(weight)) is not None:
            return "part", part
        if (expert := expert_of(weight)) is not None:
            return "expert", expert
        return "replica" if id(weight) in self._replicated else None

    def _take_in(self, lists: Any) -> None:
        self.weights = lay_out(lists)
        self.places = {name: index for index, name in enumerate(self.weights)}
        weights = self.weights.values()
        self.copies = np.array([[w.copies for w in weights], [w.copies / w.gradient_shares for w in weights]])
        self.is_whole = all(w.is_whole for name, w in self.weights.items() if not name.startswith(MASTER))
        """False if the ranks hold stages, experts or slices that only their framework can put together."""
        self.has_stages = any(
            len(w.parts) < len(lists) for n, w in self.weights.items() if not n.startswith(MASTER)
        )

    def _live_objects(self) -> list[Any]:
        optimizers = self._loop.optimizers()
        held = (group["params"] for optimizer in self.optimizers for group in optimizer.param_groups)
        return [*chain.from_iterable(self._members), *optimizers, *chain.from_iterable(held)]

    def is_up_to_date(self) -> bool:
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
        module, self.optimizers, self.stacks = self._loop.model, list[Optimizer](), list[Stack]()
        for optimizer in self._loop.optimizers():
            stack = stack_of(optimizer)
            self.optimizers += stack.inner if stack else [optimizer]
            self.stacks += [stack] if stack else []
        self.all_optimizers: list[Optimizer] = with_inner(self.optimizers)
        self.moving_numbers.follow(self.all_optimizers)
        self.buffers.find_in(module)

        named = weights_of(module)
        held = {id(weight): weight for weight in held_by(self.all_optimizers)}
        in_model = {id(weight): weight for weight in named.values()}
        self._stack_of = {
            key: stack for stack in self.stacks for key, w in in_model.items() if stack.trains(w)
        }
        masters = {id(w): w for stack in self.stacks for w in stack.held() if id(w) not in in_model}
        for key, weight in held.items():
            if key not in in_model and key not in masters:
                named[f"{OUTSIDE}{len(named)}"] = weight
        self.masters = {f"{MASTER}{index}": weight for index, weight in enumerate(masters.values())}
        """The fp32 weights of DeepSpeed or Megatron-Core, which the model's are copied from after each update."""
        named |= self.masters
        self._replicated = pytorch.replicated_by_ddp(self._loop.outermost)

        # A weight stays trained while it is frozen for a moment, as each half of a GAN is in turn.
        trained = {id(part.tensor) for part in self._trained} & held.keys()
        trained |= masters.keys() | self._stack_of.keys()
        self.trains_copies = not self.stacks and held.keys().isdisjoint(in_model)
        """Whether the optimizer holds master weights that the script itself keeps in step with the model's."""
        if self.trains_copies:
            trained = set(held)
            held |= in_model
        trained |= {key for key, weight in held.items() if weight.requires_grad}

        parameters = {name: weight for name, weight in named.items() if _can_read(weight)}
        self.model = Model(module, self._loop.outermost, parameters, find_blocks(module))
        self.names = {id(weight): name for name, weight in parameters.items()}
        self._trained = [Part(name, w) for name, w in parameters.items() if id(w) in trained]
        self._frozen = [Part(name, w) for name, w in parameters.items() if id(w) not in trained]

        identity = {id(w): (id(w), _steady(w).size(), w.dtype) for w in parameters.values()}
        needed = {*(identity[id(part.tensor)] for part in self._trained), *self.all_optimizers}
        self._has_grown |= not needed <= self._known
        self._known, self.is_shared = {*identity.values(), *self.all_optimizers}, False

        # What `is_up_to_date` compares with
        self._members = [
            own(m).values()
            for m in module.modules()
            for own in (pytorch.own_children, pytorch.own_parameters)
        ]
        self._objects, self._every_weight = self._live_objects(), list(map(_steady, named.values()))
        self._sizes = [weight.size() for weight in self._every_weight]
        self._dtypes = [weight.dtype for weight in self._every_weight]
        self._may_thaw = [weight for key, weight in held.items() if key not in trained]


def _steady(weight: Tensor) -> Tensor:
    """A weight of ZeRO 3 changes its size whenever it is gathered, and its shard does not."""
    return getattr(weight, "ds_tensor", weight)


def _can_read(weight: Tensor) -> bool:
    """A lazy weight has no values yet. The frozen 4-bit base of QLoRA has none that torch can read."""
    return not nn.parameter.is_lazy(weight) and (weight.requires_grad or not is_opaque(weight))
