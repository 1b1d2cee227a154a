"""Everything that can be checked or prepared before torch is imported and workers start."""

from typing import Any

from pydantic import BaseModel

from guardtrain import hardware
from guardtrain.data.tokenizer import load_tokenizer
from guardtrain.errors import InputError
from guardtrain.models.hf_config import from_hf_config
from guardtrain.models.hf_files import WeightFiles
from guardtrain.records.console import say
from guardtrain.training.checkpoint_files import saved_architecture
from guardtrain.training.config import RunConfig, parse
from guardtrain.training.memory import Room, plan_memory
from guardtrain.training.sources import Source, prepare_sources


class Job(BaseModel):
    """A checked config with its tokenised data: all that a worker needs. It travels as JSON."""

    config: RunConfig
    sources: list[Source]


def _refuse_if_too_large(config: RunConfig) -> None:
    """Refuse a run that cannot fit on the best device that it could get, before tokenising takes hours.

    Each rank checks again later, against the device that it really has.
    """
    accelerator, host = config.trainer.accelerator, hardware.host_bytes(config.trainer.devices)
    if accelerator == "cpu" or (accelerator == "auto" and not hardware.has_driver()):
        plan_memory(config, Room(host))
    elif gpu := hardware.largest_gpu_bytes():
        try:
            plan_memory(config, Room(host, gpu))
        except InputError:
            if not hardware.why_gpu_is_unusable():  # asked last, because it imports torch
                raise


def _pretrained_settings(config: RunConfig) -> dict[str, Any]:
    """The model settings in the config.json of `model.pretrained`.

    After a merge, that file may say that the embedding is tied while the weights have a head of their own. The
    weights then decide.
    """
    name = str(config.model.pretrained)
    settings = from_hf_config(name)
    if not settings["tie_embeddings"] or not WeightFiles(name).has_own_head(settings["vocab_size"]):
        return settings
    # A run that is under way keeps the model that its checkpoints hold.
    if (saved_architecture(config.output_dir, config.checkpoint.resume_from) or {}).get("tie_embeddings"):
        return settings
    say(f"{name} says tie_word_embeddings, but has an lm_head of its own. That head is loaded, and not tied.")
    return settings | {"tie_embeddings": False}


def prepare(values: dict[str, Any]) -> Job:
    """Check a composed config, and tokenise its data. Raises `InputError` for anything that the user must change."""
    config = parse(values)
    if config.model.pretrained:
        config = parse(values | {"model": values["model"] | _pretrained_settings(config)})
    _refuse_if_too_large(config)
    data, vocab_size = config.data, config.model.vocab_size
    tokenizer = load_tokenizer(config.tokenizer)
    if tokenizer.vocab_size > vocab_size:
        raise InputError(
            f"The tokenizer {config.tokenizer} has {tokenizer.vocab_size} tokens, and the model's vocabulary "
            f"{vocab_size}. Set model.vocab_size={tokenizer.vocab_size}."
        )
    return Job(config=config, sources=prepare_sources(data, tokenizer, vocab_size))
