"""What is recorded of one pass: the edges of modules, and some calls of torch's functions. It knows no model."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from guardtrain.compat import pytorch
from guardtrain.numerics import shards
from guardtrain.numerics.norms import floats, is_dense, magnitude
from guardtrain.parity.modes import argument, dropout_rate

_COLUMNS = 32
_ROWS = 256
"""Losses are computed for this many tokens at a time, since a second copy of all logits may not fit."""
_SQUASHES = ("softmax", "sigmoid")


class Key(NamedTuple):
    """Names a tensor, in the same way in every pass."""

    kind: str
    """`in` and `out` are the edges of a module. The others are `scores`, `loss` and `gradient`."""
    name: str = ""
    call: int = 0
    part: int = 0

    @property
    def crossing(self) -> "Key":
        return Key(self.kind, self.name, self.call)


class Value(NamedTuple):
    owner: str | None
    """The module whose code made it. That is "" for the model's own, and None for the loss function."""
    shape: torch.Size
    excerpt: Tensor
    peak: float
    """The largest magnitude in the whole tensor, or NaN if it has one."""


def excerpt(tensor: Tensor) -> Tensor:
    """A few channels of each sample and position. Whole tensors would take more memory than training does."""
    tensor = torch.atleast_1d(shards.local(tensor).detach())
    table = tensor.flatten(2) if tensor.ndim > 2 else tensor
    return table[..., :: table.shape[-1] // _COLUMNS | 1].to("cpu", copy=True)


@dataclass
class Prediction:
    """What went into one call of a loss, with a row for each target."""

    function: str
    classes: int
    targets: Tensor | None
    """None if they are probabilities."""
    losses: Tensor
    weights: Tensor
    """Each row's share in the call's result. After a backward pass, it is that in the loss."""
    given: Literal["probabilities", "logits", None] = None
    """What the scores are, if their values show it."""
    given_by: str | None = None

    @property
    def counts(self) -> Tensor:
        return self.weights != 0


@dataclass
class Trace:
    values: dict[Key, Value] = field(default_factory=dict)
    """In the order in which they were computed, so the first that differs from another pass's shows the cause."""
    crossings: dict[Key, str | None] = field(default_factory=dict)
    """Each time that a module is entered or left, in order, with the module whose code runs next."""
    inputs: list[Tensor] = field(default_factory=list)
    recomputed: dict[Key, Value] = field(default_factory=dict)
    means: dict[Hashable, float] = field(default_factory=dict)
    """Numbers that are averaged over the ranks: the loss, the norm of each gradient, and what a check adds."""
    tokens: list[Tensor] = field(default_factory=list)
    """What each call of an embedding has looked up."""
    predictions: list[Prediction] = field(default_factory=list)
    dropouts: list[str | None] = field(default_factory=list)
    choices: list[tuple[int, Tensor]] = field(default_factory=list)
    """What each `topk` or `argmax` has picked, with the number of `values` before it."""
    eps: float = 0.0
    """That of the coarsest dtype in the pass."""
    elements: int = 0
    """How many all activations have."""
    is_random: bool = False
    functions: set[str] = field(default_factory=set)
    has_collectives: bool = False
    extras: dict[str, Any] = field(default_factory=dict)
    """For a check's own records."""

    @property
    def loss(self) -> float:
        return self.means["loss"]

    def has_gradient(self, name: str) -> bool:
        return bool(self.means.get(Key("gradient", name)))

    def add(self, key: Key, owner: str | None, tensor: Tensor) -> None:
        if tensor.numel():
            is_again = key.kind != "gradient" and pytorch.is_in_backward()
            (self.recomputed if is_again else self.values)[key] = Value(
                owner, tensor.shape, excerpt(tensor), magnitude(shards.local(tensor), tensor.device).item()
            )

    def add_gradient(self, name: str, gradient: Tensor) -> None:
        """Reentrant checkpointing may bring it in several parts."""
        key, gradient = Key("gradient", name), shards.local(gradient).to_dense()
        earlier = self.values.get(key)
        size = torch.linalg.vector_norm(gradient, dtype=torch.promote_types(gradient.dtype, torch.float32))
        self.means[key] = self.means.get(key, 0.0) + size.item()
        self.add(
            key, name.rpartition(".")[0], torch.view_as_real(gradient) if gradient.is_complex() else gradient
        )
        if earlier:
            self.values[key].excerpt.add_(earlier.excerpt)


class Tracer(TorchFunctionMode):
    """Fills a `Trace`. A check can also have it replace what an embedding gives, or what crosses an edge."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace
        self.at_embedding: Callable[[int, Tensor, Tensor], Tensor] | None = None
        self.at_edge: Callable[[Key, Tensor], Tensor] | None = None
        self._stack: list[str | None] = [None]
        self._calls: Counter[tuple[str, str]] = Counter()
        self._squashed: tuple[str | None, Tensor] = None, torch.zeros(0)
        self.compiled: list[tuple[str, str, list[Tensor]]] = []
        """The edges inside compiled code, which the graph hands out."""

    @property
    def owner(self) -> str | None:
        return self._stack[-1]

    @contextmanager
    def hooking(self, modules: Mapping[str, nn.Module]) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in modules.items():
                if not isinstance(module, torch.jit.ScriptModule):
                    enter, leave = partial(self._hook, "in", name), partial(self._hook, "out", name)
                    hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            yield

    def _hook(self, kind: str, name: str, module: nn.Module, *rest: Any) -> Any:
        value = rest if kind == "in" else rest[-1]
        if torch.compiler.is_compiling():
            tensors = [
                x for x in pytorch.tree_leaves(value) if isinstance(x, Tensor) and x.is_floating_point()
            ]
            self.compiled.append((kind, name, [x.detach().clone() for x in tensors]))
            return None
        self.catch_up()
        with pytorch.without_any_modes():
            tensors = floats(value)
            keys = self._cross(kind, name, tensors)
            if kind == "out" and not pytorch.own_children(module) and not pytorch.is_in_backward():
                self.trace.elements += sum(map(Tensor.numel, tensors))
            if self.at_edge is None:
                return None
            # A tensor that is passed twice, as query and key may be, stays one tensor.
            distinct = {id(x): (key, x) for key, x in zip(keys, tensors, strict=True)}
            new = {number: self.at_edge(key, x) for number, (key, x) in distinct.items()}
            return pytorch.tree_map_only(Tensor, lambda x: new.get(id(x), x), value)

    def catch_up(self) -> None:
        while self.compiled:
            self._cross(*self.compiled.pop(0))

    def _cross(self, kind: str, name: str, tensors: list[Tensor]) -> list[Key]:
        """What enters a module is the work of its caller, and what leaves it is its own."""
        owner = self.owner
        self._stack = [*self._stack, name] if kind == "in" else self._stack[:-1] or [None]
        keys = [Key(kind, name, self._calls[kind, name], index) for index in range(len(tensors))]
        self.trace.crossings[Key(kind, name, self._calls[kind, name])] = self.owner
        self._calls[kind, name] += 1
        for key, tensor in zip(keys[:4], tensors, strict=False):
            self.trace.add(key, owner, tensor)
        return keys

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        if name in ("topk", "argmax"):
            picked = result if name == "argmax" else result[1]
            self.trace.choices.append((len(self.trace.values), picked.to("cpu", copy=True)))
        if not isinstance(result, Tensor) or not result.is_floating_point() or not is_dense(result):
            return result
        self.trace.eps = max(self.trace.eps, torch.finfo(result.dtype).eps * (result.itemsize > 1))
        self.trace.functions.add(name)
        if dropout_rate(func, args, kwargs):
            self.trace.dropouts.append(self.owner)
        if (ids := _looked_up(func, args)) is not None:
            if self.at_embedding:
                result = self.at_embedding(len(self.trace.tokens), torch.atleast_2d(ids), result)
            self.trace.tokens.append(torch.atleast_2d(ids).cpu().clone())
        elif name in _SQUASHES:
            self._squashed = self.owner, result.detach().flatten()[:_COLUMNS].clone()
        elif name in ("cross_entropy", "nll_loss", "binary_cross_entropy_with_logits", "gather"):
            self._predict(name, args, kwargs, result)
        return result

    def _predict(self, function: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> None:
        given = argument(args, kwargs, 0, "input").detach()
        tables = _as_rows(function, given, args, kwargs) if type(given) is Tensor and given.numel() else None
        if tables is None:
            return
        scores, targets = tables
        is_soft = targets.is_floating_point()
        counts = scores.new_ones(len(scores)) if is_soft else targets != kwargs.get("ignore_index", -100)
        parts = zip(
            scores.split(_ROWS),
            (targets.float() if is_soft else (targets * counts).long()).split(_ROWS),
            strict=True,
        )
        losses = torch.cat([F.cross_entropy(x.float(), y, reduction="none") for x, y in parts])
        weights = counts.float().cpu()
        if function != "gather" and kwargs.get("reduction", "mean") == "mean":
            weights /= weights.sum().clamp(min=1)
        prediction = Prediction(
            function, scores.shape[1], None if is_soft else targets.cpu().clone(), losses.cpu(), weights
        )

        owner, squashed = self._squashed
        sums_to_one = (scores[0] >= 0).all() and (scores.sum(1) - 1).abs().max() < 0.01
        if sums_to_one or torch.equal(given.flatten()[:_COLUMNS], squashed.to(given)):
            prediction.given, prediction.given_by = "probabilities", owner
        elif scores.max() > 0:
            prediction.given = "logits"
        self.trace.add(Key("scores", call=len(self.trace.predictions)), self.owner, scores)
        self.trace.predictions.append(prediction)
        if result.requires_grad:
            result.register_hook(partial(_weigh, prediction, weights))


def _as_rows(
    function: str, scores: Tensor, args: Any, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor] | None:
    """The scores as [target, class], and the targets as classes or as probabilities of that shape."""
    if function == "gather":  # as a loss that is written by hand picks each target's score
        axis, targets = argument(args, kwargs, 1, "dim"), argument(args, kwargs, 2, "index")
        if targets.shape != (*scores.shape[:-1], 1) or axis not in (-1, scores.ndim - 1):
            return None
    else:
        targets = argument(args, kwargs, 1, "target").detach()
        if function.startswith("binary"):
            scores, targets = torch.stack([scores, scores * 0], -1), torch.stack([targets, 1 - targets], -1)
        elif scores.ndim > 2:
            scores, targets = (x.movedim(1, -1) if x.is_floating_point() else x for x in (scores, targets))
    rows = scores.reshape(-1, scores.shape[-1])
    return rows, targets.reshape(rows.shape if targets.is_floating_point() else -1)


def _weigh(prediction: Prediction, weights: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None:
        prediction.weights = weights * gradient.flatten().float().cpu()


def _looked_up(func: Any, args: Any) -> Tensor | None:
    """The tokens, if this call looks some up in a table."""
    if func is F.embedding:
        ids = args[0]
    elif (
        func in (torch.embedding, Tensor.__getitem__)
        and isinstance(args[0], nn.Parameter)
        and args[0].ndim == 2
    ):
        ids = args[1]
    else:
        return None
    return ids if type(ids) is Tensor and ids.ndim in (1, 2) and ids.dtype != torch.bool else None
