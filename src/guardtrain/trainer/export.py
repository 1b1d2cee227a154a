"""Writes a checkpoint as a folder that transformers loads, or as the state dict of a user's own code."""

import contextlib
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from guardtrain.errors import InputError
from guardtrain.files import atomic
from guardtrain.hub import fetch
from guardtrain.numerics.norms import all_sound
from guardtrain.records import older
from guardtrain.records.console import say
from guardtrain.records.folder import RunFolder
from guardtrain.trainer.checkpoint_files import find_sound, list_checkpoints, read_manifest
from guardtrain.trainer.checkpoint_io import read_weights
from guardtrain.trainer.config import RunConfig, parse
from guardtrain.trainer.data.tokenizer import load_tokenizer
from guardtrain.trainer.defaults import stored_config
from guardtrain.trainer.models.hf import to_hf
from guardtrain.trainer.models.hf_config import to_hf_config
from guardtrain.trainer.models.sizes import Weights
from guardtrain.trainer.models.te_loading import load_te
from guardtrain.trainer.models.weights import parameters_of, to_native
from guardtrain.trainer.own_code import OwnModel, build_module
from guardtrain.trainer.trust import filled_in, refuse_unless_harmless

_BESIDE_THE_TOKENIZER = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


def export(source: Path, destination: Path, trust: bool = False) -> Path:
    """Export a checkpoint, or a run's newest good one, to a new folder. Returns the checkpoint that was used."""
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise InputError(f"{destination} exists and is not an empty folder. Name a new one.")
    checkpoint = _choose(source)
    stored = stored_config(read_manifest(checkpoint)["config"]).model_dump(mode="json")
    used = {"model": stored["model"], "data": {"tokenizer": stored["data"]["tokenizer"]}}
    if not trust:
        refuse_unless_harmless(used, checkpoint)
    used = filled_in(used, checkpoint)
    config = parse(stored | {"model": used["model"], "data": stored["data"] | used["data"]})
    weights = read_weights(checkpoint)
    if Weights.expected(config.model).total > sum(weight.numel() for weight in weights.values()):
        raise InputError(
            f"{checkpoint} has fewer weights than its config describes, so no plain model has them."
        )
    if bad := [name for name, weight in weights.items() if not all_sound(weight)]:
        raise InputError(f"{checkpoint} has NaN or absurd values in {bad[0]}. Name an earlier checkpoint.")
    with atomic(destination.resolve()) as scratch:
        scratch.mkdir()
        if config.model.own_key:
            _write_own(config, weights | read_weights(checkpoint, "buffers"), scratch)
        else:
            _write_ours(config, weights, scratch)
        if config.tokenizer != "bytes":
            _copy_tokenizer(config.tokenizer, scratch)
    return checkpoint


def _choose(source: Path) -> Path:
    """A checkpoint that the user names is taken as it is. A run that is degraded gives its last healthy one."""
    newest, folder = find_sound(source), RunFolder(source)
    states = read_manifest(newest)["callbacks"]
    findings = older.session(states["Supervisor"])["recorder"]["health"]["findings"].values()
    summary = folder.read_summary()  # that of a killed run says nothing of its last steps
    is_degraded = any(each["is_harm"] for each in findings) or summary.get("health") == "degraded"
    if newest == source or not is_degraded:
        if findings:
            say(f"{newest} was saved in doubt. {'. '.join(each['text'] for each in findings)}.", "yellow")
        return newest
    saved = list_checkpoints(folder.checkpoints)
    named = (path for path in saved.values() if path.name == summary.get("healthy_checkpoint"))
    healthy = next(named, saved.get(states.get("Checkpointer", {}).get("healthy")))
    anyway = f"To export its newest weights all the same, name {newest}."
    if healthy is None:
        raise InputError(f"{source} is degraded, and none of its checkpoints was measured healthy. {anyway}")
    taken = f"{source} is degraded, so this takes its last healthy checkpoint, {healthy.name}."
    say(taken if healthy == newest else f"{taken} {anyway}", "yellow")
    return find_sound(healthy)


def _copy_tokenizer(name: str, folder: Path) -> None:
    """The name comes from the manifest and could be any file's. So it is copied only if it loads as a tokenizer."""
    try:
        tokenizer = Path(load_tokenizer(name).address)
    except InputError as error:
        say(f"The export has no tokenizer. {error}", "yellow")
        return
    shutil.copyfile(tokenizer, folder / "tokenizer.json")
    for other in _BESIDE_THE_TOKENIZER:
        with contextlib.suppress(InputError):
            found = fetch(name, other, "data.tokenizer")
            if found.resolve().parent == tokenizer.resolve().parent:  # and is no link to somewhere else
                shutil.copyfile(found, folder / other)


def _write_ours(config: RunConfig, weights: dict[str, Tensor], folder: Path) -> None:
    model = config.model
    if model.backend == "te" and (given := model.te_kwargs | model.te_last_kwargs):
        say(f"The run had model.te_kwargs={given}. The export is a plain model with its weights.")
    (folder / "config.json").write_text(json.dumps(to_hf_config(model, config.data.seq_len), indent=2))
    save_file(to_hf(to_native(weights), model), folder / "model.safetensors", metadata={"format": "pt"})


def _write_own(config: RunConfig, saved: dict[str, Tensor], folder: Path) -> None:
    """The model is built again, since only it knows its ties and which of its buffers to keep."""
    if config.model.backend == "te":
        load_te("cuda" if torch.cuda.is_available() else "cpu")
    module = build_module(config)
    state = parameters_of(module)
    if odd := sorted(name for name in state if name not in saved or saved[name].shape != state[name].shape):
        raise InputError(f"The checkpoint does not fit {odd[0]}. Export with the code that the run had.")
    for name, tensor in (state | dict(module.named_buffers())).items():
        tensor.data = saved.get(name, tensor.data)
    model: Any = module.model if isinstance(module, OwnModel) else module
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(folder)
    else:
        # safetensors takes only tensors, and none that share memory.
        tensors = {k: v.contiguous().clone() for k, v in model.state_dict().items() if isinstance(v, Tensor)}
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
