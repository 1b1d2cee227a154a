"""Runs a recorded call again, on a stand-alone copy of a module, in any precision.

The copy is what keeps the run untouched: no `.grad`, buffer, FP8 scale or FSDP state of the real module
changes. `copy.deepcopy` cannot give it other weights, and FSDP modules refuse it.
"""

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.fsdp import FSDPModule

from guardtrain.compat import kernels, pytorch
from guardtrain.compat.patching import replaced
from guardtrain.compat.pytorch import OptimizedModule
from guardtrain.errors import cause_of
from guardtrain.numerics.blocks import Hook, plain_name
from guardtrain.numerics.norms import floats
from guardtrain.parity.calling import Arrange, as_given, with_own_cache
from guardtrain.parity.capture import Call, Results, map_tensors

_NO_MEMORY = re.compile("out of memory|allocate memory|ALLOC_FAILED|bad_alloc")
"""As CUDA, torch's allocator for the host, cuBLAS and C++ say it in a plain `RuntimeError`."""


class Refusal(Exception):
    """A module does not run on a shape or a dtype that it was not made for. The text has no data of the user's."""


@contextmanager
def refusing() -> Iterator[None]:
    """Turns what a module raises on such an input into a `Refusal`. A lack of memory says nothing about the module."""
    try:
        yield
    except (RuntimeError, TypeError, ValueError, LookupError, AssertionError) as error:
        if isinstance(error, torch.OutOfMemoryError) or _NO_MEMORY.search(str(error)):
            raise
        raise Refusal(cause_of(error)) from error


def _is_ours_or_fsdp(hook: Any) -> bool:
    owner = type(getattr(hook, "__self__", None)).__module__
    return isinstance(hook, Hook) or owner.startswith("torch.distributed")


def standalone(
    module: nn.Module, tensors: Mapping[str, Tensor], buffer: Callable[[Tensor], Tensor]
) -> nn.Module:
    """A copy of `module` that is not sharded, and has the weights in `tensors` and buffers of its own.

    It keeps the code, the compiled graphs and the user's hooks, since any of them may be at fault. `buffer`
    converts each buffer before it is copied.
    """
    return _copy(module, tensors, buffer, cache(Tensor.clone), "")  # what two parts share, their copies share


def _copy(
    module: nn.Module,
    tensors: Mapping[str, Tensor],
    buffer: Callable[[Tensor], Tensor],
    cloned: Callable[[Tensor], Tensor],
    prefix: str,
) -> nn.Module:
    """It is no closure, since one that calls itself would keep the weights until the garbage collector runs."""
    if isinstance(module, OptimizedModule):
        return OptimizedModule(
            _copy(pytorch.uncompiled(module), tensors, buffer, cloned, prefix), module.dynamo_ctx
        )
    kind = next(k for k in type(module).__mro__ if not issubclass(k, FSDPModule))
    clone: Any = object.__new__(kind)
    for name, value in vars(module).items():
        if isinstance(value, MethodType) and value.__self__ is module:
            value = MethodType(value.__func__, clone)
        elif isinstance(value, torch.Generator):
            value = value.clone_state()
        elif type(value) is Tensor and not value.requires_grad:  # a buffer that was never registered
            value = cloned(value)
        elif isinstance(value, dict | list | set):
            value = copy.copy(value)
        vars(clone)[name] = value
    pytorch.forget_compiled_call(clone)  # it is bound to the original
    for hooks in pytorch.forward_hooks(clone):
        for key in [key for key, hook in hooks.items() if _is_ours_or_fsdp(hook)]:
            del hooks[key]
    for name, weight in pytorch.own_parameters(module).items():
        if weight is not None:
            pytorch.own_parameters(clone)[name] = tensors[plain_name(prefix + name)]
    for name, value in pytorch.own_buffers(module).items():
        if value is not None:
            given = tensors.get(plain_name(prefix + name), value)
            pytorch.own_buffers(clone)[name] = buffer(given).clone()
    for name, child in pytorch.own_children(module).items():
        if child is not None:
            pytorch.own_children(clone)[name] = _copy(child, tensors, buffer, cloned, f"{prefix}{name}.")
    return clone


