"""A compiler with a bug."""

import math


def miscompiling(function, garbage=math.nan):
    """A backend for `torch.compile` that adds `garbage` to each result of `function`."""

    def wrong(*args, **kwargs):
        return function(*args, **kwargs) + garbage

    def backend(graph, inputs):
        for node in graph.graph.nodes:
            if node.target is function:
                node.target = wrong
        graph.recompile()
        return graph.forward

    return backend
