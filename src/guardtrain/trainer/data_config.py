"""The `data` section of the config: one source, or a mix of several."""

import re
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator, model_validator

from guardtrain.trainer.settings import Section


class SourceConfig(Section):
    """Where one source's files are, and how to read them."""

    path: str | list[str] | None
    val_path: str | list[str] | None
    field: str
    encoding: str | None
    quoting: bool
    token_dtype: str | None
    subset: str | None
    split: str | None
    val_split: str | None

    @field_validator("path")
    @classmethod
    def _check_path(cls, paths: str | list[str] | None) -> str | list[str] | None:
        if paths in ("", []):
            raise ValueError("A data path is empty. Name a file, or set it to null.")
        return paths

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except LookupError:
            raise ValueError(
                f"data.encoding={name} is no text encoding. Try utf-8, utf-16-le or cp1252."
            ) from None
        return name

    @field_validator("token_dtype")
    @classmethod
    def _check_token_dtype(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"u?int(8|16|32|64)|[<>][ui][1248]", name):
            raise ValueError(f"data.token_dtype={name} is no integer type. Try uint16, uint32 or int64.")
        return name


class MixedSource(SourceConfig):
    path: str | list[str]
    val_path: str | list[str] | None = None
    weight: NonNegativeFloat
    """Its share of the sequences, relative to the others'. At 0 it is only validated."""


class DataConfig(SourceConfig):
    key = "data"
    mix: dict[str, MixedSource] | None
    tokenizer: str | None
    seq_len: PositiveInt
    batch_size: PositiveInt
    val_fraction: Annotated[float, Field(gt=0, lt=1)]
    cache_dir: str | None

    @property
    def shares(self) -> dict[str, float]:
        """Each source's share of the training sequences. It is empty without a mix."""
        weights = {name: source.weight for name, source in (self.mix or {}).items()}
        return {name: weight / sum(weights.values()) for name, weight in weights.items()}

    @model_validator(mode="before")
    @classmethod
    def _hand_down(cls, values: Any) -> Any:
        """A source of a mix has the settings of `data` that it does not set itself."""
        if not isinstance(values, dict) or not isinstance(mix := values.get("mix"), dict):
            return values
        shared = {
            key: values[key] for key in SourceConfig.model_fields if key in values and "path" not in key
        }
        for name, source in mix.items():
            if not re.fullmatch(r"[\w-]+", str(name)) or not isinstance(source, dict):
                raise ValueError(
                    f"data.mix.{name} is not valid. Give each source a name of letters, digits, - and _, a path "
                    "and a weight, as in data.mix={web:{path:web/,weight:3},code:{path:code/,weight:1}}."
                )
        # By name, so that the order in which they were written changes nothing.
        return values | {"mix": {str(name): shared | mix[name] for name in sorted(mix, key=str)}}

    @model_validator(mode="after")
    def _check_mix(self) -> Self:
        if self.mix is None:
            return self
        if key := next((key for key in ("path", "val_path") if getattr(self, key)), None):
            raise ValueError(
                f"data.{key} and data.mix are both set. Give each source its own {key}, and set data.{key}=null."
            )
        if not any(source.weight for source in self.mix.values()):
            raise ValueError("data.mix has no source with a weight above 0. Add one, or set data.mix=null.")
        return self
