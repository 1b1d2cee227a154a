"""Hyperparameters that are out of range. Constructors check some, but schedulers and parameter groups get past them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from guardtrain.core.optimizers import is_foreign
from guardtrain.numerics.blocks import named_modules
from guardtrain.numerics.norms import is_opaque
from guardtrain.records.mistake import Mistake

_UPPER_BOUNDS = {"lr": torch.inf, "eps": torch.inf, "weight_decay": torch.inf, "betas": 1.0, "momentum": 1.0}
_ROUNDING = 1e-15
"""A schedule that ends at zero may miss it by this much."""


def _values(optimizers: Sequence[Optimizer]) -> Iterator[tuple[str, str, float, dict[str, Any]]]:
    for optimizer in optimizers:
        for index, group in enumerate(optimizer.param_groups):
            for key in _UPPER_BOUNDS:
                values = group.get(key)
                for value in values if isinstance(values, tuple | list) else (values,):
                    if isinstance(value, float | int) and not isinstance(value, bool):
                        yield f"optimizer.param_groups.{index}.{key}", key, value, group


def out_of_range(optimizers: Sequence[Optimizer]) -> Iterator[Mistake]:
    for where, key, value, group in _values(optimizers):
        if key == "weight_decay" and isinstance(rate := group.get("lr"), float) and rate * value >= 1:
            message = (
                f"{where} times the learning rate is {rate * value:.3g}, so each step wipes the weights out."
            )
            yield Mistake("range of weight_decay", "optimizer", where, f"{message} Keep it far below 1.")
        if value < -_ROUNDING or value >= _UPPER_BOUNDS[key]:
            valid = "from 0 to below 1" if _UPPER_BOUNDS[key] == 1 else "0 or more"
            message = f"{where} is {value:.4g}, and must be {valid}. Check the optimizer and its schedule."
            yield Mistake(f"range of {key}", "optimizer", where, message)


def of_modules(model: nn.Module) -> Iterator[Mistake]:
    for name, module in named_modules(model).items():
        momentum = getattr(module, "momentum", None)
        if hasattr(module, "running_mean") and isinstance(momentum, float) and not 0 <= momentum <= 1:
            message = f"The momentum of {name} is {momentum:.4g}. It must be from 0 to 1, or its statistics run away."
            yield Mistake("range of momentum", "init", name, message)


def too_small(optimizers: Sequence[Optimizer]) -> Iterator[tuple[Mistake, list[Tensor]]]:
    """Each eps that rounds to zero, with the weights for which it does. It is harmless while they are frozen.

    torch's optimizers compute in the dtype of the weights. Others may keep wider state.
    """
    for where, key, value, group in _values([each for each in optimizers if not is_foreign(each)]):
        if key != "eps" or value <= 0 or group.get("fused"):
            continue
        for dtype in {w.dtype for w in group["params"] if w.is_floating_point() and not is_opaque(w)}:
            if torch.tensor(value, dtype=dtype) == 0:
                message = (
                    f"The optimizer's eps of {value:.3g} is zero in {str(dtype)[6:]}, so a small gradient makes "
                    f"its update NaN. Keep the weights in fp32 with mixed precision, or raise eps to "
                    f"{torch.finfo(dtype).tiny:.0e}."
                )
                weights = [weight for weight in group["params"] if weight.dtype is dtype]
                yield Mistake("size of eps", "optimizer", where, message), weights
