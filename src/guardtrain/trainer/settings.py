"""The files under `conf/`, which hold each default of the trainer. The config's classes add only types and rules."""

from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import BaseModel, ConfigDict, model_validator


def packaged(name: str) -> Path:
    """`conf` or `recipes`: inside the package in a wheel, at the top level in a checkout."""
    package = Path(__file__).parents[1]
    return package / f"_{name}" if (package / f"_{name}").is_dir() else package.parents[1] / name


@cache
def defaults() -> dict[str, Any]:
    """The config before any recipe, as Hydra would compose it. Do not change the result."""

    def read(name: str) -> dict[str, Any]:
        return yaml.safe_load((packaged("conf") / f"{name}.yaml").read_bytes())

    values = read("config")
    choices = {group: name for entry in values.pop("defaults")[1:] for group, name in entry.items()}
    del values["hydra"]
    return values | {
        group: read(f"{group}/{choices[group]}") for group in ("guards", "optimizer", "schedule")
    }


class Section(BaseModel):
    """A part of the config. It refuses unknown keys, and takes those that it lacks from the defaults under `key`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    key: ClassVar[str | None] = None

    @model_validator(mode="before")
    @classmethod
    def _add_defaults(cls, values: Any) -> Any:
        return defaults()[cls.key] | values if cls.key and isinstance(values, dict) else values
