"""How a run's config was asked for, which the config itself does not say.

`optimizer=muon` is one decision and changes many keys. So the command keeps this record beside the config, and a
comparison can tell what the user varied from what followed.
"""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import yaml

from guardtrain import limits
from guardtrain.errors import InputError
from guardtrain.records.folder import RunFolder
from guardtrain.records.journal import Record, read_document, write_document

_TARGET = "._target_"


@dataclass(frozen=True)
class Origin:
    """What the command line chose and overrode. It is stored as `origin.json` in the run folder."""

    choices: dict[str, str] = field(default_factory=dict)
    """The option of each config group, such as `recipe` or `optimizer`."""
    overridden: list[str] = field(default_factory=list)
    """The keys and groups that the command line named."""
    derived: list[str] = field(default_factory=list)
    """The keys whose values were worked out from others: by an interpolation, or from a pretrained model."""

    def write(self, folder: Path) -> None:
        """Write `origin.json`, unless somebody else's file has that name."""
        if self.read(folder) or not RunFolder(folder).origin.exists():
            write_document(RunFolder(folder).origin, asdict(self))

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        try:
            record = read_document(RunFolder(folder).origin)
            return cls(record["choices"], record["overridden"], record["derived"])
        except (InputError, KeyError):  # there is none, or it is not ours
            return None

    @classmethod
    def inferred(cls, folder: Path, settings: Record) -> Self:
        """Guess the origin of a run that has no `origin.json`.

        The class under a `_target_` is taken for the choice of its group, and a sweep's overrides are read from
        Hydra's `multirun.yaml`.
        """
        choices = {
            key.removesuffix(_TARGET): str(value).rpartition(".")[2]
            for key, value in settings.items()
            if key.endswith(_TARGET) and value
        }
        try:
            overrides = limits.read_yaml(folder.parent / "multirun.yaml")["hydra"]["overrides"]
            swept = [key_of(override) for override in overrides["task"] if "," in override]
        except (OSError, InputError, yaml.YAMLError, KeyError, TypeError):
            swept = []
        if "recipe" in swept and "name" in settings:
            choices["recipe"] = str(settings["name"])
        return cls(choices, [*choices, *(key for key in swept if key in settings)])


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")