@refusing()
def rerun(
    module: nn.Module,
    state: Mapping[str, Tensor],
    call: Call,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    arrange: Arrange = as_given,
    prepare: Callable[[nn.Module], Any] | None = None,
) -> Results:
    """Run `call` on a copy of `module` that has the weights and buffers in `state`.

    Without `dtype`, it uses the call's own dtypes and autocast. TE's FP8 is off, since it would move the run's scales.
    It has a backward pass if the call has output gradients. `arrange` adapts the arguments to the module, and
    `prepare` may change the copy before it runs.
    """
    device = device or call.device
    backward = bool(call.output_grads)

    def convert(tensor: Tensor, stays: bool = False, copy: bool = False) -> Tensor:
        return tensor.detach().to(
            tensor.device if stays else device, dtype if tensor.is_floating_point() else None, copy=copy
        )

    def as_input(tensor: Tensor) -> Tensor:
        # One that was left on the host, such as a sequence's length, is wanted there.
        return convert(tensor, tensor.is_cpu and call.device.type != "cpu").clone()

    tensors = dict(state)
    weights: dict[str, Tensor] = {}
    first_names: dict[int, str] = {}
    for name, weight in module.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(id(weight), plain_name(name))
        if first not in weights:
            # A pass may write to its weights, as a codebook or an embedding with `max_norm` does.
            own = convert(state[first], copy=True)
            weights[first] = nn.Parameter(own, backward and weight.is_floating_point())
        tensors[plain_name(name)] = weights[first]
    clone = standalone(module, tensors, convert)
    if prepare:
        prepare(clone)

    inputs = map_tensors(as_input, call.inputs)
    leaves = {index: floats(inputs)[index].requires_grad_() for index in call.results.input_grads if backward}
    autocast = call.autocast if dtype is None else None
    with torch.set_grad_enabled(backward), kernels.without_fp8():
        # Copies again, so that the module may work in place.
        args, kwargs = map_tensors(lambda t: t.clone() if t.requires_grad else t, inputs)
        args, kwargs = with_own_cache(*arrange(args, kwargs))
        with torch.autocast(device.type, autocast, enabled=autocast is not None, cache_enabled=False):
            outputs = floats(clone(*args, **kwargs))
    results = Results([output.detach() for output in outputs])
    pairs = [(outputs[i], as_input(g)) for i, g in call.output_grads.items() if outputs[i].requires_grad]
    sources: dict[Any, Tensor] = {**leaves, **{n: w for n, w in weights.items() if w.requires_grad}}
    if pairs and sources:
        with torch.autocast(device.type, enabled=False), kernels.without_fp8():
            _backward(pairs, [*sources.values()])
        for key, source in sources.items():
            grad = torch.zeros_like(source) if source.grad is None else source.grad.to_dense()
            (results.input_grads if isinstance(key, int) else results.weight_grads)[key] = grad
    return results


def _backward(pairs: Sequence[tuple[Tensor, Tensor]], sources: Sequence[Tensor]) -> None:
    """Backpropagate pairs of an output and its gradient into `.grad` of the `sources`, and of no weight of the run.

    A module may use a weight that it does not own, which the copy then shares with the run. `inputs=` keeps
    the gradient out of that. But reentrant checkpointing hides such a weight from the graph and starts a
    backward pass of its own, so `torch.autograd.backward` is replaced meanwhile, to confine that pass too.
    """
    backward, ours = torch.autograd.backward, set(sources)

    def confined(
        is_wanted: Callable[[Tensor], bool], tensors: Any, grad_tensors: Any = None, **options: Any
    ) -> None:
        # Given tensors, torch would suspend our modes, which a recomputation needs. So it gets edges.
        roots = [get_gradient_edge(y) if isinstance(y, Tensor) else y for y in pytorch.tree_leaves(tensors)]
        leaves = _leaves([root.node for root in roots])
        ends = [get_gradient_edge(leaf) for leaf in leaves if is_wanted(leaf)]
        # Reentrant checkpointing refuses `inputs`, so they are named only if they have to be.
        if len(ends) < len(leaves):
            options["inputs"] = ends
        if ends:
            backward(roots, grad_tensors, **options)

    inner = partial(confined, lambda leaf: leaf in ours or not isinstance(leaf, nn.Parameter))
    with replaced(torch.autograd, "backward", inner):
        confined(ours.__contains__, [y for y, _ in pairs], [grad.to(y.dtype) for y, grad in pairs])


def _leaves(nodes: list[Any]) -> list[Tensor]:
    """The tensors into which a backward pass from these nodes accumulates."""
    seen = set()
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += [child for child, _ in node.next_functions if child is not None]
    return [node.variable for node in seen if hasattr(node, "variable")]
