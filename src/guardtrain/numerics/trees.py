"""Copies of batches, whatever containers they come in."""

import copy
from collections import UserDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

from lightning_utilities import apply_to_collection
from torch import Tensor


class _Matches(type):
    def __instancecheck__(cls, value: Any) -> bool:
        if (
            not hasattr(value, "__dict__")
            or callable(value)
            or is_dataclass(value)
            or isinstance(value, dict | list | tuple)
        ):
            return False
        return _is_data(value) or any(isinstance(each, Tensor) for each in vars(value).values())


class _Holder(metaclass=_Matches):
    """Stands for any other object with tensors in its attributes."""


def _is_data(value: Any) -> bool:
    return isinstance(value, UserDict | SimpleNamespace) or hasattr(type(value), "to")


def copy_tensors(tree: Any) -> Any:
    """A copy with tensors of its own. Unlike a deep copy, it does not copy the dataset behind a slice."""
    return convert_tensors(tree, lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad))


def convert_tensors(tree: Any, function: Callable[[Tensor], Tensor]) -> Any:
    with suppress(Exception):  # a container with a constructor of its own cannot be rebuilt
        return apply_to_collection(tree, (Tensor, _Holder), _map, function, allow_frozen=True)
    with suppress(Exception):
        return copy.deepcopy(tree, {id(tensor): function(tensor) for tensor in tensors_in(tree)})
    return tree


def _map(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    copied = copy.copy(value)
    if _is_data(value):  # any other object may be a whole dataset, so its tensors stay shared
        vars(copied).update(
            {
                n: convert_tensors(v, function)
                for n, v in vars(value).items()
                if type(v) in (Tensor, dict, list, tuple)
            }
        )
    return copied


def tensors_in(tree: Any, depth: int = 6) -> list[Tensor]:
    """All tensors, in a fixed order. That includes those in the attributes of objects that hold some."""
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    elif isinstance(tree, _Holder) or is_dataclass(tree):
        tree = list(getattr(tree, "__dict__", {}).values())
    if not depth or not isinstance(tree, list | tuple):
        return []
    return [tensor for member in tree for tensor in tensors_in(member, depth - 1)]
