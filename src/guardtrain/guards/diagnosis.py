"""Says where an incident was born and why, and leaves a bundle that replays it."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from pydantic import NonNegativeFloat, NonNegativeInt

from guardtrain.guards.base import Guard, Incident, Purpose, options
from guardtrain.guards.bundles import BundleWriter
from guardtrain.guards.measurement import Measurement
from guardtrain.guards.wording import birthplace
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import block_of, has_compiled, hookable, is_compiled, talks_to_other_ranks
from guardtrain.numerics.capture import Call, capturing
from guardtrain.numerics.norms import ABSURD, all_sound, spell
from guardtrain.numerics.origin import Origin
from guardtrain.numerics.rerun import rerun
from guardtrain.numerics.taps import Taps
from guardtrain.numerics.tracing import Tracer
from guardtrain.records.event import Cause, Phase

_WINDOW = 100


@options
class Diagnosis(Guard):
    max_investigations: NonNegativeInt = 5
    """How many incidents in 100 steps get experiments and a bundle. The others get only the taps."""
    bundle_budget_gb: NonNegativeFloat = 2.0
    """Disk space for all of a run's bundles. Weights are left out of one that they would not fit in."""
    upload_bundles: bool = False
    """Whether a `WandbLogger` gets the bundles as artifacts. They hold your data."""

    needs_recovery = True

    def __post_init__(self) -> None:
        self.config: dict[str, Any] | None = None
        """The Llama trainer's settings, which let `guardtrain replay` rebuild the model."""
        self._history: deque[tuple[int, float | None, float]] = deque(maxlen=_WINDOW)
        self._investigated: list[int] = []

    @contextmanager
    def attached(self) -> Iterator[None]:
        supervisor = self.supervisor
        self._taps = Taps(supervisor.trainer.lightning_module, supervisor.blocks)
        self._bundles = BundleWriter(supervisor, int(self.bundle_budget_gb * 1e9))
        with self._taps.on_weights() if shards.world_size() > 1 else nullcontext():
            yield

    @contextmanager
    def watching(self, micro_batch: int, purpose: Purpose) -> Iterator[None]:
        with self._taps.recording(micro_batch) if purpose == "training" else nullcontext():
            yield

    def gather_evidence(self, incident: Incident) -> None:
        finding, measurement = incident.finding, incident.measurement
        if finding.scope == "pass":
            is_spike = finding.kind == "spike"
            bad_losses = (
                finding.ranks
                if is_spike and finding.phase == "forward"
                else measurement.ranks_beyond("loss", ABSURD)
            )
            loss_is_bad = shards.rank() in (bad_losses or [])
            self._blame(incident, self._taps.origin(loss_is_bad, finite=is_spike), from_taps=True)
        self._taps.finish_step(healthy=False)

    def after_passes(self, measurement: Measurement, incident: Incident | None) -> None:
        self._taps.finish_step(healthy=incident is None)
        self._history.append((measurement.step, measurement.loss, measurement.grad_norm))

    def _blame(self, incident: Incident, mine: Origin | None, from_taps: bool) -> None:
        origins = {rank: origin for rank, origin in enumerate(shards.gather(mine)) if origin}
        if not origins:
            return
        event, first = incident.event, next(iter(origins.values()))
        for stale in ("rows", "tensors", "samples", "tokens"):
            event.details.pop(stale, None)
        event.phase, event.where, event.ranks = cast(Phase, first.phase), first.where, list(origins)
        event.details |= first.details()
        subject = birthplace(first, "training_step")
        if event.kind == "spike":
            event.message = incident.finding.message + (f", starting in {subject}" if first.where else "")
        elif from_taps:  # a tap holds a norm, which has no sign and overflows early
            what = (
                "An absurd value" if event.kind == "blowup" else "NaN" if math.isnan(first.value) else "inf"
            )
            event.message = f"{what} in {subject}"
        else:
            event.message = f"{spell(first.value)} in {subject}"

    def _may_investigate(self, step: int) -> bool:
        self._investigated = [past for past in self._investigated if past > step - _WINDOW]
        if step not in self._investigated and len(self._investigated) < self.max_investigations:
            self._investigated.append(step)
        return step in self._investigated

    def investigate(self, incident: Incident) -> None:
        supervisor, event = self.supervisor, incident.event
        if incident.finding.scope != "pass":
            return
        if supervisor.examiner.can_replay and (incident.may_halt or self._may_investigate(event.step)):
            if event.kind != "spike":
                self._trace(incident)
                self._try_fp32(incident)
            supervisor.examiner.try_last_good_batch(incident)
        event.cause = _cause(incident)

    def _trace(self, incident: Incident) -> None:
        supervisor, examiner = self.supervisor, self.supervisor.examiner
        tracer = Tracer(supervisor.trainer.lightning_module)
        passes = examiner.detect(examiner.replay(examiner.passes, "experiment", tracer)) is None
        if is_compiled(supervisor.trainer.lightning_module) or (
            passes and any(shards.gather(has_compiled()))
        ):
            incident.experiments["uncompiled"] = passes
        if not passes:
            self._blame(incident, tracer.origin, from_taps=False)

    def _try_fp32(self, incident: Incident) -> None:
        """Rerun the block at fault in fp32, from inside a replay, while its weights are gathered.

        The rerun has no collective, so a rank that runs out of memory only loses its vote.
        """
        supervisor, event = self.supervisor, incident.event
        name = block_of(event.where or "", supervisor.blocks)
        if name is None or event.phase not in ("forward", "backward"):
            return
        if supervisor.blocks[name] not in hookable(
            supervisor.trainer.lightning_module
        ) or talks_to_other_ranks(supervisor.blocks[name]):
            return
        votes: list[bool] = []
        with ExitStack() as stack:
            if shards.rank() in (event.ranks or []):
                vote = partial(self._vote_in_fp32, supervisor.blocks[name], event.phase == "backward", votes)
                stack.enter_context(capturing(supervisor.blocks[name], supervisor.device, vote))
            supervisor.examiner.replay(supervisor.examiner.passes, "experiment")
        if all_votes := [vote for each in shards.gather(votes) for vote in each]:
            incident.experiments["fp32"] = all(all_votes)

    def _vote_in_fp32(self, block: torch.nn.Module, backward: bool, votes: list[bool], call: Call) -> None:
        if torch.finfo(call.dtype).bits >= 32 or not all_sound(call.inputs):
            return
        if not backward:
            call = call.forward_only()
        if all_sound(call.output_grads) and not all_sound(vars(call.results)):
            with self.supervisor.recorder.unbreakable("The fp32 experiment"):
                votes.append(all_sound(vars(rerun(block, call.weights, call, dtype=torch.float32))))

    def conclude(self, incident: Incident) -> None:
        if self.bundle_budget_gb and (
            incident.event.action == "halt" or self._may_investigate(incident.event.step)
        ):
            self._bundles.write(incident, list(self._history), self.config)
            if self.upload_bundles and "bundle" in incident.event.details:
                incident.event.details["upload_bundle"] = True


def _cause(incident: Incident) -> Cause:
    passed = incident.experiments
    if passed.get("same batch"):
        return "transient"
    if passed.get("uncompiled"):
        return "implementation"
    if passed.get("fp32"):
        return "precision"
    if passed.get("reference"):
        return "implementation"
    if "last good batch" in passed:
        return "batch" if passed["last good batch"] else "state"
    return "batch" if incident.event.phase == "data" else "unknown"
