"""Judges one recorded call of a module against a reference implementation.

The yardstick is the reference's own rounding error: its result in the call's precision against its
result in a higher one.
"""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn

from guardtrain.compat import pytorch
from guardtrain.numerics import rng
from guardtrain.numerics.blocks import plain_name
from guardtrain.numerics.norms import all_sound, floats, peak
from guardtrain.parity.capture import Call, Results
from guardtrain.parity.modes import MatmulFormat, RoundedMatmuls, WithoutDropout
from guardtrain.parity.noise import noise_ratio
from guardtrain.parity.rerun import Cut, rerun

WeightMap = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]
Named = dict[str, Tensor]

_PARTS = {"attention": re.compile("attention|attn"), "mlp": re.compile("mlp|ffn|feed_forward")}
SUSPECT = 0.25
"""From this share of the threshold on, a ratio is worth a second look in fp32."""
_ASSUMED_ROUNDINGS = 2
"""The noise, in epsilons, when neither side can run in a higher precision."""
_FP8_MARGIN = 4
"""Delayed scaling clips whatever outgrows its history, which the FP8 yardstick does not model."""


class CutNote(str):
    """A note that only a part of the input was compared, which holds whether the two agree or not."""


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


@dataclass(frozen=True)
class Settings:
    threshold: float
    memory_budget: int
    mapping: WeightMap = dict
    device: torch.device | None = None
    matmul: MatmulFormat | None = None


def _ratio(name: str, subject: Tensor, reference: Tensor, noise: Tensor, eps: float) -> float:
    return noise_ratio(
        subject, reference, noise, eps, is_activation=name.startswith(("output", "gradient of input"))
    )


def shared_buffers(live: nn.Module, reference: nn.Module, dtype: torch.dtype | None) -> Named:
    """The live buffers that the reference expects to load, and its own others in the precision of the live ones."""
    ours = {plain_name(name): buffer for name, buffer in live.named_buffers()}
    # Not by state_dict(): on a sharded module it would free the weights that backward still needs.
    loaded = {
        plain_name(f"{prefix}.{name}".lstrip("."))
        for prefix, module in reference.named_modules()
        for name in pytorch.persistent_buffer_names(module)
    }
    return {
        name: ours[name] if name in loaded else buffer.to(ours[name].device, dtype or ours[name].dtype)
        for name, buffer in ((plain_name(n), b) for n, b in reference.named_buffers())
        if name in ours and (name in loaded or buffer.is_floating_point())
    }


