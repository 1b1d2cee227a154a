"""Writes a checkpoint as a folder that transformers loads."""

import contextlib
import json
import shutil
from pathlib import Path

from safetensors.torch import save_file

from guardtrain.errors import InputError
from guardtrain.files import atomic
from guardtrain.hub import fetch
from guardtrain.models.hf import to_hf
from guardtrain.models.hf_config import to_hf_config
from guardtrain.models.weights import to_native
from guardtrain.numerics.norms import all_sound
from guardtrain.records.console import say
from guardtrain.records.journal import read_document
from guardtrain.training.checkpoint_files import MANIFEST, find_sound
from guardtrain.training.checkpoint_io import read_weights
from guardtrain.training.defaults import stored_config

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")


def export(source: Path, destination: Path) -> Path:
    """`source` is a checkpoint, or a run whose newest sound one is taken. Returns the checkpoint."""
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise InputError(f"{destination} exists and is not an empty folder. Name a new one.")
    checkpoint = find_sound(source)
    config = stored_config(read_document(checkpoint / MANIFEST)["config"])
    if config.model.backend == "te" and config.model.te_kwargs:
        say(
            f"The run had model.te_kwargs={config.model.te_kwargs}. The export is a plain Llama with its weights."
        )
    hf_config = to_hf_config(config.model, config.data.seq_len)
    weights = to_hf(to_native(read_weights(checkpoint)), config.model)
    if bad := [name for name, weight in weights.items() if not all_sound(weight)]:
        raise InputError(f"{checkpoint} has NaN or absurd values in {bad[0]}. Name an earlier checkpoint.")
    with atomic(destination) as scratch:
        scratch.mkdir()
        save_file(weights, scratch / "model.safetensors", metadata={"format": "pt"})
        (scratch / "config.json").write_text(json.dumps(hf_config, indent=2))
        if Path(config.tokenizer).is_file():
            shutil.copyfile(config.tokenizer, scratch / "tokenizer.json")
        elif config.tokenizer != "bytes":
            for name in _TOKENIZER_FILES:
                with contextlib.suppress(InputError):
                    shutil.copyfile(fetch(config.tokenizer, name, "data.tokenizer"), scratch / name)
    return checkpoint
