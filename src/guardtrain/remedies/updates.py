"""Remedies that change the optimizer's updates: a lower learning rate, and leaving out rows that blow up.

Neither can be tested on the step that failed, since the harm was done by earlier updates. So the run is
rolled back, and the steps that follow show whether the remedy works. Both work with any optimizer in any loop.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from guardtrain.core.guard import Run
from guardtrain.core.measurement import Measurement
from guardtrain.core.optimizers import identity, own_states
from guardtrain.errors import InputError, choices
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import Hook, matches
from guardtrain.numerics.norms import ABSURD, floats
from guardtrain.remedies.remedy import Case, Remedy, is_widespread

_RATE_DIVISOR = 4
"""Each try divides the rate by this. Halving would take twice as many tries, and each costs a rollback."""
_LOWEST_FACTOR = 1e-5
_WARMUP_STEPS = 50
"""Steps over which a new factor rises from zero. The weights may have gone back to before the schedule's own
warm-up, and the schedule does not go back with them."""
_ROW_GROWTH = 10
"""A row has blown up if an element of it is this many times the whole weight's last norm, taken as at least 1."""
_FROZEN_STEPS = 20
"""After this many steps in a row with every row left out, the weight is not training, and the remedy is undone."""


class LowerRate(Remedy):
    """For an unstable run: multiplies the learning rate by a factor, which is its `target`.

    The optimizer's groups hold the lower rate only during the update. A scheduler would otherwise overwrite
    it, or compute its next rate from it and so apply the factor twice.
    """

    name = "rate"

    @property
    def factor(self) -> float:
        return float(self.target)

    @property
    def change(self) -> str:
        return f"the learning rate is {self.factor:.3g} times that of the schedule"

    @classmethod
    def candidates(cls, case: Case, run: Run) -> Iterator[Self]:
        if case.is_unstable and (lower := cls.after(case.in_force, run)):
            yield lower

    @classmethod
    def after(cls, in_force: Sequence[Remedy], run: Run) -> Self | None:
        """The next lower rate after the one in force. None if that would be too low, or the optimizer has no rate."""
        now = min((each.factor_at(run.step()) for each in in_force if isinstance(each, cls)), default=1.0)
        has_rate = any(group.get("lr") is not None for each in run.optimizers for group in each.param_groups)
        return (
            cls(f"{now / _RATE_DIVISOR:.3g}") if has_rate and now / _RATE_DIVISOR >= _LOWEST_FACTOR else None
        )

    def replaces(self, other: Remedy) -> bool:
        return isinstance(other, LowerRate)

    def should_have_prevented(self, case: Case) -> bool:
        return case.is_unstable

    def apply(self, run: Run, undo: ExitStack) -> None:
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

        self._restore = restore
        undo.callback(restore)
        undo.enter_context(_around_updates(run, after=restore, before=lower))

    def after_update(self) -> None:
        self._restore()

    def signals(self) -> Mapping[str, float]:
        return {"guards/lr_factor": self.factor_at(self._step)}

    def before_pass(self) -> None:
        """Note the step during its pass, because loops differ in whether they count it before its update or after."""
        self._step = self._run.step()

    def factor_at(self, step: int) -> float:
        return self.factor * (
            1 if self.found_at is None else min(max(step - self.found_at, 1) / _WARMUP_STEPS, 1)
        )


