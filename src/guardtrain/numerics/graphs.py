"""Walking the autograd graph behind a loss."""

import re
from collections.abc import Iterator

from torch import Tensor
from torch.autograd.graph import Node

_VIEWS = re.compile(
    r"(T|Transpose|Permute|View|Expand|Slice|Select|Squeeze|Unsqueeze|Alias|AsStrided|Split\w*|Unbind)B"
)


def is_view(node: Node) -> bool:
    """Whether its result shares memory with its input. Only the node's name tells."""
    return _VIEWS.match(node.name()) is not None


def nodes_of(loss: Tensor) -> Iterator[Node]:
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]
