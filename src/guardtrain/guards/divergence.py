"""The `DivergenceProbe` guard: logs the step, module and tensor at which a module departs from its reference.

Training two models side by side would not show that, because any rounding makes them drift apart, and one
block's error reaches all later blocks. So the probe records each module's real inputs, outputs and gradients
in the live run, and gives the same inputs and weights to the reference. The comparison itself is in
`parity/`. This file decides when to compare, and joins the ranks' verdicts. `differences.py` remembers those,
and `divergence_events.py` words them.
"""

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

from guardtrain.core.findings import Experiment, Finding, Incident
from guardtrain.core.guard import Guard, options
from guardtrain.core.loop import Pass
from guardtrain.core.measurement import Measurement
from guardtrain.errors import InputError, choices
from guardtrain.guards.differences import Differences
from guardtrain.guards.divergence_events import Diverged, events_for, first_verdict
from guardtrain.numerics import rng, shards
from guardtrain.numerics.blocks import block_of, matches, named_modules, talks_to_other_ranks, weights_of
from guardtrain.numerics.norms import all_sound, floats
from guardtrain.parity.capture import Call, Fingerprint, capturing
from guardtrain.parity.compare import Comparison, DropoutNote, Verdict
from guardtrain.parity.measure import BudgetNote
from guardtrain.parity.modes import MatmulFormat
from guardtrain.parity.noise import THRESHOLD
from guardtrain.parity.pair import Pair, PairCache, Settings, WeightMap, as_weight_map

Reference = tuple[nn.Module, WeightMap]
"""A trusted implementation of a module, and the mapping from the module's weights to its own."""
_OWN_SPIKE = 4
"""A spike is a module's own if its gradient is this many times the reference's."""


