"""Runs a module and its reference on one recorded call, and measures how far apart their results are.

The unit is the reference's own rounding noise: the difference between its result in the call's precision and
its result in a higher one. A higher precision may not fit in memory, or may not exist, as TE has no fp64. The
noise then comes from a second pass whose input is changed by one rounding error, which makes every later
rounding fall differently.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor, nn

from guardtrain.compat import kernels, pytorch
from guardtrain.numerics import rng
from guardtrain.numerics.blocks import is_compiled
from guardtrain.numerics.norms import ABSURD, floats, magnitude, norms
from guardtrain.parity.capture import Call, Results, map_tensors
from guardtrain.parity.cutting import Footprint, Plan, part_of
from guardtrain.parity.fp8 import Fp8Format, Misfit
from guardtrain.parity.modes import FlippedKinks, RoundedMatmuls, WithoutDropout
from guardtrain.parity.noise import noise_ratio, nudged
from guardtrain.parity.pair import Named, Pair, Settings, WeightMap
from guardtrain.parity.rerun import Refusal, refusing, rerun

SUSPECT = 0.25
"""Above this share of the threshold, a ratio is worth a second look."""


class BudgetNote(str):
    """A note on what the memory budget has left out. It is shown whether the two agree or not."""


@dataclass
class Measured:
    ratios: dict[str, float]
    """For each output and gradient, its error in units of rounding noise."""
    reference_is_sound: bool = False
    live_is_sound: bool = True
    replayed: dict[str, float] = field(default_factory=dict)
    """After a careful look, the same ratios between the recorded pass and the live module's own replay of it."""
    gradient_excess: float = 1.0
    """The norm of the live gradients, over that of the reference's."""


def by_direction(ratios: Mapping[str, float]) -> dict[str, float]:
    """The worst ratio of the outputs, and that of the gradients."""
    return {
        direction: max((ratio for name, ratio in ratios.items() if name.startswith(start)), default=0.0)
        for direction, start in (("forward", "output"), ("backward", "gradient"))
    }


