"""Says where an incident was born and why, and leaves a bundle that replays it."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from pydantic import NonNegativeFloat, NonNegativeInt

from guardtrain.compat.pytorch import has_compiled
from guardtrain.core.findings import Experiment, Incident
from guardtrain.core.guard import Guard, options
from guardtrain.core.incidents import try_last_good_batch
from guardtrain.core.loop import Pass
from guardtrain.core.measurement import Measurement
from guardtrain.core.origin import Origin
from guardtrain.core.passes import Passes
from guardtrain.core.policy import Decision
from guardtrain.diagnosis.bundles import Bundles
from guardtrain.diagnosis.hooks import ActivationHooks, shares_passes
from guardtrain.diagnosis.tracing import Tracer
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

    @contextmanager
    def attached(self) -> Iterator[None]:
        self._history: deque[dict[str, Any]] = deque(maxlen=_WINDOW)
        self._investigated: list[int] = []
        self._bundles = Bundles(self.run, self.bundle_budget_gb * 1e9)
        with ExitStack() as self._on_weights:
            self._hook_model()
            yield

    def _hook_model(self) -> None:
        self._hooks = ActivationHooks(self.run.state, self.run.shield)
        self._on_weights.close()
        if shards.world_size() > 1:
            with self.run.shield("Hooking the weights"):
                self._on_weights.enter_context(self._hooks.on_weights())

    def watching(self, current: Pass) -> AbstractContextManager[None]:
        if current.purpose != "training":
            return nullcontext()
        is_outdated = (
            self._hooks.model is not self.run.model or self._hooks.weights is not self.run.state.weights
        )
        if is_outdated and current.begins_step:
            self._hook_model()
        return self._hooks.recording(current)

    def after_passes(self, measurement: Measurement, has_failed: bool) -> None:
        if not has_failed:
            self._hooks.take_as_healthy()
        self._history.append(
            {"step": measurement.step, "loss": measurement.loss, "grad_norm": measurement.grad_norm}
        )

    # The methods of `Diagnosing`

    def saw_bad_values(self) -> bool:
        return self._hooks.saw_bad_output()

    def read_hooks(self, incident: Incident) -> Incident:
        finding = incident.finding
        if finding.is_bad_value:
            bad_losses = incident.measurement.ranks_beyond("loss", ABSURD)
        else:
            bad_losses = (finding.ranks or []) if finding.phase == "forward" else []
        read = partial(self._hooks.origin, shards.rank() in bad_losses, finite=not finding.is_bad_value)
        origins = self.run.gather("Reading the hooks", read) if finding.scope in ("pass", "log") else {}
        if len(origins) > 1 and shares_passes(self.run.state):
            first = min(origin.order for origin in origins.values())
            origins = {rank: origin for rank, origin in origins.items() if origin.order == first}
        return _born_at(incident, origins)

    def experiment(self, incident: Incident, passes: Passes, may_halt: bool) -> Incident:
        if not (may_halt or self._may_investigate(incident.step)):
            return incident
        if not passes.can_rerun:  # only the model's call can, so see first whether the fault is in that
            again = passes.rerun(passes.current) if incident.finding.is_bad_value else None
            if again is None:
                return incident
            if not again.failure:
                cleared = replace(incident, call_passes=True)
                return cleared.noting("The model's call passes when it is run again by itself.")
            incident = incident.tried(Experiment.SAME_BATCH, False)
        if incident.finding.is_bad_value:
            incident = self._try_fp32(self._trace(incident, passes), passes)
        return try_last_good_batch(incident, passes)

    def save_bundle(self, incident: Incident, decision: Decision, passes: Passes) -> dict[str, Any]:
        if not self.bundle_budget_gb or not (
            decision.action == "halt" or self._may_investigate(incident.step)
        ):
            return {}
        notes = {"history": list(self._history), "config": self.config}
        details = self._bundles.write(incident, decision, passes, notes)
        return details | ({"upload_bundle": True} if details and self.upload_bundles else {})

    def _may_investigate(self, step: int) -> bool:
        self._investigated = [past for past in self._investigated if past > step - _WINDOW]
        if step not in self._investigated and len(self._investigated) < self.max_investigations:
            self._investigated.append(step)
        return step in self._investigated

    def _trace(self, incident: Incident, passes: Passes) -> Incident:
        """A traced pass is not compiled, so it is also the experiment that tries the step uncompiled."""
        model = self.run.model
        tracer = Tracer(model.module, self.run.shield)
        traced = passes.rerun(passes.current, under=tracer.following)
        has_passed = traced is not None and not traced.failure
        if traced and any(shards.gather(model.is_compiled() or (has_passed and has_compiled()))):
            incident = incident.tried(Experiment.UNCOMPILED, has_passed)
        if has_passed:
            return incident
        # If the rerun broke, the origin may have been found before that.
        origins = self.run.gather("Tracing a step", lambda: tracer.origin)
        if len(origins) > 1 and shares_passes(self.run.state):  # the hooks know which ranks were only sent it
            origins = {rank: origins[rank] for rank in incident.origins if rank in origins} or origins
        return _born_at(incident, origins)

    def _try_fp32(self, incident: Incident, passes: Passes) -> Incident:
        """Run the block at fault in fp32, from inside a rerun, while its weights are gathered.

        That call has no collective, so a rank that runs out of memory only loses its vote.
        """
        model = self.run.model
        block = model.blocks.get(block_of(incident.where or "", model.blocks) or "")
        is_mine = (
            block is not None
            and block in model.hookable()
            and not talks_to_other_ranks(block)
            and self.run.state.is_whole
            and incident.phase in ("forward", "backward")
            and shards.rank() in (incident.ranks or [])
        )
        if not any(shards.gather(is_mine)):
            return incident
        votes: list[bool] = []

        def voting(current: Pass) -> AbstractContextManager[object]:
            if block is None or not is_mine:
                return nullcontext()
            vote = partial(_vote_in_fp32, block, incident.phase == "backward", votes)
            return capturing(
                block, self.run.device, vote, partial(self.run.shield.wrap, "The fp32 experiment")
            )

        passes.rerun(passes.current, under=voting)
        votes = [vote for each in shards.gather(votes) for vote in each]
        return incident.tried(Experiment.FP32, all(votes)) if votes else incident


def _born_at(incident: Incident, origins: dict[int, Origin]) -> Incident:
    """A place that a user's detector has named stands, since the hooks cannot know what its rule is about."""
    if not origins or (incident.is_users and incident.finding.where):
        return incident
    return replace(incident, origins=origins)


def _vote_in_fp32(block: torch.nn.Module, backward: bool, votes: list[bool], call: Call) -> None:
    if torch.finfo(call.dtype).bits >= 32 or not all_sound(call.inputs):
        return
    if not backward:
        call = call.forward_only()
    if all_sound(call.output_grads) and not all_sound(vars(call.results)):
        votes.append(all_sound(vars(rerun(block, call.buffers | call.weights, call, dtype=torch.float32))))