@options
class DivergenceProbe(Guard):
    """Checks during training that modules compute the same as a reference that you trust, forward and backward.

    Use it after swapping in a faster implementation, such as a Transformer Engine (TE) layer, a compiled
    block or a custom kernel. On a probed step, the reference gets each module's weights, input and output
    gradient. Their outputs and gradients are compared in units of the reference's own rounding error, so
    there is no tolerance to tune. The run itself is not changed.

    That ratio is logged as the metric `divergence/<module>`. When a module differs for the first time, or by
    much more than before, an event of the kind `divergence` names it and the tensor, with any wrong setting that
    was found. Its `cause` is `implementation` if the two are different functions, `precision` if they agree in
    fp32, `transient` if the error does not repeat, and `state` if the module reads something stale. The run is
    `suspect` from then on, until the two have agreed for as long as they differed. `probed` in `summary.json`
    counts the steps in which each module was really checked.

    Example:
        probe = guardtrain.DivergenceProbe("blocks.*", lambda live: MyTrustedBlock(), every_n_steps=5)
        L.Trainer(max_steps=10, callbacks=guardtrain.default_guards(probe)).fit(model, loader)

    Args:
        modules: A glob over module names, or several. `*` stops at a dot, so `blocks.*` means each block.
        reference: A function that takes a live module and builds its reference, or one module to serve for
            all. Its own weights are not used. By default, the reference is the live module, uncompiled.
        every_n_steps: How often to probe. The first step is probed as well, and in a retry the module that failed.
        from_step: No regular probe comes before this step.
        mapping: A dict from the live module's parameter names to the reference's, or a function that
            rearranges a dict of tensors, which is applied to gradients too. Without it, weights are paired by
            name. If the names differ, those of a transformer block are paired by experiment.
        reference_kwargs: More keyword arguments for the reference's `forward`, or a function that makes them from
            the arguments of the live call. It also gets those of the live call that it accepts.
        device: Where the reference runs, such as "cpu" to check a GPU. By default, on the live module's
            device.
        threshold: The ratio of error to rounding noise above which the two count as different.
        fp32_every_probe: Also rerun both in fp32 at every probe, to catch a small fault that starts in
            mid-run. Otherwise that is done at the first probe, and when a ratio looks suspect.
        matmul: "tf32" or "fp8", to allow for the rounding of such matrix products where the probe does not
            detect them.
        memory_budget_gb: The memory that one comparison may take. To stay within it, reruns use part of the
            batch, and a warning says so.
        audit: A function that takes a live module and returns a sentence for each setting of it that is
            wrong. Any sentence counts as a divergence.
        halt: Halt the run before the update of a step that diverges, instead of only logging it.

    Limits:
        - It cannot see inside a compiled graph. Compile each probed module by itself.
        - A fault that exists only in bf16 has to stand out from bf16's rounding noise.
        - If a comparison fails, as when it runs out of memory, that is said once and training goes on.
        - To compare two blocks before any training, use `check_parity`.
    """

    modules: str | Sequence[str] = Field(kw_only=False)
    reference: Callable[[nn.Module], nn.Module] | None = Field(default=None, kw_only=False)
    every_n_steps: PositiveInt = 200
    from_step: NonNegativeInt = 0
    mapping: Mapping[str, str] | WeightMap | None = None
    reference_kwargs: Mapping[str, Any] | Callable[..., Mapping[str, Any]] | None = None
    device: str | None = None
    threshold: Annotated[float, Field(gt=1)] = THRESHOLD
    fp32_every_probe: bool = False
    matmul: MatmulFormat | None = None
    memory_budget_gb: PositiveFloat = 2.0
    audit: Callable[[nn.Module], Sequence[str]] | None = None
    halt: bool = False

    def __post_init__(self) -> None:
        self.memory = Differences()

    @contextmanager
    def attached(self) -> Iterator[None]:
        found = named_modules(self.run.model.module)
        for pattern in self._patterns:
            if not any(matches(pattern, name) for name in found if name):
                shallow = [name for name in found if name and name.count(".") <= max(pattern.count("."), 1)]
                raise InputError(
                    f"DivergenceProbe: no module matches {pattern!r}. {choices(pattern, shallow[:40])}"
                )
        self._find_modules()
        allowed = self.run.model.hookable()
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
            self.reference_kwargs,
        )
        self._verdicts: dict[str, Verdict] | None = None
        """This rank's worst verdict on each module in this step. None if the step is not probed."""
        self._verdicts_of_step: list[dict[str, Verdict]] = []
        """Each rank's, for `explain`."""
        self._without_graph: dict[str, list[Fingerprint]] = {}
        self._is_first = True
        self._micro_batches = self._later = 1
        """How many the last step had, and which one after the first is compared in this step."""
        self._compared_in_fp32: set[str] = set()
        """The modules that have had their first, thorough comparison."""
        self._unfinished: Counter[str] = Counter()
        """For each module, how many of this step's comparisons began and gave no verdict."""
        self._expected: set[str] = set()
        """The modules that this step should give a verdict on. A retry may be of one alone."""
        self._to_remedy: dict[str, Verdict] = {}
        """The modules that were reported in this step, for which a remedy may be sought."""
        yield

    @property
    def _patterns(self) -> Sequence[str]:
        return [self.modules] if isinstance(self.modules, str) else self.modules

    def _find_modules(self) -> None:
        self._model = self.run.model
        found = named_modules(self.run.model.module)
        self._live = {n: m for n, m in found.items() if n and any(matches(p, n) for p in self._patterns)}
        self._caches = {name: PairCache() for name in self._live}
        for name in self._live:
            self.run.recorder.probed.setdefault(name, {"checked": 0, "missed": 0})

    @contextmanager
    def watching(self, current: Pass) -> Iterator[None]:
        if self._model is not self.run.model:
            self._find_modules()
        names = self._modules_due(current)
        if names is None:
            yield
            return
        if current.begins_step or self._verdicts is None:
            self._verdicts = {}  # a retry's results replace those of the pass that failed
            self._unfinished, self._expected = Counter(), set()
            for cache in self._caches.values():
                cache.is_current = False
        self._expected.update(names if current.purpose == "retry" else self._live)
        if current.scope in ("whole", "first call"):
            self._without_graph = {}
        with ExitStack() as stack:
            for name in names:
                shielded = partial(self.run.shield.wrap, f"Probing {name}")
                compare = partial(self._compare, name, current.index)
                earlier = self._without_graph.setdefault(name, [])
                stack.enter_context(capturing(self._live[name], self.run.device, compare, shielded, earlier))
            yield

    def _modules_due(self, current: Pass) -> list[str] | None:
        """Those to compare in this micro-batch. None unless it belongs to a probed step or to a retry."""
        step = self.run.step()
        is_due = step >= self.from_step and (self._is_first or step % self.every_n_steps == 0)
        if current.purpose == "training":
            if current.begins_step:
                self._later = 1 + step // self.every_n_steps % max(self._micro_batches - 1, 1)
            self._micro_batches = current.index + 1
        names = list(self._live) if current.index in (0, self._later) else []
        if current.purpose != "retry":
            return names if current.purpose == "training" and is_due else None
        if current.suspect and not (is_due and names):
            suspect = block_of(current.suspect, self._live)  # whose fault may be in any micro-batch
            return [] if suspect is None else [suspect]
        return names

    def _reference_for(self, live: nn.Module) -> nn.Module:
        if isinstance(self.reference, nn.Module):
            return self.reference
        return self.reference(live) if self.reference else live

    def _audit_of(self, live: nn.Module) -> Sequence[str]:
        return self.audit(live) if self.audit else ()

    def _compare(self, name: str, micro_batch: int, call: Call) -> None:
        """Judge one recorded call. This runs inside the backward pass, so it may not talk to other ranks."""
        if self._verdicts is None:  # a script has run backward through the graph of an earlier step
            return
        live, worst = self._live[name], self._verdicts.get(name)
        if not all_sound(floats(call.inputs)[:1]):  # later inputs may be masks
            return
        self._unfinished[name] += 1
        may_survey = self.reference is not None and not self._audit_of(live)
        pair = Pair(live, self._reference_for(live), call, self._settings, self._caches[name], may_survey)
        is_on_trial = name in self._to_remedy or self._may_be_over(name)
        known = self.memory.levels.get(name) if self.memory.is_open(name, self.run.health) else None
        thorough = name not in self._compared_in_fp32 or self.fp32_every_probe or is_on_trial
        if worst and worst.cause:
            thorough = False
            known = {key: max(size, (known or {}).get(key, 0)) for key, size in worst.sizes.items()}
        verdict = Comparison(pair, call, self._settings).verdict(thorough, known)
        if math.isnan(verdict.ratio) and not verdict.cause:  # as if the two have no tensor in common
            if call.fp8:
                self.run.notice(
                    f"The probe cannot model the rounding of this {call.fp8.recipe}, so FP8 is not checked."
                )
            return
        verdict.micro_batch = micro_batch
        self._unfinished[name] -= 1
        if worst is None or _severity(verdict) > _severity(worst):
            self._verdicts[name] = verdict

    def _may_be_over(self, name: str) -> bool:
        return self.memory.may_be_over(
            name, self.run.step(), self.run.health, name not in self._compared_in_fp32
        )

    def at_end(self, state: Measurement | None) -> None:
        probed = self.run.recorder.probed
        if missed := [name for name in self._live if probed[name]["missed"] and not probed[name]["checked"]]:
            self.run.health.unwatched(f"The probe could not check {missed[0]}")

    def after_passes(self, measurement: Measurement, has_failed: bool) -> None:
        if not has_failed:  # or else `explain` follows, and knows what has failed
            self._conclude(measurement.step, None)

    def _conclude(self, step: int, incident: Incident | None) -> None:
        """Gather the ranks' verdicts, log the ratios, and report the modules that differ for the first time."""
        mine, self._verdicts, self._verdicts_of_step = self._verdicts, None, []
        if mine is None or (incident and incident.finding.scope != "pass"):
            return
        run = self.run
        if self._is_first or any(self._may_be_over(name) for name in self._live):
            with run.shield("The probe's audit"):
                self._add_audit(mine)
        gathered = shards.gather((mine, {name for name, count in self._unfinished.items() if count > 0}))
        by_rank = self._verdicts_of_step = [verdicts for verdicts, _ in gathered]
        unfinished = {name for _, names in gathered for name in names}
        # A failed step's own event tells of its non-finite values.
        is_told = incident is not None and incident.finding.is_bad_value
        diverged: dict[str, dict[int, Verdict]] = {}
        for name in self._live:
            verdicts = {rank: each[name] for rank, each in enumerate(by_rank) if name in each}
            if not verdicts and name not in self._expected:
                continue
            is_checked = bool(verdicts) and name not in unfinished
            bad = {r: v for r, v in verdicts.items() if v.cause and not (is_told and v.live_is_unsound)}
            if bad or not is_told:
                is_over = is_checked and incident is None and self._may_be_over(name)
                self.memory.follow(name, step, verdicts.values(), is_over, run.health)
            if is_checked or incident is None:
                run.recorder.probed[name]["checked" if is_checked else "missed"] += 1
            if is_checked and incident is None:
                self._compared_in_fp32.add(name)
            if verdicts:
                self._log_ratio(name, list(verdicts.values()))
            elif incident is None and name not in unfinished:
                run.notice(
                    f"The probe saw no pass of {name}, so it is not being checked. It sees a module that is "
                    "called as `module(x)` with finite input, and not a direct call of its `forward`."
                )
            if bad:
                diverged[name] = bad
            elif (
                is_checked
                and name not in self.memory.reported
                and not any(v.cause for v in verdicts.values())
            ):
                self.memory.last_agreed[name] = step
        run.log({}, is_rare=self.every_n_steps > 1)
        if incident is None and self._expected >= self._live.keys():
            self._is_first = False
        self._report(step, diverged)
        for name in self._live:
            self.memory.learn(name, [each[name] for each in by_rank if name in each])

    def _log_ratio(self, name: str, verdicts: list[Verdict]) -> None:
        self.run.log({f"divergence/{name}": max(verdict.ratio for verdict in verdicts)})
        shares = zip(*(verdict.fp8_shares for verdict in verdicts if verdict.fp8_shares), strict=True)
        for what, each in zip(("underflow", "saturation"), shares, strict=False):
            self.run.log({f"fp8_{what}/{name}": max(each)})
        for note in (n for verdict in verdicts for n in verdict.notes if isinstance(n, BudgetNote)):
            self.run.notice(f"{note}.")

    def _add_audit(self, verdicts: dict[str, Verdict]) -> None:
        for name, module in self._live.items():
            if findings := self._audit_of(module):
                verdict = verdicts.setdefault(name, Verdict(math.nan))
                verdict.cause, verdict.direction = "implementation", verdict.direction or "forward"
                verdict.notes = [*(n for n in verdict.notes if not isinstance(n, DropoutNote)), *findings]
                # The audit says why the weights do not match.
                verdict.differences = [each for each in verdict.differences if each.setting != "weights"]

    def explain(self, incident: Incident) -> Incident:
        """Add whether the reference was spared the spike, or stayed finite where the live module did not."""
        if not incident.measurement.has_gradients:
            return incident
        if incident.has_failed and self._verdicts is not None:
            self._conclude(incident.step, incident)
        excesses = [(v.gradient_excess, name) for each in self._verdicts_of_step for name, v in each.items()]
        excess, name = max(excesses, default=(1.0, ""))
        if incident.finding.kind == "spike" and excess > _OWN_SPIKE:
            note = f"The gradient of {name} is {excess:,.0f} times the reference's."
            return incident.tried(Experiment.REFERENCE, True).noting(note)
        if not incident.has_failed:
            return incident
        block = block_of(incident.where or "", self._live)
        verdicts = [each[block] for each in self._verdicts_of_step if block in each]
        failed = [v for v in verdicts if v.live_is_unsound or v.ratio > v.threshold]
        if block is None or not failed:
            return incident
        incident = incident.tried(Experiment.REFERENCE, all(v.reference_is_sound for v in failed))
        return replace(incident, has_true_reference=self._is_same_function(block, failed))

    def _is_same_function(self, name: str, failed: list[Verdict]) -> bool:
        """Whether the module is known to be the same function as its reference, so that a remedy may swap them.

        NaN cannot be compared, so this step does not tell. It takes no known difference in any module, and
        one of these: they agreed at an earlier probe, they agree in the forward pass or in fp32, or there is
        an audit.
        """
        differing = {*self.memory.reported} - {*self.memory.only_rounding}
        if differing or any(map(self._audit_of, self._live.values())):
            return False
        if any(
            v.differences or v.other_dropout or (v.cause == "implementation" and not v.live_is_unsound)
            for v in failed
        ):
            return False
        agrees_forward = all(v.cause == "precision" or v.direction == "backward" for v in failed)
        return name in self.memory.last_agreed or agrees_forward or self.audit is not None

    def reference_of(self, name: str, module: nn.Module) -> Reference | None:
        """The reference and the mapping of weights, for the remedy that runs a module on its reference."""
        if self.reference is None or not any(matches(pattern, name) for pattern in self._patterns):
            return None
        device = next(module.parameters(), torch.empty(0)).device
        with rng.forked(device):  # building one may draw its weights
            reference = self._reference_for(module)
        if self.mapping is None and weights_of(reference).keys() != weights_of(module).keys():
            return None  # a mapping found by experiment is trusted for comparing, not for training
        return reference, as_weight_map(self.mapping) or dict

    def latest_divergence(self, measurement: Measurement) -> Incident | None:
        """The first module reported in this step that still differs, as an incident for `Remedies` to cure.

        It is called again after each rerun with a remedy, and returns None once all of them agree.
        """
        pending, mine, self._verdicts = self._to_remedy, self._verdicts, None
        if pending and mine is not None:
            seen = [(name, verdict) for each in shards.gather(mine) for name, verdict in each.items()]
            agreeing = {name for name, _ in seen} - {name for name, verdict in seen if verdict.cause}
            pending = {name: verdict for name, verdict in pending.items() if name not in agreeing}
        for name, verdict in pending.items():
            finding = Finding(
                f"{name} differs from its reference", "divergence", "pass", verdict.direction, name
            )
            incident = Incident(measurement.step, finding, measurement)
            return incident.tried(Experiment.FP32, verdict.cause == "precision")
        return None

    def cured(self) -> None:
        """A remedy has made this step's modules agree, so a later difference is news again."""
        for name in self._to_remedy:
            self.memory.forget(name, self.run.health)

    def after_step(self, measurement: Measurement) -> None:
        self._to_remedy, self._verdicts, self._verdicts_of_step = {}, None, []

    def _report(self, step: int, diverged: Diverged) -> None:
        """Log the differences that are news, and note those for which a remedy may be sought."""
        memory, news = self.memory, {}
        for name, bad in diverged.items():
            new = {
                rank: each for rank, each in bad.items() if memory.is_news(name, each, self.fp32_every_probe)
            }
            if new:
                news[name] = new
        events = events_for(news, step, memory, self.run.health, self.threshold)
        needs_remedy = {"implementation", "precision"} if self.halt else {"implementation"}
        for name in (name for event in events for name in event.details["blocks"]):
            verdict, causes = first_verdict(news[name]), {each.cause for each in news[name].values()}
            # Only the user can correct a wrong argument.
            has_wrong_argument = any(d.fix for d in verdict.differences) or self._audit_of(self._live[name])
            if causes & needs_remedy and not has_wrong_argument:
                self._to_remedy[name] = verdict
            if not self.halt:
                memory.note_reported(name, causes)
        for event in events:
            (self.run.halt.ask if self.halt and event is events[-1] else self.run.report)(event)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self.halt:  # after a resume, it must halt again if the module still differs
            self.memory.reported = []


def _severity(verdict: Verdict) -> tuple[bool, float]:
    return verdict.cause is not None, verdict.ratio
