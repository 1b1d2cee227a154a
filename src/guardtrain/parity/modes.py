"""Torch modes that change or watch what a module computes, without changing its code."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from guardtrain.compat.kernels import can_use_fp8
from guardtrain.compat.pytorch import TorchDispatchMode
from guardtrain.numerics.norms import floats, is_dense
from guardtrain.parity.fp8 import Fp8Format

aten = torch.ops.aten
MatmulFormat = Literal["tf32", "fp8"]
Dropout = tuple[float, torch.Size | None]
"""A rate, and the shape of what it applies to. There is no shape if it is inside an attention kernel."""


def argument(args: Any, kwargs: dict[str, Any], position: int, name: str, default: Any = None) -> Any:
    return args[position] if position < len(args) else kwargs.get(name, default)


class RoundedMatmuls(TorchDispatchMode):
    """Rounds the operands of matrix products, so that a reference has the same noise as a TF32 or FP8 module."""

    def __init__(self, format: Literal["tf32"] | Fp8Format) -> None:
        super().__init__()
        self._fp8 = format if isinstance(format, Fp8Format) else None
        self.is_in_backward = False
        self._of_forward: WeakSet[Any] = WeakSet()
        """The memory of forward's operands. What else backward multiplies is a gradient."""

    def prepare(self, copy: nn.Module) -> None:
        """No torch mode sees TE's kernels, so for FP8 its modules get rounded weights, inputs and output gradients."""
        copy.register_forward_hook(lambda *_: setattr(self, "is_in_backward", True))
        if (fp8 := self._fp8) is None:
            return

        def round_input(module: nn.Module, args: Any) -> Any:
            return (args[0] + (fp8.round(args[0].detach(), False) - args[0].detach()), *args[1:])

        def round_gradient(module: nn.Module, args: Any, output: Any) -> None:
            if (y := floats(output)[0]).requires_grad:
                y.register_hook(partial(fp8.round, is_gradient=True))

        for module in copy.modules():
            matrices = [weight for weight in module.parameters(recurse=False) if weight.ndim == 2]
            if can_use_fp8(module) and matrices:
                for weight in matrices:
                    weight.data = fp8.round(weight.data, False)
                module.register_forward_pre_hook(round_input)
                module.register_forward_hook(round_gradient)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        products = (aten.mm, aten.addmm) if self._fp8 else (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
        if func.overloadpacket in products:
            args = (*args[:-2], self._round(args[-2], -1), self._round(args[-1], -2))
        elif func.overloadpacket is aten.sum and not torch.is_grad_enabled():
            # TE sums a bias's gradient inside the matrix product, from the rounded operand.
            args = (_to_tf32(args[0]), *args[1:])
        return func(*args, **(kwargs or {}))

    def _round(self, x: Tensor, dim: int) -> Tensor:
        if self._fp8 is None or not x.numel():
            return _to_tf32(x)
        if not self.is_in_backward or torch.is_grad_enabled():  # as in a recomputation
            self._of_forward.add(x.untyped_storage())
        return self._fp8.round(x, x.untyped_storage() not in self._of_forward, dim)


def _to_tf32(x: Tensor) -> Tensor:
    """A kernel may truncate, which is worse than rounding."""
    return (x.view(torch.int32) & -0x2000).view(torch.float32) if x.dtype == torch.float32 else x


class FlippedKinks(TorchFunctionMode):
    """Puts each input of a ReLU that rounding could have put on the other side of zero there.

    The outputs hardly change, but a few gradients change by their whole size. That is rounding noise too, though too
    rare for one pass to show it.
    """

    _KINKS = (F.relu, F.leaky_relu, torch.relu, Tensor.relu, torch.relu_, Tensor.relu_)

    def __init__(self, eps: float) -> None:
        super().__init__()
        self._reach, self.has_seen_one = 4 * max(eps, 2.0**-18), False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._KINKS and args:
            x, self.has_seen_one = args[0].detach(), True
            is_near = x.abs() < self._reach * x.float().square().mean().sqrt()
            args = (args[0] - 2 * x * is_near, *args[1:])
        return func(*args, **(kwargs or {}))


# function: the position and name of its dropout rate
_DROPOUTS: dict[Callable[..., Any], tuple[int, str]] = {
    **dict.fromkeys(
        [F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, torch.dropout], (1, "p")
    ),
    F.scaled_dot_product_attention: (4, "dropout_p"),
    F.multi_head_attention_forward: (
        list(inspect.signature(F.multi_head_attention_forward).parameters).index("dropout_p"),
        "dropout_p",
    ),
}


def dropout_rate(func: Any, args: Any, kwargs: dict[str, Any]) -> float:
    """The share that a call of any torch function drops out."""
    if func not in _DROPOUTS:
        return 0.0
    is_on = (
        argument(args, kwargs, 2, "train", True) if func is torch.dropout else kwargs.get("training", True)
    )
    return float((is_on and argument(args, kwargs, *_DROPOUTS[func])) or 0)


class WithoutDropout(TorchFunctionMode):
    """Turns dropout off, and notes the rates that would have applied."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Dropout] = []
        self._is_recomputing = False

    @property
    def rates(self) -> set[float]:
        return {rate for rate, _ in self.seen}

    def prepare(self, copy: nn.Module) -> None:
        """No torch mode sees the dropout inside a fused attention kernel, so its rate is read and zeroed on
        the module."""
        copy.register_forward_hook(lambda *_: setattr(self, "_is_recomputing", True))
        for module in copy.modules():
            if isinstance(rate := vars(module).get("attention_dropout"), float) and rate and module.training:
                self.seen.append((rate, None))
                module.attention_dropout = 0.0  # type: ignore[assignment]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if rate := dropout_rate(func, args, kwargs):
            position, name = _DROPOUTS[func]
            shape = argument(args, kwargs, 0, "input").shape if position == 1 else None
            if not self._is_recomputing:
                self.seen.append((rate, shape))
            if position < len(args):
                args = (*args[:position], 0.0, *args[position + 1 :])
            else:
                kwargs = kwargs | {name: 0.0}
        return func(*args, **kwargs)


class AttentionWatch(TorchFunctionMode):
    """Reports the largest logit of each attention, and leaves the computation as it is."""

    _SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)
    _ATTENTIONS = (*_SOFTMAXES, F.scaled_dot_product_attention, F.multi_head_attention_forward)

    def __init__(self, report: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._report = report

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and func in self._ATTENTIONS:
            first = args[0] if args else kwargs.get("query")
            if isinstance(first, Tensor) and is_dense(first) and first.numel():
                # Looking must never break a pass, whatever shapes it has.
                with torch.no_grad(), suppress(Exception):
                    self._look(func, args, kwargs)
        return func(*args, **kwargs)

    def _look(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if func is F.scaled_dot_product_attention:
            query, key = argument(args, kwargs, 0, "query"), argument(args, kwargs, 1, "key")
            self.look_at(query, key, kwargs.get("scale"))
        elif func is F.multi_head_attention_forward and args[0].ndim == 3 and args[5] is not None:
            query, key, _, width, heads, weight = args[:6]
            projected = (
                F.linear(x[:, :1].float(), w.float())
                for x, w in zip((query, key), weight.split(width), strict=False)
            )
            self.look_at(*(p.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3) for p in projected))
        elif (
            func in self._SOFTMAXES
            and args
            and args[0].ndim >= 3
            and args[0].shape[-1] == args[0].shape[-2] > 0
        ):
            self._report(args[0].amax().float())

    def look_at(self, query: Tensor, key: Tensor, scale: float | None = None) -> None:
        """Given [sample, head, position, width], look at the first sample's last 128 queries."""
        if query.ndim == 4:
            query, key = query[0], key[0].repeat_interleave(query.shape[1] // key.shape[1], 0)
        if query.ndim == 3 and query.numel():
            with torch.autocast(query.device.type, enabled=False):
                logits = query[:, -128:].float() @ key.float().mT
            self._report(logits.amax() * (scale or query.shape[-1] ** -0.5))
