"""The safetensors files of a Hugging Face model. Only reading a tensor imports torch."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from guardtrain.errors import InputError
from guardtrain.hub import fetch

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_ROWS_AT_ONCE = 4096


class WeightFiles:
    """The weights of a model in a local folder or on the Hub, in one file or in shards."""

    def __init__(self, model: str) -> None:
        self._model = model
        self.paths: dict[str, Path] = {}
        """The file that holds each weight."""
        for path in _find_files(model):
            with self._opened(path, "numpy") as file:
                self.paths |= dict.fromkeys(file.keys(), path)

    def read(self, name: str, rows: slice = slice(None)) -> Any:
        if name not in self.paths:
            raise InputError(f"Cannot read {name} from model.pretrained={self._model}: no file has it.")
        with self._opened(self.paths[name], "pt") as file:
            return file.get_slice(name)[rows]

    def has_own_head(self, vocab_size: int) -> bool:
        """Whether the files have an output weight that differs from the embedding. Some tied models store a copy."""
        if not {EMBEDDING, HEAD} <= self.paths.keys():
            return False
        parts = (
            slice(start, min(start + _ROWS_AT_ONCE, vocab_size))
            for start in range(0, vocab_size, _ROWS_AT_ONCE)
        )
        return not all(
            self.read(HEAD, rows).float().equal(self.read(EMBEDDING, rows).float()) for rows in parts
        )

    @contextmanager
    def _opened(self, path: Path, framework: str) -> Iterator[Any]:
        try:
            with safe_open(path, framework) as file:
                yield file
        except (SafetensorError, OSError) as error:
            raise InputError(f"Cannot read {path} ({error}). Copy or download it again.") from None


def _find_files(model: str) -> list[Path]:
    try:
        return [fetch(model, "model.safetensors", "model.pretrained")]
    except InputError as no_single_file:
        try:
            index = fetch(model, "model.safetensors.index.json", "model.pretrained")
        except InputError:
            raise no_single_file from None
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{index} is not an index of weights ({error!r}). Copy or download it again."
        ) from None
    return [fetch(model, name, "model.pretrained") for name in names]
