"""Judges one recorded call of a module against a reference: whether they differ, where, and why."""

import math
import re
from dataclasses import dataclass, field
from typing import Literal

import torch

from guardtrain.parity.capture import Call
from guardtrain.parity.pair import Pair, Settings
from guardtrain.parity.survey.contrast import Difference
from guardtrain.parity.trial import Trial

_PARTS = {"attention": re.compile("attention|attn"), "mlp": re.compile("mlp|ffn|feed_forward")}
SUSPECT = 0.25
"""From this share of the threshold on, a ratio is worth a second look in fp32."""
_MARGIN = 4
"""For what no yardstick models: delayed scaling clips what outgrows its history, and bf16 flips some ReLUs."""
_RECOMPUTED = (
    "Its recomputation for backward differs from its first pass, so its gradients belong to another function. "
    "Activation checkpointing must keep the random state (preserve_rng_state=True), and a pass must change "
    "nothing that the next one reads"
)


@dataclass
class Verdict:
    ratio: float
    """The worst error of the training pass, in units of rounding noise."""
    tensor: str | None = None
    cause: Literal["implementation", "precision", "transient"] | None = None
    """None when the two agree."""
    direction: Literal["forward", "backward"] | None = None
    part: str | None = None
    fp32_ratio: float | None = None
    reference_is_sound: bool = False
    live_is_unsound: bool = False
    other_dropout: bool = False
    notes: list[str] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    """The settings in which the two differ."""
    micro_batch: int = 0


