"""Reproduces a bundled incident on one device, and diagnoses it again with the same guards."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import rich
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from guardtrain.errors import InputError
from guardtrain.guards.base import Guard, Incident
from guardtrain.guards.blowup import BlowupGuard
from guardtrain.guards.diagnosis import Diagnosis
from guardtrain.guards.ladder import open_incident
from guardtrain.guards.passes import Pass
from guardtrain.guards.progress import fast_forward
from guardtrain.guards.spike import SpikeGuard
from guardtrain.guards.wording import incident_message
from guardtrain.numerics import shards
from guardtrain.records.bundle import read_manifest, read_part
from guardtrain.records.journal import Record

_DETECTORS = {"BlowupGuard": BlowupGuard, "SpikeGuard": SpikeGuard}


def replay(
    bundle: str | Path, module: LightningModule, *, callbacks: Sequence[Callback] = (), **trainer_options: Any
) -> Record | None:
    """Run a bundle's failed step on `module`, whose weights and buffers become the bundle's.

    Returns the new diagnosis as an event record, or None if the step passes. `callbacks` may add your
    own detectors or a probe. `trainer_options` go to the `Trainer`, such as `precision="32-true"`.
    """
    reenactment = _Reenactment(Path(bundle))
    manifest = reenactment.manifest
    guards: list[Guard] = [Diagnosis(bundle_budget_gb=0)]
    for name, kind in _DETECTORS.items():
        if name in manifest["guards"]:
            guards.append(kind(**manifest["guards"][name]["options"]))
    guards = [guard for guard in guards if not any(isinstance(own, type(guard)) for own in callbacks)]
    with tempfile.TemporaryDirectory() as scratch:
        settings: dict[str, Any] = {
            "devices": 1,
            "precision": manifest["precision"],
            "accumulate_grad_batches": len(reenactment.passes) or 1,
            "max_steps": manifest["event"]["step"] + 1,
            "limit_val_batches": 0,
            "default_root_dir": scratch,
            "logger": False,
            "enable_checkpointing": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
        }
        trainer = Trainer(callbacks=[*callbacks, *guards, reenactment], **settings | trainer_options)
        with suppress(_Finished), rich.get_console().capture():
            trainer.fit(module, train_dataloaders=range(1))
    return reenactment.diagnosis


class _Finished(Exception):
    pass


class _Reenactment(Guard):
    def __init__(self, folder: Path) -> None:
        self.manifest = manifest = read_manifest(folder)
        if not manifest["has_state"]:
            raise InputError(
                f"{folder} has no weights, because they did not fit in bundle_budget_gb. Raise it."
            )
        self._parts = [read_part(folder, rank) for rank in range(manifest["world_size"])]
        event = manifest["event"]
        # A spike is a property of the whole global batch. Anything else needs only its own ranks'.
        everyone = list(range(manifest["world_size"]))
        self._ranks = everyone if event["kind"] == "spike" else event["ranks"] or everyone
        self.passes = self._passes("passes")
        self.diagnosis: Record | None = None

    def _passes(self, key: str) -> list[Pass]:
        return [Pass(**recorded) for rank in self._ranks for recorded in self._parts[rank][key]]

    def _whole(self, group: str) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for part in self._parts:
            for name, shard in part["state"][group].items():
                whole = tensors.setdefault(name, shard["part"].new_zeros(shard["shape"]))
                whole[shards.window(shard["offset"], shard["part"].shape)] = shard["part"]
        return tensors

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        supervisor, event = self.supervisor, self.manifest["event"]
        fast_forward(trainer, event["step"])
        self._load(pl_module)
        for guard in supervisor.guards:
            if (saved := self.manifest["guards"].get(type(guard).__name__)) and saved["state"]:
                guard.load_state_dict(saved["state"])
        if (scaler := supervisor.examiner.replayer.scaler) and self.manifest["grad_scale"]:
            scaler.load_state_dict(scaler.state_dict() | {"scale": self.manifest["grad_scale"]})

        def to_device(passes: list[Pass]) -> list[Pass]:
            return [Pass((trainer.strategy.batch_to_device(p.args[0]), *p.args[1:]), p.rng) for p in passes]

        incident = self._diagnose(to_device(self.passes), to_device(self._passes("last_good_passes")))
        if incident is not None:
            found, each = incident.event, max(len(self.passes) // len(self._ranks), 1)
            index, micro_batch = divmod(found.details.get("micro_batch", 0), each)
            found.ranks = [self._ranks[index]] if "micro_batch" in found.details else event["ranks"]
            if "micro_batch" in found.details:
                found.details["micro_batch"] = micro_batch
            found.message = incident_message(incident, "")
            self.diagnosis = found.record()
        raise _Finished

    def _diagnose(self, passes: list[Pass], last_good_passes: list[Pass]) -> Incident | None:
        """Treat the recorded passes as this step's, and do nothing about them."""
        examiner, guards = self.supervisor.examiner, self.supervisor.guards
        examiner.passes, examiner.last_good_passes = passes, last_good_passes
        self.supervisor.meter.buffers.save()
        if passes and last_good_passes:  # shows the guards what a healthy step looks like
            usual = examiner.replay(last_good_passes, "training")
            for guard in guards:
                guard.after_passes(usual, None)
        measurement = examiner.replay(passes, "training") if passes else examiner.measure_state()
        if (finding := examiner.detect(measurement)) is None:
            return None
        incident = open_incident(measurement.step, finding, measurement)
        for guard in guards:
            guard.gather_evidence(incident)
        if finding.scope == "pass":
            examiner.try_same_batch(incident)
        for guard in guards:
            guard.after_passes(measurement, incident)
        for guard in guards:
            guard.investigate(incident)
        return incident

    def _load(self, module: LightningModule) -> None:
        meter = self.supervisor.meter
        rename = getattr(module, "translate_weights", dict)
        weights, buffers = rename(self._whole("weights")), self._whole("buffers")
        for name, parameter in meter.parameters.items():
            if name not in weights or weights[name].shape != parameter.shape:
                raise InputError(
                    f"The bundle has no weight {name} of shape {list(parameter.shape)}. "
                    "Pass a module built like the one that was training."
                )
            shards.copy_shard(parameter, weights[name])
        if unused := weights.keys() - meter.parameters.keys():
            raise InputError(
                f"The bundle has a weight {min(unused)}, which this model lacks. "
                "Replay it on a model built like the one that was training."
            )
        for name, buffer in meter.buffers.live().items():
            if name in buffers and buffers[name].shape == buffer.shape:
                shards.copy_shard(buffer, buffers[name])
        blamed = meter.parameters.get(self.manifest["event"]["where"])
        if blamed is not None and (state := self._whole("optimizer")):
            meter.optimizers[0].state[blamed] = state
        groups = [group for optimizer in meter.optimizers for group in optimizer.param_groups]
        for group, settings in zip(groups, self._parts[self._ranks[0]]["state"]["settings"], strict=False):
            group.update(settings)
