"""Runs a module and its reference on one recorded call, and measures how far apart their results are.

The unit is the reference's own rounding noise: the difference between its result in the call's precision and
its result in a higher one. A higher precision may not fit in memory, or may not exist, as TE has no fp64. The
noise then comes from a second pass whose input is changed by one rounding error, which makes every later
rounding fall differently.
"""

import math
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from guardtrain.compat import pytorch
from guardtrain.numerics import rng
from guardtrain.numerics.norms import ABSURD, floats, magnitude, norms
from guardtrain.parity.capture import Call, Results, map_tensors
from guardtrain.parity.cutting import Footprint, Plan, part_of
from guardtrain.parity.modes import MatmulFormat, RoundedMatmuls, WithoutDropout
from guardtrain.parity.noise import noise_ratio, nudged
from guardtrain.parity.pair import Named, Pair, Settings, WeightMap
from guardtrain.parity.rerun import REFUSALS, rerun


class BudgetNote(str):
    """A note on what the memory budget has left out. It is shown whether the two agree or not."""


@dataclass
class Measured:
    ratios: dict[str, float]
    """For each output and gradient, its error in units of rounding noise."""
    reference_is_sound: bool = False
    live_is_sound: bool = True
    replayed: dict[str, float] = field(default_factory=dict)
    """For a pass that drew random numbers, the same ratios against the live module's own replay of it."""
    gradient_excess: float = 1.0
    """The norm of the live gradients, over that of the reference's."""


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
        self._in_eval_mode = False

    def recorded(self) -> Measured:
        """Compare the pass that the live module really made with the reference."""
        return self._measure(self.call, None, is_recorded=True)

    def again(self, dtype: torch.dtype | None, weights: Named | None = None) -> dict[str, float]:
        """Run both sides again and compare them, in `dtype` or else in the call's own precision."""
        return self._measure(replace(self.call, weights=weights or self.call.weights), dtype).ratios

    def matmul(self, dtype: torch.dtype | None) -> MatmulFormat | None:
        """The format in which matrix products take their operands, if it is coarser than the dtype."""
        modules = [*self._pair.live.modules(), *self._pair.reference.modules()]
        chosen = self._settings.matmul
        if dtype is None and (chosen == "fp8" or any(vars(module).get("fp8") is True for module in modules)):
            return "fp8"
        on_tensor_cores = self.call.device.type == "cuda" and (
            "tf32" in (torch.backends.cuda.matmul.fp32_precision, torch.backends.fp32_precision)  # type: ignore[attr-defined]
            or any("fp8_meta" in vars(m) or isinstance(m, pytorch.Convolution) for m in modules)
        )
        is_coarse = chosen == "tf32" or on_tensor_cores or self._pair.has_rounded_tables(self.call)
        return "tf32" if is_coarse and (dtype or self.call.dtype) == torch.float32 else None

    def _measure(self, call: Call, dtype: torch.dtype | None, is_recorded: bool = False) -> Measured:
        """Try the plans that save memory first. A module may refuse a cut input or weight, and then gets the whole."""
        footprint = Footprint(call, dtype, self._settings.memory_budget)
        *smaller, whole = dict.fromkeys([footprint.plan(), footprint.plan(may_split=False)])
        if whole.cut:  # which a module with a table of fixed length refuses
            smaller, whole = [*smaller, whole], Plan(None)
        for plan in smaller:
            with suppress(*REFUSALS):
                return self._measure_with(plan, call, dtype, is_recorded)
        return self._measure_with(whole, call, dtype, is_recorded)

    def _measure_with(self, plan: Plan, call: Call, dtype: torch.dtype | None, is_recorded: bool) -> Measured:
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

        is_higher = False

        def ratio(name: str, live: Tensor, low: Tensor, other: Tensor) -> Tensor:
            return self._ratio(name, live, other if is_higher else low, low - other, dtype)

        def measure(part: Call) -> Iterator[tuple[str, str, Tensor]]:
            nonlocal is_higher
            low = self._run_reference_first(part) if is_recorded else self._run("reference", part, dtype)
            live = self._live_results(part) if uses_record else self._run("live", part, dtype)
            other, is_higher = self._run_for_noise(part, dtype, plan.higher)
            yield "reference", "", magnitude(low, self._device)
            names = sorted(live.keys() & low.keys() & other.keys())
            for side, results in (("live", live), ("reference", low)) if is_recorded else ():
                gradients = [results[n] for n in names if n.startswith("gradient") and n not in shapes]
                yield "gradients", side, norms(gradients, self._device).norm()
            for name in names:
                if low[name].shape == shapes.get(
                    name
                ):  # such as the input's gradient, which is a sum over the parts
                    _, lows, others = sums.get(name, (0, 0, 0))
                    sums[name] = [live[name], lows + low[name].to(other[name].dtype), others + other[name]]
                else:
                    yield "ratios", name, ratio(name, live[name], low[name], other[name])
            if uses_record and part.is_random and part.output_grads and self.matmul(None) != "fp8":
                live, replayed = self._named(part.results), self._replay(part)
                for name in (name for name in names if name in live):
                    noise = low[name] - other[name]
                    yield "replayed", name, self._ratio(name, live[name], replayed[name], noise, None)

        for part in plan.calls(call):
            found += measure(part)
        found += [("ratios", name, ratio(name, *tensors)) for name, tensors in sums.items()]
        found += [("live", "", magnitude(vars(call.results), call.device))] * is_recorded
        self._note_plan(plan, dtype, is_recorded and not uses_record)
        worst: dict[str, dict[str, float]] = {
            "ratios": {},
            "replayed": {},
            "reference": {},
            "gradients": {"live": 0.0, "reference": 0.0},
            "live": {"": 0.0},
        }
        values = torch.stack([value.to(self._device) for *_, value in found]).nan_to_num(math.inf, math.inf)
        for (kind, name, _), value in zip(found, values.tolist(), strict=True):
            worst[kind][name] = max(value, worst[kind].get(name, 0.0))
        are_sound = worst["reference"][""] < ABSURD, worst["live"][""] < ABSURD
        excess = worst["gradients"]["live"] / (worst["gradients"]["reference"] or math.inf)
        return Measured(worst["ratios"], *are_sound, worst["replayed"], excess)

    def _ratio(
        self, name: str, live: Tensor, reference: Tensor, noise: Tensor, dtype: torch.dtype | None
    ) -> Tensor:
        dtype = dtype or self.call.dtype
        is_activation = name.startswith(("output", "gradient of input"))
        at_once = max(self._settings.memory_budget // 1000, 2**18)
        ratio = noise_ratio(live, reference, noise, torch.finfo(dtype).eps, is_activation, at_once)
        is_exact = dtype == torch.float32 and self.matmul(dtype) is None
        return ratio / self._pair.rope_allowance if is_exact else ratio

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
        # Fused attention draws random numbers even at a dropout rate of 0, so a second pass has to tell.
        has_drawn = rng.has_moved(before, self._device) and not self._in_eval_mode
        if has_drawn and not torch.equal(low["output"], self._run("reference", call, None)["output"]):
            self._in_eval_mode = True
            self.notes.append(
                "The reference is random even without dropout, so the two were compared in eval mode"
            )
            return self._run("reference", call, None)
        return low

    def _live_results(self, call: Call) -> Named:
        """The recorded results, unless both sides are random in the same way and so have to run without randomness."""
        if call.is_random or self._in_eval_mode:
            again = self._run("live", call, None)
            if self._in_eval_mode or self.rates["live"] == self.rates["reference"] != set():
                return again
        return self._named(call.results)

    def _run_for_noise(
        self, call: Call, dtype: torch.dtype | None, higher: torch.dtype | None
    ) -> tuple[Named, bool]:
        """A second result of the reference, and whether it is in a higher precision or from a nudged input."""
        if higher:
            with suppress(*REFUSALS):
                return self._run("reference", call, higher, is_rounded=False), True
        eps = torch.finfo(dtype or call.dtype).eps
        first = floats(call.inputs)[:1]  # later inputs may be masks

        def nudge(tensor: Tensor) -> Tensor:
            return nudged(tensor.to(dtype or tensor.dtype), eps)

        inputs = map_tensors(lambda t: nudge(t) if any(t is each for each in first) else t, call.inputs)
        call = replace(call, inputs=inputs, output_grads=map_tensors(nudge, call.output_grads))
        return self._run("reference", call, dtype, is_rounded=False), False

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
        return self._named(
            rerun(pair.live, call.weights, call, arrange=pair.arrange["live"], prepare=prepare)
        )

    def _run(self, side: str, call: Call, dtype: torch.dtype | None, is_rounded: bool = True) -> Named:
        """One more pass of the live module or the reference, with dropout off."""
        pair, ours = self._pair, side == "live"
        matmul = self.matmul(dtype) if is_rounded and not ours else None
        dropout, rounding = WithoutDropout(), RoundedMatmuls(matmul) if matmul else None

        def prepare(copy: nn.Module) -> None:
            if self._in_eval_mode or not ours:
                copy.train(pair.live.training and not self._in_eval_mode)
            dropout.prepare(copy)
            if rounding:
                rounding.prepare(copy)

        with (
            nullcontext() if ours else torch.compiler.set_stance("force_eager"),
            dropout if call.is_random or not ours else nullcontext(),
            rounding or nullcontext(),
        ):
            results = rerun(
                pair.live if ours else pair.reference,
                call.weights if ours else pair.reference_state(call.weights, dtype),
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
