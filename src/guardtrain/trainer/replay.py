"""`guardtrain replay`: rebuilds the trainer's model from an incident bundle, and runs the failed step again.

This file knows only the trainer's config. `loops/replay.py` runs the step, as it does for anybody's model.
"""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import OverrideParseException

from guardtrain import Fault, replay
from guardtrain.errors import InputError
from guardtrain.records.bundle import read_manifest
from guardtrain.records.journal import Record
from guardtrain.trainer import device, guarding, parallel
from guardtrain.trainer.config import parse
from guardtrain.trainer.defaults import stored_config
from guardtrain.trainer.models.sizes import Weights
from guardtrain.trainer.models.te_loading import load_te
from guardtrain.trainer.own_code import build_module
from guardtrain.trainer.rendezvous import local_group
from guardtrain.trainer.trust import filled_in, refuse_unless_harmless

_FIXED = {f"trainer.{key}": 1 for key in ("devices", "num_nodes", "replicas", "accumulate_grad_batches")}
_REPLAYED = ("seed", "model.", "trainer.", "compile.", "faults", "callbacks", "guards.probe.", "guards.extra")
"""The keys that bear on one step's passes, on a batch that is given."""


def replay_bundle(bundle: Path, overrides: list[str], trust: bool) -> tuple[Record, Record | None]:
    """Returns the bundle's event, and the event of the new attempt or None if the step now passes."""
    manifest = read_manifest(bundle)
    stored = manifest.get("config")
    if not isinstance(stored, dict):
        raise InputError(
            f"{bundle} was not written by the guardtrain trainer, so this command cannot rebuild its model. "
            "Call guardtrain.replay(bundle, model) in Python, with loss_fn= if it is from a plain loop."
        )
    stored["name"] = "replay"
    if not trust:
        refuse_unless_harmless(stored, bundle)
    # This one process stands in for whichever rank failed.
    stored["faults"] = [fault | {"rank": None} for fault in stored.get("faults", [])]
    stored["model"] = stored.get("model", {}) | {"pretrained": None, "check": False}
    config = stored_config(stored, {"trainer.accelerator": "auto", **dict(map(_parse, overrides)), **_FIXED})
    config = parse(filled_in(config.model_dump(mode="json"), bundle))
    stored_bytes = sum(path.stat().st_size for path in bundle.glob("rank-*.safetensors"))
    if manifest["has_state"] and Weights.expected(config.model).total > stored_bytes:
        raise InputError(f"The model has more weights than {bundle} holds. Keep the shape that the run had.")
    device_type = device.prepare(config.trainer)
    if config.model.backend == "te":
        load_te(device_type)
    # A fault that struck once has left its mark in the bundle or nowhere, so only lasting ones come back.
    planted = [each for each in guarding.planted(config) if not isinstance(each, Fault) or each.lasting]
    module = build_module(config, initial_weights=lambda name, shape: torch.zeros(shape))
    callbacks = [*planted, *guarding.probes(config, device_type, module), *guarding.extra(config)]
    with (
        tempfile.TemporaryDirectory() as scratch,
        local_group(Path(scratch), 0, 1, config.trainer) as environment,
    ):
        options: dict[str, Any] = {
            "accelerator": device_type,
            "strategy": parallel.strategy_for(config.trainer, bool(config.model.own_key)),
            "plugins": environment,
        }
        return manifest["event"], replay(bundle, module, callbacks=callbacks, **options)


def _parse(text: str) -> tuple[str, Any]:
    override = None
    with contextlib.suppress(OverrideParseException):
        (override,) = OverridesParser.create().parse_overrides([text])
    if override is None or override.is_delete() or override.is_sweep_override():
        raise InputError(f"{text} is not an override that a replay takes. Write key=value, with one value.")
    if not override.key_or_group.startswith(_REPLAYED):
        raise InputError(
            f"A replay cannot try {text}: it runs the saved batch once, with no update and no remedy. It takes keys "
            "under model, trainer and compile. To try this one, resume the run with it."
        )
    return override.key_or_group, override.value()
