"""Puts what is needed to reproduce an incident into a bundle, and a bundle's state back into a model.

`records/bundle.py` has the file format, and `loops/replay.py` runs a bundle.
"""

import math
import shlex
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, is_dataclass
from typing import Any

from torch import Tensor, nn

from guardtrain.compat.pytorch import tree_leaves
from guardtrain.engine.events import build_event
from guardtrain.engine.findings import Incident, Outcome
from guardtrain.engine.loop import Loop
from guardtrain.engine.passes import Passes
from guardtrain.engine.recorder import Recorder
from guardtrain.engine.state import TrainingState
from guardtrain.engine.watcher import Detecting, Watchers
from guardtrain.errors import InputError
from guardtrain.numerics import shards
from guardtrain.numerics.environment import environment
from guardtrain.records.bundle import MANIFEST, write_part
from guardtrain.records.journal import Record, write_document

_JSON_BYTES = 128
_MANIFEST_BYTES = 20_000


def write_bundle(
    incident: Incident,
    outcome: Outcome,
    loop: Loop,
    state: TrainingState,
    passes: Passes,
    watchers: Watchers,
    recorder: Recorder,
    budget: float,
    notes: Mapping[str, Any],
) -> dict[str, Any]:
    """All ranks call this together. Each writes its own batches and its own shards."""
    destination, shield, what = recorder.destination, recorder.shield, "Writing an incident bundle"
    batches = {
        "passes": list(map(vars, passes.current)),
        "last_good_passes": list(map(vars, passes.last_good)),
    }
    plan = None
    with shield(what):
        tensors = _tensors(incident, state, during_step=bool(passes.current))
        used, name, incidents = 0, "", destination.folder.incidents
        if shards.rank() == 0:  # a run before a resume may have had this step too
            used = destination.bytes_in(incidents)
            name = f"{incidents.name}/{destination.unused(incidents / str(incident.step)).name}"
        plan = _bytes(batches) + used, _bytes(tensors), name
    plans: list[Any] = shards.gather(plan)
    if not all(plans):
        return {}
    room = budget - sum(each[0] for each in plans) - _MANIFEST_BYTES
    if room < 0:
        recorder.notice("bundle_budget_gb is used up, so further incidents get no bundle.")
        return {}
    name = plans[0][2]
    folder, has_state, is_written = (
        destination.folder.path / name,
        sum(each[1] for each in plans) <= room,
        False,
    )
    with shield(what):
        write_part(folder, shards.rank(), batches | {"state": tensors if has_state else {}})
        if shards.rank() == 0:
            manifest = _manifest(incident, outcome, loop, watchers) | {"has_state": has_state, **notes}
            write_document(folder / MANIFEST, manifest)
        destination.hand_over(folder)
        is_written = True
    if not all(shards.gather(is_written)):
        shutil.rmtree(folder, ignore_errors=True)
        return {}
    address = destination.address_of(name)
    own = ", ".join(f"{name}()" for name in _needed_detectors(incident, watchers))
    arguments = loop.replay_arguments + (f", callbacks=[{own}]" if own else "")
    command = (
        f"guardtrain replay {shlex.quote(address)}"
        if notes.get("config") is not None
        else f"guardtrain.replay({address!r}, {arguments})"
    )
    return {"bundle": address} | ({"replay": command} if has_state else {})


def _is_ours(detector: Detecting) -> bool:
    return type(detector).__module__.startswith("guardtrain.")


def _needed_detectors(incident: Incident, watchers: Watchers) -> list[str]:
    """The user's detectors, if it was one of them that stopped the step. A bundle cannot hold their code."""
    return [type(each).__name__ for each in watchers.detectors if incident.is_users and not _is_ours(each)]


def _manifest(incident: Incident, outcome: Outcome, loop: Loop, watchers: Watchers) -> Record:
    return {
        "event": build_event(incident, Outcome(outcome.action, outcome.restored_step)).record(),
        "loop": loop.name,
        "world_size": shards.world_size(),
        "precision": loop.precision,
        "grad_scale": loop.scaler.get_scale() if loop.scaler else None,
        "guards": {
            type(each).__name__: {
                "options": asdict(each) if is_dataclass(each) else {},
                "state": each.state_dict(),
            }
            for each in filter(_is_ours, watchers.detectors)
        },
        "needs_detectors": _needed_detectors(incident, watchers),
        "grad_norms": incident.measurement.grad_norms,
        "weight_norms": incident.measurement.weight_norms,
        "environment": environment(loop.device),
    }


def _tensors(incident: Incident, state: TrainingState, during_step: bool) -> dict[str, Any]:
    """Weights and buffers as the step began, and the optimizer's state if it is at fault.

    A part that several ranks hold is stored by the first rank that the incident came from.
    """
    parameters = state.model.parameters
    keeps_copies = shards.rank() == (incident.ranks or [0])[0]
    blamed = parameters.get(incident.where or "") if incident.finding.scope == "state" else None
    entries = [entry for key, entry in state.optimizer_state() if key is blamed and isinstance(entry, dict)]
    buffers = state.buffers
    groups = {
        "weights": {name: p for name, p in parameters.items() if not nn.parameter.is_lazy(p)},
        "buffers": {name: s.value for name, s in buffers.saved.items()} if during_step else buffers.live(),
        "optimizer": {key: v for entry in entries for key, v in entry.items() if isinstance(v, Tensor)},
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
    state: TrainingState,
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
