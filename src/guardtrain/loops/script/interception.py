"""Stands in front of a module's call, backward, clipping, the GradScaler and an optimizer's step.

It changes classes and not the user's objects, so that nothing of ours is pickled, copied or scripted with a model.
Hooks would not do: an optimizer's cannot leave an update out, and a global one on modules gets compiled.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import wraps
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from guardtrain.compat import calls, pytorch
from guardtrain.compat.patching import replaced
from guardtrain.core.step import Engine
from guardtrain.loops.script.follower import Follower, levels
from guardtrain.loops.script.loop import ScriptLoop


class Listener(Protocol):
    def follower_of_pass(self, module: nn.Module | None) -> Follower | None:
        """A module is about to be called with gradients on, or with None, backward is about to run."""

    def follower_of_update(self, optimizer: Any, has_closure: bool) -> Follower | None:
        """None unless it guards this optimizer."""

    def made(self, optimizer: Optimizer) -> None: ...

    @property
    def follower(self) -> Follower | None: ...


_listeners: list[Listener] = []
_patches = ExitStack()
_patched: set[tuple[int, str]] = set()
os.register_at_fork(after_in_child=_listeners.clear)  # the records are the parent's


@dataclass
class _Now:
    """Not for each thread, because a device runs backward on a thread of its own."""

    called: Follower | None = None
    """The follower whose model is running its forward pass."""
    is_busy: bool = False
    """Whether backward, an update or the guards' own work is running. Calls from inside those are not the script's."""
    vetoes: bool = False
    """Whether an update that is left out is running all the same, for the bookkeeping around its optimizers."""
    has_hidden_pass: bool = False
    """Whether `torch.func` has made a call that no follower has been told of. It takes gradients with no backward."""
    thread: int = 0
    """The one that trains. Others may call modules too, as to prepare data."""


_now = _Now()


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _now.thread = threading.get_ident()
    _listeners.insert(0, listener)  # the newest is the most particular
    try:
        if not _patched:
            _patch_torch()
        yield
    finally:
        if listener in _listeners:
            _listeners.remove(listener)
        if not _listeners:
            _patches.close()
            _patched.clear()


@contextmanager
def following(engine: Engine, loop: ScriptLoop, faults: Sequence[Any] = ()) -> Iterator[None]:
    """For a trainer that has started the engine itself."""
    with listening(Follower(engine, loop, faults=faults)):
        intercept(each for optimizer in loop.optimizers() for each in levels(optimizer))
        yield


def _patch_torch() -> None:
    _patches.enter_context(calls.around_modules(_is_scripts_call, _call_module))
    _patch(torch.autograd, "backward", _backward)
    _patch(Optimizer, "__init__", _make_optimizer)
    for kind in (Optimizer, nn.Module):
        _notice(kind, "zero_grad", lambda follower, owner, *_: follower.gradients_cleared(owner))
    _notice(*calls.BEFORE_CLIPPING, _before_clipping)


def intercept(optimizers: Iterable[Any]) -> None:
    """Stand in front of these optimizers too, and of the libraries that the script has imported by now."""
    for optimizer in optimizers:
        _patch(type(optimizer), "step", _step)
        own = vars(optimizer).get("step")  # a scheduler's, which calls the method that the class had then
        if own and not hasattr(own, "_guardtrain"):
            optimizer.step = _in_front_of_own_step(weakref.ref(optimizer), own)
    for kind in (GradScaler, *GradScaler.__subclasses__()):
        _patch(kind, "step", _scaler_step)
        _notice(kind, "scale", lambda follower, scaler, *_: follower.scaled_by(scaler))
        _notice(kind, "unscale_", lambda follower, _, optimizer, *rest: follower.unscaled(optimizer))
    for place in calls.imported(calls.OTHER_BACKWARDS):
        _patch(*place, _backward)
    for place in calls.imported(calls.OTHER_CLIPPINGS):
        _notice(*place, _before_clipping)
    for place in calls.imported(calls.AVERAGINGS):
        _patch(*place, _average_micro_batches)
    for place in calls.imported(calls.SHAPE_PASSES):
        _patch(*place, _unwatched)


def _patch(
    owner: Any, name: str, wrapper: Callable[..., Any], how: Callable[..., Any] = calls.around
) -> None:
    """Once for each function. By default, `wrapper` gets the original, and then the arguments."""
    if (id(owner), name) not in _patched:
        _patched.add((id(owner), name))
        _patches.enter_context(how(owner, name, wrapper))


def _notice(owner: Any, name: str, tell: Callable[..., None]) -> None:
    """`tell` gets each follower, and then the arguments. A compiled graph goes by unseen, and unbroken."""

    def tell_all(*args: Any) -> None:
        _tell_of_hidden_pass()
        for follower in () if _now.is_busy else _followers():
            with follower.shield:
                tell(follower, *args)

    _patch(owner, name, tell_all, calls.before)


def _followers() -> list[Follower]:
    return [listener.follower for listener in _listeners if listener.follower]


def _followers_of_pass(module: nn.Module | None) -> list[Follower]:
    """Unlike `_followers`, this may start one."""
    return [follower for listener in list(_listeners) if (follower := listener.follower_of_pass(module))]


# The passes


def _is_scripts_call() -> bool:
    return (
        not (_now.called or _now.is_busy) and torch.is_grad_enabled() and _now.thread == threading.get_ident()
    )


def _call_module(original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    # Fabric's wrapper allows only its own backward. Inside it, its precision shows as an autocast.
    if calls.is_being_traced() or type(module).__name__ == "_FabricModule":
        _now.has_hidden_pass |= pytorch.is_transforming()
        return original(module, *args, **kwargs)
    with replaced(_now, "is_busy", True):
        followers = _followers_of_pass(module)
        follower = next((each for each in followers if each.begin_call(module, args, kwargs)), None)
    _now.called = follower
    try:
        return original(module, *args, **kwargs)
    finally:
        _end_call()


def _unwatched(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with replaced(_now, "is_busy", True):
        return original(*args, **kwargs)


def _tell_of_hidden_pass() -> None:
    if _now.has_hidden_pass and not (_now.is_busy or calls.is_being_traced()):
        _now.has_hidden_pass = False
        with replaced(_now, "is_busy", True):
            for follower in _followers_of_pass(None):
                follower.begin_step()


def _end_call() -> None:
    """Backward or an update also ends it, since some modules take a whole step in their forward."""
    follower, _now.called = _now.called, None
    if follower:
        follower.end_scope()


def _is_inner_call() -> bool:
    """Whether a backward pass or an update comes from inside other work, and so is not the script's own."""
    return _now.is_busy or calls.is_being_traced() or pytorch.is_in_backward()


