"""Writes what is needed to reproduce an incident in another process."""

import platform
import shutil
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from guardtrain.guards.base import Detector, Incident
from guardtrain.guards.passes import Pass
from guardtrain.guards.wording import incident_message, replay_command
from guardtrain.numerics import shards
from guardtrain.records.bundle import MANIFEST, write_part
from guardtrain.records.journal import write_document

if TYPE_CHECKING:
    from guardtrain.guards.supervisor import Supervisor


_JSON_BYTES = 128
_MANIFEST_BYTES = 20_000


def environment(device: torch.device) -> dict[str, str]:
    """Versions and hardware. No host name, path or environment variable: bundles get sent to others."""
    found = {"python": platform.python_version(), "system": f"{platform.system()} {platform.machine()}"}
    for package in ("guardtrain", "torch", "lightning", "transformer-engine"):
        found[package] = next((d.version for d in metadata.distributions(name=package)), "not installed")
    cpu = f"cpu ({torch.backends.cpu.get_cpu_capability()})"
    found["device"] = {"cpu": cpu}.get(device.type, device.type)
    if device.type == "cuda":
        found["device"] = f"{torch.cuda.get_device_name(device)} (CUDA {torch.version.cuda})"
    return found


class BundleWriter:
    def __init__(self, supervisor: "Supervisor", budget: int) -> None:
        self._supervisor, self._budget = supervisor, budget

    def write(self, incident: Incident, history: list[Any], config: dict[str, Any] | None) -> None:
        """All ranks call this together. Each writes its own batches and its own shards."""
        supervisor, event = self._supervisor, incident.event
        root = supervisor.recorder.folder.incidents
        passes = {
            "passes": _plain(supervisor.examiner.passes),
            "last_good_passes": _plain(supervisor.examiner.last_good_passes),
        }
        state = self._state(incident)
        used = sum(file.stat().st_size for file in root.glob("*/*")) if shards.rank() == 0 else 0
        folder = root / str(event.step)
        attempt = 1
        while folder.exists():  # from before a resume
            attempt += 1
            folder = root / f"{event.step}-{attempt}"
        sizes = shards.gather((_bytes(passes), _bytes(state), used, folder))
        batch_bytes, state_bytes, used = (sum(size[i] for size in sizes) for i in range(3))  # type: ignore[misc]
        folder, room = sizes[0][3], self._budget - used - batch_bytes - _MANIFEST_BYTES
        if room < 0:
            supervisor.recorder.notice("bundle_budget_gb is used up, so further incidents get no bundle.")
            return
        has_state, written = state_bytes <= room, False
        with supervisor.recorder.unbreakable("Writing an incident bundle"):
            write_part(folder, shards.rank(), passes | {"state": state if has_state else {}})
            if shards.rank() == 0:
                self._write_manifest(folder, incident, has_state, history, config)
            written = True
        if not all(shards.gather(written)):
            shutil.rmtree(folder, ignore_errors=True)
            return
        event.details["bundle"] = str(folder)
        if has_state:
            event.details["replay"] = replay_command(str(folder), from_cli=config is not None)

    def _write_manifest(
        self,
        folder: Path,
        incident: Incident,
        has_state: bool,
        history: list[Any],
        config: dict[str, Any] | None,
    ) -> None:
        supervisor, trainer = self._supervisor, self._supervisor.trainer
        message = incident_message(incident, "")
        detectors = [
            g
            for g in supervisor.guards
            if isinstance(g, Detector) and type(g).__module__.startswith("guardtrain.")
        ]
        scaler = supervisor.examiner.replayer.scaler
        manifest = {
            "event": incident.event.record() | {"message": message},
            "world_size": shards.world_size(),
            "precision": trainer.precision,
            "grad_scale": scaler.get_scale() if scaler else None,
            "has_state": has_state,
            "guards": {
                type(g).__name__: {"options": g.arguments(), "state": g.state_dict()} for g in detectors
            },
            "history": [{"step": s, "loss": loss, "grad_norm": norm} for s, loss, norm in history],
            "grad_norms": incident.measurement.grad_norms,
            "weight_norms": incident.measurement.weight_norms,
            "environment": environment(supervisor.device),
            "config": config,
        }
        write_document(folder / MANIFEST, manifest)

    def _state(self, incident: Incident) -> dict[str, Any]:
        """Weights and buffers as the step began, and the optimizer's state if it is at fault.

        A part that several ranks hold is stored by the first rank that the incident came from.
        """
        meter = self._supervisor.meter
        keeps_copies = shards.rank() == (incident.event.ranks or [0])[0]
        blamed = meter.parameters.get(incident.event.where or "")
        states = [o.state[blamed] for o in meter.optimizers if blamed is not None and blamed in o.state]
        saved = (
            {name: s.value for name, s in meter.buffers.saved.items()}
            if self._supervisor.examiner.passes
            else meter.buffers.live()
        )
        groups = {
            "weights": {name: p for name, p in meter.parameters.items() if not nn.parameter.is_lazy(p)},
            "buffers": saved,
            "optimizer": {
                k: v
                for s in states
                if incident.finding.scope == "state"
                for k, v in s.items()
                if isinstance(v, Tensor)
            },
        }
        state: dict[str, Any] = {
            group: {
                name: {"shape": list(t.shape), "offset": list(shards.offset(t)), "part": shards.local(t)}
                for name, t in tensors.items()
                if keeps_copies or shards.shard_count(t) > 1
            }
            for group, tensors in groups.items()
        }
        state["settings"] = [
            {key: value for key, value in group.items() if isinstance(value, float)}
            for optimizer in meter.optimizers
            for group in optimizer.param_groups
        ]
        return state


def _plain(passes: list[Pass]) -> list[dict[str, Any]]:
    return [vars(recorded) for recorded in passes]


def _bytes(tree: Any) -> int:
    """An upper bound. Each leaf also takes some JSON, in the part and in the manifest."""
    leaves = tree_leaves(tree)
    return sum(
        getattr(leaf, "nbytes", 0) + _JSON_BYTES for leaf in leaves if not getattr(leaf, "is_sparse", False)
    )
