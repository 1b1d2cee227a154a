"""Finds and reads recipe files: the packaged ones, and those in ./recipes, which win."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from guardtrain import limits
from guardtrain.errors import InputError
from guardtrain.text import read_lines
from guardtrain.trainer.settings import packaged


@dataclass(frozen=True)
class Recipe:
    path: Path

    def _text(self) -> str:
        text = ""
        for more in read_lines(self.path, cut_at=limits.CONFIG_CHARACTERS):
            text += more
            if len(text) > limits.CONFIG_CHARACTERS:
                break
        return text

    @property
    def description(self) -> str:
        """Its first line, if that is a comment."""
        try:
            first = self._text().lstrip().partition("\n")[0]
        except InputError:
            return "(unreadable)"
        return first.lstrip("# ") if first.startswith("#") else ""

    def load(self) -> dict[Any, Any]:
        text = self._text()
        try:
            is_mapping = isinstance(limits.load_yaml(text, self.path) or {}, dict)
            values = OmegaConf.to_container(OmegaConf.create(text)) if is_mapping else None
        except (yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
            mark = getattr(error, "problem_mark", None)
            where = f"{self.path}, line {mark.line + 1}," if mark else str(self.path)
            problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
            raise InputError(f"{where} is not valid YAML: {problem}.") from None
        if not isinstance(values, dict):
            raise InputError(f"{self.path} must hold settings as `key: value`.")
        for group in ("guards", "optimizer"):
            if isinstance(choice := values.get(group), str | bool):
                raise InputError(
                    f"{self.path} must choose its {group} among its defaults. "
                    f"Write: defaults: [{{override /{group}: '{choice or 'off'}'}}]"
                )
        # A section whose keys are all commented out reads as null, and must not erase its defaults.
        return {key: value for key, value in values.items() if value is not None}


def find_recipes() -> dict[str, Recipe]:
    files = [
        file for folder in (packaged("recipes"), Path("recipes")) for file in sorted(folder.glob("[!.]*"))
    ]
    return {file.stem: Recipe(file) for file in files if file.suffix.lower() in (".yaml", ".yml")}
