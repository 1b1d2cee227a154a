"""Running statistics that one batch has spoiled. Training does not use them, so its loss shows nothing.

A norm layer's running variance jumps, and then falls in every step until that batch is forgotten. After a jump to a
new level of the data, it goes on rising, and then wanders.
"""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from guardtrain.core.guard import Run
from guardtrain.numerics import shards
from guardtrain.numerics.norms import norms, send

_JUMP, _BACK = 4.0, 2.0
"""Factors above the earlier size."""
_SURE = 3
"""By so many steps must falls outnumber rises, or rises falls."""


@dataclass
class Jump:
    """It goes into checkpoints."""

    step: int
    where: str | None
    factor: float
    before: dict[str, float] = field(default_factory=dict)
    """The norm of each running variance."""
    falls: int = 0

    def follow(self, factor: float) -> bool:
        """Whether it is still one to worry about."""
        self.falls = min(self.falls + (1 if factor < self.factor else -1), 2 * _SURE)
        self.factor = factor
        return factor > _BACK and self.falls > -_SURE

    def has_spoiled(self, is_last: bool) -> bool:
        return self.falls >= (0 if is_last else _SURE)


class Variances:
    """Each layer is compared with itself, on the device, since their scales have nothing in common."""

    def __init__(self, run: Run, jump: Jump | None) -> None:
        self._run, self._now = run, (list[str](), torch.zeros(0))
        before = jump.before if jump else {}
        self._before = list(before), send(torch.tensor(list(before.values())), run.device)

    def live(self) -> dict[str, Tensor]:
        found = self._run.state.buffers.statistics().items()
        return {name: shards.local(each) for name, each in found if name.endswith("running_var")}

    def growth(self) -> Tensor | float:
        """The largest, since the last step or else since before the jump."""
        live = self.live()
        names, sizes = self._now = list(live), norms(list(live.values()), self._run.device)
        return (sizes / self._before[1]).max() if names and names == self._before[0] else 0.0

    def accept(self, step: int, factor: float, jump: Jump | None) -> Jump | None:
        """All ranks call this together, with their mean `growth`. It is 0 while the layers are in eval mode."""
        if jump and (not factor or jump.follow(factor)):
            return jump
        if jump is None and _JUMP < factor < math.inf:
            names, sizes = self._before
            worst = self._run.gather("Naming a norm layer", self._worst).values()
            return Jump(
                step, max(worst, default=(0, None))[1], factor, dict(zip(names, sizes.tolist(), strict=True))
            )
        self._before = self._now
        return None

    def _worst(self) -> tuple[float, str] | None:
        (names, now), (earlier, before) = self._now, self._before
        return (
            max(zip((now / before).tolist(), names, strict=True), default=None) if names == earlier else None
        )
