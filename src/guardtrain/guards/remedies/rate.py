"""For a run whose own updates make it worse."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Self

from torch.optim import Optimizer

from guardtrain.engine.watcher import Context
from guardtrain.errors import InputError
from guardtrain.guards.remedies.remedy import Case, Remedy
from guardtrain.guards.remedies.updates import around_updates

_CUT = 4
"""Halving takes twice as many tries, and each try costs the steps that it goes back."""
_LOWEST = 1e-5
_WARMUP = 50
"""Steps over which a new factor rises from zero. The run may have gone back to before the schedule's own
warm-up, which does not come again."""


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
        now = min((each.factor_at(run.step()) for each in in_force if isinstance(each, cls)), default=1.0)
        has_rate = any(
            group.get("lr") is not None for each in run.optimizers() for group in each.param_groups
        )
        return cls(f"{now / _CUT:.3g}") if has_rate and now / _CUT >= _LOWEST else None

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
        self._run, self._step = run, run.step()
        lowered: list[tuple[dict[str, Any], Any, Any]] = []

        def lower(optimizer: Optimizer) -> None:
            if lowered:  # by a wrapper around this optimizer, which hands its rates on
                return
            for group in optimizer.param_groups:
                if (rate := group.get("lr")) is not None:
                    group["lr"] = rate * self.factor_at(self._step)
                    lowered.append((group, rate, group["lr"]))

        def restore() -> None:
            while lowered:
                group, rate, ours = lowered.pop()
                if group["lr"] is ours:  # or else the optimizer sets its own
                    group["lr"] = rate

        undo.callback(restore)
        undo.enter_context(around_updates(run, after=restore, before=lower))

    def signals(self) -> Mapping[str, float]:
        return {"guards/lr_factor": self.factor_at(self._step)}

    def watching(self) -> AbstractContextManager[object]:
        """Loops differ in whether they count a step before its update or after."""
        self._step = self._run.step()
        return nullcontext()

    def factor_at(self, step: int) -> float:
        return self.factor * (1 if self.found_at is None else min(max(step - self.found_at, 1) / _WARMUP, 1))
