"""Logs the step, block and tensor at which a module leaves its reference implementation."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import nn

from guardtrain.engine.findings import Divergence, Incident
from guardtrain.engine.loop import Purpose
from guardtrain.engine.measurement import Measurement
from guardtrain.engine.watcher import Experiments, Reference
from guardtrain.errors import InputError, choices
from guardtrain.guards.base import Guard, options
from guardtrain.numerics import rng, shards
from guardtrain.numerics.blocks import block_of, matches, named_modules, talks_to_other_ranks
from guardtrain.numerics.norms import all_sound, floats
from guardtrain.parity.capture import Call, capturing
from guardtrain.parity.compare import Comparison, Verdict
from guardtrain.parity.modes import MatmulFormat
from guardtrain.parity.pair import Known, Pair, Settings, WeightMap, as_weight_map, weights_of
from guardtrain.parity.trial import CutNote
from guardtrain.records.event import Event


@options
class DivergenceProbe(Guard):
    """Compares modules with a trusted reference on the run's own inputs, forward and backward.

    It logs the first step at which they differ by more than rounding explains, and where.
    """

    modules: str | Sequence[str] = Field(kw_only=False)
    """Globs over module names, in which `*` stops at a dot."""
    reference: Callable[[nn.Module], nn.Module] | None = Field(None, kw_only=False)
    """Builds the trusted twin of a live module, or is the twin of all. By default, the module, uncompiled."""
    every_n_steps: PositiveInt = 200
    """The first step and every retried step are probed as well."""
    from_step: NonNegativeInt = 0
    """Nothing before this step is probed."""
    mapping: Mapping[str, str] | WeightMap | None = None
    """From the live module's parameter names to the twin's, or a function that rearranges the tensors.
    Without it, weights go by name if the names match, and are otherwise paired by experiment."""
    device: str | None = None
    """Where the twin runs. By default, beside the live module."""
    threshold: Annotated[float, Field(gt=1)] = 16.0
    """The error, in units of the twin's own rounding error, that counts as a divergence."""
    fp32_every_probe: bool = False
    """Compare in fp32 at every probe, not only at the first and at suspect ones."""
    matmul: MatmulFormat | None = None
    """Allow for `tf32` or `fp8` matrix products where the probe cannot tell by itself."""
    memory_budget_gb: PositiveFloat = 2.0
    """For one comparison: weights, gradients and activations. Reruns take part of the input to stay in it."""
    audit: Callable[[nn.Module], Sequence[str]] | None = None
    """Returns a sentence for each setting that makes a live module differ from its twin."""
    halt: bool = False

    def __post_init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._reported: set[str] = set()
        self._only_rounding: set[str] = set()
        """Those of the reported modules that agree with their reference in fp32."""
        self._last_agreed: dict[str, int] = {}

    @property
    def state_key(self) -> str:
        return self._generate_state_key(modules=self.modules, device=self.device)

    @contextmanager
    def attached(self) -> Iterator[None]:
        found = named_modules(self.run.model().module)
        for pattern in self._patterns:
            if not any(matches(pattern, name) for name in found if name):
                shallow = [name for name in found if name and name.count(".") <= max(pattern.count("."), 1)]
                raise InputError(
                    f"DivergenceProbe: no module matches {pattern!r}. {choices(pattern, shallow[:40])}"
                )
        self.model_changed()
        allowed = self.run.model().hookable()
        for name, module in self._live.items():
            if module not in allowed:
                raise InputError(
                    f"DivergenceProbe cannot hook {name}: it is inside a compiled graph, scripted, or on torch's "
                    "fused path. Compile each block by itself, as `torch.compile(block)`, or probe other modules."
                )
            if talks_to_other_ranks(module):
                raise InputError(
                    f"DivergenceProbe cannot rerun {name}, which has SyncBatchNorm. Probe its other parts."
                )
        self._settings = Settings(
            self.threshold,
            int(self.memory_budget_gb * 1e9),
            as_weight_map(self.mapping),
            torch.device(self.device) if self.device else None,
            self.matmul,
        )
        self._verdicts: dict[str, Verdict] | None = None
        self._of_failed_step: list[dict[str, Verdict]] = []
        self._is_first = True
        self._examined: set[str] = set()
        """The modules that have had their first, thorough comparison."""
        self._unfinished: Counter[str] = Counter()
        """The comparisons of this step that began and gave no verdict."""
        self._news: dict[str, Verdict] = {}
        """The modules that were reported in this step, for which a remedy may be sought."""
        yield

    @property
    def _patterns(self) -> Sequence[str]:
        return [self.modules] if isinstance(self.modules, str) else self.modules

    def model_changed(self) -> None:
        found = named_modules(self.run.model().module)
        self._live = {n: m for n, m in found.items() if n and any(matches(p, n) for p in self._patterns)}
        self._known = {name: Known() for name in self._live}
        for name in self._live:
            self.run.probed.setdefault(name, {"checked": 0, "missed": 0})

    @contextmanager
    def watching(self, micro_batch: int, purpose: Purpose) -> Iterator[None]:
        step = self.run.step()
        is_due = step >= self.from_step and (self._is_first or step % self.every_n_steps == 0)
        with ExitStack() as stack:
            if purpose == "retry" or (purpose == "training" and is_due):
                if micro_batch == 0 or self._verdicts is None:
                    self._verdicts = {}  # a retry's results replace those of the pass that failed
                    self._unfinished.clear()
                    for known in self._known.values():
                        known.is_current = False
                for name, module in self._live.items():
                    shielded = partial(self.run.shield.wrap, f"Probing {name}")
                    stack.enter_context(
                        capturing(
                            module, self.run.device, partial(self._compare, name, micro_batch), shielded
                        )
                    )
            yield

    def _twin_of(self, live: nn.Module) -> nn.Module:
        if isinstance(self.reference, nn.Module):
            return self.reference
        return self.reference(live) if self.reference else live

    def _compare(self, name: str, micro_batch: int, call: Call) -> None:
        assert self._verdicts is not None
        live, worst = self._live[name], self._verdicts.get(name)
        if not all_sound(floats(call.inputs)[:1]):  # later inputs may be masks
            return
        self._unfinished[name] += 1
        may_survey = self.reference is not None and not (self.audit and self.audit(live))
        pair = Pair(live, self._twin_of(live), call, self._settings, self._known[name], may_survey)
        is_on_trial = name in self._news
        is_explained = worst is not None and worst.cause is not None
        is_known = is_explained or (name in self._reported and not is_on_trial)
        thorough = name not in self._examined or self.fp32_every_probe or is_on_trial
        verdict = Comparison(pair, call, self._settings).verdict(thorough, explain=not is_known)
        if math.isnan(verdict.ratio):  # the two have no tensor in common
            return
        verdict.micro_batch = micro_batch
        self._unfinished[name] -= 1
        if worst is None or (verdict.cause is not None, verdict.ratio) > (
            worst.cause is not None,
            worst.ratio,
        ):
            self._verdicts[name] = verdict

    def after_passes(self, measurement: Measurement, incident: Incident | None) -> None:
        mine, self._verdicts, self._of_failed_step = self._verdicts, None, []
        if mine is None or (incident and incident.finding.scope != "pass"):
            return
        run, step = self.run, measurement.step
        if self._is_first:
            with run.shield("The probe's audit"):
                self._add_audit(mine)
        gathered = shards.gather((mine, {*+self._unfinished}))
        by_rank, unfinished = (
            [each for each, _ in gathered],
            {name for _, names in gathered for name in names},
        )
        diverged: dict[str, dict[int, Verdict]] = {}
        for name in self._live:
            verdicts = {rank: each[name] for rank, each in enumerate(by_rank) if name in each}
            is_checked = bool(verdicts) and name not in unfinished
            if is_checked or incident is None:
                run.probed[name]["checked" if is_checked else "missed"] += 1
            if is_checked and incident is None:
                self._examined.add(name)
            if not verdicts:
                if incident is None and name not in unfinished:
                    run.notice(f"The probe saw no pass of {name}, so it is not being checked.")
                continue
            run.log({f"divergence/{name}": max(verdict.ratio for verdict in verdicts.values())})
            for note in (n for v in verdicts.values() for n in v.notes if isinstance(n, CutNote)):
                run.notice(f"{note}.")
            if bad := {rank: verdict for rank, verdict in verdicts.items() if verdict.cause}:
                diverged[name] = bad
            elif is_checked and name not in self._reported:
                self._last_agreed[name] = step
        run.log({}, is_rare=self.every_n_steps > 1)
        self._is_first = self._is_first and incident is not None
        if incident and incident.finding.kind != "spike":
            # The incident's own event tells of its non-finite values.
            diverged = {
                n: bad for n, bad in diverged.items() if not all(v.live_is_unsound for v in bad.values())
            }
        if incident:
            self._of_failed_step = by_rank
        self._report(step, diverged)

    def _add_audit(self, verdicts: dict[str, Verdict]) -> None:
        for name, module in self._live.items():
            if self.audit and name not in self._reported and (findings := self.audit(module)):
                verdict = verdicts.setdefault(name, Verdict(math.nan))
                verdict.cause, verdict.direction = "implementation", verdict.direction or "forward"
                verdict.notes = [*(n for n in verdict.notes if not n.startswith("Dropout")), *findings]

    def investigate(self, incident: Incident, experiments: Experiments) -> Incident:
        """Would the reference have survived where the live module failed?"""
        block = block_of(incident.where or "", self._live)
        verdicts = [each[block] for each in self._of_failed_step if block in each]
        failed = [v for v in verdicts if v.live_is_unsound or v.ratio > self.threshold]
        if block is None or not failed:
            return incident
        incident = incident.tried("reference", all(v.reference_is_sound for v in failed))
        return replace(incident, has_true_reference=self._is_same_function(block, failed))

    def _is_same_function(self, name: str, failed: list[Verdict]) -> bool:
        """Values that are not finite cannot be compared, so it takes other evidence, and none against."""
        if self._reported - self._only_rounding or (self.audit and any(map(self.audit, self._live.values()))):
            return False
        if any(
            v.differences or v.other_dropout or (v.cause == "implementation" and not v.live_is_unsound)
            for v in failed
        ):
            return False
        agrees_forward = all(v.cause == "precision" or v.direction == "backward" for v in failed)
        return name in self._last_agreed or agrees_forward or self.audit is not None

    def reference_of(self, name: str, module: nn.Module) -> Reference | None:
        if self.reference is None or not any(matches(pattern, name) for pattern in self._patterns):
            return None
        device = next(module.parameters(), torch.empty(0)).device
        with rng.forked(device):  # building one may draw its weights
            twin = self._twin_of(module)
        if self.mapping is None and weights_of(twin).keys() != weights_of(module).keys():
            return (
                None  # a mapping that was found by experiment is for comparing, and not for training through
            )
        return twin, as_weight_map(self.mapping) or dict

    def complaint(self) -> Divergence | None:
        """After a trial's replay, those of the reported modules that have not been seen to agree."""
        news, mine, self._verdicts = self._news, self._verdicts, None
        if news and mine is not None:
            seen = [(name, verdict) for each in shards.gather(mine) for name, verdict in each.items()]
            agreeing = {name for name, _ in seen} - {name for name, verdict in seen if verdict.cause}
            news = {name: verdict for name, verdict in news.items() if name not in agreeing}
        for name, verdict in news.items():
            message = f"{name} differs from its reference"
            is_rounding = verdict.cause == "precision"
            return Divergence(
                message, "divergence", phase=verdict.direction, where=name, agrees_in_fp32=is_rounding
            )
        return None

    def after_cure(self, measurement: Measurement) -> None:
        self._reported -= self._news.keys()

    def after_update(self) -> None:
        self._news, self._verdicts = {}, None

    def _report(self, step: int, diverged: dict[str, dict[int, Verdict]]) -> None:
        fresh = {name: bad for name, bad in diverged.items() if name not in self._reported}
        if not fresh:
            return
        name, bad = next(iter(fresh.items()))
        verdict = next(iter(bad.values()))
        agreed = self._last_agreed.get(name)
        event = Event(
            step=step,
            kind="divergence",
            phase=verdict.direction,
            where=name,
            ranks=list(bad),
            cause=verdict.cause,
            message=_message(
                name, verdict, list(fresh)[1:], agreed if agreed is not None and agreed < step - 1 else None
            ),
            details={
                "ratio": verdict.ratio,
                "fp32_ratio": verdict.fp32_ratio,
                "threshold": self.threshold,
                "tensor": verdict.tensor,
                "part": verdict.part,
                "micro_batch": verdict.micro_batch,
                "settings": [difference.setting for difference in verdict.differences],
                "blocks": list(fresh),
                "last_agreed_step": agreed,
            },
        )
        causes = {n: {v.cause for v in each.values()} for n, each in fresh.items()}
        has_wrong_argument = any(each.fix for each in verdict.differences) or (
            self.audit and any(self.audit(self._live[n]) for n in fresh)
        )
        if not has_wrong_argument:
            harmful = {"implementation", "precision"} if self.halt else {"implementation"}
            self._news = {n: next(iter(fresh[n].values())) for n in fresh if causes[n] & harmful}
        if self.halt:
            self.run.halt(event)
        else:
            self._only_rounding |= {n for n in fresh if "implementation" not in causes[n]}
            self._reported |= {n for n in fresh if causes[n] != {"transient"}}
            self.run.report(event)

    def state_dict(self) -> dict[str, Any]:
        names = {"reported": sorted(self._reported), "only_rounding": sorted(self._only_rounding)}
        return names | {"last_agreed": dict(self._last_agreed)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._last_agreed = dict(state_dict["last_agreed"])
        self._only_rounding = set(state_dict.get("only_rounding", ()))
        # A probe that halts does so for an old divergence too.
        self._reported = set() if self.halt else set(state_dict["reported"])


def _message(name: str, verdict: Verdict, others: list[str], agreed: int | None) -> str:
    sizes = [(verdict.ratio, "rounding noise"), (verdict.fp32_ratio or 0.0, "fp32 noise")]
    size = " and ".join(f"{ratio:,.0f}x {unit}" for ratio, unit in sizes if 5 <= ratio < math.inf)
    micro_batch = f"micro-batch {verdict.micro_batch}" if verdict.micro_batch else None
    place = "; ".join(filter(None, [micro_batch, verdict.direction, verdict.part, verdict.tensor]))
    sentences = [f"{name} differs from its reference{f' by {size}' if size else ''} ({place})"]
    if verdict.cause == "precision":
        sentences.append("They agree in fp32, so this is amplified rounding")
    elif verdict.cause == "transient":
        sentences.append("They agree when it is run again")
    if others:
        sentences.append(
            f"So {'do' if len(others) > 1 else 'does'} {', '.join(others[:4])}{', ...' * (len(others) > 4)}"
        )
    if agreed is not None:
        sentences.append(f"They last agreed at step {agreed}")
    return ". ".join([*sentences, *(each.text for each in verdict.differences), *verdict.notes]) + "."
