"""A pass, and the ways in which it can differ from the user's.

A change is a function of a `Pass` that is about to run. It need not undo what it does to the model. All ranks get
it, so it is defined at the top of a module, and its options are bound with `partial`.
"""

import zlib
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from guardtrain.auditing.trace import Trace, Tracer
from guardtrain.compat import kernels, pytorch
from guardtrain.compat.patching import replaced
from guardtrain.compat.pytorch import TorchDispatchMode
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import weights_of
from guardtrain.numerics.norms import is_dense, is_opaque, sample
from guardtrain.numerics.trees import convert_tensors, copy_tensors, tensors_in
from guardtrain.parity import noise

_PERIOD = 65521
"""Drawing a number for each weight would take longer than a pass. They repeat, and no shape shares this prime."""
_USUAL_SIZE = 0.02
"""That of a weight, for those that begin at zero."""


class Arithmetic(TorchDispatchMode):
    """Fills uninitialised memory. With a `dtype`, it computes in that, whatever narrower one the code asks for.

    It also sees what a pass changes outside the model, such as a generator or an average of the weights.
    """

    supports_higher_order_operators = True

    def __init__(self, on_generator: Callable[[torch.Generator], None]) -> None:
        super().__init__()
        self.fill = 0.0
        self.dtype: torch.dtype | None = None
        self.undo: ExitStack | None = None
        """It takes back each write to a tensor that is older than the pass."""
        self._on_generator, self._made = on_generator, set[int]()

    def widen(self, value: Any) -> Any:
        if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
            return [self.widen(each) for each in value]
        dtype = value.dtype if isinstance(value, Tensor) else value
        if (
            self.dtype
            and isinstance(dtype, torch.dtype)
            and dtype.is_floating_point
            and 1 < dtype.itemsize < self.dtype.itemsize
        ):
            return value.to(self.dtype) if isinstance(value, Tensor) else self.dtype
        return value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "namespace", None) != "aten":
            return func(*args, **kwargs)
        if kwargs.get("generator"):
            self._on_generator(kwargs["generator"])
        written = int(pytorch.is_writing(func))
        for tensor in _plain([args[:1], kwargs.get("out")]) if written and self.undo else ():
            if tensor.untyped_storage().data_ptr() not in self._made:
                self.undo.callback(pytorch.put_back, tensor.data, tensor.detach().clone())  # type: ignore[union-attr]
        if self.dtype and not func.is_view:
            args = [*args[:written], *self.widen(args[written:])]
            kwargs = {name: value if name == "out" else self.widen(value) for name, value in kwargs.items()}
        result = func(*args, **kwargs)
        if not (written or func.is_view):
            self._made.update(tensor.untyped_storage().data_ptr() for tensor in _plain(result))
        return result.fill_(self.fill) if "empty" in func.__name__ and result.is_floating_point() else result


def _plain(tree: Any) -> list[Tensor]:
    return [x for x in pytorch.tree_leaves(tree) if type(x) in (Tensor, nn.Parameter) and is_dense(x)]


@dataclass
class Pass:
    model: nn.Module
    outermost: nn.Module
    hooked: dict[str, nn.Module]
    """The modules whose edges are traced."""
    loss_fn: Callable[[Any], Tensor]
    batch: Any
    arithmetic: Arithmetic
    tracer: Tracer
    scope: ExitStack
    """It ends after the backward pass."""
    memory: dict[str, Any]
    """What a change keeps from one pass to the next, on each rank."""
    is_compiled: bool = False
    around_forward: list[Any] = field(default_factory=list)
    on_gradient: list[Callable[[str, Tensor], None]] = field(default_factory=list)

    @property
    def trace(self) -> Trace:
        return self.tracer.trace

    @property
    def weights(self) -> dict[str, Tensor]:
        """Those that are trained."""
        return {n: w for n, w in weights_of(self.model).items() if w.requires_grad and not is_opaque(w)}

    @cached_property
    def padding_rows(self) -> dict[str, int]:
        rows = {m.weight: m.padding_idx for m in self.model.modules() if isinstance(m, nn.Embedding)}
        return {name: row for name, w in self.weights.items() if (row := rows.get(w)) is not None}

    def replace_tensors(self, convert: Callable[[Tensor], Tensor]) -> None:
        """The model gets new weights in place of its own, whose gradients, hooks and DDP's reducer so see nothing."""
        new: dict[Tensor, Tensor] = {}
        for module in self.model.modules():
            for table in (pytorch.own_parameters(module), pytorch.own_buffers(module)):
                for name, old in table.items():
                    if type(old) in (Tensor, nn.Parameter) and not is_opaque(old):
                        if old not in new:
                            new[old] = convert(old.data)
                            if isinstance(old, nn.Parameter):
                                new[old] = nn.Parameter(new[old], old.requires_grad)
                            vars(new[old]).update(copy_tensors(vars(old)))
                        table[name] = new[old]


