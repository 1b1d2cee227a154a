"""Finds values that are finite but absurd, long before the loss would show them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, PositiveFloat

from guardtrain.core.detection import OutOfRange, bad_loss, first_beyond
from guardtrain.core.findings import Finding
from guardtrain.core.guard import Guard, options
from guardtrain.core.measurement import Measurement
from guardtrain.numerics import shards
from guardtrain.numerics.norms import ABSURD
from guardtrain.records import older

_GROWTH = 100.0
_INITIAL = 3.0
"""No initialisation gives larger elements than this, on average."""
_HEADROOM = 1e6
"""How many times their first size the gradients may reach."""


@dataclass
class _Memory:
    norms: dict[str, float] = field(default_factory=dict)
    """Of the trained weights, after the last step."""
    first: dict[str, float] = field(default_factory=dict)
    """The first step's `gradients` and learning `rate`, which give the units of the problem."""


@options
class BlowupGuard(Guard):
    """Finds values that are finite but far too large to be real, and a weight whose norm jumps in one step.

    A flipped bit or a division by almost zero can leave 1e37 in a weight, and the loss may not show it for
    hundreds of steps. This guard treats such a value like a NaN. A bad gradient is retried and then
    skipped, and bad weights or optimizer state are rolled back. Its events have the kind `blowup`.

    The default limits allow for the units of your problem, which its first step shows: the gradient on unscaled
    prices starts in the trillions. A limit that you pass is used as it stands.

    Example:
        blowup = guardtrain.BlowupGuard(limit=1e6, growth=20)
        L.Trainer(max_steps=10, callbacks=guardtrain.default_guards(blowup)).fit(model, loader)

    Args:
        limit: The norm that no loss, gradient, trained weight or running statistic may reach. Optimizer state may
            reach its square. By default the limit is 1e12, and holds only for weights and gradients. For gradients
            it is then a million times their size in the first step, if that is more.
        growth: The factor by which a weight's norm may not grow in one step. A norm below 1 counts as 1. By
            default it is 100, and a weight may always reach the size that an initialisation or a first update
            gives.
    """

    limit: PositiveFloat | None = None
    growth: Annotated[float, Field(gt=1)] | None = None

    needs_recovery = True

    def __post_init__(self) -> None:
        self.memory = _Memory()

    @contextmanager
    def attached(self) -> Iterator[None]:
        self._generation: int | None = None
        """That of the weights whose norms are in memory. One that has been replaced may have any size."""
        yield

    def check(self, measurement: Measurement) -> Finding | None:
        is_comparable = measurement.has_state and self._generation in (None, self.run.state.generation)
        if is_comparable and (jump := self._jump(measurement)):
            return jump
        limit = self.limit or ABSURD
        of_gradients = self.limit or max(ABSURD, _HEADROOM * self.memory.first.get("gradients", ABSURD))
        limits: dict[Any, float] = {"weights": limit, "settings": limit, "gradients": of_gradients}
        limits["optimizer"] = of_gradients * of_gradients  # optimizers keep squares of gradients
        if self.limit is None:
            return first_beyond(measurement, limits)
        found = first_beyond(measurement, limits | {"statistics": limit, "earlier statistics": limit})
        return found or (None if bad_loss(measurement) else bad_loss(measurement, limit))

    def _jump(self, measurement: Measurement) -> Finding | None:
        now, before, growth = measurement.weight_norms, self.memory.norms, self.growth or _GROWTH
        grown = [name for name, old in before.items() if growth * max(old, 1) < now.get(name, 0) < math.inf]
        limits = {name: max(growth * max(before[name], 1), self._ordinary_norm(name)) for name in grown}
        limits = {name: limit for name, limit in limits.items() if now[name] > limit}
        if not limits:
            return None
        name = next(iter(limits))
        message = f"The norm of {name} has grown from {before[name]:.3g} to {now[name]:.3g} in one step"
        return OutOfRange(message, "blowup", "state", "optimizer", name, category="weights", limit=limits)

    def _ordinary_norm(self, name: str) -> float:
        """A weight may start near zero, and be initialised late. SGD then moves it by the rate times its gradient,
        and Adam moves each element by the rate."""
        if self.growth is not None:
            return 0.0
        first, of_ones = self.memory.first, math.sqrt(math.prod(self.run.state.weights[name].shape))
        update = first["rate"] * max(first["gradients"], of_ones) if first else 0.0
        return max(_INITIAL * of_ones, _GROWTH * update)

    def accept(self, measurement: Measurement) -> None:
        self._note_norms(measurement)
        if not self.memory.first and measurement.grad_norm:
            groups = (group for optimizer in self.run.optimizers for group in optimizer.param_groups)
            rate = max(shards.gather(max((float(group.get("lr") or 0) for group in groups), default=0.0)))
            self.memory.first = {"gradients": measurement.grad_norm, "rate": rate}

    def after_step(self, measurement: Measurement) -> None:
        self._note_norms(measurement)

    def _note_norms(self, measurement: Measurement) -> None:
        if measurement.has_state:
            self.memory.norms = self.run.trained_norms(measurement)
            self._generation = self.run.state.generation

    def rolled_back(self, step: int) -> None:
        self.memory.norms = {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(older.blowup_guard(state_dict))
