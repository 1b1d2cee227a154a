"""Builds the guards, faults and other callbacks that a config asks for."""

from functools import cache
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import nn

from guardtrain.errors import InputError, choices
from guardtrain.faults.fault import Fault
from guardtrain.guards.blowup import BlowupGuard
from guardtrain.guards.diagnosis import Diagnosis
from guardtrain.guards.divergence import DivergenceProbe
from guardtrain.guards.drift import DriftGuard
from guardtrain.guards.monitor import GradNormMonitor
from guardtrain.guards.nonfinite import NonFiniteGuard
from guardtrain.guards.recovery import Recovery
from guardtrain.guards.regression import RegressionGuard
from guardtrain.guards.remedies.guard import Remedies
from guardtrain.guards.setup.guard import SetupGuard
from guardtrain.guards.spike import SpikeGuard
from guardtrain.guards.validation import ValidationGuard
from guardtrain.models import weights
from guardtrain.models.llama import Head, build_block
from guardtrain.models.te_loading import load_te
from guardtrain.training.config import RunConfig
from guardtrain.training.module import TrainingModule
from guardtrain.training.objects import construct, instantiate
from guardtrain.training.overrides import Overrides
from guardtrain.training.own_code import build_own

GUARDS: dict[str, type[Callback]] = {
    "recovery": Recovery,
    "blowup": BlowupGuard,
    "spike": SpikeGuard,
    "regression": RegressionGuard,
    "diagnosis": Diagnosis,
    "validation": ValidationGuard,
    "drift": DriftGuard,
    "setup": SetupGuard,
    "remedies": Remedies,
}
_BUNDLED = {"name", "seed", "model", "trainer", "compile", "faults", "callbacks"}
"""The parts of a config that a replay needs. The others may hold private paths and names."""


def planted(config: RunConfig) -> list[Callback]:
    faults = [construct(f"faults.{i}", Fault, **spec) for i, spec in enumerate(config.faults)]
    return [*faults, *(instantiate(f"callbacks.{i}", spec) for i, spec in enumerate(config.callbacks))]


def guards(config: RunConfig, device_type: str, model: TrainingModule) -> list[Callback]:
    if not config.guards.enabled:
        return [GradNormMonitor()]
    built: list[Callback] = [NonFiniteGuard()]
    for key, kind in GUARDS.items():
        options = dict(getattr(config.guards, key))
        if options.pop("enabled", True):
            built.append(construct(f"guards.{key}", kind, **options))
    for diagnosis in (guard for guard in built if isinstance(guard, Diagnosis)):
        diagnosis.config = _bundled(config)
    for remedies in (guard for guard in built if isinstance(guard, Remedies)):
        remedies.wording = Overrides(config)
    built += probes(config, device_type, model)
    built += [instantiate(f"guards.extra.{i}", spec) for i, spec in enumerate(config.guards.extra)]
    return [*built, GradNormMonitor()]


def _bundled(config: RunConfig) -> dict[str, Any]:
    values = config.model_dump(mode="json", include=_BUNDLED)
    values["model"]["pretrained"] = None  # the bundle has the weights
    # Other people's callbacks may take keys or tokens as arguments.
    values["callbacks"] = [spec for spec in config.callbacks if spec["_target_"].startswith("guardtrain.")]
    return values | {"data": {"seq_len": config.data.seq_len}, "guards": {"probe": config.guards.probe}}


def probes(config: RunConfig, device_type: str, model: TrainingModule) -> list[DivergenceProbe]:
    options = {name: value for name, value in config.guards.probe.items() if name != "enabled"}
    reference = options.pop("reference")
    if reference not in ("native", "te") and not isinstance(reference, dict):
        raise InputError(
            f"guards.probe.reference={reference} is not valid. "
            f"{choices(str(reference), ['native', 'te', '{_target_: your.Block}'])}"
        )
    if not (modules := config.probed(device_type)):
        return []
    blocks = model.named_blocks()
    if config.model.own_key == "module":
        modules = list(blocks) or ["model"]
    if reference == "te":
        load_te(options.get("device") or device_type)
    backend = "te" if reference == "te" else "native"
    trusted = config.model.model_copy(update={"backend": backend, "te_kwargs": {}, "fp8": None})
    layer_of = {block: index for index, block in enumerate(blocks.values())}
    are_both_ours = not config.model.own_key and isinstance(reference, str)

    @cache
    def twin(live: nn.Module) -> nn.Module:
        """Ours need no weights of their own, because each pass is given the live ones."""
        if isinstance(reference, dict) and not isinstance(live, Head):
            return build_own("guards.probe.reference", reference, config, layer_of.get(live))
        with torch.device("meta" if are_both_ours or isinstance(live, Head) else "cpu"):
            return (
                Head(trusted)
                if isinstance(live, Head)
                else build_block(trusted.of_layer(layer_of.get(live, 0)))
            )

    if are_both_ours:
        options["mapping"] = (
            weights.to_native if backend == "native" else lambda t: weights.to_te(weights.to_native(t))
        )
        options["audit"] = lambda module: module.audit() if hasattr(module, "audit") else []
    # Native, for a user's own code, is that code uncompiled, which is the probe's default.
    if not (config.model.own_key and reference == "native"):
        options["reference"] = twin
    if isinstance(reference, dict):
        twin(next(iter(blocks.values()), model))  # a mistake in it is refused now
    return [construct("guards.probe", DivergenceProbe, modules=modules, **options)]