class Comparison:
    def __init__(self, pair: Pair, call: Call, settings: Settings) -> None:
        self._pair, self._threshold = pair, settings.threshold
        self._trial = Trial(pair, call, settings)

    def verdict(self, thorough: bool, explain: bool = True) -> Verdict:
        """`thorough` compares in fp32 even if nothing is suspect. Without `explain`, only the ratio is found."""
        pair = self._pair
        if obstacles := pair.obstacles():
            return Verdict(math.inf, cause="implementation", direction="forward", differences=obstacles)
        verdict = self._by_values(thorough, explain)
        has_diverged = verdict.cause == "implementation"
        if _RECOMPUTED in verdict.notes or not explain:
            return verdict
        # TF32 is too coarse to show a wrong epsilon in the values, and the survey's readings are not.
        is_wanted = thorough and (pair.has_found_mapping or self._trial.matmul(torch.float32) == "tf32")
        if (has_diverged or is_wanted) and (differences := pair.differences(has_diverged)):
            verdict.cause, verdict.differences = "implementation", differences
            verdict.direction = verdict.direction or "forward"
            if any(difference.setting.endswith("dropout") for difference in differences):
                verdict.notes = [note for note in verdict.notes if not note.startswith("Dropout")]
        elif has_diverged and pair.is_surveyed and not verdict.other_dropout and not verdict.live_is_unsound:
            place = {"attention": "attention", "mlp": "the MLP"}.get(
                verdict.part or "", "both branches, or outside them"
            )
            verdict.notes.append(f"No setting that was measured explains it. It lies in {place}")
        return verdict

    def _by_values(self, thorough: bool, explain: bool) -> Verdict:
        trial, threshold = self._trial, self._threshold
        measured = trial.recorded()
        ratios = measured.ratios
        verdict = Verdict(max(ratios.values(), default=math.nan), notes=trial.notes)
        verdict.reference_is_sound, verdict.live_is_unsound = (
            measured.reference_is_sound,
            not measured.live_is_sound,
        )
        other_rates = verdict.other_dropout = trial.rates["live"] != trial.rates["reference"]
        if not explain or not ratios:
            return verdict
        if measured.live_is_sound and (
            self._recomputes_otherwise(measured.replayed) or self._forgets_first_pass()
        ):
            verdict.cause, verdict.direction = "implementation", "backward"
            verdict.ratio = max([verdict.ratio, *measured.replayed.values()])
            verdict.notes.append(_RECOMPUTED)
            return verdict
        if not (thorough or other_rates or verdict.ratio > SUSPECT * threshold):
            return verdict

        wide = trial.again(torch.float32)
        lasting = self._without_kinks(wide) if trial.matmul(torch.float32) == "tf32" else wide
        verdict.fp32_ratio = max(lasting.values(), default=0.0)
        if (
            verdict.fp32_ratio <= threshold < max(wide.values(), default=0)
            and trial.call.dtype == torch.float32
        ):
            verdict.ratio = verdict.fp32_ratio  # the recorded pass met the same kink
        has_kinks = self._pair.has_relu and max(_forward(ratios).values(), default=0) <= threshold
        dtype = None
        if other_rates:
            ours, theirs = (sorted(trial.rates[side]) or "off" for side in ("live", "reference"))
            here, there = self._pair.places
            verdict.notes.append(f"Dropout is {ours} {here} and {theirs} {there}")
            verdict.cause = "implementation"
        elif verdict.fp32_ratio > threshold:
            verdict.cause, ratios, dtype = "implementation", lasting, torch.float32
        elif verdict.ratio > 2 * SUSPECT * threshold and not self._repeats(verdict.ratio):
            verdict.cause = "transient"
        elif verdict.ratio > threshold * (_MARGIN if trial.matmul(None) == "fp8" or has_kinks else 1):
            verdict.cause = "precision"
        else:
            return verdict
        forward = _forward(ratios)
        is_forward = other_rates or max(forward.values(), default=0) > 2 * SUSPECT * threshold
        verdict.direction = "forward" if is_forward else "backward"
        verdict.tensor = max(
            forward if is_forward and forward else ratios, key=ratios.__getitem__, default=None
        )
        verdict.part = self._faulty_part(dtype)
        return verdict

    def _without_kinks(self, ratios: dict[str, float]) -> dict[str, float]:
        """TF32 may put a ReLU's input on the other side of zero, which changes a few gradients in full.

        Under slightly other weights that happens elsewhere or not at all, where a fault stays in its tensor.
        """
        trial, threshold = self._trial, self._threshold
        for _ in range(3):
            if not max(_forward(ratios).values(), default=0) <= threshold < max(ratios.values(), default=0):
                break
            weights = {
                n: w.detach() * (1 + 0.02 * torch.randn_like(w)) for n, w in trial.call.weights.items()
            }
            again = trial.again(torch.float32, weights)
            ratios = {name: min(ratio, again.get(name, ratio)) for name, ratio in ratios.items()}
        return ratios

    def _recomputes_otherwise(self, replayed: dict[str, float]) -> bool:
        """Whether a replay with the same random numbers gives the same outputs and other gradients."""
        return max(_forward(replayed).values(), default=1) < 1 and max(replayed.values()) > self._threshold

    def _forgets_first_pass(self) -> bool:
        """Whether this is a recomputation whose output is unlike that of every first pass on its input."""
        call = self._trial.call
        if not call.first_passes or self._trial.matmul(None) == "fp8":
            return False
        tolerance = max(4 * torch.finfo(call.dtype).eps, 2e-3)
        shares = [
            ((y - first_y).abs() > tolerance * (y.abs() + y.abs().median()))
            .float()
            .mean()
            .where((x == first_x).all(), 2)
            for x, y in call.glimpse()
            for first_x, first_y in call.first_passes
            if (x.shape, y.shape) == (first_x.shape, first_y.shape) and y.numel()
        ]
        return bool(shares) and 0.1 < torch.stack(shares).min().item() <= 1

    def _repeats(self, ratio: float) -> bool:
        """Whether the live module errs about as much when run again. FP8 ends with its context, and cannot be."""
        return self._trial.matmul(None) == "fp8" or max(self._trial.again(None).values()) > ratio / 4

    def _faulty_part(self, dtype: torch.dtype | None) -> str | None:
        """Silence each part in turn with zero weights, and see which one the difference follows."""
        weights = self._trial.call.weights
        parts = self._pair.branches() or {p: [*filter(named.search, weights)] for p, named in _PARTS.items()}
        if not all(parts.values()) or (dtype is None and self._trial.matmul(None) == "fp8"):
            return None
        faulty = []
        for part, other in zip(parts, reversed(parts), strict=True):
            silenced = weights | {name: torch.zeros_like(weights[name]) for name in parts[other]}
            ratios = [
                r for name, r in self._trial.again(dtype, silenced).items() if not _PARTS[other].search(name)
            ]
            if max(ratios) > 2 * SUSPECT * self._threshold:
                faulty.append(part)
        return faulty[0] if len(faulty) == 1 else None


def _forward(ratios: dict[str, float]) -> dict[str, float]:
    return {name: ratio for name, ratio in ratios.items() if name.startswith("output")}
