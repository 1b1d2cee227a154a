"""Copies of batches, whatever containers they come in."""

import copy
from collections import UserDict
from contextlib import suppress
from typing import Any

from lightning_utilities import apply_to_collection
from torch import Tensor


def copy_tensors(tree: Any) -> Any:
    """A copy with tensors of its own. Unlike a deep copy, it does not copy the dataset behind a slice."""
    if isinstance(tree, UserDict):  # such as a tokenizer's output, which has attributes beside its items
        copied = copy.copy(tree)
        copied.data = copy_tensors(tree.data)
        return copied
    with suppress(Exception):  # a container with a constructor of its own cannot be rebuilt
        return apply_to_collection(tree, Tensor, _clone, allow_frozen=True)
    with suppress(Exception):
        return copy.deepcopy(tree)
    return tree


def _clone(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)
