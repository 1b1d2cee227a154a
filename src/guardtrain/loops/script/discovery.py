"""Finds what a script trains with some optimizers: their wrappers, and the models that hold their weights.

Nothing points from a weight to its module, or from an optimizer to its wrapper. So this goes through the garbage
collector's list of objects, which takes a tenth of a second, and asks nothing of the script.
"""

import gc
import traceback
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from torch import nn

from guardtrain.compat.stacks import stacks_of
from guardtrain.core.optimizers import held_by, identity
from guardtrain.loops.script.follower import levels
from guardtrain.numerics.blocks import Models, unwrapped

_ONLY_FORWARD = ("accelerate.", "lightning.", "pytorch_lightning.", "lightning_fabric.", "torchtitan.")
"""Their optimizers only hand a call on to torch's, or drop it during accumulation."""


class Found(NamedTuple):
    models: list[nn.Module]
    """Each inside its wrappers."""
    optimizers: list[Any]
    """The outermost."""

    def identities(self) -> list[int]:
        return [*map(id, self.models), *map(identity, self.optimizers)]


def real_optimizers(optimizers: Sequence[Any]) -> list[Any]:
    """These and all inside them, but for a framework's stand-ins."""
    found = {identity(each): each for optimizer in optimizers for each in levels(optimizer)}
    return [
        each
        for each in found.values()
        if not any(
            kind.__module__.startswith(_ONLY_FORWARD) and "step" in vars(kind) for kind in type(each).__mro__
        )
    ]


def weights_of(optimizer: Any) -> list[int]:
    return list(map(id, held_by(levels(optimizer))))


def search(optimizers: Sequence[Any], known: nn.Module | None, called: nn.Module | None) -> Found:
    """`known` is a model that the user has named, and `called` the module that the script has called last."""
    objects = gc.get_objects()
    if optimizers and id(optimizers[0]) not in map(id, objects):  # the script has called `gc.freeze`
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    kinds = set(map(type, objects))
    module_kinds = {kind for kind in kinds if nn.Module in type.mro(kind)} - {Models}
    optimizer_kinds = {kind for kind in kinds - module_kinds if _defines(kind, "step", "zero_grad")}
    outermost = _outermost_optimizers(
        real_optimizers(optimizers), [o for o in objects if type(o) in optimizer_kinds]
    )
    if known is not None:
        return Found([called if called is not None and unwrapped(called) is known else known], outermost)
    modules = [o for o in objects if type(o) in module_kinds and _is_complete(o)]
    return Found(_models(outermost, modules, called), outermost)


def _models(optimizers: list[Any], modules: list[nn.Module], called: nn.Module | None) -> list[nn.Module]:
    """The fewest outermost modules that hold the trained weights, in the optimizers' order, which all ranks share."""
    stacks = stacks_of(optimizers)
    places = {key: place for place, key in enumerate(chain.from_iterable(map(weights_of, optimizers)))}

    def trained_in(module: nn.Module) -> set[int]:
        return {id(w) for w in module.parameters() if id(w) in places or any(s.trains(w) for s in stacks)}

    # Of two modules with the same weights, the one that is called is the model. The other may hold its average.
    inner = {id(child) for module in modules for child in module.children()}
    roots = [*([] if called is None else [called]), *(m for m in modules if id(m) not in inner)]
    models, covered = [], set[int]()
    for root, weights in sorted(((m, trained_in(m)) for m in roots), key=lambda pair: -len(pair[1])):
        if not weights <= covered:
            models.append(root)
            covered |= weights
    if not models and called is not None and any(w.requires_grad for w in called.parameters()):
        return [called]  # its optimizer holds master copies
    return sorted(models, key=lambda model: min(places.get(key, 0) for key in trained_in(model)))


def _defines(kind: type, *names: str) -> bool:
    """Without `hasattr`, which may run a lazy class's code."""
    return all(any(name in vars(base) for base in type.mro(kind)) for name in names)


def _is_complete(module: nn.Module) -> bool:
    return {"training", "_modules"} <= vars(module).keys()


def _outermost_optimizers(wanted: list[Any], candidates: list[Any]) -> list[Any]:
    keys = set(map(identity, wanted))
    wrappers = [
        each
        for each in candidates
        if _is_optimizer(each)
        and identity(each) not in keys
        and not keys.isdisjoint(map(identity, levels(each)))
    ]
    everything = real_optimizers([*wanted, *wrappers])
    held = {identity(inner) for each in everything for inner in _parts(each)}
    return [each for each in everything if identity(each) not in held]


def _is_optimizer(candidate: Any) -> bool:
    try:
        return bool(vars(candidate)) and isinstance(candidate.param_groups, list) and bool(levels(candidate))
    except Exception:  # half made, or something else with a `step`
        return False


def _parts(optimizer: Any) -> list[Any]:
    return [*levels(optimizer)[1:], *vars(optimizer).get("chained_optimizers", ())]


def as_one(models: Sequence[nn.Module]) -> tuple[nn.Module, nn.Module]:
    """The model whose names the events use, and that inside its wrappers. Several go by the script's own names."""
    if len(models) == 1:
        return unwrapped(models[0]), models[0]
    names = {
        id(unwrapped(value)): name
        for frame, _ in traceback.walk_stack(None)
        if not frame.f_globals.get("__name__", "").startswith(("guardtrain.", "torch."))
        for name, value in frame.f_locals.items()
        if issubclass(type(value), nn.Module) and _is_complete(value) and name.isidentifier()
    }
    plain, wrapped = Models(), Models()
    for index, model in enumerate(models):
        name = names.get(id(unwrapped(model)), type(unwrapped(model)).__name__)
        if hasattr(plain, name):
            name += f"_{index}"
        plain.add_module(name, unwrapped(model))
        wrapped.add_module(name, model)
    return plain, wrapped
