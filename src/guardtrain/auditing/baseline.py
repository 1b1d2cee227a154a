"""Compares passes, by the probe's measure of rounding noise."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from guardtrain.auditing import changes
from guardtrain.auditing.changes import Change
from guardtrain.auditing.trace import Key, Trace, Value
from guardtrain.numerics.norms import ABSURD
from guardtrain.parity.noise import ENOUGH, THRESHOLD, noise_ratio
from guardtrain.records.audit import CannotTell

Select = Callable[[Key, Value], Tensor | bool]
"""Says whether a value is compared, or gives a mask of the rows that are."""


@dataclass
class Baseline:
    """A pass, and its rounding noise. Another pass differs from it where the difference is far beyond that noise."""

    run_pass: Callable[..., Trace]
    """That of the `Subject`."""
    changes: Sequence[Change]
    eps: float
    backward: bool = False
    is_wide: bool = False
    reference: Trace = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        self.reference = self.reference or self.run()
        if not math.isfinite(self.reference.loss):
            raise CannotTell("the loss is not finite")

    def run(self, *more: Change) -> Trace:
        return self.run_pass(*self.changes, *more, backward=self.backward)

    @cached_property
    def nudged(self) -> Trace:
        return self.run(partial(changes.nudged, eps=self.eps))

    def first_to_vary(self, *more: Change) -> Key | None:
        """Run the same pass again. Whatever varies is in the noise too, so that is capped at half of the digits."""
        other, values = self.run(*more), self.reference.values
        # A bias's gradient may be all noise.
        keys = (key for key in values if key.kind != "gradient" or len(values[key].shape) > 1)
        key = next(
            (key for key in keys if self.differs(key, other.values.get(key), cap=self.eps**0.5 / 4)), None
        )
        return Key("loss") if key and key.kind == "gradient" and other.loss != self.reference.loss else key

    def require_repeatable(self) -> None:
        if self._varies:
            raise CannotTell("the same pass gives another result when it runs again")

    @cached_property
    def _varies(self) -> bool:
        return self.first_to_vary() is not None

    def differs(
        self,
        key: Key,
        value: Value | None,
        rows: Tensor | bool = True,
        as_a_rule: bool = False,
        cap: float = 0.0,
    ) -> bool:
        """Whether `value` differs from the reference's, in these rows of it.

        `as_a_rule` overlooks the worst quarter of the rows. Where all roundings fall differently, some tokens go to
        other experts and some inputs to the other side of a ReLU.
        """
        ours = self.reference.values[key]
        if value is None or value.shape != ours.shape or torch.equal(ours.excerpt[rows], value.excerpt[rows]):
            return False
        beside = self.nudged.values.get(key)
        if beside is None or beside.shape != ours.shape:
            return False
        other, reference, nudged = (
            x.excerpt[rows].reshape(-1, x.excerpt.shape[-1]).double() for x in (value, ours, beside)
        )
        noise = nudged - reference
        reference = reference.where(reference.abs() < ABSURD, math.nan)  # masks say "never" in many ways
        if not other[reference.isfinite()].isfinite().all():
            return True
        size = reference.nan_to_num().square().mean().sqrt()
        if as_a_rule:
            errors = (other - reference).nan_to_num(0, 0, 0).norm(dim=1)
            typical = errors.argsort()[: math.ceil(0.75 * len(errors))]
            other, reference, noise = other[typical], reference[typical], noise[typical]
            if key.kind != "gradient":  # the best rows may be those that are almost zero
                noise = noise.abs().clamp(min=self.eps * size.item() / 4)
        if (as_a_rule and size < ABSURD**-2) or (reference.numel() < ENOUGH and not self.is_wide):
            return False  # fp32 itself runs out of digits, or there is too little to tell the noise from
        noise = noise.clamp(-cap * size, cap * size) if cap else noise
        return bool(noise_ratio(other, reference, noise, self.eps, is_activation=True) > THRESHOLD)

    def first_difference(
        self, other: Trace, select: Select | None = None, as_a_rule: bool = False
    ) -> Key | None:
        for key, value in self.reference.values.items():
            if self.differs(key, other.values.get(key), select(key, value) if select else True, as_a_rule):
                return key
        return None

    def noise_of_loss(self) -> float:
        return abs(self.nudged.loss - self.reference.loss)

    def loss_differs(self, other: Trace) -> bool:
        """On any rank."""
        losses = torch.tensor([other.loss, self.reference.loss, self.noise_of_loss()], dtype=torch.float64)
        return bool(noise_ratio(losses[0], losses[1], losses[2], self.eps, is_activation=True) > THRESHOLD)

    def owner(self, key: Key | None) -> str | None:
        return self.reference.values[key].owner if key else None
