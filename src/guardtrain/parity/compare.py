"""Judges one recorded call of a module against its reference: whether they differ, where, and why.

A ratio alone does not tell the cause, and bf16's noise hides small mistakes. So on the first comparison, and
whenever a ratio looks suspect, both sides run again in fp32:

- If they differ in fp32 too, they are different functions, and the cause is `implementation`.
- If the error does not come back when the live module runs again, it is `transient`.
- If it comes back only in low precision, the module amplifies rounding, and the cause is `precision`.
"""

import math
import re
from dataclasses import dataclass, field
from typing import Literal

import torch

from guardtrain.parity.capture import Call
from guardtrain.parity.measure import ErrorMeter
from guardtrain.parity.pair import Pair, Settings
from guardtrain.parity.survey.contrast import Difference

_PART_NAMES = {"attention": re.compile("attention|attn"), "mlp": re.compile("mlp|ffn|feed_forward")}
_SUSPECT, _CLEAR = 0.25, 0.5
"""Shares of the threshold. Above the first, a ratio is worth a second look in fp32. Above the second, it is large
enough to place the error, and to call it transient if it does not repeat."""
_MARGIN = 4
"""The threshold is this many times higher for errors that the noise model lacks: FP8's clipping, and ReLU flips."""
AMPLIFIED_ROUNDING = "They agree in fp32, so this is amplified rounding"
_RECOMPUTED = (
    "Its recomputation for backward differs from its first pass, so its gradients belong to another function. "
    "Activation checkpointing must keep the random state (preserve_rng_state=True), and a pass must change "
    "nothing that the next one reads"
)


class DropoutNote(str):
    """A note that the dropout rates differ. It is dropped if a survey or an audit says that more precisely."""


@dataclass
class Verdict:
    """The result of one comparison."""

    ratio: float
    """The worst error of the training pass, in units of rounding noise."""
    tensor: str | None = None
    """The output or gradient that differs most."""
    cause: Literal["implementation", "precision", "transient"] | None = None
    """None when the two agree."""
    direction: Literal["forward", "backward"] | None = None
    part: str | None = None
    """`attention` or `mlp`, if the difference lies in only one of them."""
    fp32_ratio: float | None = None
    """The worst ratio with both sides in fp32, if they were run so."""
    reference_is_sound: bool = False
    """Whether the reference's results are finite and not absurdly large. The next field is the opposite, for
    the live ones."""
    live_is_unsound: bool = False
    other_dropout: bool = False
    """Whether the two have different dropout rates."""
    notes: list[str] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    """The settings in which the two differ."""
    has_bad_recomputation: bool = False
    """Whether activation checkpointing recomputes something other than the first pass."""
    gradient_excess: float = 1.0
    micro_batch: int = 0


