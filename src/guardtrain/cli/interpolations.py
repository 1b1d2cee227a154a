"""Resolves a composed config, and finds which of its values come from the environment."""

import os
import re
from functools import reduce
from operator import getitem
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.resolvers import oc

from guardtrain import limits
from guardtrain.records.secrets import Key, dotted, leaves


def resolved(config: DictConfig) -> Any:
    _check_size(OmegaConf.to_container(config, resolve=False))
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)


def from_environment(config: DictConfig) -> dict[Key, str]:
    """For each value that reads the environment, even through another key, the references to what it reads."""
    read: list[str] = []

    def noting(name: str, *default: Any) -> Any:
        read.extend([f"${{oc.env:{name}}}"] * (name in os.environ))
        return oc.env(name, *default)

    found = {}
    OmegaConf.register_new_resolver("oc.env", noting, replace=True)
    try:
        for key in leaves(OmegaConf.to_container(config, resolve=False)):
            if OmegaConf.is_config(value := reduce(getitem, key, config)):
                OmegaConf.to_container(value, resolve=True)
            if read:
                found[key] = "".join(dict.fromkeys(read))
                read.clear()
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
    return found


def _check_size(written: Any) -> None:
    """Like aliases, interpolations can multiply. A name is counted for every key that it could mean."""
    texts = {f".{dotted(key)}.": str(value) for key, value in leaves(written).items()}
    sizes: dict[str, int] = {}

    def size_of(name: str) -> int:
        if name not in sizes:
            sizes[name] = 0  # OmegaConf reports a circle
            meant = [text for key, text in texts.items() if name in key]
            named = [each for text in meant for each in re.findall(r"\$\{\s*\.*([\w.]+)\s*}", text)]
            sizes[name] = sum(1 + len(text) for text in meant) + sum(size_of(f".{each}.") for each in named)
        return sizes[name]

    if size_of(".") > limits.CONFIG_CHARACTERS:
        raise limits.beyond("The config", f"{limits.CONFIG_CHARACTERS:,} characters, interpolations included")
