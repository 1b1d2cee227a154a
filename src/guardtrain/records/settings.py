"""A config as the flat list of settings in which runs can differ."""

from collections.abc import Iterator
from typing import Any

from guardtrain.records.journal import Record

_NOT_SETTINGS = ("output_dir", "wandb.")


def settings_of(config: Record) -> Record:
    """Flatten a config to dotted keys, without those that only say where the records go."""
    return {key: value for key, value in _flatten(config, "") if not key.startswith(_NOT_SETTINGS)}


def changes(before: Record, after: Record) -> dict[str, str]:
    """A phrase for each setting in which two configs differ."""
    old, new = settings_of(before), settings_of(after)
    return {
        key: f"{key}={new.get(key)} (was {old.get(key)})" for key in old | new if old.get(key) != new.get(key)
    }


def _flatten(config: Record, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
