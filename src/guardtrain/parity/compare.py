"""Judges one recorded call of a module against its reference: whether they differ, where, and why.

A ratio alone does not tell the cause, and bf16's noise hides small mistakes. So on the first comparison, and
whenever a ratio looks suspect, the live module replays the call, and both sides run again in fp32:

- If the replay gives something else than the call did, the cause is `transient` where the call was bound to repeat,
  and `state` where it may have read more than its weights and inputs.
- If the two sides differ in fp32 too, they are different functions, and the cause is `implementation`.
- If they differ only in low precision, the module amplifies rounding, and the cause is `precision`.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch

from guardtrain.parity.capture import Call
from guardtrain.parity.fp8 import Fp8Format, Misfit
from guardtrain.parity.measure import SUSPECT, ErrorMeter, Measured, by_direction
from guardtrain.parity.pair import Pair, Settings
from guardtrain.parity.survey.contrast import Difference
from guardtrain.parity.survey.layout import BRANCH_WORDS

_PART_NAMES = {"attention": re.compile("attention|attn"), "mlp": re.compile("mlp|ffn|feed_forward")}
_CLEAR = 0.5
"""Above this share of the threshold, an error is large enough to be placed, and to be missed in a replay."""
_FP8 = 0.25
"""The threshold's share in FP8. That noise is so large that a gradient of zeros is only about 6 times it."""
AMPLIFIED_ROUNDING = "They agree in fp32, so this is amplified rounding"
_RECOMPUTED = (
    "Its recomputation for backward differs from its first pass, so its gradients belong to another function. "
    "Activation checkpointing must keep the random state (preserve_rng_state=True), and a pass must change "
    "nothing that the next one reads"
)
_STALE_CASTS = (
    "It used copies of its weights that autocast had cached. Put autocast around the forward pass alone"
)
_HIDDEN_STATE = (
    "A copy of it agrees, so it reads more than its weights and inputs. Look for a cache that goes stale"
)
_ONLY_COMPILED = "Uncompiled, it agrees. Leave it uncompiled, or compile it without CUDA graphs"


class DropoutNote(str):
    """A note that the dropout rates differ. It is dropped if a survey or an audit says that more precisely."""


@dataclass
class Verdict:
    """The result of one comparison."""

    ratio: float
    """The worst error of the training pass, in units of rounding noise. NaN if it could not be judged."""
    tensor: str | None = None
    """The output or gradient that differs most."""
    cause: Literal["implementation", "precision", "transient", "state"] | None = None
    """None when the two agree."""
    direction: Literal["forward", "backward"] | None = None
    part: str | None = None
    """`attention` or `mlp`, if the difference lies in only one of them."""
    fp32_ratio: float | None = None
    """The worst ratio with both sides in fp32, if they were run so."""
    sizes: dict[str, float] = field(default_factory=dict)
    """The worst ratio by direction, as under `forward` and `fp32 forward`."""
    threshold: float = math.inf
    """For `ratio`."""
    reference_is_sound: bool = False
    """Whether the reference's results are finite and not absurdly large. The next field is the opposite, for
    the live ones."""
    live_is_unsound: bool = False
    other_dropout: bool = False
    """Whether the two have different dropout rates."""
    notes: list[str] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    """The settings in which the two differ."""
    is_explained: bool = False
    """Whether a note gives the cause, so that the settings need no survey."""
    gradient_excess: float = 1.0
    fp8_shares: list[float] = field(default_factory=list)
    """In the worst FP8 layer, the shares of the gradient that underflowed and that saturated."""
    micro_batch: int = 0


