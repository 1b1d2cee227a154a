"""Builds the guards, faults and other callbacks that a config asks for."""

from functools import cache
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import nn

from guardtrain import (
    BlowupGuard,
    Diagnosis,
    DivergenceProbe,
    DriftGuard,
    Fault,
    GradNormMonitor,
    NonFiniteGuard,
    Recovery,
    RegressionGuard,
    Remedies,
    SetupGuard,
    SpikeGuard,
    ValidationGuard,
)
from guardtrain.errors import InputError, choices
from guardtrain.trainer.config import RunConfig, Spec
from guardtrain.trainer.models import weights
from guardtrain.trainer.models.llama import Head, build_block
from guardtrain.trainer.models.te_loading import load_te
from guardtrain.trainer.module import TrainingModule
from guardtrain.trainer.objects import construct, instantiate
from guardtrain.trainer.overrides import Overrides
from guardtrain.trainer.own_code import build_own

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
    """The callbacks of `faults` and `callbacks`."""
    faults = [construct(f"faults.{i}", Fault, **spec) for i, spec in enumerate(config.faults)]
    return [*faults, *(instantiate(f"callbacks.{i}", spec) for i, spec in enumerate(config.callbacks))]


def guards(config: RunConfig, device_type: str, model: TrainingModule) -> list[Callback]:
    """The guards that `guards` turns on. With the guards off, only the gradient norm is logged."""
    if not config.guards.enabled:
        return [GradNormMonitor()]
    built: list[Callback] = [NonFiniteGuard()]
    for key, kind in GUARDS.items():
        options = dict(getattr(config.guards, key))
        if options.pop("enabled", True):
            built.append(construct(f"guards.{key}", kind, **options))
    for remedies in (guard for guard in built if isinstance(guard, Remedies)):
        remedies.wording = Overrides(config)
    return [*built, *probes(config, device_type, model), *extra(config), GradNormMonitor()]


def extra(config: RunConfig) -> list[Callback]:
    """The user's own guards."""
    return [instantiate(f"guards.extra.{i}", spec) for i, spec in enumerate(config.guards.extra)]


def bundled(stored: dict[str, Any]) -> dict[str, Any]:
    """The part of the stored config that goes into an incident bundle, which people may share."""
    return {key: value for key, value in stored.items() if key in _BUNDLED} | {
        "model": stored["model"] | {"pretrained": None},  # the bundle has the weights
        "callbacks": [spec for spec in stored["callbacks"] if spec["_target_"].startswith("guardtrain.")],
        "data": {"seq_len": stored["data"]["seq_len"]},
        "guards": {"probe": stored["guards"]["probe"]},
    }


def probes(config: RunConfig, device_type: str, model: TrainingModule) -> list[DivergenceProbe]:
    """The divergence probe of `guards.probe`, or none if nothing would differ from its reference."""
    options = {name: value for name, value in config.guards.probe.items() if name != "enabled"}
    reference = options.pop("reference")
    if reference not in ("native", "te") and not isinstance(reference, dict):
        raise InputError(
            f"guards.probe.reference={reference} is not valid. "
            f"{choices(str(reference), ['native', 'te', '{_target_: your.Block}'])}"
        )
    if not (modules := config.probed(device_type)):
        return []
    if config.model.own_key == "module":
        modules = list(model.named_blocks()) or ["model"]
    if reference == "te":
        load_te(options.get("device") or device_type)
    options |= _reference_options(config, reference, model)
    return [construct("guards.probe", DivergenceProbe, modules=modules, **options)]


def _reference_options(config: RunConfig, reference: str | Spec, model: TrainingModule) -> dict[str, Any]:
    """The probe's arguments that say what to compare with.

    Our blocks and head are built on the meta device wherever the probe knows how to give them the live weights.
    """
    if config.model.own_key and reference == "native":
        return {}  # the user's own code, uncompiled, which is the probe's default
    backend = "te" if reference == "te" else "native"
    trusted = config.model.model_copy(
        update={"backend": backend, "te_kwargs": {}, "te_last_kwargs": {}, "fp8": None}
    )
    layer_of = {block: index for index, block in enumerate(model.named_blocks().values())}
    are_both_ours = not config.model.own_key and isinstance(reference, str)

    @cache
    def build_reference(live: nn.Module) -> nn.Module:
        if isinstance(live, Head):
            with torch.device("meta"):
                return Head(trusted)
        if isinstance(reference, dict):
            return build_own("guards.probe.reference", reference, config, layer_of.get(live))
        with torch.device("meta" if are_both_ours else "cpu"):
            return build_block(trusted.of_layer(layer_of.get(live, 0)))

    if isinstance(reference, dict):
        build_reference(next(iter(layer_of), model))  # so that a mistake in it is refused before training
    if not are_both_ours:
        return {"reference": build_reference}  # the probe works out the mapping of weights itself
    return {
        "reference": build_reference,
        "mapping": weights.to_native
        if backend == "native"
        else lambda t: weights.to_te(weights.to_native(t)),
        "audit": lambda module: module.audit() if hasattr(module, "audit") else [],
    }