def _backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if _is_inner_call():
        return original(*args, **kwargs)
    _end_call()
    _now.thread = threading.get_ident()
    with replaced(_now, "is_busy", True), ExitStack() as scopes:
        followers = _followers_of_pass(None)
        for follower in [each for each in followers if each.awaits_backward] or followers:
            scopes.enter_context(follower.backward(*_loss_in(*args, **kwargs)))
        return original(*args, **kwargs)


def _loss_in(tensors: Any = None, grad_tensors: Any = None, *_: Any, **__: Any) -> list[Tensor]:
    """The terms of the loss among the arguments of backward. A pipeline's earlier stages have none."""
    roots = tensors if isinstance(tensors, Sequence) else [tensors]
    weights = grad_tensors if isinstance(grad_tensors, Sequence) else [grad_tensors] * len(roots)
    return [
        root if weight is None else root * weight
        for root, weight in zip(roots, weights, strict=False)
        if isinstance(root, Tensor) and root.numel() == 1 and (weight is None or weight.numel() == 1)
    ]


def _before_clipping(follower: Follower, *_: Any) -> None:
    follower.tally.before_clipping()


def _average_micro_batches(original: Callable[..., Any], stage: Any, count: int) -> None:
    original(stage, count)
    for follower in _followers():
        with follower.shield:
            follower.tally.divided_by(count)


# The update


def _make_optimizer(
    original: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any
) -> None:
    original(optimizer, *args, **kwargs)
    intercept([optimizer])
    for listener in _listeners:
        listener.made(optimizer)


def _in_front_of_own_step(optimizer: "weakref.ref[Any]", own: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return _step(lambda _, *args, **kwargs: original(*args, **kwargs), optimizer(), *args, **kwargs)

    step = calls.outside_graphs(wrapper, own)
    vars(step)["_guardtrain"] = True
    return step


def _follower_of(optimizer: Any, has_closure: bool = False) -> Follower | None:
    if _is_inner_call():
        return None
    _tell_of_hidden_pass()
    with replaced(_now, "is_busy", True):
        found = (listener.follower_of_update(optimizer, has_closure) for listener in list(_listeners))
        follower = next(filter(None, found), None)
    if follower:
        _end_call()
    return follower


class _LeaveStep(Exception):
    """Unwinds out of `optimizer.step` after its closure, and carries the loss."""


def _step(original: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _now.vetoes and isinstance(optimizer, Optimizer):
        return None
    closure = kwargs.get("closure", args[0] if args else None)
    follower = _follower_of(optimizer, callable(closure))
    if follower is None:
        return original(optimizer, *args, **kwargs)

    result = None
    with replaced(_now, "is_busy", True):
        if callable(closure) and not follower.has_gradients:
            judging = _judging_first_call(closure, follower, optimizer)
            if "closure" in kwargs:
                kwargs["closure"] = judging
            else:
                args = (judging, *args[1:])
            try:
                result = original(optimizer, *args, **kwargs)
            except _LeaveStep as left:
                result = left.args[0]
        elif follower.may_update(optimizer):
            result = original(optimizer, *args, **kwargs)
        elif not isinstance(optimizer, Optimizer):
            with replaced(_now, "vetoes", True):  # DeepSpeed and Megatron-Core also clear and gather in here
                result = original(optimizer, *args, **kwargs)
        pytorch.mark_as_stepped(optimizer)
        follower.updated(optimizer)
    return result


def _judging_first_call(closure: Callable[[], Any], follower: Follower, optimizer: Any) -> Callable[[], Any]:
    """Later evaluations, as by LBFGS, are at weights that the update has moved. The second look covers them."""
    is_first = True

    @wraps(closure)
    def judging() -> Any:
        nonlocal is_first
        if not is_first:
            return closure()
        is_first = False
        with replaced(_now, "is_busy", False):
            loss = closure()
        if not follower.may_update(optimizer):
            raise _LeaveStep(loss)
        return loss

    return judging


def _scaler_step(
    original: Callable[..., Any], scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    """On an overflow the scaler does not call the optimizer, and that step counts too."""
    follower = _follower_of(optimizer) if scaler.is_enabled() else None
    if follower is None:
        return original(scaler, optimizer, *args, **kwargs)
    with replaced(_now, "is_busy", True):
        is_left_out = not follower.may_update(optimizer)
        # The scaler goes through its motions on gradients of zero, so that it keeps its scale.
        with (
            replaced(_now, "vetoes", is_left_out),
            calls.idle(scaler, optimizer) if is_left_out else nullcontext(),
        ):
            result = original(scaler, optimizer, *args, **kwargs)
        follower.updated(optimizer)
    return result
