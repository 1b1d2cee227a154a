"""An optimizer with a flaw that blows up rare tokens' embeddings, for the recipes that show such an incident."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from guardtrain.numerics.shards import local


class RowMomentum(torch.optim.Optimizer):
    """Moves each row of a weight by `lr` along its momentum, whatever the momentum's size.

    A row whose gradient stays zero, as a rare token's embedding does, has a momentum that decays until
    its squares underflow. Without `eps` it is then divided by zero, and `nan_to_num`, which is there for
    rows that never had a gradient, turns the infinity into a finite 3e38.
    """

    def __init__(self, params: ParamsT, lr: float, momentum: float = 0.9, eps: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "eps": eps})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in (p for p in group["params"] if p.grad is not None):
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                rows = local(state["momentum"]).lerp_(local(weight.grad), 1 - group["momentum"])
                size = (rows.square().sum(-1, keepdim=True) if rows.ndim > 1 else rows.square()).sqrt()
                local(weight).sub_((rows / (size + group["eps"])).nan_to_num(), alpha=group["lr"])
        return loss
