"""What a pass takes for constant: each value that meets a tensor with a gradient, and has none itself.

Such a value may depend on the weights, as a detached target or a router's choice does. The gradient is then the
derivative of a function in which it is held still. So finite differences replay it from an earlier pass.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from guardtrain.auditing.changes import Pass
from guardtrain.compat import calls, pytorch
from guardtrain.numerics.norms import floats, is_dense

_ROUNDINGS = {"round", "floor", "ceil", "trunc", "argmin", "bernoulli"}
_WITHOUT_ESTIMATORS: dict[Any, dict[str, bool]] = {
    F.gumbel_softmax: {"hard": False},
    F.embedding: {"scale_grad_by_freq": False},
}
"""Options with which a function of torch's own gives another gradient than the derivative."""
_IN_PLACE = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


class OtherPath(Exception):
    """The pass has made other calls than the one that it replays."""


@dataclass
class Call:
    function: str
    owner: str | None
    constants: list[Any]
    is_scalar: bool
    crossings: int
    """How many came before it."""


@dataclass
class Record:
    calls: list[Call] = field(default_factory=list)
    estimators: dict[str | None, set[str]] = field(default_factory=dict)
    """By module, the custom Functions whose backward cannot be meant as a derivative."""


def recording(
    run: Pass, estimators: Collection[str] = (), replays: bool = False, keeps_checkpoints: bool = False
) -> None:
    """Leaves a `Record` in the trace's extras. `replays` takes the constants of the last pass that did not replay."""
    record = run.trace.extras["constants"] = Record()
    if not replays:
        run.memory["constants"] = record
    mode = _Constants(run, record, run.memory["constants"] if replays else None, estimators)
    run.around_forward.append(mode)
    if not keeps_checkpoints:
        run.scope.enter_context(calls.around_functions(mode.apply))


class _Constants(TorchFunctionMode):
    def __init__(
        self, run: Pass, record: Record, earlier: Record | None, estimators: Collection[str]
    ) -> None:
        super().__init__()
        self._run, self._record, self._estimators = run, record, estimators
        self._earlier = iter(earlier.calls) if earlier else None
        self._inside: list[tuple[str, set[int]]] = []
        """The calls that the present custom Function has made, each with the tensors that it got."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not pytorch.is_in_custom_function():
            args, kwargs = self._meet(name, args, kwargs | _WITHOUT_ESTIMATORS.get(func, {}))
            return args[0] if "fake_quant" in name else func(*args, **kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) or name != "__get__":  # to ask for a shape is not to read
            self._inside.append((name.rstrip("_"), set(map(id, floats((args, kwargs))))))
        return result

    def _meet(self, name: str, args: Any, kwargs: Any) -> Any:
        leaves = pytorch.tree_leaves((args, kwargs))
        variables = [x for x in leaves if isinstance(x, Tensor) and x.requires_grad]
        constants = [x for x in leaves if _is_constant(x)]
        if not (variables and constants and torch.is_grad_enabled()) or name == "__set__":
            return args, kwargs
        if self._earlier is None:
            kept = [x.clone() if isinstance(x, Tensor) else x for x in constants]
            is_scalar = all(x.numel() == 1 for x in leaves if isinstance(x, Tensor))
            self._record.calls.append(
                Call(name, self._run.tracer.owner, kept, is_scalar, len(self._run.trace.crossings))
            )
            return args, kwargs
        call = next(self._earlier, None)
        if call is None or (call.function, *map(_shape, call.constants)) != (name, *map(_shape, constants)):
            raise OtherPath
        old = {id(new): old for new, old in zip(constants, call.constants, strict=True)}
        is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        if is_in_place and args and id(args[0]) in old:
            args[0].copy_(old.pop(id(args[0])))
        return pytorch.tree_map_only((Tensor, float), lambda x: old.get(id(x), x), (args, kwargs))

    def apply(self, original: Callable[..., Any], kind: type, /, *args: Any, **kwargs: Any) -> Any:
        if kind is CheckpointFunction:  # its first pass has no graph, and so would show no constants
            return checkpoint(args[0], *args[2:], use_reentrant=False, preserve_rng_state=args[1])
        if kind.__module__.startswith("torch.") or pytorch.is_in_custom_function():
            return original(*args, **kwargs)
        name, self._inside = f"{kind.__module__}.{kind.__qualname__}", []
        with pytorch.without_function_modes():
            inputs = [x for x in floats(args) if x.requires_grad]
            if name not in self._estimators:
                args, kwargs = self._meet(name, args, kwargs)
        result = original(*args, **kwargs)
        with pytorch.without_function_modes():
            outputs = floats(result)
            if not (inputs and outputs):
                return result
            same = [
                next((x for x in inputs if x.shape == y.shape and torch.equal(x, y)), None) for y in outputs
            ]
            if name in self._estimators:
                true = {id(y): y.detach() if x is None else x for x, y in zip(same, outputs, strict=True)}
                return pytorch.tree_map_only(Tensor, lambda y: true.get(id(y), y), result)
            read = set().union(*(tensors for _, tensors in self._inside))
            is_all_seen = not any("empty" in function for function, _ in self._inside) and bool(read)
            if (
                same[0] is not None
                or torch.equal(outputs[0], outputs[0].round())
                or any(function in _ROUNDINGS for function, _ in self._inside)
                or (is_all_seen and any(id(x) not in read for x in inputs))
            ):
                self._record.estimators.setdefault(self._run.tracer.owner, set()).add(name)
        return result


def _is_constant(value: Any) -> bool:
    """Frozen weights are left out, since they never move and are large."""
    if type(value) is not Tensor:
        return isinstance(value, float)
    return not value.requires_grad and is_dense(value) and not isinstance(pytorch.base(value), nn.Parameter)


def _shape(value: Any) -> object:
    return getattr(value, "shape", None)
