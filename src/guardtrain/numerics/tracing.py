"""Follows bad values through every operation of a pass, back to the one that made them.

Each bad tensor carries the origin of its badness. An operation with sound inputs starts a new origin,
and one with bad inputs hands theirs on. Only an origin that reaches the loss or a gradient is
reported, so masks and clamped infinities are never blamed.
"""

import bisect
import math
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from guardtrain.numerics.blocks import Hook, plain_name
from guardtrain.numerics.norms import ABSURD, floats, out_of_range, peak
from guardtrain.numerics.origin import Origin
from guardtrain.numerics.shards import local

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_PLUMBING = (
    os.path.dirname(torch.__file__) + os.sep,
    *(os.path.join(_PACKAGE, folder) for folder in ("numerics", "guards", "te_reference")),
)
_UNWRITTEN = ("empty", "new_empty", "resize")


def _severity(value: float) -> int:
    """0 is sound. Minus infinity ranks low because it is usually a mask."""
    if abs(value) < ABSURD:
        return 0
    return 4 if math.isnan(value) else 3 if value == math.inf else 2 if value == -math.inf else 1


def _plain(tree: Any) -> list[Tensor]:
    return [t for t in floats(tree) if type(t) in (Tensor, nn.Parameter) and not t.is_meta]


def _key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _calling_line() -> str | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        file = frame.f_code.co_filename
        if f"{os.sep}lightning{os.sep}" in file:
            return None
        if not file.startswith(_PLUMBING):
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return None


class Tracer(TorchDispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model
        self._origins: dict[int, Origin] = {}
        self._stack: list[tuple[str, nn.Module]] = []
        self._weight_names: dict[int, str] = {}
        self._nodes: list[tuple[int, str | None, str | None]] = []  # autograd's number, module, line
        self._outside_modules: list[Origin] = []
        self._batch_shape: tuple[int, ...] = ()
        self._micro_batch = -1
        self._in_result: Origin | None = None
        self._in_gradient: Origin | None = None

    @property
    def origin(self) -> Origin | None:
        return self._in_result or self._in_gradient

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in list(self._model.named_modules())[1:]:
                if not isinstance(module, torch.jit.ScriptModule):
                    enter = Hook(partial(self._enter, plain_name(name)))
                    hooks.enter_context(module.register_forward_pre_hook(enter))
                    hooks.enter_context(module.register_forward_hook(Hook(self._leave), always_call=True))
            with torch.compiler.set_stance("force_eager"), self:
                yield

    def begin(self, batch: Any) -> None:
        """Start a micro-batch."""
        self._micro_batch += 1
        self._outside_modules.clear()
        tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]
        self._batch_shape = tuple(tensors[0].shape) if tensors else ()
        for tensor in _plain(tensors):
            if _severity(value := peak(tensor)):
                origin = self._origins[_key(tensor)] = Origin("data", None, value, self._micro_batch)
                self._locate(origin, tensor)

    def end(self, results: Any) -> None:
        """Give the loss of the micro-batch, or whatever else the forward pass was for."""
        for origin in self._outside_modules:
            origin.phase = "loss"
        self._in_result = self._in_result or self._inherited([local(t) for t in floats(results)])[0]

    def _enter(self, name: str, module: nn.Module, args: Any) -> None:
        self._stack.append((name, module))
        for leaf, weight in module.named_parameters(name, recurse=False):
            self._weight_names[id(weight)] = leaf
            self._outside_modules.clear()  # more of the model follows, so they were not the loss

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._stack:
            self._stack.pop()
        for tensor in _plain(output):
            if (origin := self._origins.get(_key(tensor))) and not origin.samples:
                self._locate(origin, tensor)

    def _locate(self, origin: Origin, tensor: Tensor) -> None:
        if tensor.ndim and self._batch_shape[:1] == tensor.shape[:1]:
            bad = out_of_range(tensor)
            origin.locate(bad.any(2) if bad.ndim == 3 else bad.reshape(len(bad), -1).any(1))

    def _inherited(self, inputs: list[Tensor]) -> tuple[Origin | None, int]:
        """The origin of the worst input, and how bad that input is."""
        ranked = [
            (_severity(peak(t)), self._origins.get(_key(t))) for t in inputs if _key(t) in self._origins
        ]
        severity, origin = max(ranked, key=lambda pair: pair[0], default=(0, None))
        return origin if severity else None, severity

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # and we see the operations on the local shards
        if "c10d" in func.namespace or func.namespace == "profiler":
            return func(*args, **kwargs)
        node: Any = torch._C._current_autograd_node()
        if self._stack or torch.is_grad_enabled():
            node = None  # forward, or its recomputation inside backward
        if node is None:
            self._note_node()
        inherited, severity = self._inherited(_plain((args, kwargs)))  # before an in-place op changes them
        if hasattr(node, "variable"):
            self._in_gradient = self._in_gradient or inherited
        result = func(*args, **kwargs)
        if func.is_view:
            return result
        name = func.overloadpacket.__name__
        for tensor in _plain(result):
            value = 0.0 if name.startswith(_UNWRITTEN) else peak(tensor)
            if not _severity(value):
                if tensor.nbytes == tensor.untyped_storage().nbytes():
                    self._origins.pop(_key(tensor), None)
                continue
            fully_masked = math.isnan(value) and severity < 3 and ("softmax" in name or "attention" in name)
            absorbed_in_forward = (
                node is not None and severity < 4 and inherited and inherited.phase != "backward"
            )
            origin = None if fully_masked or absorbed_in_forward else inherited
            self._origins[_key(tensor)] = origin or self._born(name, value, tensor, node)
        return result

    def _note_node(self) -> None:
        """Remember which module and line made the newest autograd node, for blame in backward."""
        number = torch.autograd._get_sequence_nr() - 1
        if not self._nodes or self._nodes[-1][0] < number:
            self._nodes.append((number, self._stack[-1][0] if self._stack else None, _calling_line()))

    def _born(self, operation: str, value: float, tensor: Tensor, node: Any) -> Origin:
        if node is None:
            where, module = self._stack[-1] if self._stack else (None, None)
            is_loss = "loss" in operation or isinstance(module, nn.modules.loss._Loss)
            phase = "loss" if is_loss else "forward"
            origin = Origin(phase, where, value, self._micro_batch, operation, _calling_line())
            if module is None:
                self._outside_modules.append(origin)
            self._locate(origin, tensor)
            return origin
        if hasattr(node, "variable"):
            where, source = self._weight_names.get(id(node.variable)), None
        else:
            index = bisect.bisect_left(self._nodes, node._sequence_nr(), key=lambda entry: entry[0])
            _, where, source = self._nodes[min(index, len(self._nodes) - 1)]
        return Origin("backward", where, value, self._micro_batch, node.name(), source)
