"""For a run whose own updates make it worse."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

from torch.optim import Optimizer

from guardtrain.engine.watcher import Context
from guardtrain.errors import InputError
from guardtrain.guards.remedies.remedy import Case, Remedy
from guardtrain.guards.remedies.updates import around_updates

_CUT = 4
"""Halving takes twice as many tries, and each try costs the steps that it goes back."""
_LOWEST = _CUT**-5


class LowerRate(Remedy):
    """Its target is the factor. The groups hold the lower rate only during the update, so no scheduler sees it."""

    name = "rate"

    @property
    def factor(self) -> float:
        return float(self.target)

    @property
    def change(self) -> str:
        return f"the learning rate is {self.factor:.3g} times that of the schedule"

    @classmethod
    def candidates(cls, case: Case, run: Context) -> Iterator[Self]:
        if case.is_unstable and (lower := cls.after(case.in_force, run)):
            yield lower

    @classmethod
    def after(cls, in_force: Sequence[Remedy], run: Context) -> Self | None:
        """The next lower one, if there is any."""
        now = min((remedy.factor for remedy in in_force if isinstance(remedy, cls)), default=1.0)
        has_rate = any(
            group.get("lr") is not None for each in run.optimizers() for group in each.param_groups
        )
        return cls(repr(now / _CUT)) if has_rate and now / _CUT >= _LOWEST else None

    def replaces(self, other: Remedy) -> bool:
        return isinstance(other, LowerRate)

    def should_have_prevented(self, case: Case) -> bool:
        return case.is_unstable

    def apply(self, run: Context, undo: ExitStack) -> None:
        try:
            if not 0 < self.factor < math.inf:
                raise ValueError
        except ValueError:
            raise InputError("it needs a positive factor, as in rate:0.25.") from None
        lowered: list[tuple[dict[str, Any], Any, Any]] = []

        def lower(optimizer: Optimizer) -> None:
            if lowered:  # by a wrapper around this optimizer, which hands its rates on
                return
            for group in optimizer.param_groups:
                if (rate := group.get("lr")) is not None:
                    group["lr"] = rate * self.factor
                    lowered.append((group, rate, group["lr"]))

        def restore() -> None:
            while lowered:
                group, rate, ours = lowered.pop()
                if group["lr"] is ours:  # or else the optimizer sets its own
                    group["lr"] = rate

        undo.callback(restore)
        undo.enter_context(around_updates(run, after=restore, before=lower))

    def signals(self) -> Mapping[str, float]:
        return {"guards/lr_factor": self.factor}
