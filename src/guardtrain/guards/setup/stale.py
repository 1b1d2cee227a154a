"""A forward pass that uses a copy of the weights from an earlier step.

Gradients still flow through such a copy, so the run looks normal and only learns badly. But the copy keeps its
node in the autograd graph, and so a node that was marked in one step shows up again in the next.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from guardtrain.numerics.graphs import is_view, nodes_of
from guardtrain.records.mistake import Mistake, some

_MARK = "guardtrain_step"


def stale_weights(loss: Tensor, step: int, weights: Mapping[str, Tensor]) -> Mistake | None:
    """Call it in two steps in a row."""
    names, stale = {id(weight): name for name, weight in weights.items()}, []
    for node in nodes_of(loss):
        sources = [_name_of(source, names) for source, _ in node.next_functions if source is not None]
        if sources and all(sources) and not is_view(node) and _first_seen(node, step) < step:
            stale += sources
    if not stale:
        return None
    ordered = [name for name in weights if name in stale]
    message = (
        f"The forward pass uses stale copies of {some(ordered)}, made before the last update. Autocast keeps "
        "its cached copies until the outermost block ends, so put it around the forward pass alone. Anything "
        "else that is computed from weights must be computed again in each step."
    )
    return Mistake("stale weights", "forward", ordered[0], message)


def _first_seen(node: Any, step: int) -> int:
    return node.metadata.setdefault(_MARK, step)


def _name_of(node: Node, names: Mapping[int, str]) -> str | None:
    return names.get(id(getattr(node, "variable", None)))
