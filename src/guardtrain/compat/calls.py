"""Standing in front of a function for the whole process, without changing what `torch.compile` makes of it."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback, set_eval_frame
from torch._dynamo import eval_frame
from torch._dynamo.eval_frame import skip_code
from torch.amp.grad_scaler import OptState
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import TorchFunctionMode, _get_current_function_mode
from torch.utils.data.dataloader import _BaseDataLoaderIter

from guardtrain.compat.patching import existing
from guardtrain.compat.pytorch import is_transforming

BEFORE_CLIPPING = torch.nn.utils.clip_grad, "_group_tensors_by_device_and_dtype"
"""All of torch's clipping calls this first, under whatever name a script has imported it."""

# A module, the class in it if there is one, and a function
OTHER_BACKWARDS = [("megatron.core.pipeline_parallel.schedules", None, "custom_backward")]
OTHER_CLIPPINGS = [("deepspeed.runtime.engine", "DeepSpeedEngine", "clip_fp32_gradients")]
AVERAGINGS = [("torch.distributed.pipelining.stage", "_PipelineStageBase", "scale_grads")]
SHAPE_PASSES = [("torch.distributed.pipelining.stage", "PipelineStage", "_compute_outputs")]
"""They run a model on memory that has never been written, to learn its shapes."""


def imported(places: Iterable[tuple[str, str | None, str]]) -> Iterator[tuple[Any, str]]:
    for module, kind, name in places:
        owner = sys.modules.get(module)
        owner = getattr(owner, kind, None) if kind else owner
        if hasattr(owner, name):
            yield owner, name


def is_capturing() -> bool:
    """Whether kernels are going into a CUDA graph, whose replays run no Python."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_being_traced() -> bool:
    """Whether tensors are being recorded for later, and must not be read or copied."""
    return torch.jit.is_tracing() or is_transforming() or is_capturing()


@contextmanager
def _replaced(owner: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """If somebody has put a wrapper around ours since, both stay."""
    own = vars(owner).get(name)
    setattr(owner, name, function)
    try:
        yield
    finally:
        if vars(owner).get(name) is function:
            setattr(owner, name, own) if own else delattr(owner, name)


def outside_graphs(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """`wrapper` is never compiled. It gets the original, which is compiled if it would have been, and the arguments."""

    def resume(compiler: Any, /, *args: Any, **kwargs: Any) -> Any:
        set_eval_frame(compiler)
        try:
            return original(*args, **kwargs)
        finally:
            set_eval_frame(None)

    def enter(*args: Any, **kwargs: Any) -> Any:
        compiler = set_eval_frame(None)
        try:
            return wrapper(partial(resume, compiler), *args, **kwargs)
        finally:
            set_eval_frame(compiler)

    skip_code(enter.__code__)
    enter = wraps(original)(enter)
    # So that a graph ends before it, as it would before the original
    vars(enter)["_torchdynamo_disable"] = True
    return enter


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """For a function that no graph holds whole, such as backward."""
    return _replaced(owner, name, outside_graphs(wrapper, existing(owner, name)))


def before(owner: Any, name: str, listener: Callable[..., None]) -> AbstractContextManager[None]:
    """For a function that a graph may hold. `listener` gets its arguments, and does not hear of such calls."""
    original, tell = existing(owner, name), torch.compiler.disable(listener)

    def telling(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            tell(*args, *kwargs.values())
        return original(*args, **kwargs)

    skip_code(telling.__code__)
    return _replaced(owner, name, wraps(original)(telling))


def around_modules(
    is_wanted: Callable[[], bool], wrapper: Callable[..., Any]
) -> AbstractContextManager[None]:
    """`wrapper` gets the original call, the module, `args` and `kwargs`, but never from within compiled code."""
    original = nn.Module.__call__

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or get_eval_frame_callback() is not None or not is_wanted():
            return original(module, *args, **kwargs)
        return wrapper(original, module, args, kwargs)

    skip_code(call.__code__)  # or all compiled modules would share this frame, and its limit on recompiling
    return _replaced(nn.Module, "__call__", wraps(original)(call))


def around_functions(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """For each custom autograd Function, `wrapper` gets the original `apply`, the class, and the arguments."""
    original = vars(torch._C._FunctionBase)["apply"]
    outer = vars(_SingleLevelFunction).get("apply", original)

    def apply(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(outer.__get__(None, kind), kind, *args, **kwargs)

    return _replaced(_SingleLevelFunction, "apply", classmethod(apply))  # type: ignore[arg-type]


def after_loaders(listener: Callable[[Any, int, Any], None]) -> AbstractContextManager[None]:
    """For each batch of any DataLoader, `listener` gets the iterator, its number of workers, and the batch."""

    def load(original: Callable[..., Any], loader: Any) -> Any:
        listener(loader, loader._num_workers, batch := original(loader))
        return batch

    return around(_BaseDataLoaderIter, "__next__", load)


def before_compiled_code(listener: Callable[[], None]) -> AbstractContextManager[None]:
    switch = existing(eval_frame, "_maybe_set_eval_frame")

    def switching(compiler: Any) -> Any:
        if compiler and get_eval_frame_callback() is None:
            listener()
        return switch(compiler)

    skip_code(switching.__code__)
    return _replaced(eval_frame, "_maybe_set_eval_frame", switching)


@contextmanager
def in_eager_code(mode: TorchFunctionMode) -> Iterator[None]:
    """Enters `mode`, and leaves it for each compiled function, which would be compiled again under it."""
    switch, callers = existing(eval_frame, "_maybe_set_eval_frame"), list[object]()

    def switching(compiler: Any) -> Any:
        """A compiled function calls this as it begins and as it ends, perhaps through that of another mode."""
        caller: Any = sys._getframe()
        while caller.f_code is switching.__code__:
            caller = caller.f_back
        if compiler and not callers and _get_current_function_mode() is mode:
            callers.append(caller)
            mode.__exit__(None, None, None)
            return switch(compiler)
        before = switch(compiler)
        if callers == [caller]:
            callers.clear()
            mode.__enter__()
        return before

    with mode, _replaced(eval_frame, "_maybe_set_eval_frame", switching):
        yield


@contextmanager
def idle(scaler: torch.amp.GradScaler, optimizer: Any) -> Iterator[None]:
    """For a scaler's step that must change nothing, even through a `step` that was put by earlier, as accelerate's."""
    if scaler._per_optimizer_states[id(optimizer)]["stage"] is OptState.READY:
        scaler.unscale_(optimizer)
    held = [(group, group["params"]) for group in optimizer.param_groups]
    for group, _ in held:
        group["params"] = []
    try:
        yield
    finally:
        for group, weights in held:
            group["params"] = weights
