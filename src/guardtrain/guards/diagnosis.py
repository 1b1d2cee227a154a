"""Says where an incident was born and why, and leaves a bundle that replays it."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from pydantic import NonNegativeFloat, NonNegativeInt

from guardtrain.compat.pytorch import has_compiled
from guardtrain.diagnosis.hooks import ActivationHooks
from guardtrain.diagnosis.origin import Origin
from guardtrain.diagnosis.tracing import Tracer
from guardtrain.engine.findings import Incident
from guardtrain.engine.loop import Purpose
from guardtrain.engine.measurement import Measurement
from guardtrain.engine.watcher import BundleWriter, Experiments
from guardtrain.guards.base import Guard, options
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import block_of, talks_to_other_ranks
from guardtrain.numerics.norms import ABSURD, all_sound
from guardtrain.parity.capture import Call, capturing
from guardtrain.parity.rerun import rerun

_WINDOW = 100


@options
class Diagnosis(Guard):
    """Says where an incident began and why, and saves what is needed to reproduce it.

    Hooks on the model's blocks watch every pass, so even a fault that is gone in the retry gets a block, a rank,
    samples and tokens. A fault that repeats is traced to a single operation and its line of source. The step is
    also tried uncompiled, in fp32 and on the last good batch. The answers go into the event's `where`, `phase` and
    `cause`. The step is saved as a *bundle* under `incidents/STEP` in the run folder, for `guardtrain.replay`.

    Example:
        diagnosis = guardtrain.Diagnosis(bundle_budget_gb=0.5)
        L.Trainer(max_steps=10, callbacks=guardtrain.default_guards(diagnosis)).fit(model, loader)

    Args:
        max_investigations: How many incidents in 100 steps get experiments and a bundle. The others are placed
            by the hooks alone.
        bundle_budget_gb: Disk space for all of a run's bundles. If the weights do not fit, a bundle is written
            without them. With 0, none is written.
        upload_bundles: Whether to send the bundles to W&B as artifacts. They hold your data.

    Limits:
        - Hooks stay out of compiled graphs. If the whole model is one graph, a fault that does not repeat gets
          no block.
    """

    max_investigations: NonNegativeInt = 5
    bundle_budget_gb: NonNegativeFloat = 2.0
    upload_bundles: bool = False

    needs_recovery = True

    def __post_init__(self) -> None:
        self.config: dict[str, Any] | None = None
        """The Llama trainer's settings, which let `guardtrain replay` rebuild the model."""
        self.forget()

    def forget(self) -> None:
        self._history: deque[tuple[int, float | None, float]] = deque(maxlen=_WINDOW)
        self._investigated: list[int] = []

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as self._on_weights:
            self.model_changed()
            yield

    def model_changed(self) -> None:
        model = self.run.model()
        allowed = model.hookable()
        blocks = {name: block for name, block in model.blocks.items() if block in allowed}
        self._hooks = ActivationHooks(model.module, blocks, self.run.shield, not model.is_compiled())
        self._on_weights.close()
        if shards.world_size() > 1:
            with self.run.shield("Hooking the weights"):
                self._on_weights.enter_context(self._hooks.on_weights())

    def watching(self, micro_batch: int, purpose: Purpose) -> AbstractContextManager[None]:
        return self._hooks.recording(micro_batch) if purpose == "training" else nullcontext()

    def saw_bad_values(self) -> bool:
        return self._hooks.saw_bad_output()

    def gather_evidence(self, incident: Incident) -> Incident:
        finding, origin = incident.finding, None
        if finding.scope == "pass":
            is_spike = finding.kind == "spike"
            bad_losses = (
                finding.ranks
                if is_spike and finding.phase == "forward"
                else incident.measurement.ranks_beyond("loss", ABSURD)
            )
            with self.run.shield("Reading the hooks"):
                origin = self._hooks.origin(shards.rank() in (bad_losses or []), finite=is_spike)
        self._hooks.finish_step(healthy=False)
        return _born_at(incident, origin)

    def after_passes(self, measurement: Measurement, incident: Incident | None) -> None:
        self._hooks.finish_step(healthy=incident is None)
        self._history.append((measurement.step, measurement.loss, measurement.grad_norm))

    def after_update(self) -> None:
        self._hooks.finish_step(healthy=False)  # of passes that were never judged

    def _may_investigate(self, step: int) -> bool:
        self._investigated = [past for past in self._investigated if past > step - _WINDOW]
        if step not in self._investigated and len(self._investigated) < self.max_investigations:
            self._investigated.append(step)
        return step in self._investigated

    def investigate(self, incident: Incident, experiments: Experiments) -> Incident:
        if incident.finding.scope != "pass" or not experiments.can_replay:
            return incident
        if not (incident.may_halt or self._may_investigate(incident.step)):
            return incident
        if incident.finding.kind != "spike":
            incident = self._try_fp32(self._trace(incident, experiments), experiments)
        return experiments.try_last_good_batch(incident)

    def _trace(self, incident: Incident, experiments: Experiments) -> Incident:
        """A traced pass is not compiled, so it is also the experiment that tries the step uncompiled."""
        model = self.run.model()
        tracer = Tracer(model.module, self.run.shield)
        if (passes := experiments.same_batch_passes(tracer)) is None:
            return _born_at(incident, tracer.origin)  # it may have been found before the replay broke
        if model.is_compiled() or (passes and any(shards.gather(has_compiled()))):
            incident = incident.tried("uncompiled", passes)
        return incident if passes else _born_at(incident, tracer.origin)

    def _try_fp32(self, incident: Incident, experiments: Experiments) -> Incident:
        """Rerun the block at fault in fp32, from inside a replay, while its weights are gathered.

        The rerun has no collective, so a rank that runs out of memory only loses its vote.
        """
        model = self.run.model()
        name = block_of(incident.where or "", model.blocks)
        if name is None or incident.phase not in ("forward", "backward"):
            return incident
        block = model.blocks[name]
        if block not in model.hookable() or talks_to_other_ranks(block):
            return incident
        votes: list[bool] = []
        vote = partial(_vote_in_fp32, block, incident.phase == "backward", votes)
        shielded = partial(self.run.shield.wrap, "The fp32 experiment")
        is_mine = shards.rank() in (incident.ranks or [])
        with capturing(block, self.run.device, vote, shielded) if is_mine else nullcontext():
            experiments.same_batch_passes()
        votes = [vote for each in shards.gather(votes) for vote in each]
        return incident.tried("fp32", all(votes)) if votes else incident

    def conclude(self, incident: Incident, halts: bool, write_bundle: BundleWriter) -> Mapping[str, Any]:
        if not self.bundle_budget_gb or not (halts or self._may_investigate(incident.step)):
            return {}
        history = [{"step": step, "loss": loss, "grad_norm": norm} for step, loss, norm in self._history]
        details = write_bundle(self.bundle_budget_gb * 1e9, {"history": history, "config": self.config})
        return details | ({"upload_bundle": True} if details and self.upload_bundles else {})


def _born_at(incident: Incident, mine: Origin | None) -> Incident:
    if incident.is_users and incident.finding.where:  # the hooks cannot know what their rule is about
        return incident
    origins = {rank: origin for rank, origin in enumerate(shards.gather(mine)) if origin}
    return replace(incident, origins=origins) if origins else incident


def _vote_in_fp32(block: torch.nn.Module, backward: bool, votes: list[bool], call: Call) -> None:
    if torch.finfo(call.dtype).bits >= 32 or not all_sound(call.inputs):
        return
    if not backward:
        call = call.forward_only()
    if all_sound(call.output_grads) and not all_sound(vars(call.results)):
        votes.append(all_sound(vars(rerun(block, call.weights, call, dtype=torch.float32))))
