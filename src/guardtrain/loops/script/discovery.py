"""Finds what a script trains with some optimizers: their wrappers, and the models that hold their weights.

Nothing points from a weight to its module, or from an optimizer to its wrapper. So this goes through the garbage
collector's list of objects, which takes a tenth of a second, and asks nothing of the script.
"""

import gc
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from guardtrain.compat.stacks import stack_of
from guardtrain.core.optimizers import identity
from guardtrain.loops.script.follower import levels
from guardtrain.numerics.blocks import unwrapped

_ONLY_FORWARD = ("accelerate.", "lightning.", "pytorch_lightning.", "lightning_fabric.", "torchtitan.")
"""Their optimizers only hand a call on to torch's, or drop it during accumulation."""


class Found(NamedTuple):
    models: list[nn.Module]
    """Each inside its wrappers."""
    optimizers: list[Any]
    """The outermost."""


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


def weights_of(optimizer: Any) -> set[int]:
    return {
        id(weight) for each in levels(optimizer) for group in each.param_groups for weight in group["params"]
    }


def search(optimizers: Sequence[Any], known: nn.Module | None, called: nn.Module | None) -> Found:
    """`known` is a model that the user has named, and `called` the module that the script has called last."""
    objects = gc.get_objects()
    kinds = set(map(type, objects))
    module_kinds = {kind for kind in kinds if nn.Module in type.mro(kind)}
    optimizer_kinds = {kind for kind in kinds - module_kinds if _defines(kind, "step", "zero_grad")}
    outermost = _outermost_optimizers(
        real_optimizers(optimizers), [o for o in objects if type(o) in optimizer_kinds]
    )

    stacks, held = list(filter(None, map(stack_of, outermost))), set().union(*map(weights_of, outermost))

    def trained_in(module: nn.Module) -> set[int]:
        return {
            id(w) for w in module.parameters() if id(w) in held or any(stack.trains(w) for stack in stacks)
        }

    modules = [o for o in objects if type(o) in module_kinds and _is_complete(o)]
    if known is not None:
        wrappers = [
            each for each in (called, *modules) if each is not None and unwrapped(each) is unwrapped(known)
        ]
        return Found([max([*wrappers[:1] * (wrappers[:1] == [called]), known], key=_depth)], outermost)

    # Of two modules with the same weights, the one that is called is the model. The other may hold its average.
    inner = {id(child) for module in modules for child in module.children()}
    roots = [*([called] if called is not None else []), *(m for m in modules if id(m) not in inner)]
    models, covered = [], set[int]()
    for root, weights in sorted(((m, trained_in(m)) for m in roots), key=lambda pair: -len(pair[1])):
        if not weights <= covered:
            models.append(root)
            covered |= weights
    if not models and called is not None and any(w.requires_grad for w in called.parameters()):
        models = [called]  # its optimizer holds master copies
    order = {
        id(w): n
        for n, w in enumerate(
            w for o in outermost for each in levels(o) for g in each.param_groups for w in g["params"]
        )
    }
    return Found(
        sorted(models, key=lambda m: min(order.get(key, 0) for key in trained_in(m) or [0])), outermost
    )


def _defines(kind: type, *names: str) -> bool:
    """Without `hasattr`, which may run a lazy class's code."""
    return all(any(name in vars(base) for base in type.mro(kind)) for name in names)


def _is_complete(module: nn.Module) -> bool:
    return {"training", "_modules"} <= vars(module).keys()


def _depth(module: nn.Module) -> int:
    return sum(1 for _ in module.modules())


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
    """The model whose names the events use, and that inside its wrappers. Several go by the names of their classes."""
    if len(models) == 1:
        return unwrapped(models[0]), models[0]
    plain, wrapped = nn.Module(), nn.Module()
    for index, model in enumerate(models):
        name = type(unwrapped(model)).__name__
        name += f"_{index}" * hasattr(plain, name)
        plain.add_module(name, unwrapped(model))
        wrapped.add_module(name, model)
    return plain, wrapped
