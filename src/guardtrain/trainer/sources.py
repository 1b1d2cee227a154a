"""The sources of a run: tokenising each before the workers start, and the validation loss of each."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydantic import BaseModel

from guardtrain.errors import InputError
from guardtrain.files import cache_dir
from guardtrain.records.console import printable, say
from guardtrain.trainer.config import RunConfig
from guardtrain.trainer.data.batches import hold_out
from guardtrain.trainer.data.dataset_folders import Selection, find_data
from guardtrain.trainer.data.formats import Format, Reading, format_of
from guardtrain.trainer.data.store import build_store, digest_of, open_store
from guardtrain.trainer.data.tokenizer import Tokenizer
from guardtrain.trainer.data_config import DataConfig, MixedSource, SourceConfig

if TYPE_CHECKING:
    from torch import Tensor


class Source(BaseModel):
    """One source of data after tokenising: its token stores, and its weight in the mix."""

    name: str | None
    """None outside a mix."""
    weight: float
    store: Path
    val_store: Path | None
    files: list[tuple[str, Format]]
    """What `store` was made of, in order. The store itself keeps no names."""
    tokenizer: str

    def tokens(self, data: DataConfig) -> tuple[np.ndarray, np.ndarray]:
        """The training tokens and the validation tokens. Without `val_store`, the end of `store` is held out."""
        tokens = open_store(self.store)
        if self.val_store:
            return tokens, open_store(self.val_store)
        return hold_out(tokens, data.val_fraction, data.seq_len)


def prepare_sources(data: DataConfig, tokenizer: Tokenizer, vocab_size: int) -> list[Source]:
    """Tokenise every source. All files are found first, so that a wrong path is refused before hours of work."""
    cache = Path(data.cache_dir).expanduser() if data.cache_dir else cache_dir() / "tokens"
    configs: dict[str | None, SourceConfig] = dict(data.mix.items()) if data.mix else {None: data}
    found, sources = {}, []
    for name, config in configs.items():
        with _in_source(name):
            selection = Selection(config.subset, config.split, config.val_split)
            found[name] = find_data(
                _listed(config.path), _listed(config.val_path), _reading(config), selection
            )
    for name, config in configs.items():
        files, val_files = found[name]
        build = partial(
            build_store, tokenizer=tokenizer, cache=cache, vocab_size=vocab_size, reading=_reading(config)
        )
        with _in_source(name):
            source = Source(
                name=name,
                weight=config.weight if isinstance(config, MixedSource) else 1,
                store=build(files=files),
                val_store=build(files=val_files) if val_files else None,
                files=[(printable(str(file)), format_of(file)) for file in files]
                or [("(built-in text)", "text")],
                tokenizer=tokenizer.address,
            )
            _check_length(source, config, data)
        sources.append(source)
    if data.mix:
        say(f"Mixing {', '.join(f'{name} {100 * share:.3g}%' for name, share in data.shares.items())}.")
    return sources


def fingerprint(sources: list[Source]) -> str:
    """A hash of all tokens. It does not depend on the files' names or format."""
    stores = [store for source in sources for store in (source.store, source.val_store) if store]
    return hashlib.sha256(" ".join(map(digest_of, stores)).encode()).hexdigest()


def _listed(paths: str | list[str] | None) -> list[str]:
    return [paths] if paths and isinstance(paths, str) else list(paths or [])


def _reading(config: SourceConfig) -> Reading:
    return Reading(config.field, config.encoding, config.quoting, config.token_dtype)


@contextmanager
def _in_source(name: str | None) -> Iterator[None]:
    """A reader's advice names a key under `data`, which in a mix would change every source."""
    try:
        yield
    except InputError as error:
        if name is None:
            raise
        raise InputError(f"{error} For this source alone, such settings go under data.mix.{name}.") from None


def _check_length(source: Source, config: SourceConfig, data: DataConfig) -> None:
    paths, uses = (config.path, config.val_path), ("training", "validation")
    for tokens, path, use in zip(source.tokens(data), paths, uses, strict=True):
        if len(tokens) <= data.seq_len:
            raise InputError(
                f"{path or config.path or 'The built-in text'} leaves {len(tokens)} tokens for {use}, and one "
                f"sequence takes {data.seq_len + 1}. Add data, or lower data.seq_len."
            )


def validation_values(config: RunConfig, index: int, loss: "Tensor") -> dict[str, "Tensor"]:
    """What to log for the `index`th validation micro-batch.

    Every source has as many of them, so in a mix `val/loss` is scaled for its mean to be weighted as training is.
    """
    if not (shares := list(config.data.shares.items())):
        return {"val/loss": loss}
    name, share = shares[index // (config.trainer.val_batches * config.trainer.accumulate_grad_batches)]
    return {"val/loss": loss * (share * len(shares)), f"val/loss/{name}": loss}