class Comparison:
    def __init__(self, pair: Pair, call: Call, settings: Settings) -> None:
        self._pair, self._threshold = pair, settings.threshold
        self._meter = ErrorMeter(pair, call, settings)

    def verdict(self, thorough: bool, explain: bool = True) -> Verdict:
        """Compare the values, and survey the settings if that could explain or reveal a difference.

        `thorough` compares in fp32 even if nothing is suspect. Without `explain`, only the ratio is found.
        """
        pair = self._pair
        if obstacles := pair.mapping_obstacles():
            return Verdict(math.inf, cause="implementation", direction="forward", differences=obstacles)
        verdict = self._by_values(thorough, explain)
        has_diverged = verdict.cause == "implementation"
        if verdict.has_bad_recomputation or not explain:
            return verdict
        # TF32's noise hides a wrong epsilon in the values. The survey measures it directly.
        is_wanted = thorough and (pair.has_found_mapping or self._meter.matmul(torch.float32) == "tf32")
        if (has_diverged or is_wanted) and (differences := pair.differences(has_diverged)):
            verdict.cause, verdict.differences = "implementation", differences
            verdict.direction = verdict.direction or "forward"
            if any(difference.setting.endswith("dropout") for difference in differences):
                verdict.notes = [note for note in verdict.notes if not isinstance(note, DropoutNote)]
        elif has_diverged and pair.is_surveyed and not verdict.other_dropout and not verdict.live_is_unsound:
            place = {"attention": "attention", "mlp": "the MLP"}.get(
                verdict.part or "", "both branches, or outside them"
            )
            verdict.notes.append(f"No setting that was measured explains it. It lies in {place}")
        return verdict

    def _by_values(self, thorough: bool, explain: bool) -> Verdict:
        meter, threshold = self._meter, self._threshold
        measured = meter.recorded()
        ratios = measured.ratios
        verdict = Verdict(
            max(ratios.values(), default=math.nan),
            reference_is_sound=measured.reference_is_sound,
            live_is_unsound=not measured.live_is_sound,
            other_dropout=meter.rates["live"] != meter.rates["reference"],
            notes=meter.notes,
            gradient_excess=measured.gradient_excess,
        )
        if not explain or not ratios:
            return verdict
        if measured.live_is_sound and (
            self._replay_has_other_gradients(measured.replayed) or self._recomputation_has_other_output()
        ):
            verdict.cause, verdict.direction = "implementation", "backward"
            verdict.ratio = max([verdict.ratio, *measured.replayed.values()])
            verdict.has_bad_recomputation = True
            verdict.notes.append(_RECOMPUTED)
        elif thorough or verdict.other_dropout or verdict.ratio > _SUSPECT * threshold:
            self._find_cause(verdict, ratios)
        return verdict

    def _find_cause(self, verdict: Verdict, ratios: dict[str, float]) -> None:
        """Compare again in fp32. If the two differ, fill in the verdict's cause and place."""
        meter, threshold = self._meter, self._threshold
        in_fp32 = meter.again(torch.float32)
        lasting = self._without_relu_flips(in_fp32)
        verdict.fp32_ratio = max(lasting.values(), default=0.0)
        was_flip = verdict.fp32_ratio <= threshold < max(in_fp32.values(), default=0)
        if was_flip and meter.call.dtype == torch.float32:
            verdict.ratio = verdict.fp32_ratio  # the recorded pass had the same flip

        dtype = None
        if verdict.other_dropout:
            ours, theirs = (sorted(meter.rates[side]) or "off" for side in ("live", "reference"))
            here, there = self._pair.places
            verdict.notes.append(DropoutNote(f"Dropout is {ours} {here} and {theirs} {there}"))
            verdict.cause = "implementation"
        elif verdict.fp32_ratio > threshold:
            verdict.cause, ratios, dtype = "implementation", lasting, torch.float32
        elif verdict.ratio > _CLEAR * threshold and not self._repeats(verdict.ratio):
            verdict.cause = "transient"
        elif verdict.ratio > self._threshold_for_rounding(ratios):
            verdict.cause = "precision"
        else:
            return

        forward = _forward(ratios)
        is_forward = verdict.other_dropout or max(forward.values(), default=0) > _CLEAR * threshold
        verdict.direction = "forward" if is_forward else "backward"
        candidates = forward if is_forward and forward else ratios
        verdict.tensor = max(candidates, key=ratios.__getitem__, default=None)
        verdict.part = self._faulty_part(dtype)

    # ReLU flips. Rounding can put a ReLU's input on the other side of zero. The outputs hardly change, but a few
    # gradients change by their whole size, far beyond the noise. In TF32 that is rare, so it is told from a fault
    # by trying again. In 16 bits it happens in about half of all passes, so that every try may have one. There it
    # gets a higher threshold instead.

    def _may_be_relu_flip(self, ratios: dict[str, float]) -> bool:
        """Whether the outputs agree, and a gradient does not."""
        return max(_forward(ratios).values(), default=0) <= self._threshold < max(ratios.values(), default=0)

    def _threshold_for_rounding(self, ratios: dict[str, float]) -> float:
        """The ratio above which a difference that is gone in fp32 is still reported."""
        has_flips = self._pair.has_relu and self._may_be_relu_flip(ratios)
        return self._threshold * (_MARGIN if has_flips or self._meter.matmul(None) == "fp8" else 1)

    def _without_relu_flips(self, ratios: dict[str, float]) -> dict[str, float]:
        """In TF32, each tensor's lowest ratio under slightly different weights. A flip moves, and a fault stays."""
        meter = self._meter
        for _ in range(3 if meter.matmul(torch.float32) == "tf32" else 0):
            if not self._may_be_relu_flip(ratios):
                break
            weights = {
                n: w.detach() * (1 + 0.02 * torch.randn_like(w)) for n, w in meter.call.weights.items()
            }
            again = meter.again(torch.float32, weights)
            ratios = {name: min(ratio, again.get(name, ratio)) for name, ratio in ratios.items()}
        return ratios

    # Other causes, and the place

    def _replay_has_other_gradients(self, replayed: dict[str, float]) -> bool:
        """Whether a replay with the same random numbers gives the same outputs and other gradients."""
        return max(_forward(replayed).values(), default=1) < 1 and max(replayed.values()) > self._threshold

    def _recomputation_has_other_output(self) -> bool:
        """Whether this call is activation checkpointing's recomputation, and matches no first pass on the
        same input."""
        call = self._meter.call
        if not call.first_passes or self._meter.matmul(None) == "fp8":
            return False
        tolerance = max(4 * torch.finfo(call.dtype).eps, 2e-3)
        # For each first pass, the share of output values that differ, or 2 if it had another input.
        shares = [
            ((y - first_y).abs() > tolerance * (y.abs() + y.abs().median()))
            .float()
            .mean()
            .where((x == first_x).all(), 2)
            for x, y in call.fingerprint()
            for first_x, first_y in call.first_passes
            if (x.shape, y.shape) == (first_x.shape, first_y.shape) and y.numel()
        ]
        return bool(shares) and 0.1 < torch.stack(shares).min().item() <= 1

    def _repeats(self, ratio: float) -> bool:
        """Whether the live module errs about as much when run again. An FP8 pass cannot be rerun, so it is taken to."""
        return self._meter.matmul(None) == "fp8" or max(self._meter.again(None).values()) > ratio / 4

    def _faulty_part(self, dtype: torch.dtype | None) -> str | None:
        """Whether attention or the MLP differs. It finds out by turning each off in turn, with zero weights."""
        weights = self._meter.call.weights
        parts = self._pair.branches() or {
            p: [*filter(named.search, weights)] for p, named in _PART_NAMES.items()
        }
        if not all(parts.values()) or (dtype is None and self._meter.matmul(None) == "fp8"):
            return None
        faulty = []
        for part, other in zip(parts, reversed(parts), strict=True):
            silenced = weights | {name: torch.zeros_like(weights[name]) for name in parts[other]}
            ratios = [
                r
                for name, r in self._meter.again(dtype, silenced).items()
                if not _PART_NAMES[other].search(name)
            ]
            if max(ratios) > _CLEAR * self._threshold:
                faulty.append(part)
        return faulty[0] if len(faulty) == 1 else None


def _forward(ratios: dict[str, float]) -> dict[str, float]:
    return {name: ratio for name, ratio in ratios.items() if name.startswith("output")}
