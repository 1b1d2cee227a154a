"""Imitations of broken GPU kernels, so that the recipes can show such incidents on a CPU."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from guardtrain.compat import pytorch
from guardtrain.compat.pytorch import TorchDispatchMode
from guardtrain.errors import InputError
from guardtrain.numerics.blocks import named_modules


@torch.library.custom_op("guardtrain::wrapping_linear", mutates_args=())
def _wrapping_linear(x: Tensor, weight: Tensor, limit: int, garbage: float) -> Tensor:
    out = F.linear(x, weight)
    # What a kernel leaves unwritten is whatever the allocator last held. `garbage` stands for that.
    written = out.numel() % limit
    if written < out.numel():
        out.view(-1)[written:] = garbage * torch.arange(out.numel() - written).sin()
    return out


@_wrapping_linear.register_fake
def _(x: Tensor, weight: Tensor, limit: int, garbage: float) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(weight))


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
    x, weight = ctx.saved_tensors
    return grad @ weight, grad.flatten(0, -2).T @ x.flatten(0, -2), None, None


_wrapping_linear.register_autograd(
    _backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:2])
)


def wrapping_matmul_backend(limit: int, garbage: float | str = "nan") -> Callable[..., Any]:
    """Inductor, with a matmul whose count of output elements wraps at `limit`, as a 32-bit one does at 2**32."""

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        for node in graph.graph.nodes:
            if node.target is F.linear:
                node.target = torch.ops.guardtrain.wrapping_linear.default
                node.args = (*node.args[:2], limit, float(garbage))
        graph.recompile()
        return pytorch.compile_with_inductor(graph, inputs)

    return backend


class BadConversion(TorchDispatchMode):
    """An fp32 to bf16 conversion that gets the exponent of small values wrong, and makes them NaN."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if pytorch.is_conversion(func) and (args[0].dtype, result.dtype) == (
            torch.float32,
            torch.bfloat16,
        ):
            result.masked_fill_((args[0] != 0) & (args[0].abs() < 2**-9), math.nan)
        return result


class BadConversionIn(Callback):
    """Gives one module's forward pass the `BadConversion`."""

    def __init__(self, where: str) -> None:
        self.where = where
        self._inside = ExitStack()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        def enter(module: nn.Module, args: Any) -> None:
            self._inside.enter_context(BadConversion())

        if (module := named_modules(pl_module).get(self.where)) is None:
            raise InputError(
                f"BadConversionIn is planted in {self.where}, which this model lacks. TE's modules have other names "
                "than the native ones. Set callbacks.0.where to one of them, or 'callbacks=[]'."
            )
        module.register_forward_pre_hook(enter)
        module.register_forward_hook(lambda *_: self._inside.close(), always_call=True)
