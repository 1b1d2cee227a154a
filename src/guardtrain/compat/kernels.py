"""Switches to the plain kernels of torch, Transformer Engine and transformers for a while. It imports only torch."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import fields
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from guardtrain.compat.patching import replaced


def can_use_fp8(module: nn.Module) -> bool:
    """Whether it is one of the modules of TE that call its kernels, and keep FP8 scales."""
    return "fp8_meta" in vars(module)


def fp8_registry() -> dict[str, object]:
    """Where TE lists the scales of all modules that have run in FP8. One that is listed twice is updated twice."""
    te = sys.modules.get("transformer_engine.pytorch.quantization")
    state = te.FP8GlobalStateManager.quantization_state if te else None
    return {field.name: getattr(state, field.name) for field in fields(state)} if state else {}


def without_fp8() -> AbstractContextManager[object]:
    """Whatever `te.autocast` a model enters by itself."""
    te = sys.modules.get("transformer_engine.pytorch.quantization")
    if te is None:
        return nullcontext()
    enter = te.FP8GlobalStateManager.autocast_enter

    def disabled(**options: Any) -> None:
        enter(**options | {"enabled": False})

    return mock.patch.multiple(
        te.FP8GlobalStateManager,
        autocast_enter=disabled,
        is_fp8_enabled=lambda: False,
        reduce_and_update_fp8_tensors=lambda **_: None,
    )


@contextmanager
def counting_fp8() -> Iterator[list[bool]]:
    """For each `te.autocast` that is open or is entered meanwhile, whether it asks for FP8."""
    te = sys.modules.get("transformer_engine.pytorch.quantization")
    if te is None:
        yield []
        return
    asked, enter = [te.FP8GlobalStateManager.is_fp8_enabled()], te.autocast.__enter__

    def counted(context: Any) -> Any:
        asked.append(context._enabled)
        return enter(context)

    with mock.patch.object(te.autocast, "__enter__", counted):
        yield asked


class CudaOnCpu(TorchFunctionMode):
    """A context in which whatever torch is asked to put on a GPU stays on the CPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def placed(value: Any) -> Any:
            return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

        if func is torch.Tensor.cuda:
            return args[0]
        if kwargs and "device" in kwargs:
            kwargs = kwargs | {"device": placed(kwargs["device"])}
        return func(*(map(placed, args) if func is torch.Tensor.to else args), **(kwargs or {}))


@contextmanager
def plain_attention(model: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(sdpa_kernel(SDPBackend.MATH))
        for config in (vars(module).get("config") for module in model.modules()):
            if "_attn_implementation_internal" in getattr(config, "__dict__", ()):
                undo.enter_context(replaced(config, "_attn_implementation_internal", "eager"))
        if te := sys.modules.get(
            "transformer_engine.pytorch.attention.dot_product_attention.dot_product_attention"
        ):
            undo.callback(te._attention_backends.update, backend_selection_requires_update=True)
            undo.enter_context(mock.patch.dict(os.environ, NVTE_FLASH_ATTN="0", NVTE_FUSED_ATTN="0"))
            te._attention_backends.update(backend_selection_requires_update=True)
        yield


def uses_cuda_graphs() -> bool:
    """Whether compiled code replays CUDA graphs. A new call of such code frees the activations of all earlier ones."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    return bool(
        trees
        and torch.cuda.is_initialized()
        and trees.get_manager(torch.cuda.current_device(), create_if_none_exists=False)
    )
