"""Follows bad values through every operation of a pass, back to the one that made them.

Each bad tensor is tagged with an origin: the operation that first made bad values from sound inputs. An
operation with bad inputs hands their origin on. Only an origin that reaches the loss or a gradient is
reported, so masks and clamped infinities are never blamed.

Kernels from outside torch, such as Transformer Engine's, bypass the dispatcher, where we watch. Their
work shows as a bad tensor with no origin. So tensors are also checked wherever they enter or leave a
scope, which is a module's forward or a node of the backward graph. The unseen kernels of a scope count
as one operation, whose inputs are all that the scope has met so far.
"""

import bisect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef

from guardtrain.compat import pytorch
from guardtrain.compat.pytorch import TorchDispatchMode, tree_leaves
from guardtrain.core.loop import Pass
from guardtrain.core.origin import Origin
from guardtrain.numerics.blocks import Hook, plain_name
from guardtrain.numerics.norms import ABSURD, floats, is_readable, out_of_range, peak
from guardtrain.numerics.shards import local
from guardtrain.shield import Shield

_PLUMBING = (
    "torch.",
    *(f"guardtrain.{name}" for name in ("compat", "diagnosis", "numerics", "shield", "te_reference")),
)
"""The modules that stand between a line of the user's and the operations that it causes."""
_CALLERS = ("lightning.", "guardtrain.core", "guardtrain.loops", "guardtrain.guards", "guardtrain.remedies")
"""The modules that call the user's code. An operation of theirs has no line worth naming."""
_UNWRITTEN = ("empty", "new_empty", "resize")
_WORK = "Following an operation"
_UNSEEN = "a kernel outside torch"


_SOUND, _HUGE, _MINUS_INFINITY, _INFINITY, _NAN = range(5)
"""How bad a value is. Minus infinity ranks below infinity, because it is usually a mask."""


def _severity(value: float) -> int:
    if abs(value) < ABSURD:
        return _SOUND
    return _NAN if math.isnan(value) else {math.inf: _INFINITY, -math.inf: _MINUS_INFINITY}.get(value, _HUGE)


class _Taint(NamedTuple):
    """A bad value, and where it came from."""

    value: float = 0.0
    origin: Origin | None = None

    @property
    def severity(self) -> int:
        return _severity(self.value)


def _worst(*taints: _Taint) -> _Taint:
    return max(taints, key=lambda taint: taint.severity, default=_Taint())


@dataclass
class _Scope:
    name: str | None = None
    module: nn.Module | None = None
    node: Any = None
    met: _Taint = field(default_factory=_Taint)
    """The worst that an unseen kernel here may have read."""


def _plain(tree: Any) -> list[Tensor]:
    return [tensor for tensor in floats(tree) if is_readable(tensor)]


