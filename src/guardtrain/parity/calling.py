"""Adapts the arguments of a recorded call to another module, whose `forward` may take other ones.

Most of this is for Hugging Face's decoder layers. They cannot be called with hidden states alone, since their
model hands them RoPE's tables and the mask, and they append to the key-value cache that they are given.
"""

import copy
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from guardtrain.compat import pytorch
from guardtrain.numerics.blocks import unwrapped

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Arrange = Callable[[tuple[Any, ...], dict[str, Any]], Arguments]


def as_given(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    return args, kwargs


def comes_from(package: str, value: object) -> bool:
    """Whether its class, or one that it inherits from, is defined in `package`."""
    return any(f"{kind.__module__}.".startswith(f"{package}.") for kind in type(value).__mro__)


def is_written_in(module: nn.Module, *packages: str) -> bool:
    """Whether its `forward` is, which a subclass may have replaced."""
    return str(type(module).forward.__module__).startswith(packages)


def te_layers_in(module: nn.Module) -> list[nn.Module]:
    return [each for each in module.modules() if comes_from("transformer_engine.pytorch.transformer", each)]


def is_te_layer(module: nn.Module) -> bool:
    """Whether it is TE's `TransformerLayer`, or holds one."""
    return bool(te_layers_in(module))


def _is_cache(value: object) -> bool:
    return comes_from("transformers.cache_utils", value)


def _first(layer: nn.Module, attribute: str) -> Any:
    """The first value of `attribute` in the layer or in any of its parts."""
    return next((v for m in layer.modules() if (v := getattr(m, attribute, None)) is not None), None)


def for_other_layer(live: nn.Module, other: nn.Module, arrange: Arrange) -> Arrange:
    """`arrange`, but with no cache if `other` has another `layer_idx`, since it would read that layer's keys."""

    def without_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        args = tuple(None if _is_cache(value) else value for value in args)
        return arrange(args, {name: None if _is_cache(value) else value for name, value in kwargs.items()})

    return arrange if _first(live, "layer_idx") == _first(other, "layer_idx") else without_cache


def with_own_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """A Hugging Face layer appends to the cache that it is given, so each pass needs a copy of it."""

    def copied(value: Any, is_inside: bool = False) -> Any:
        if _is_cache(value):
            value = copy.copy(value)
            vars(value).update(copied(vars(value), True))
        elif is_inside and isinstance(value, list):
            value = [copied(each, True) for each in value]
        elif is_inside and isinstance(value, dict):
            value = {key: copied(each, True) for key, each in value.items()}
        return value

    return tuple(map(copied, args)), {name: copied(value) for name, value in kwargs.items()}


class Caller:
    """Leaves out what a module does not take, and adds what a Hugging Face layer gets from its model.

    It serves one module, or fresh builds of it, and keeps none of them alive.
    """

    def __init__(self) -> None:
        self._model: tuple[nn.Module, nn.ModuleList, int] | None = None

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        module = unwrapped(module)
        parameters = inspect.signature(module.forward).parameters
        kinds = [parameter.kind for parameter in parameters.values()]
        if not args and kwargs and next(iter(kwargs)) not in parameters:
            (_, first), *others = kwargs.items()  # the hidden states, under another module's name for them
            args, kwargs = (first,), dict(others)
        if Parameter.VAR_POSITIONAL not in kinds:
            args = args[: sum(kind <= Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)]
        named = {name: value for name, value in kwargs.items() if name in parameters}
        is_bare = len(args) == 1 and named.keys() <= {"attention_mask"} <= parameters.keys()
        if is_bare and is_written_in(module, "transformers.models", "transformers_modules"):
            self._model = self._model or _model_around(module)
        if is_bare and self._model:
            more_args, more_kwargs = self._from_its_model(args[0])
            if not more_args:
                more_kwargs |= {name: value for name, value in named.items() if value is not None}
            return (*args, *more_args), more_kwargs
        return args, kwargs if Parameter.VAR_KEYWORD in kinds else named

    def _from_its_model(self, x: Tensor) -> Arguments:
        """The arguments that the model would give the layer for `x`. It runs a model with no weights up to
        that layer."""
        assert self._model is not None
        model, layers, index = self._model
        seen: list[Arguments] = []

        def record(is_wanted: bool, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if is_wanted:
                seen.append((args, kwargs))
                raise _Recorded
            return hidden

        for number, layer in enumerate(layers):
            layer.forward = partial(record, number == index)
        for module in model.modules():
            for name, weight in pytorch.own_parameters(module).items():
                if weight is not None:
                    zeros = x.new_zeros(()).expand(weight.shape)
                    pytorch.own_parameters(module)[name] = nn.Parameter(zeros, requires_grad=False)
        with torch.no_grad(), suppress(_Recorded):
            model.to(x.device)(inputs_embeds=x.detach(), use_cache=False)
        return seen[0]


class _Recorded(Exception):
    """Ends a model's pass at the layer whose arguments were wanted."""


def _model_around(layer: nn.Module) -> tuple[nn.Module, nn.ModuleList, int] | None:
    """A model without weights for the layer's config, its layers, and the layer's place among them."""

    def on_meta(module: nn.Module, name: str, weight: nn.Parameter | None) -> nn.Parameter | None:
        return None if weight is None else nn.Parameter(weight.to("meta"))

    if (config := _first(layer, "config")) is None:
        return None
    # Its buffers, such as RoPE's frequencies, keep their values. An eager model spells out the mask.
    with register_module_parameter_registration_hook(on_meta), torch.device("cpu"):  # type: ignore[arg-type]
        model = sys.modules["transformers"].AutoModel.from_config(
            copy.deepcopy(config), attn_implementation="eager", dtype=torch.float32
        )
    for layers in model.modules():
        if isinstance(layers, nn.ModuleList) and len(layers) and isinstance(layer, type(layers[0])):
            return model.eval(), layers, min(_first(layer, "layer_idx") or 0, len(layers) - 1)
    return None