Change = Callable[[Pass], None]


def random_like(tensor: Tensor, seed: object) -> Tensor:
    """Numbers of the size of the tensor's own, which depend on nothing else but `seed`."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr(seed).encode()))
    values = torch.randn(min(tensor.numel(), _PERIOD), generator=generator).to(tensor)
    values *= sample(tensor).abs().float().square().mean().sqrt().nan_to_num().clamp(min=_USUAL_SIZE)
    return values.repeat(tensor.numel() // _PERIOD + 1)[: tensor.numel()].view(tensor.shape)


def direction(run: Pass, name: str, weight: Tensor, seed: object) -> Tensor:
    """A random move of this rank's part of a weight. An embedding's row for padding stays put, as in training."""
    move = random_like(shards.local(weight).detach(), (seed, name, shards.place(weight)))
    if name in run.padding_rows:
        row = run.padding_rows[name] - shards.offset(weight)[0]
        if 0 <= row < len(move):
            move[row] = 0
    return move


def moved(run: Pass, size: float, names: Collection[str] | None = None, seed: object = 0) -> None:
    """Move these weights, or all, by a share of their size."""
    for name, weight in run.weights.items():
        if names is None or name in names:
            shards.local(weight).data.add_(direction(run, name, weight, seed), alpha=size)


def nudged(run: Pass, eps: float) -> None:
    """Change all weights by one rounding error. What that does to a result is its rounding noise."""
    for weight in run.model.parameters():
        if weight.is_floating_point() and not is_opaque(weight):
            part = shards.local(weight).data
            part.copy_(noise.nudged(part, eps))


def widened(run: Pass, dtype: torch.dtype) -> None:
    run.arithmetic.dtype = dtype
    run.replace_tensors(run.arithmetic.widen)
    run.batch = convert_tensors(run.batch, run.arithmetic.widen)
    run.scope.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(dtype)
    run.scope.enter_context(pytorch.without_mixed_precision(run.model))
    run.scope.callback(shards.abandon_pass, run.model)
    set_autocast = torch.set_autocast_enabled
    for kind in {weight.device.type for weight in run.weights.values()}:
        run.scope.enter_context(torch.autocast(kind, enabled=False))
    run.scope.enter_context(
        replaced(torch, "set_autocast_enabled", lambda kind, _: set_autocast(kind, False))
    )


def without_fp8(run: Pass) -> None:
    """FP8's scale is taken over a whole tensor, so any token changes how all the others round."""
    run.scope.enter_context(kernels.without_fp8())


def in_eval_mode(run: Pass) -> None:
    run.model.eval()


def samples_in(batch: Any) -> int:
    """The length of the first axis, if all tensors agree on it, and otherwise 0."""
    lengths = {len(tensor) for tensor in tensors_in(batch) if tensor.ndim}
    return lengths.pop() if len(lengths) == 1 else 0


def cut(run: Pass, samples: int) -> None:
    if samples_in(run.batch):
        run.batch = convert_tensors(run.batch, lambda tensor: tensor[:samples] if tensor.ndim else tensor)


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(weight, DTensor) for weight in model.parameters())
