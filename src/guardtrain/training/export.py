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
from guardtrain.models.hf import to_hf
from guardtrain.models.hf_config import to_hf_config
from guardtrain.models.te_loading import load_te
from guardtrain.models.weights import canonical, to_native
from guardtrain.numerics.norms import all_sound
from guardtrain.records.console import say
from guardtrain.training.checkpoint_files import find_sound, read_manifest
from guardtrain.training.checkpoint_io import read_weights
from guardtrain.training.config import RunConfig
from guardtrain.training.defaults import stored_config
from guardtrain.training.own_code import OwnModel, build_module

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


def export(source: Path, destination: Path) -> Path:
    """Export a checkpoint, or a run's newest undamaged one, to a new folder. Returns the checkpoint that was used."""
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise InputError(f"{destination} exists and is not an empty folder. Name a new one.")
    checkpoint = find_sound(source)
    config = stored_config(read_manifest(checkpoint)["config"])
    weights = read_weights(checkpoint)
    if bad := [name for name, weight in weights.items() if not all_sound(weight)]:
        raise InputError(f"{checkpoint} has NaN or absurd values in {bad[0]}. Name an earlier checkpoint.")
    with atomic(destination) as scratch:
        scratch.mkdir()
        if config.model.own_key:
            _write_own(config, weights | read_weights(checkpoint, "buffers"), scratch)
        else:
            _write_ours(config, weights, scratch)
        if Path(config.tokenizer).is_file():
            shutil.copyfile(config.tokenizer, scratch / "tokenizer.json")
        elif config.tokenizer != "bytes":
            for name in _TOKENIZER_FILES:
                with contextlib.suppress(InputError):
                    shutil.copyfile(fetch(config.tokenizer, name, "data.tokenizer"), scratch / name)
    return checkpoint


def _write_ours(config: RunConfig, weights: dict[str, Tensor], folder: Path) -> None:
    model = config.model
    if model.backend == "te" and model.te_kwargs:
        say(f"The run had model.te_kwargs={model.te_kwargs}. The export is a plain model with its weights.")
    (folder / "config.json").write_text(json.dumps(to_hf_config(model, config.data.seq_len), indent=2))
    save_file(to_hf(to_native(weights), model), folder / "model.safetensors", metadata={"format": "pt"})


def _write_own(config: RunConfig, saved: dict[str, Tensor], folder: Path) -> None:
    """The model is built again, since only it knows its ties and which of its buffers to keep."""
    if config.model.backend == "te":
        load_te("cuda" if torch.cuda.is_available() else "cpu")
    module = build_module(config)
    state = {canonical(name): weight for name, weight in module.named_parameters()}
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
