"""Everything that can be checked or prepared before torch is imported and workers start."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from guardtrain import hardware
from guardtrain.errors import InputError, refuse_url
from guardtrain.records.console import say
from guardtrain.records.secrets import (
    Key,
    concealed,
    dotted,
    is_named_like_a_secret,
    leaves,
    map_leaves,
    redacted,
    reference_for,
    references_in,
    secrets_of,
    variables_in,
)
from guardtrain.trainer.checkpoint_files import saved_architecture
from guardtrain.trainer.config import RunConfig, parse
from guardtrain.trainer.data.tokenizer import load_tokenizer
from guardtrain.trainer.memory import Room, plan_memory
from guardtrain.trainer.models.hf_config import from_hf_config
from guardtrain.trainer.models.hf_files import WeightFiles
from guardtrain.trainer.sources import Source, fingerprint, prepare_sources


class Job(BaseModel):
    """A checked config with its tokenised data: all that a worker needs. It travels as JSON."""

    config: RunConfig
    stored: dict[str, Any]
    """The config as it may be stored and logged, with references in the place of secrets."""
    sources: list[Source]
    data_sha256: str

    def conceal(self, text: str) -> str:
        return concealed(secrets_of(self.config.model_dump(mode="json"), self.stored), text)

    def marks(self) -> dict[str, str]:
        """For each hidden value, a few bits of its hash: enough to see that it has changed, and not what it is.

        A secret from the environment has none, because a token that was replaced is no new setting.
        """
        true, marks = leaves(self.config.model_dump(mode="json")), {}
        for key, reference in references_in(self.stored).items():
            is_token = is_named_like_a_secret(str(key[-1])) and reference != reference_for(key)
            if not is_token and key[0] not in ("output_dir", "wandb"):
                marks[dotted(key)] = hashlib.sha256(repr(true[key]).encode()).hexdigest()[:4]
        return marks


def with_references(values: dict[str, Any], references: Mapping[Key, str]) -> dict[str, Any]:
    """A config in which each text that came from the environment, under a key of `references`, says so."""

    def change(key: Key, value: Any) -> Any:
        reference = next((text for start, text in references.items() if key[: len(start)] == start), None)
        if not isinstance(value, str) or not (variables := variables_in(reference or "")):
            return value
        hidden = concealed(variables, value)
        return reference_for(key) if hidden == value else hidden  # `oc.decode` has taken the variable apart

    return map_leaves(change, values)


def _to_store(config: RunConfig, references: Mapping[Key, str]) -> dict[str, Any]:
    """A number or a choice such as `model.backend` is no secret, and a checkpoint cannot be read without it."""
    stored = config.model_dump(mode="json")
    for key, reference in references.items():
        with suppress(InputError):
            hidden = with_references(stored, {key: reference})
            parse(hidden)
            stored = hidden
    return redacted(stored)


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


def prepare(values: dict[str, Any], references: Mapping[Key, str] | None = None) -> Job:
    """Check a composed config, and tokenise its data. Raises `InputError` for anything that the user must change.

    `references` has the keys whose values came from the environment.
    """
    config = parse(values)
    refuse_url(config.checkpoint.resume_from, "checkpoint.resume_from")
    refuse_url(config.data.cache_dir, "data.cache_dir")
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
    sources, stored = prepare_sources(data, tokenizer, vocab_size), _to_store(config, references or {})
    return Job(config=config, stored=stored, sources=sources, data_sha256=fingerprint(sources))
