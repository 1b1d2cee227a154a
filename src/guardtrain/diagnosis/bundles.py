"""Puts what is needed to reproduce an incident into a bundle, and a bundle's state back into a model.

`records/bundle.py` has the file format, and `loops/replay.py` runs a bundle.
"""

import math
import shlex
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, cast

from torch import Tensor

from guardtrain.compat.pytorch import tree_leaves
from guardtrain.core.events import build_event
from guardtrain.core.findings import Incident
from guardtrain.core.guard import Detector, Run
from guardtrain.core.passes import Passes
from guardtrain.core.policy import Decision
from guardtrain.core.state import State
from guardtrain.errors import InputError
from guardtrain.numerics import shards
from guardtrain.numerics.environment import environment
from guardtrain.records.bundle import MANIFEST, write_part
from guardtrain.records.journal import Record, write_document

REPLAYED_GUARDS = ("BlowupGuard", "SpikeGuard")
"""Those whose verdict on one step depends on their options and their history."""
TOO_LARGE = (
    "they did not fit in the run's bundle_budget_gb. "
    "Raise that option of Diagnosis, and resume from a checkpoint before the incident."
)
_SPLIT = "its ranks held stages or slices that one process cannot put together. Its incident.json has the diagnosis."
_NO_CALL = "the script's pass was not one call of its model. To get a replay, use GuardedLoop."
_JSON_BYTES = 128
_MANIFEST_BYTES = 20_000
_WORK = "Writing an incident bundle"


class Bundles:
    """The bundles of one run. All ranks write one together, each with its own batches and its own shards."""

    def __init__(self, run: Run, budget: float) -> None:
        self._run, self._budget = run, budget
        self._used: int | None = None

    def write(
        self, incident: Incident, decision: Decision, passes: Passes, notes: Mapping[str, Any]
    ) -> dict[str, Any]:
        """`notes` go into the manifest. Returns the fields for the event."""
        run, destination = self._run, self._run.recorder.destination
        has_passes = passes.is_repeatable or run.loop.coverage.retries
        batches = {
            "passes": list(map(vars, passes.current * has_passes)),
            "last_good_passes": list(map(vars, passes.last_good * has_passes)),
        }
        tensors: dict[str, Any] = {}

        def plan() -> tuple[int, int, int, str]:
            tensors.update(_tensors(incident, run.state, during_step=bool(passes.current)))
            if shards.rank() != 0:
                return _bytes(batches), _bytes(tensors), 0, ""
            # A run before a resume may have left some, and had this step.
            folder = destination.folder.incidents
            used = destination.bytes_in(folder) if self._used is None else self._used
            name = f"{folder.name}/{destination.unused(folder / str(incident.step)).name}"
            return _bytes(batches), _bytes(tensors), used, name

        plans = run.gather(_WORK, plan)
        if len(plans) < shards.world_size():
            return {}
        of_batches, of_state, used, names = zip(*plans.values(), strict=True)
        self._used, name, size = used[0], names[0], sum(of_batches) + _MANIFEST_BYTES
        if used[0] + size > self._budget:
            run.notice("bundle_budget_gb is used up, so further incidents get no bundle.")
            return {}
        has_step = has_passes or incident.finding.scope == "state"
        obstacles = {
            _SPLIT: not run.state.is_whole,
            _NO_CALL: not has_step,
            TOO_LARGE: used[0] + size + sum(of_state) > self._budget,
        }
        why = [reason for reason, holds in obstacles.items() if holds]
        has_state = not why
        folder = destination.folder.path / name

        def write() -> bool:
            write_part(folder, shards.rank(), batches | {"state": tensors if has_state else {}})
            if shards.rank() == 0:
                manifest = _manifest(incident, decision, run) | {"has_state": has_state, **notes}
                manifest |= {"why_no_state": why[0]} if why else {}
                write_document(folder / MANIFEST, manifest)
            destination.hand_over(folder)
            return True

        if len(run.gather(_WORK, write)) < shards.world_size():
            shutil.rmtree(folder, ignore_errors=True)
            return {}
        self._used += size + has_state * sum(of_state)
        address = destination.address_of(name)
        own = ", ".join(f"{name}()" for name in _needed_detectors(incident, run))
        arguments = run.loop.replay_arguments + (f", callbacks=[{own}]" if own else "")
        command = (
            f"guardtrain replay {shlex.quote(address)}"
            if notes.get("config") is not None
            else f"guardtrain.replay({address!r}, {arguments})"
        )
        return {"bundle": address} | ({"replay": command} if has_state and incident.shows_in_one_step else {})