def _inputs(operation: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Without those that are only written to, or that only lend their shape. They may hold anything."""
    skips_first = operation in ("copy_", "_foreach_copy_", "fill_") or operation.endswith("_like")
    return _plain((args[skips_first:], [value for key, value in kwargs.items() if key != "out"]))


def _key(tensor: Tensor) -> StorageWeakRef:
    """Unlike an address, this is never reused for a tensor that is allocated out of our sight."""
    return StorageWeakRef(tensor.untyped_storage())


def _calling_line() -> str | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = f"{frame.f_globals.get('__name__')}."
        if module.startswith(_CALLERS):
            return None
        if not module.startswith(_PLUMBING):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return None


class Tracer(TorchDispatchMode):
    """All of its own work is behind the shield, so a pass that it cannot follow still runs to its end."""

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module, shield: Shield) -> None:
        super().__init__()
        self._model, self._shield = model, shield
        self._shielded = partial(shield.wrap, _WORK)
        self._origins: dict[StorageWeakRef, Origin] = {}
        self._constants: set[StorageWeakRef] = set()
        """What was there before the pass, such as a mask. The operation that uses it is the first to blame."""
        self._stack: list[_Scope] = []
        self._outermost = _Scope()
        self._node_scopes: dict[Node, _Scope] = {}
        self._hooks = ExitStack()
        self._weight_names: dict[int, str] = {}
        self._nodes: list[tuple[int, str | None, str | None]] = []  # autograd's number, module, line
        self._outside_modules: list[Origin] = []
        self._batch_shape: tuple[int, ...] = ()
        self._micro_batch = -1
        self._is_following = True
        self._in_result: Origin | None = None
        self._in_gradient: Origin | None = None

    @property
    def origin(self) -> Origin | None:
        return self._in_result or self._in_gradient

    def following(self, current: Pass) -> AbstractContextManager[None]:
        """For `Passes.rerun`."""
        current.after_forward.append(self.end)
        return self.tracing(current.batch)

    @contextmanager
    def tracing(self, batch: Any) -> Iterator[None]:
        """Surrounds one micro-batch."""
        self._shielded(self._begin)(batch)
        with self._hooks as hooks:
            hooks.callback(self._node_scopes.clear)
            for name, module in list(self._model.named_modules())[1:]:
                if not isinstance(module, torch.jit.ScriptModule):
                    enter = Hook(self._shielded(partial(self._enter, plain_name(name))))
                    hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    leave = Hook(self._shielded(self._leave))
                    hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            # A device runs backward on a thread of its own, and autograd numbers its nodes per thread.
            one_thread = torch.autograd.set_multithreading_enabled(False)
            with one_thread, torch.compiler.set_stance("force_eager"), self:
                yield

    def _begin(self, batch: Any) -> None:
        self._micro_batch, self._is_following = self._micro_batch + 1, True
        self._outside_modules.clear()
        self._outermost = _Scope()
        tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]
        self._batch_shape = tuple(tensors[0].shape) if tensors else ()
        for tensor in _plain(tensors):
            if _severity(value := peak(tensor)):
                origin = self._origins[_key(tensor)] = Origin("data", None, value, self._micro_batch)
                self._locate(origin, tensor)
                self._meet(_Taint(value, origin), self._outermost)

    def end(self, results: Any, is_whole: bool = True) -> None:
        """Give the loss, or whatever else the forward pass was for. Of one that raised, give its bad tensors."""
        with self._shield(_WORK):
            self._note_node()
            self._watch_nodes(results)
            taint = self._check([local(t) for t in floats(results)], self._outermost)
            for origin in self._outside_modules:
                origin.phase = "loss"
            self._in_result = (
                self._in_result or taint.origin or (None if is_whole else self._outermost.met.origin)
            )
        self._is_following = is_whole  # the backward pass of a stand-in loss says nothing

    # The edges of scopes

    def _scope(self) -> _Scope:
        node = pytorch.running_node()
        if self._stack:  # forward, or its recomputation inside backward
            return self._stack[-1]
        if node is None or torch.is_grad_enabled():
            return self._outermost
        return self._node_scopes.get(node) or _Scope(node=node)

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._note_node()
        scope, outer = _Scope(name, module), self._scope()
        self._constants.update(map(_key, _plain([*module.buffers(False), *module.parameters(False)])))
        for position, tensor in enumerate(_plain((args, kwargs))):
            if not (tensor.requires_grad or (outer.met.severity and position == 0)):
                self._constants.add(_key(tensor))
            self._meet(self._check(tensor, outer), scope, may_be_mask=position > 0)
        self._stack.append(scope)
        for leaf, weight in module.named_parameters(name, recurse=False):
            self._weight_names[id(weight)] = leaf
            self._outside_modules.clear()  # more of the model follows, so they were not the loss

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if not self._stack or self._stack[-1].module is not module:  # an earlier pre-hook has raised
            return
        self._note_node()
        self._watch_nodes(output)
        scope = self._stack.pop()
        for tensor in _plain(output):
            taint = self._check(tensor, scope)
            self._meet(taint, self._scope(), may_be_mask=False)
            if taint.origin and not taint.origin.samples:
                self._locate(taint.origin, tensor)

    def _watch_nodes(self, results: Any) -> None:
        """Make a scope of each new node in the graph behind `results`."""
        nodes: list[Any] = [tensor.grad_fn for tensor in floats(results)]
        while nodes:
            node = nodes.pop()
            if node is not None and node not in self._node_scopes:
                scope = self._node_scopes[node] = _Scope(node=node)
                self._hooks.enter_context(
                    node.register_prehook(self._shielded(partial(self._enter_node, scope)))
                )
                self._hooks.enter_context(
                    node.register_hook(self._shielded(partial(self._leave_node, scope)))
                )
                nodes += [child for child, _ in node.next_functions]

    def _enter_node(self, scope: _Scope, incoming: Any) -> None:
        scope.met = self._check(incoming, scope)

    def _leave_node(self, scope: _Scope, outgoing: Any, incoming: Any) -> None:
        self._check(outgoing, scope)

    def _meet(self, taint: _Taint, scope: _Scope, may_be_mask: bool = True) -> None:
        if not (may_be_mask and taint.value < 0):
            scope.met = _worst(scope.met, taint)

    def _check(self, tree: Any, scope: _Scope) -> _Taint:
        """The worst in `tree`. What is bad and has no origin yet is the work of `scope`'s unseen kernels."""
        taints = []
        with pytorch.without_dispatch_modes():
            for tensor in _plain(tree):
                is_new = self._is_unexplained(tensor)
                if (is_new or _key(tensor) in self._origins) and _severity(value := peak(tensor)):
                    if is_new:
                        self._blame(tensor, value, _UNSEEN, scope.met, scope)
                    taints.append(_Taint(value, self._origins[_key(tensor)]))
        return _worst(*taints)

    def _is_unexplained(self, tensor: Tensor) -> bool:
        return _key(tensor) not in self._origins and _key(tensor) not in self._constants

    # Operations

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # and we see the operations on the local shards
        blame = self._shielded(self._read_inputs)(func, args, kwargs) if self._is_following else None
        result = func(*args, **kwargs)
        if blame:
            self._shielded(blame)(result)
        return result

    def _read_inputs(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[Any], None] | None:
        """Read them before an operation in place changes them. Returns what to do with its result."""
        if "c10d" in func.namespace or func.namespace == "profiler":
            return None
        scope = self._scope()
        if scope.node is None:
            self._note_node()
        # A higher-order operator, such as `cond` or `flex_attention`, counts as one operation.
        name = getattr(func, "overloadpacket", func).__name__
        inputs = _inputs(name, args, kwargs)
        read = _worst(*(_Taint(peak(t), self._origins[_key(t)]) for t in inputs if _key(t) in self._origins))
        if hasattr(scope.node, "variable") and read.severity:
            self._in_gradient = self._in_gradient or read.origin
        if getattr(func, "is_view", False):
            return None
        unexplained = _worst(*(_Taint(peak(t)) for t in inputs if self._is_unexplained(t)))
        return partial(self._read_result, name, read, unexplained, scope)

    def _read_result(self, name: str, read: _Taint, unexplained: _Taint, scope: _Scope, result: Any) -> None:
        for tensor in _plain(result):
            value = 0.0 if name.startswith(_UNWRITTEN) else peak(tensor)
            if not _severity(value):
                if tensor.nbytes == tensor.untyped_storage().nbytes():
                    self._origins.pop(_key(tensor), None)
            elif unexplained.severity > read.severity:  # from an unseen kernel, or unwritten memory
                self._blame(tensor, value, f"an input of {name}", scope.met, scope)
            else:
                is_attention = "softmax" in name or "attention" in name
                fully_masked = is_attention and math.isnan(value) and read.severity < _INFINITY
                self._blame(tensor, value, name, _Taint() if fully_masked else read, scope)

    def _blame(self, tensor: Tensor, value: float, operation: str, read: _Taint, scope: _Scope) -> None:
        """Give a bad result the origin of the worst that its operation read, or else a new one."""
        origin = read.origin if read.severity else None
        if origin and scope.node is not None and origin.phase != "backward" and read.severity < _NAN:
            origin = None  # the forward pass absorbed that value, so the fault is this operation's
        origin = self._origins[_key(tensor)] = origin or self._born(operation, value, tensor, scope)
        self._meet(_Taint(value, origin), scope)

    def _note_node(self) -> None:
        """Remember which module and line made the newest autograd node, for blame in backward."""
        number = pytorch.next_node_number() - 1
        if not self._nodes or self._nodes[-1][0] < number:
            self._nodes.append((number, self._stack[-1].name if self._stack else None, _calling_line()))

    def _born(self, operation: str, value: float, tensor: Tensor, scope: _Scope) -> Origin:
        node = scope.node
        if node is None:
            is_loss = "loss" in operation or isinstance(scope.module, pytorch.Loss)
            phase = "loss" if is_loss else "forward"
            origin = Origin(phase, scope.name, value, self._micro_batch, operation, _calling_line())
            if scope.module is None:
                self._outside_modules.append(origin)
            self._locate(origin, tensor)
            return origin
        if hasattr(node, "variable"):
            where, source = self._weight_names.get(id(node.variable)), None
        else:
            index = bisect.bisect_left(self._nodes, pytorch.node_number(node), key=lambda entry: entry[0])
            _, where, source = self._nodes[min(index, len(self._nodes) - 1)]
        return Origin("backward", where, value, self._micro_batch, node.name(), source)

    def _locate(self, origin: Origin, tensor: Tensor) -> None:
        if tensor.ndim and self._batch_shape[:1] == tensor.shape[:1]:
            bad = out_of_range(tensor)
            origin.locate(bad.any(2) if bad.ndim == 3 else bad.reshape(len(bad), -1).any(1))
