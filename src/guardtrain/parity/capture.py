"""Records what one module really computed in a training pass, forward and backward.

The obvious tools do not work. A module's backward hook adds nodes to its inputs, which changes the order in
which gradients are summed, and so the run's bits. `weight.grad` also holds the share of other calls, of other
micro-batches and of tied weights. So this walks the module's part of the autograd graph, and hooks the
*exits*: the nodes whose gradients go to the module's inputs or weights. The record is handed over as soon as
the last exit has run, while FSDP still has the weights gathered.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from guardtrain.compat import kernels, pytorch
from guardtrain.compat.pytorch import tree_map_only
from guardtrain.numerics import rng
from guardtrain.numerics.blocks import Hook, hookable, plain_name, weights_of
from guardtrain.numerics.norms import floats, sample
from guardtrain.parity.calling import with_own_cache
from guardtrain.parity.fp8 import Fp8Pass, format_of

Shielded = Callable[[Callable[..., Any]], Callable[..., Any]]
"""Wraps a function so that an error in it is reported, and does not reach the training pass."""
Fingerprint = tuple[Tensor, Tensor]
"""A few values from a pass's first input and first output, by which its recomputation can be checked."""

_COPIED = 2**22
"""A weight gradient with more elements than this is shared with autograd, which leaves shared tensors alone.
Smaller ones are copied, in case a hook of the user's changes them in place."""


@dataclass
class Results:
    """What a call gave, forward and backward."""

    outputs: list[Tensor]
    input_grads: dict[int, Tensor] = field(default_factory=dict)
    """By position among the floating-point inputs."""
    weight_grads: dict[str, Tensor] = field(default_factory=dict)