def _needed_detectors(incident: Incident, run: Run) -> list[str]:
    """The user's detectors, if it was one of them that stopped the step. A bundle cannot hold their code."""
    return [type(each).__name__ for each in run.guards if incident.is_users and isinstance(each, Detector)]


def _manifest(incident: Incident, decision: Decision, run: Run) -> Record:
    loop = run.loop
    return {
        "event": build_event(replace(incident, notes=(), details={}), replace(decision, reason="")).record(),
        "loop": loop.name,
        "world_size": shards.world_size(),
        "precision": loop.precision,
        "grad_scale": loop.scaler.get_scale() if loop.scaler else None,
        "guards": {
            type(each).__name__: {"options": asdict(cast(Any, each)), "state": each.state_dict()}
            for each in run.guards
            if type(each).__name__ in REPLAYED_GUARDS
        },
        "needs_detectors": _needed_detectors(incident, run),
        "grad_norms": incident.measurement.grad_norms,
        "weight_norms": incident.measurement.weight_norms,
        "environment": environment(loop.device),
    }


def _tensors(incident: Incident, state: State, during_step: bool) -> dict[str, Any]:
    """Weights and buffers as the step began, and the optimizer's state if it is at fault.

    A part that several ranks hold is stored by the first rank that the incident came from.
    """
    keeps_copies = shards.rank() == (incident.ranks or [0])[0]
    blamed = incident.where if incident.finding.scope == "state" else None
    buffers = state.buffers
    groups: dict[str, Mapping[Any, Tensor]] = {
        "weights": {name: w for name, w in state.model.parameters.items() if name not in state.masters},
        "buffers": {name: s.value for name, s in buffers.saved.items()} if during_step else buffers.live(),
        "optimizer": {entry: tensor for name, tensor, entry in state.parts("optimizer") if name == blamed},
    }
    stored: dict[str, Any] = {
        group: {
            name: {"shape": list(t.shape), "offset": list(shards.offset(t)), "part": shards.local(t)}
            for name, t in tensors.items()
            if keeps_copies or shards.shard_count(t) > 1
        }
        for group, tensors in groups.items()
    }
    stored["settings"] = [
        {key: value for key, value in group.items() if isinstance(value, float)} for group in state.groups()
    ]
    return stored


def _bytes(tree: Any) -> int:
    """An upper bound. Each leaf also takes some JSON, in the part and in the manifest."""
    leaves = tree_leaves(tree)
    return sum(
        getattr(leaf, "nbytes", 0) + _JSON_BYTES for leaf in leaves if not getattr(leaf, "is_sparse", False)
    )


def load_state(
    state: State,
    parts: Sequence[Record],
    event: Record,
    rename: Callable[[dict[str, Tensor]], Mapping[str, Tensor]] = dict,
) -> None:
    """Give a model in one process the state that the ranks stored in `parts`."""

    def whole(group: str) -> dict[str, Tensor]:
        pieces, tensors = defaultdict(list), {}
        for part in parts:
            for name, shard in part["state"][group].items():
                pieces[name].append(shard)
        for name, (first, *others) in pieces.items():
            if math.prod(first["shape"]) > sum(shard["part"].numel() for shard in (first, *others)):
                raise InputError(f"The bundle lacks a part of {name}. Copy the whole folder again.")
            tensors[name] = first["part"].new_zeros(first["shape"])
            for shard in (first, *others):
                tensors[name][shards.window(shard["offset"], shard["part"].shape)] = shard["part"]
        return tensors

    parameters, weights, buffers = state.model.parameters, rename(whole("weights")), whole("buffers")
    for name, parameter in parameters.items():
        if name not in weights or weights[name].shape != parameter.shape:
            raise InputError(
                f"The bundle has no weight {name} of shape {list(parameter.shape)}. "
                "Pass a module built like the one that was training."
            )
        shards.copy_shard(parameter, weights[name])
    if unused := weights.keys() - parameters.keys():
        raise InputError(
            f"The bundle has a weight {min(unused)}, which this model lacks. "
            "Replay it on a model built like the one that was training."
        )
    for name, buffer in state.buffers.live().items():
        if name in buffers and buffers[name].shape == buffer.shape:
            shards.copy_shard(buffer, buffers[name])
    if (blamed := parameters.get(event["where"])) is not None and (entry := whole("optimizer")):
        state.optimizers[0].state[blamed] = entry
    first = (event["ranks"] or [0])[0]
    for group, settings in zip(state.groups(), parts[first]["state"]["settings"], strict=False):
        group.update(settings)