class ErrorMeter:
    """Measures the ratios of one call, as often as `Comparison` asks."""

    def __init__(self, pair: Pair, call: Call, settings: Settings) -> None:
        self._pair, self._settings = pair, settings
        self._device = settings.device or call.device
        # A non-finite output gradient comes from a later module, so only the forward pass can be judged.
        is_finite = magnitude(call.output_grads, call.device).item() < math.inf
        self.call = call if is_finite else call.forward_only()
        self.rates: dict[str, set[float]] = {"live": set(), "reference": set()}
        """The dropout rates that each side would have applied."""
        self.notes: list[str] = []
        self.excused_scales: dict[Misfit, float] = {}
        """FP8 scales whose misfit counts as noise."""
        self.in_eval_mode = self._is_careful = False
        self.reruns_eagerly = kernels.uses_cuda_graphs() and is_compiled(pair.live)
        modules = [*pair.live.modules(), *pair.reference.modules()]
        self._has_te = any(map(kernels.can_use_fp8, modules))
        self._has_convolution = any(isinstance(module, pytorch.Convolution) for module in modules)

    def recorded(self, is_careful: bool) -> Measured:
        """Compare the pass that the live module really made with the reference.

        Only a careful look asks whether a pass that drew random numbers has used them, as fused attention draws some
        even without dropout. It also replays the pass.
        """
        self._is_careful = is_careful
        return self._measure(self.call, None, is_recorded=True)

    def again(self, dtype: torch.dtype | None, weights: Named | None = None) -> dict[str, float]:
        """Run both sides again and compare them, in `dtype` or else in the call's own precision."""
        return self._measure(replace(self.call, weights=weights or self.call.weights), dtype).ratios

    def matmul(self, dtype: torch.dtype | None) -> Literal["tf32"] | Fp8Format | None:
        """The format in which matrix products take their operands, if it is coarser than the dtype."""
        chosen = self._settings.matmul
        if dtype is None and self.call.fp8:
            return self.call.fp8.format
        if chosen == "fp8" and not self._has_te:  # which no rerun can turn off
            return Fp8Format()
        on_tensor_cores = self.call.device.type == "cuda" and (
            "tf32" in (torch.backends.cuda.matmul.fp32_precision, torch.backends.fp32_precision)  # type: ignore[attr-defined]
            or self._has_te
            or self._has_convolution
        )
        is_coarse = chosen == "tf32" or on_tensor_cores or self._pair.has_rounded_tables(self.call)
        return "tf32" if is_coarse and (dtype or self.call.dtype) == torch.float32 else None

    def repeats(self) -> bool:
        """Whether two replays of the live module agree, to within what sums in another order would change."""
        first, second = self._replay(self.call), self._replay(self.call)
        eps = torch.finfo(self.call.dtype).eps
        return all((first[name] - t).norm() <= 4 * eps * t.norm() for name, t in second.items())

    def _measure(self, call: Call, dtype: torch.dtype | None, is_recorded: bool = False) -> Measured:
        """Try the plans that save memory first. A module may refuse a cut input or weight, and then gets the whole."""

        def measure(plan: Plan) -> Measured:
            measured = self._measure_with(plan, call, dtype, is_recorded, False)
            sizes, suspect = by_direction(measured.ratios), SUSPECT * self._settings.threshold
            if call.fp8 and dtype is None:
                may_be_noise = suspect / 2 < max(sizes.values()) < math.inf
            else:
                may_be_noise = sizes["forward"] <= suspect < sizes["backward"] < math.inf
            return self._measure_with(plan, call, dtype, is_recorded, True) if may_be_noise else measured

        footprint = Footprint(call, dtype, self._settings.memory_budget)
        *smaller, whole = dict.fromkeys([footprint.plan(), footprint.plan(may_split=False)])
        if whole.cut:  # which a module with a table of fixed length refuses
            smaller, whole = [*smaller, whole], Plan(None)
        for plan in smaller:
            with suppress(Refusal), refusing():
                return measure(plan)
        return measure(whole)

    def _measure_with(
        self, plan: Plan, call: Call, dtype: torch.dtype | None, is_recorded: bool, with_rare_noise: bool
    ) -> Measured:
        """Measure each part of the call that the plan has, and keep each tensor's worst ratio.

        `low` is the reference's result in the precision under test, and `other` is its second result, which
        gives the noise. Values stay on the device until the end, so that the host waits for it only once.
        """
        uses_record = is_recorded and (not plan.bounds or self._is_separable(plan))
        shapes = (
            {n: t.shape for n, t in self._named(call.results).items()} if uses_record and plan.bounds else {}
        )
        found: list[tuple[str, str, Tensor]] = []
        sums: dict[str, list[Tensor]] = {}

        def measure(part: Call) -> Iterator[tuple[str, str, Tensor]]:
            low = self._run_reference_first(part) if is_recorded else self._run("reference", part, dtype)
            live = self._live_results(part) if uses_record else self._run("live", part, dtype)
            other, is_higher = self._run_for_noise(part, dtype, plan.higher)
            rare = self._with_rare_noise(part, dtype, low, other) if with_rare_noise else {}
            is_replayed = uses_record and self._is_careful and not call.fp8
            record, replayed = (self._named(part.results), self._replay(part)) if is_replayed else ({}, {})
            yield "reference", "", magnitude(low, self._device)
            names = sorted(live.keys() & low.keys() & other.keys())
            for side, results in (("live", live), ("reference", low)) if is_recorded else ():
                gradients = [results[n] for n in names if n.startswith("gradient") and n not in shapes]
                yield "gradients", side, norms(gradients, self._device).norm()
            for name in names:
                expected = other[name] if is_higher else low[name]
                noise = rare[name] if name in rare else low[name] - other[name]
                # Such as the input's gradient, which is a sum over the parts.
                if noise.shape == shapes.get(name):
                    _, so_far, its_noise = sums.get(name, (0, 0, 0))
                    sums[name] = [live[name], so_far + expected.to(noise.dtype), its_noise + noise]
                    continue
                yield "ratios", name, self._ratio(name, live[name], expected, noise, dtype)
                if name in record and name in replayed:
                    yield (
                        "replayed",
                        name,
                        self._ratio(name, record[name], replayed[name].to(noise.device), noise, None),
                    )

        for part in plan.calls(call):
            found += measure(part)
        found += [
            ("ratios", name, self._ratio(name, a, b, noise, dtype)) for name, (a, b, noise) in sums.items()
        ]
        found += [("live", "", magnitude(vars(call.results), call.device))] * is_recorded
        self._note_plan(plan, dtype, is_recorded and not uses_record)
        worst: dict[str, dict[str, float]] = defaultdict(dict)
        values = torch.stack([value.to(self._device) for *_, value in found]).nan_to_num(math.inf, math.inf)
        for (kind, name, _), value in zip(found, values.tolist(), strict=True):
            worst[kind][name] = max(value, worst[kind].get(name, 0.0))
        are_sound = worst["reference"][""] < ABSURD, worst["live"].get("", 0) < ABSURD
        excess = worst["gradients"].get("live", 0) / (worst["gradients"].get("reference") or math.inf)
        return Measured(worst["ratios"], *are_sound, worst["replayed"], excess)

    def _with_rare_noise(self, call: Call, dtype: torch.dtype | None, low: Named, other: Named) -> Named:
        """How far rounding could move each result, counting what one pass does not show.

        In FP8 that is by other scales. Otherwise it is by flipping ReLUs, on whichever side shows its own to torch.
        """
        noise = {name: (low[name] - other[name]).abs() for name in low.keys() & other.keys()}
        if call.fp8 and dtype is None:
            for format, allowance in call.fp8.other_draws(self.excused_scales).items():
                drawn = self._run("reference", call, None, format)
                noise = {n: t.maximum(allowance * (drawn[n] - other[n]).abs()) for n, t in noise.items()}
            return noise
        for side in ("reference", "live"):
            flips = FlippedKinks(self._eps(dtype))
            flipped = self._run(side, call, dtype, flips=flips)
            if flips.has_seen_one:
                plain = low if side == "reference" else self._run(side, call, dtype, flips=nullcontext())
                return {n: t + (flipped[n] - plain[n]).abs().to(t) for n, t in noise.items() if n in flipped}
        return noise

    def _eps(self, dtype: torch.dtype | None) -> float:
        return 2.0**-10 if self.matmul(dtype) == "tf32" else torch.finfo(dtype or self.call.dtype).eps

    def _ratio(
        self, name: str, live: Tensor, reference: Tensor, noise: Tensor, dtype: torch.dtype | None
    ) -> Tensor:
        matmul, dtype = self.matmul(dtype), dtype or self.call.dtype
        is_activation = name.startswith(("output", "gradient of input"))
        at_once, eps = max(self._settings.memory_budget // 100, 2**18), torch.finfo(dtype).eps
        if isinstance(matmul, Fp8Format):
            # Its threshold is lower, and only a whole tensor's noise is steady enough for that. A gradient's noise
            # is a single draw, which may be far below what the format allows.
            eps = eps if is_activation else torch.finfo(matmul.backward).eps
            ratio = noise_ratio(live, reference, noise, eps, is_activation, at_once, slack=4)
            # These are sums whose terms may all but cancel, which leaves their rounding errors.
            return ratio / 2 if name.startswith("gradient of input") or reference.ndim == 1 else ratio
        # In 16 bits, two attentions round at other places, and the small gradients of some queries show that most.
        slack = 2 if dtype.itemsize == 2 and not is_activation else 1
        ratio = noise_ratio(live, reference, noise, eps, is_activation, at_once, slack)
        return ratio / self._pair.rope_allowance if dtype == torch.float32 and matmul is None else ratio

    def _is_separable(self, plan: Plan) -> bool:
        """Whether each row of the largest weight makes one column of the output by itself, as in a plain head.

        Only then can a part of the weight be compared with the matching part of the recorded results.
        """
        call, total = self.call.forward_only(), plan.bounds[-1]
        if call.is_random or any(output.shape[-1:] != (total,) for output in call.results.outputs):
            return False
        few, more = (
            self._run("reference", part_of(call, total, slice(0, rows)), torch.float32) for rows in (16, 32)
        )
        return all(bool((more[n][..., :16] - t).norm() <= 1e-2 * t.norm()) for n, t in few.items())

    def _run_reference_first(self, call: Call) -> Named:
        """The reference's first pass. If it is random even without dropout, all passes switch to eval mode."""
        before = rng.capture(self._device)
        low = self._run("reference", call, None)
        has_drawn = self._is_careful and not self.in_eval_mode and rng.has_moved(before, self._device)
        if has_drawn and not torch.equal(low["output"], self._run("reference", call, None)["output"]):
            self.in_eval_mode = True
            self.notes.append(
                "The reference is random even without dropout, so the two were compared in eval mode"
            )
            return self._run("reference", call, None)
        return low

    def _live_results(self, call: Call) -> Named:
        """The recorded results, unless the live module has to run again without its randomness."""
        if self._is_careful and (call.is_random or self.in_eval_mode):
            again = self._run("live", call, None)
            if self.in_eval_mode or self.rates["live"]:
                return again
        return self._named(call.results)

    def _run_for_noise(
        self, call: Call, dtype: torch.dtype | None, higher: torch.dtype | None
    ) -> tuple[Named, bool]:
        """A second result of the reference, and whether it is in a higher precision or from a nudged input."""
        if higher:
            with suppress(Refusal):
                return self._run("reference", call, higher, matmul=None), True
        eps = self._eps(dtype)
        first = floats(call.inputs)[:1]  # later inputs may be masks

        def nudge(tensor: Tensor) -> Tensor:
            return nudged(tensor.to(dtype or tensor.dtype), eps)

        inputs = map_tensors(lambda t: nudge(t) if any(t is each for each in first) else t, call.inputs)
        call = replace(call, inputs=inputs, output_grads=map_tensors(nudge, call.output_grads))
        return self._run("reference", call, dtype, matmul=None), False

    def _replay(self, call: Call) -> Named:
        """Rerun the live module with the random numbers of its recorded forward pass, and with others in backward.

        If activation checkpointing fails to restore the random state, this replay's gradients differ from the
        recorded ones.
        """

        def draw(*_: object) -> None:
            torch.rand(1, device=call.device)

        def prepare(copy: nn.Module) -> None:
            copy.register_forward_hook(draw)
            rng.restore(call.streams or rng.capture(call.device), call.device)

        pair = self._pair
        with _eagerly(self.reruns_eagerly):
            results = rerun(
                pair.live, call.buffers | call.weights, call, arrange=pair.arrange["live"], prepare=prepare
            )
        return self._named(results)

    def _run(
        self,
        side: str,
        call: Call,
        dtype: torch.dtype | None,
        matmul: Fp8Format | Literal["usual"] | None = "usual",
        flips: AbstractContextManager[object] | None = None,
    ) -> Named:
        """One more pass of the live module or the reference, with dropout off."""
        pair, ours = self._pair, side == "live"
        format = self.matmul(dtype) if matmul == "usual" else matmul
        dropout, rounding = WithoutDropout(), RoundedMatmuls(format) if format and not ours else None

        def prepare(copy: nn.Module) -> None:
            if self.in_eval_mode or not ours:
                copy.train(pair.live.training and not self.in_eval_mode)
            dropout.prepare(copy)
            if rounding:
                rounding.prepare(copy)

        with (
            _eagerly(not ours or self.reruns_eagerly or flips is not None),
            dropout if call.is_random or not ours else nullcontext(),
            rounding or nullcontext(),
            flips or nullcontext(),
        ):
            results = rerun(
                pair.live if ours else pair.reference,
                call.buffers | call.weights if ours else pair.reference_state(call.weights, dtype),
                call,
                dtype=dtype,
                device=None if ours else self._settings.device,
                arrange=pair.arrange[side],
                prepare=prepare,
            )
        self.rates[side] |= dropout.rates
        return self._named(results, None if ours else dict)

    def _named(self, results: Results, mapping: WeightMap | None = None) -> Named:
        """All outputs and gradients, under the names that messages use. Weights go by the reference's names."""

        def number(index: int) -> str:
            return f" {index}" if index else ""

        named = {f"output{number(i)}": output for i, output in enumerate(results.outputs)}
        named |= {f"gradient of input{number(i)}": grad for i, grad in results.input_grads.items()}
        # A mapping that joins weights cannot join the gradients if some of those weights are frozen.
        with suppress(KeyError):
            grads = (mapping or self._pair.map_weights)(results.weight_grads)
            named |= {f"gradient of {name}": grad for name, grad in grads.items()}
        return named

    def _note_plan(self, plan: Plan, dtype: torch.dtype | None, ignores_record: bool) -> None:
        notes = []
        if cut := plan.cut:
            prefix = (
                f" and the first {cut.tokens} of {cut.length} positions" if cut.tokens != cut.length else ""
            )
            notes.append(
                f"To fit the memory budget, fp32 passes took {cut.samples} of {cut.batch} samples{prefix}"
            )
        if ignores_record:
            notes.append(
                f"To fit the memory budget, a weight of {plan.bounds[-1]:,} rows was probed in parts. Its rows "
                "depend on each other, so reruns on each part were compared, and not the training pass"
            )
        if plan.need:
            notes.append(
                f"A probed module's weights and their gradients take about {plan.need / 1e9:.2g} GB to compare"
                f"{' in fp32' if dtype else ''}, which is over the memory budget"
            )
        self.notes += [BudgetNote(note) for note in notes if note not in self.notes]


def _eagerly(is_wanted: bool) -> AbstractContextManager[object]:
    return torch.compiler.set_stance("force_eager") if is_wanted else nullcontext()