@dataclass
class Call:
    """One call of a module, with all that is needed to run it again."""

    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    weights: dict[str, Tensor]
    device: torch.device
    autocast: torch.dtype | None
    is_random: bool = False
    """Whether it drew random numbers."""
    output_grads: dict[int, Tensor] = field(default_factory=dict)
    """By position among the floating-point outputs. Empty if there was no backward pass."""
    results: Results = field(default_factory=lambda: Results([]))
    streams: rng.RngState | None = None
    """The random state at its start."""
    first_passes: list[Fingerprint] = field(default_factory=list)
    """If activation checkpointing made this call as a recomputation: the earlier passes, one of which it repeats."""
    buffers: dict[str, Tensor] = field(default_factory=dict)
    """As they were before it."""
    has_cached_casts: bool = False
    """Whether autocast gave it copies of weights from before the call, which may be stale."""
    fp8: Fp8Pass | None = None

    def fingerprint(self) -> list[Fingerprint]:
        firsts = zip(floats(self.inputs)[:1], self.results.outputs[:1], strict=False)
        return [(sample(x).clone(), sample(y).clone()) for x, y in firsts]

    def forward_only(self) -> "Call":
        return replace(self, output_grads={}, results=Results(self.results.outputs))

    @property
    def dtype(self) -> torch.dtype:
        """The coarsest format that the call computed in."""
        dtypes = {t.dtype for t in floats((self.inputs, self.weights))} | {self.autocast or torch.float64}
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Apply `function` to each tensor in `tree`. A tensor that appears twice, as query and key may, stays one
    tensor."""
    mapped: dict[int, Tensor] = {}

    def once(tensor: Tensor) -> Tensor:
        if id(tensor) not in mapped:
            mapped[id(tensor)] = function(tensor)
        return mapped[id(tensor)]

    return tree_map_only(Tensor, once, tree)


@contextmanager
def capturing(
    module: nn.Module,
    device: torch.device,
    done: Callable[[Call], None],
    shielded: Shielded,
    without_graph: list[Fingerprint] | None = None,
) -> Iterator[None]:
    """Call `done` with the record of each call of `module`. Hooks that it already has count as part of it.

    Every hook, and `done` with it, runs inside `shielded`, so that none can break the pass. If forward and backward
    are captured apart, give both the same list as `without_graph`.
    """
    started: list[_Recording] = []
    first_passes = [] if without_graph is None else without_graph
    ran_without_graph = bool(first_passes)

    def finish(is_first_pass: bool, is_recomputation: bool, call: Call) -> None:
        if is_first_pass:
            first_passes.extend(call.fingerprint())
        with pytorch.flat_weights_by_name(module):
            done(replace(call, first_passes=first_passes) if is_recomputation else call)

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal ran_without_graph
        started.clear()
        is_recomputation = pytorch.is_in_backward()
        ran_without_graph |= not torch.is_grad_enabled()
        # Only reentrant checkpointing runs backward through the graph that it recomputes.
        if not is_recomputation or ran_without_graph:
            finished = partial(finish, not torch.is_grad_enabled(), is_recomputation)
            started.append(_Recording(module, args, kwargs, device, finished, shielded))

    def after(module: nn.Module, args: Any, output: Any) -> Any:
        return started.pop().finish_forward(output) if started else None

    def after_te_layer(name: str, layer: nn.Module, args: Any, output: Any) -> None:
        if started and vars(layer)["fp8"]:
            started[-1].add_fp8(name, layer, output)

    with ExitStack() as hooks:
        hooks.enter_context(module.register_forward_pre_hook(Hook(shielded(before)), with_kwargs=True))
        allowed = hookable(module)
        for name, layer in module.named_modules():
            if kernels.can_use_fp8(layer) and layer in allowed:
                hook = Hook(shielded(partial(after_te_layer, plain_name(name))))
                hooks.enter_context(layer.register_forward_hook(hook))
        hooks.enter_context(module.register_forward_hook(Hook(shielded(after))))
        yield


class _Recording:
    """One call, from the start of its forward pass to the end of its backward pass."""

    def __init__(
        self,
        module: nn.Module,
        args: Any,
        kwargs: Any,
        device: torch.device,
        done: Callable[[Call], None],
        shielded: Shielded,
    ) -> None:
        with pytorch.flat_weights_by_name(module):
            weights = weights_of(module)
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        inputs = map_tensors(lambda tensor: tensor.detach().clone(), with_own_cache(args, kwargs))
        self._rng = rng.capture(device)
        self._call: Call | None = Call(inputs, weights, device, autocast, streams=self._rng)
        self._call.buffers = {
            plain_name(name): buffer.detach().clone() for name, buffer in module.named_buffers()
        }
        self._done, self._shielded = done, shielded
        self._targets: dict[tuple[Node, int], int | str] = {}
        sources: list[tuple[int | str, Tensor]] = [*enumerate(floats((args, kwargs))), *weights.items()]
        for key, tensor in sources if torch.is_grad_enabled() else []:
            if tensor.requires_grad:
                edge = get_gradient_edge(tensor)
                self._targets.setdefault((edge.node, edge.output_nr), key)
        self._first_node = pytorch.next_node_number()
        self._waiting: set[Node] = set()
        self._backward_began = False
        self._remaining = 0

    def add_fp8(self, name: str, layer: nn.Module, output: Any) -> None:
        call, recipe = self._call, vars(layer)["fp8_meta"]["recipe"]
        assert call is not None
        if call.fp8 is None or format_of(recipe) is None:
            call.fp8 = Fp8Pass(type(recipe).__name__, format_of(recipe))
        if any(weight.ndim == 2 for weight in layer.parameters(recurse=False)):
            call.fp8.add(name, layer, output)

    def finish_forward(self, output: Any) -> Any:
        """Hook the graph. The model goes on with copies of the outputs, which it may change in place."""
        call = self._call
        assert call is not None
        call.is_random = rng.has_moved(self._rng, call.device)
        outputs = floats(output)
        call.results.outputs = [tensor.detach() for tensor in outputs]
        self._hook_exits([tensor.grad_fn for tensor in outputs])
        if not self._waiting:
            self._finish()
            return None
        copies = {}
        for index, tensor in enumerate(outputs):
            if tensor.grad_fn is not None and id(tensor) not in copies:
                copy = copies[id(tensor)] = tensor.clone()
                copy.grad_fn.register_prehook(self._shielded(partial(self._on_output_grad, index)))  # type: ignore[union-attr]
        return tree_map_only(Tensor, lambda tensor: copies.get(id(tensor), tensor), output)

    def _hook_exits(self, roots: list[Node | None]) -> None:
        """Walk back from the outputs through the nodes that this call made, and hook those that lead to a target."""
        seen: set[Node] = set()
        while roots:
            node = roots.pop()
            if node is None or node in seen or pytorch.node_number(node) < self._first_node:
                continue
            seen.add(node)
            keys = [self._target_at(*edge) for edge in node.next_functions]
            if exits := [(i, key) for i, key in enumerate(keys) if key is not None]:
                self._waiting.add(node)
                node.register_hook(self._shielded(partial(self._on_exit, exits)))
            roots += [child for (child, _), key in zip(node.next_functions, keys, strict=True) if key is None]
        self._targets = {}

    def _target_at(self, node: Node | None, output: int) -> int | str | None:
        """The input's position or the weight's name that an edge leads to, if any.

        Autocast casts a weight once for all its uses, also those of other calls. So the cast counts as the
        weight.
        """
        assert self._call is not None
        key = self._targets.get((node, output)) if node else None
        if key is None and node and self._call.autocast and node.name() == "ToCopyBackward0":
            source = self._targets.get(node.next_functions[0])  # type: ignore[arg-type]
            if isinstance(source, str):
                self._call.has_cached_casts |= pytorch.node_number(node) < self._first_node
                return source
        return key

    def _on_output_grad(self, index: int, grads: tuple[Tensor | None, ...]) -> None:
        if self._call is None or grads[0] is None:
            return
        self._call.output_grads[index] = grads[0].detach().clone()
        if not self._backward_began:
            self._backward_began = True
            self._remaining = sum(pytorch.will_run(node) for node in self._waiting)
            self._waiting = set()

    def _on_exit(self, exits: list[tuple[int, int | str]], grads: tuple[Tensor | None, ...], _: Any) -> None:
        if self._call is None or not self._backward_began:
            return
        results = self._call.results
        for position, key in exits:
            if (grad := grads[position]) is not None:
                grad = grad.detach().to_dense()
                sums: dict[Any, Tensor] = (
                    results.input_grads if isinstance(key, int) else results.weight_grads
                )
                is_shared = isinstance(key, str) and grad.numel() > _COPIED
                sums[key] = sums[key] + grad if key in sums else grad if is_shared else grad.clone()
        self._remaining -= 1
        if self._remaining == 0:
            self._finish()

    def _finish(self) -> None:
        call, self._call = self._call, None
        assert call is not None
        grads = call.results.weight_grads
        grads |= {name: grad.to(call.weights[name].dtype) for name, grad in grads.items()}
        with rng.forked(call.device):
            self._done(call)
