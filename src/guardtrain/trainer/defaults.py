"""Reads a stored config on top of today's defaults."""

import json
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from guardtrain import limits
from guardtrain.errors import InputError
from guardtrain.records.secrets import redacted
from guardtrain.records.settings import changes
from guardtrain.trainer.config import RunConfig, parse
from guardtrain.trainer.settings import defaults

LENGTH = {"trainer.max_steps", "trainer.stop_after_step"}
"""The keys that only say how far a run goes. It is the same job with other values."""


def stored_config(values: dict[str, Any], overrides: dict[str, Any] | None = None) -> RunConfig:
    """Parse a config that a run, a checkpoint or a bundle has stored, with `overrides` by dotted key.

    Keys that it lacks, such as those added since it was stored, take their defaults.
    """
    limits.check_config(json.dumps(values, default=str), "The stored config")
    base = defaults() | {"output_dir": "."}
    if "optimizer" in values:  # another class takes other arguments
        del base["optimizer"]
    try:
        merged = OmegaConf.merge(base, values)
        for key, value in (overrides or {}).items():
            OmegaConf.update(merged, key, value)
        # Unresolved: a stored config must not read this machine's environment.
        return parse(OmegaConf.to_container(merged, resolve=False))  # type: ignore[arg-type]
    except OmegaConfBaseException as error:
        raise InputError(
            f"The stored config is damaged, or an override does not fit it: {str(error).splitlines()[0]}"
        ) from None


def changes_since(stored: dict[str, Any], config: RunConfig, to_store: dict[str, Any]) -> dict[str, str]:
    """A phrase for each setting in which `config` differs from a stored one, by dotted key.

    A value is unchanged if either it or its reference, which `to_store` has, is the stored one.
    """
    before = stored_config(stored).model_dump(mode="json")
    hidden = stored_config(to_store).model_dump(mode="json")
    in_value = changes(before, config.model_dump(mode="json"))
    return {key: phrase for key, phrase in changes(redacted(before), hidden).items() if key in in_value}