class Comparison:
    def __init__(self, pair: Pair, call: Call, settings: Settings) -> None:
        self._pair, self._settings, self._fp8 = pair, settings, call.fp8
        self._meter = ErrorMeter(pair, call, settings)

    def verdict(self, thorough: bool, known: Mapping[str, float] | None = None) -> Verdict:
        """Compare the values, and survey the settings if that could explain or reveal a difference.

        `thorough` compares in fp32 even if nothing is suspect. Ratios up to twice the `known` sizes are not suspect.
        """
        pair = self._pair
        if obstacles := pair.mapping_obstacles():
            return Verdict(math.inf, cause="implementation", direction="forward", differences=obstacles)
        verdict = self._by_values(thorough, known)
        has_diverged = verdict.cause == "implementation"
        if verdict.is_explained:
            return verdict
        # TF32's noise hides a wrong epsilon in the values. The survey measures it directly.
        is_wanted = thorough and (pair.has_found_mapping or self._meter.matmul(torch.float32) == "tf32")
        if (has_diverged or is_wanted) and (differences := pair.differences(has_diverged)):
            verdict.cause, verdict.differences = "implementation", differences
            verdict.direction = verdict.direction or "forward"
            if any(difference.setting.endswith("dropout") for difference in differences):
                verdict.notes = [note for note in verdict.notes if not isinstance(note, DropoutNote)]
        elif has_diverged and pair.is_surveyed and not verdict.other_dropout and not verdict.live_is_unsound:
            place = BRANCH_WORDS.get(verdict.part or "", "both branches, or outside them")
            verdict.notes.append(f"No setting that was measured explains it. It lies in {place}")
        return verdict

    def _threshold(self, dtype: torch.dtype | None) -> float:
        return self._settings.threshold * (_FP8 if isinstance(self._meter.matmul(dtype), Fp8Format) else 1)

    def _by_values(self, thorough: bool, known: Mapping[str, float] | None) -> Verdict:
        meter, cache, fp8 = self._meter, self._pair.cache, self._fp8
        is_modelled, is_careful = not fp8 or fp8.format is not None, thorough or cache.is_random
        misfits = fp8.misfits() if fp8 else {}
        excused, cache.excused = cache.excused, {*misfits}
        meter.excused_scales = {each: reach for each, reach in misfits.items() if each not in excused}

        def is_suspect(measured: Measured) -> bool:
            least, sizes = SUSPECT * self._settings.threshold, by_direction(measured.ratios)
            return any(size > max(least, 2 * (known or {}).get(name, 0)) for name, size in sizes.items())

        measured = meter.recorded(is_careful) if is_modelled else Measured({})
        if not is_careful and is_suspect(measured):
            measured = meter.recorded(is_careful=True)
        cache.is_random |= bool(meter.rates["live"] or meter.rates["reference"] or meter.in_eval_mode)
        verdict = Verdict(
            max(measured.ratios.values(), default=math.nan),
            sizes=by_direction(measured.ratios),
            threshold=self._threshold(None),
            reference_is_sound=measured.reference_is_sound,
            live_is_unsound=not measured.live_is_sound,
            notes=meter.notes,
            gradient_excess=measured.gradient_excess,
            fp8_shares=fp8.worst_shares() if fp8 else [],
        )
        if is_modelled and not measured.ratios:
            return verdict
        if self._blame_replay(verdict, measured, excused):
            return verdict
        is_new_dropout = known is None and meter.rates["live"] != meter.rates["reference"]
        if thorough or is_new_dropout or is_suspect(measured):
            self._find_cause(verdict, measured.ratios, sorted(misfits.keys() - meter.excused_scales.keys()))
        return verdict

    def _blame_replay(self, verdict: Verdict, measured: Measured, excused: set[object]) -> bool:
        """If the live module does not repeat its own pass, fill in why, and return True."""
        meter, cache, clear = self._meter, self._pair.cache, _CLEAR * self._settings.threshold
        gaps = by_direction(measured.replayed)
        has_other_gradients = cache.is_random and gaps["forward"] < 1 and gaps["backward"] > 2 * clear
        if measured.live_is_sound and (has_other_gradients or self._recomputation_has_other_output()):
            verdict.cause, verdict.direction, note = "implementation", "backward", _RECOMPUTED
        elif max(gaps.values()) <= clear or (verdict.ratio <= clear and not cache.is_random):
            return False
        elif meter.reruns_eagerly:
            if cache.is_random:  # compiled code draws other numbers
                return False
            verdict.cause, note = "implementation", _ONLY_COMPILED
        elif meter.call.has_cached_casts:
            verdict.cause, note = "state", _STALE_CASTS
        elif not meter.repeats():
            return False
        else:
            cache.excused.add("transient")
            verdict.cause, note = ("state", _HIDDEN_STATE) if "transient" in excused else ("transient", "")
        verdict.ratio, verdict.is_explained = max(verdict.ratio, *gaps.values()), True
        verdict.notes += [note] * bool(note)
        if not verdict.direction:
            self._place(verdict, measured.replayed, clear)
        return True

    def _find_cause(self, verdict: Verdict, ratios: dict[str, float], stuck: list[Misfit]) -> None:
        """Compare again in fp32. If the two differ, fill in the verdict's cause and place."""
        meter = self._meter
        in_fp32 = meter.again(torch.float32)
        verdict.fp32_ratio = max(in_fp32.values(), default=0.0)
        verdict.sizes |= {f"fp32 {direction}": size for direction, size in by_direction(in_fp32).items()}
        verdict.other_dropout = meter.rates["live"] != meter.rates["reference"]
        if verdict.other_dropout:
            ours, theirs = (sorted(meter.rates[side]) or "off" for side in ("live", "reference"))
            here, there = self._pair.places
            verdict.notes.append(DropoutNote(f"Dropout is {ours} {here} and {theirs} {there}"))
        if stuck and verdict.ratio > verdict.threshold:
            self._blame_fp8(verdict, ratios, stuck)
        elif verdict.fp32_ratio > self._threshold(torch.float32):
            verdict.cause = "implementation"
            self._place(verdict, in_fp32, _CLEAR * self._threshold(torch.float32))
            verdict.part = self._faulty_part(torch.float32)
        elif verdict.other_dropout:
            verdict.cause, verdict.direction = "implementation", "forward"
        elif verdict.ratio > verdict.threshold and not self._fp8:
            verdict.cause = "precision"
            self._place(verdict, ratios, _CLEAR * verdict.threshold)
            verdict.part = self._faulty_part(None)
        elif verdict.ratio > verdict.threshold:
            self._blame_fp8(verdict, ratios, stuck)

    def _blame_fp8(self, verdict: Verdict, ratios: dict[str, float], stuck: list[Misfit]) -> None:
        verdict.cause, verdict.is_explained = "precision", True
        self._place(verdict, ratios, verdict.threshold)
        stuck = [each for each in stuck if each.direction == verdict.direction] or stuck
        verdict.direction = stuck[0].direction if stuck else verdict.direction
        lost = [
            f"{s:.0%} of a gradient {what}"
            for s, what in zip(verdict.fp8_shares, ("underflows", "saturates"), strict=False)
            if s >= 0.005
        ]
        cause = (
            f"The {stuck[0].direction} FP8 scale of {stuck[0].layer or 'the layer'} does not follow its tensor"
            if stuck
            else "They agree without FP8, whose rounding is less than this. Look for a stale scale or cache"
        )
        verdict.notes.append(", and ".join([cause, *lost]) if stuck else ". ".join([cause, *lost]))

    def _place(self, verdict: Verdict, ratios: dict[str, float], clear: float) -> None:
        verdict.direction = "forward" if by_direction(ratios)["forward"] > clear else "backward"
        candidates = [name for name in ratios if verdict.direction == "backward" or name.startswith("output")]
        verdict.tensor = max(candidates, key=ratios.__getitem__, default=None)

    def _recomputation_has_other_output(self) -> bool:
        """Whether this call is activation checkpointing's recomputation, and matches no first pass on the
        same input."""
        call = self._meter.call
        if not call.first_passes or self._fp8:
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

    def _faulty_part(self, dtype: torch.dtype | None) -> str | None:
        """Whether attention or the MLP differs. It finds out by turning each off in turn, with zero weights."""
        weights = self._meter.call.weights
        parts = self._pair.branches() or {
            p: [*filter(named.search, weights)] for p, named in _PART_NAMES.items()
        }
        if not all(parts.values()):
            return None
        faulty = []
        for part, other in zip(parts, reversed(parts), strict=True):
            silenced = weights | {name: torch.zeros_like(weights[name]) for name in parts[other]}
            ratios = self._meter.again(dtype, silenced)
            worst = max(ratio for name, ratio in ratios.items() if not _PART_NAMES[other].search(name))
            if worst > _CLEAR * self._threshold(dtype):
                faulty.append(part)
        return faulty[0] if len(faulty) == 1 else None