class MendRows(Remedy):
    """For a weight whose rows, or their optimizer state, blow up again after a rollback.

    The usual cause is an optimizer that mishandles the embedding of a rare token. After each update, a row
    that has blown up gets its last value back from a copy, and its optimizer state is reset. All rows of the
    weight are watched, since the next rare token will do the same. Each rank mends its own shard, with no
    collective and without waiting for the device.
    """

    name = "rows"

    @property
    def change(self) -> str:
        return f"a row of {self.target} that blows up keeps its last value, and its optimizer state is reset"

    @classmethod
    def candidates(cls, case: Case, run: Run) -> Iterator[Self]:
        finding = case.incident.finding
        weights = [name for name, weight in run.state.weights.items() if weight.is_trained]
        if not finding.is_bad_value or finding.scope != "state" or finding.where not in weights:
            return
        is_known = case.is_repeat or any(isinstance(remedy, cls) for remedy in case.in_force)
        if (is_known or case.halts) and not (case.is_unstable or is_widespread(case.incident)):
            yield cls(str(finding.where))

    def should_have_prevented(self, case: Case) -> bool:
        finding = case.incident.finding
        return finding.is_bad_value and finding.scope == "state" and matches(self.target, finding.where or "")

    def apply(self, run: Run, undo: ExitStack) -> None:
        weights = run.state.weights
        self._run, self._names = run, [name for name in weights if matches(self.target, name)]
        if not self._names:
            raise InputError(f"no weight matches {self.target!r}. {choices(self.target, list(weights)[:40])}")
        self.rolled_back()
        self._share_left_out = torch.zeros((), device=run.device)
        self._frozen_for = 0

    def rolled_back(self) -> None:
        weights = self._run.model.parameters
        self._kept = {n: shards.local(weights[n]).detach().clone() for n in self._names if n in weights}

    def before_pass(self) -> None:
        """Mend before each pass too, since something other than the optimizer may have written to the weights."""
        self.after_update()

    @torch.no_grad()
    def after_update(self) -> None:
        weights, states = self._run.model.parameters, own_states(self._run.optimizers).values()
        for name in (name for name in self._kept if name in weights):
            part = shards.local(weights[name]).data
            if self._kept[name].shape != part.shape:
                self._kept[name] = part.clone()
            if not part.numel():
                continue
            kept, limit = self._kept[name], _ROW_GROWTH * self._kept[name].float().norm().clamp(min=1)
            tensors = [shards.local(t) for state in states for t in floats(state.get(weights[name], ()))]
            bad = _rows_beyond(part, limit)
            for tensor in tensors:
                if tensor.shape == part.shape:
                    bad |= _rows_beyond(tensor, ABSURD)
            torch.where(bad, kept, part, out=kept)
            part.copy_(kept)
            # State of another shape, as Adafactor's is, has no matching rows. Only its bad elements are reset.
            for tensor in tensors:
                tensor.masked_fill_(bad if tensor.shape == part.shape else ~(tensor.abs() < ABSURD), 0)
            self._share_left_out = self._share_left_out + bad.float().mean().to(
                self._share_left_out.device
            ) / len(self._names)

    def signals(self) -> Mapping[str, Tensor]:
        return {self._key: self._share_left_out}

    @property
    def _key(self) -> str:
        return f"guards/rows_left_out/{self.target}"

    def failure(self, measurement: Measurement) -> str | None:
        self._share_left_out = torch.zeros_like(self._share_left_out)
        self._frozen_for = self._frozen_for + 1 if measurement.signals.get(self._key, 0) > 0.999 else 0
        return (
            f"Every row has been left out for {_FROZEN_STEPS} steps."
            if self._frozen_for >= _FROZEN_STEPS
            else None
        )


def _rows_beyond(tensor: Tensor, limit: Tensor | float) -> Tensor:
    """Which rows hold a NaN or reach `limit`, as a mask that broadcasts. Each element of a vector counts as a row."""
    sizes = tensor.abs().amax(tuple(range(1, tensor.ndim)), keepdim=True) if tensor.ndim > 1 else tensor.abs()
    return ~(sizes.float() < limit)


@contextmanager
def _around_updates(
    run: Run, after: Callable[[], None], before: Callable[[Optimizer], None]
) -> Iterator[None]:
    """Call `before` and `after` around each update of the run's optimizers. `after` may be called more often.

    Lightning runs forward and backward inside `optimizer.step`, as its closure, and a skipped step raises
    from there. So `after` is also called before the closure, and `before` again once it has returned.
    """

    is_on = True

    def begin(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if identity(optimizer) not in map(identity, run.optimizers):
            return None
        before(optimizer)

        def unhooked(closure: Any) -> Any:
            def evaluate() -> Any:
                after()
                loss = closure()
                if is_on:  # the remedy may have been undone meanwhile
                    before(optimizer)
                return loss

            return evaluate if callable(closure) else closure

        return (
            (args[0], *map(unhooked, args[1:2]), *args[2:]),
            {key: unhooked(value) if key == "closure" else value for key, value in kwargs.items()},
        )

    def end(optimizer: Optimizer, *_: Any) -> None:
        if identity(optimizer) in map(identity, run.optimizers):
            after()

    with register_optimizer_step_pre_hook(Hook(begin)), register_optimizer_step_post_hook(Hook(end)):
        try:
            yield
        finally:
            is_on = False