class Comparison:
    def __init__(self, live: nn.Module, reference: nn.Module, call: Call, settings: Settings) -> None:
        self._live, self._reference, self._settings = live, reference, settings
        # A bad gradient from above is some other module's doing.
        if not all(abs(peak(grad)) < math.inf for grad in call.output_grads.values()):
            call = call.forward_only()
        self._call = call
        self._rates: dict[str, set[float]] = {}
        self._evaluate = False
        self._notes: list[str] = []

    def verdict(self, thorough: bool, explain: bool = True) -> Verdict:
        """`thorough` compares in fp32 even if nothing is suspect. Without `explain`, only the ratio is found."""
        if problem := self._mapping_problem():
            return Verdict(math.inf, cause="implementation", direction="forward", notes=[problem])
        threshold = self._settings.threshold
        ratios, sound = self._judge_live()
        verdict = Verdict(max(ratios.values(), default=0.0), reference_is_sound=sound, notes=self._notes)
        verdict.live_is_unsound = not all_sound(vars(self._call.results))
        other_rates = verdict.other_dropout = self._rates.get("live", set()) != self._rates["reference"]
        if not explain or not (thorough or other_rates or verdict.ratio > SUSPECT * threshold):
            return verdict

        wide = self._judge_rerun(torch.float32)
        verdict.fp32_ratio = max(wide.values(), default=0.0)
        dtype = None
        if other_rates:
            ours, theirs = (sorted(self._rates.get(side, ())) or "off" for side in ("live", "reference"))
            self._notes.append(f"Dropout is {ours} here and {theirs} in the reference")
            verdict.cause = "implementation"
        elif verdict.fp32_ratio > threshold:
            verdict.cause, ratios, dtype = "implementation", wide, torch.float32
        elif verdict.ratio > 2 * SUSPECT * threshold and not self._repeats(verdict.ratio):
            verdict.cause = "transient"
        elif verdict.ratio > threshold * (_FP8_MARGIN if self._matmul(None) == "fp8" else 1):
            verdict.cause = "precision"
        else:
            return verdict
        forward = {name: ratio for name, ratio in ratios.items() if name.startswith("output")}
        is_forward = other_rates or max(forward.values(), default=0) > 2 * SUSPECT * threshold
        verdict.direction = "forward" if is_forward else "backward"
        verdict.tensor = max(
            forward if is_forward and forward else ratios, key=ratios.__getitem__, default=None
        )
        verdict.part = self._faulty_part(dtype)
        return verdict

    def _repeats(self, ratio: float) -> bool:
        """Whether the live module errs about as much when run again. FP8 ends with its context, and cannot be."""
        return self._matmul(None) == "fp8" or max(self._judge_rerun(None).values()) > ratio / 4

    def _mapping_problem(self) -> str | None:
        try:
            given = self._settings.mapping(self._call.weights)
        except (KeyError, RuntimeError) as error:
            return f"Its parameters do not map to the reference's ({error!r})"
        wanted = {plain_name(name): weight for name, weight in self._reference.named_parameters()}
        odd = sorted(
            n
            for n in given.keys() | wanted.keys()
            if n not in given or n not in wanted or given[n].shape != wanted[n].shape
        )
        return f"Its parameters do not map to the reference's: {', '.join(odd)}" if odd else None

    def _run(
        self,
        side: str,
        dtype: torch.dtype | None,
        cut: Cut | None = None,
        matmul: MatmulFormat | None = None,
        state: Named | None = None,
    ) -> Named:
        """One more pass of the live module or the reference, with dropout off."""
        state, ours = state or self._call.weights, side == "live"
        dropout, rounding = WithoutDropout(), RoundedMatmuls(matmul) if matmul else None

        def prepare(copy: nn.Module) -> None:
            if self._evaluate or not ours:
                copy.train(self._live.training and not self._evaluate)
            dropout.prepare(copy)
            if rounding:
                rounding.prepare(copy)

        with (
            nullcontext() if ours else torch.compiler.set_stance("force_eager"),
            dropout if self._call.is_random or not ours else nullcontext(),
            rounding or nullcontext(),
        ):
            results = rerun(
                self._live if ours else self._reference,
                state if ours else self._reference_state(state, dtype),
                self._call,
                dtype=dtype,
                device=None if ours else self._settings.device,
                cut=cut,
                prepare=prepare,
            )
        self._rates[side] = self._rates.get(side, set()) | dropout.rates
        return self._named(results, self._settings.mapping if ours else dict)

    def _reference_state(self, state: Named, dtype: torch.dtype | None) -> Named:
        return shared_buffers(self._live, self._reference, dtype) | dict(self._settings.mapping(state))

    def _named(self, results: Results, mapping: WeightMap) -> Named:
        def number(index: int) -> str:
            return f" {index}" if index else ""

        named = {f"output{number(i)}": output for i, output in enumerate(results.outputs)}
        named |= {f"gradient of input{number(i)}": grad for i, grad in results.input_grads.items()}
        # A mapping that joins weights cannot join the gradients if some of those weights are frozen.
        with suppress(KeyError):
            named |= {f"gradient of {name}": grad for name, grad in mapping(results.weight_grads).items()}
        return named

    def _judge_live(self) -> tuple[dict[str, float], bool]:
        call = self._call
        device = self._settings.device or call.device
        before = rng.capture(device)
        matmul = self._matmul(None)
        low = self._run("reference", None, matmul=matmul)
        # Random beyond dropout, as stochastic depth is? Fused attention draws numbers even at a rate of 0.
        if rng.has_moved(before, device) and not torch.equal(
            low["output"], self._run("reference", None, matmul=matmul)["output"]
        ):
            self._evaluate = True
            low = self._run("reference", None, matmul=matmul)
            self._notes.append("Both are random, so they were compared in eval mode")
        subject = self._named(call.results, self._settings.mapping)
        if call.is_random or self._evaluate:
            again = self._run("live", None)
            if self._evaluate or self._rates["live"] == self._rates["reference"] != set():
                subject = again
        sound = all_sound(low)
        return self._ratios(subject, low, None, None), sound

    def _judge_rerun(self, dtype: torch.dtype | None, state: Named | None = None) -> dict[str, float]:
        cut = self._cut(torch.float64) if dtype else None
        low = self._run("reference", dtype, cut, self._matmul(dtype), state)
        return self._ratios(self._run("live", dtype, cut, None, state), low, dtype, cut, state)

    def _ratios(
        self,
        subject: Named,
        low: Named,
        dtype: torch.dtype | None,
        cut: Cut | None,
        state: Named | None = None,
    ) -> dict[str, float]:
        """`subject` against the reference, whose result for the same input and precision is `low`."""
        eps = torch.finfo(dtype or self._call.dtype).eps
        higher = torch.float32 if eps > torch.finfo(torch.float32).eps else torch.float64
        small, matmul = cut or self._cut(higher), self._matmul(dtype)
        for side in ("reference", "live"):  # TE has no fp64, so the noise may have to come from the other
            with suppress(KeyError, RuntimeError, TypeError, AssertionError):
                high = self._run(side, higher, small, None, state)
                break
        else:
            level = _ASSUMED_ROUNDINGS * (torch.finfo(torch.float16).eps if matmul == "tf32" else eps)
            return {
                n: _ratio(n, subject[n], low[n], low[n] * level, eps) for n in subject.keys() & low.keys()
            }
        direct = side == "reference" and small == cut
        rough = low if direct else self._run(side, dtype, small, matmul, state)
        ratios = {}
        for name in subject.keys() & low.keys() & high.keys():
            noise = rough[name].to(high[name].device) - high[name]
            if small != cut:  # only the noise's level carries over to the whole input
                noise = low[name].to(noise.dtype) * (noise.norm() / high[name].norm().clamp_min(1e-30))
            ratios[name] = _ratio(name, subject[name], (high if direct else low)[name], noise, eps)
        return ratios

    def _matmul(self, dtype: torch.dtype | None) -> MatmulFormat | None:
        """The format in which matrix products take their operands, if it is coarser than the dtype."""
        modules = [*self._live.modules(), *self._reference.modules()]
        chosen = self._settings.matmul
        if dtype is None and (chosen == "fp8" or any(vars(module).get("fp8") is True for module in modules)):
            return "fp8"
        on_tensor_cores = self._call.device.type == "cuda" and (
            "tf32" in (torch.backends.cuda.matmul.fp32_precision, torch.backends.fp32_precision)  # type: ignore[attr-defined]
            or any("fp8_meta" in vars(m) or isinstance(m, pytorch.Convolution) for m in modules)
        )
        is_fp32 = (dtype or self._call.dtype) == torch.float32
        return "tf32" if is_fp32 and (chosen == "tf32" or on_tensor_cores) else None

    def _cut(self, dtype: torch.dtype) -> Cut | None:
        """The largest part of the input whose pass in `dtype` should fit the memory budget."""
        first = next(iter(floats(self._call.inputs)), None)
        if first is None or first.ndim < 2:
            return None
        batch, length = first.shape[0], first.shape[1] if first.ndim == 3 else None
        width = first[0].numel() // (length or 1)
        widest = max((max(w.shape, default=0) for w in self._call.weights.values()), default=0)

        def estimate(samples: int, tokens: int) -> int:
            scores = 3 * max(4, width // 64) * tokens if length else 0
            return dtype.itemsize * samples * tokens * (16 * width + 4 * widest + scores)

        samples, tokens = batch, length or 1
        while estimate(samples, tokens) > self._settings.memory_budget and (samples > 1 or tokens >= 32):
            samples, tokens = (samples // 2, tokens) if samples > 1 else (1, tokens // 2)
        if (samples, tokens) == (batch, length or 1):
            return None
        prefix = f" and the first {tokens} of {length} positions" if length and tokens < length else ""
        note = CutNote(
            f"To fit the memory budget, {str(dtype)[6:]} passes took {samples} of {batch} samples{prefix}"
        )
        if note not in self._notes:
            self._notes.append(note)
        return Cut(batch, length, samples, length and tokens)

    def _faulty_part(self, dtype: torch.dtype | None) -> str | None:
        """Silence each part in turn with zero weights, and see which one the difference follows."""
        if dtype is None and self._matmul(None) == "fp8":
            return None
        faulty = []
        for part, silenced in zip(_PARTS, reversed(_PARTS.values()), strict=True):
            if not any(map(silenced.search, self._call.weights)):
                return None
            state = {
                n: torch.zeros_like(w) if silenced.search(n) else w for n, w in self._call.weights.items()
            }
            ratios = [
                ratio for name, ratio in self._judge_rerun(dtype, state).items() if not silenced.search(name)
            ]
            if max(ratios) > 2 * SUSPECT * self._settings.threshold:
                faulty.append(part)
        return faulty[0] if len(faulty) == 1 else None
