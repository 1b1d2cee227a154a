"""Reads YAML and JSON that may come from anybody, in bounded time and memory."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import yaml

from guardtrain.errors import InputError

CONFIG_CHARACTERS, CONFIG_VALUES, CONFIG_LEVELS = 2**23, 100_000, 50
JSON_BYTES, JSON_VALUES = 2**28, 10_000_000
LINE_CHARACTERS = 2**26


def beyond(source: object, limit: str) -> InputError:
    return InputError(
        f"{source} is past the limit of {limit}. Check that it is the right file, or cut it down."
    )


def read_bytes(path: Path, most: int) -> bytes:
    """A link may lead to a device that never ends, or to a pipe that never begins."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a plain file. Restore it from a copy.")
    if path.stat().st_size > most:
        raise beyond(path, f"{most:,} bytes")
    return path.read_bytes()


def lines_of(file: IO[str], source: object) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, LINE_CHARACTERS + 1), ""), 1):
        if len(line) > LINE_CHARACTERS:
            raise beyond(f"{source}, line {number},", f"{LINE_CHARACTERS:,} characters in a line")
        yield line


def load_json(text: str, source: object) -> Any:
    """A value takes many times more memory than its text, so the values are counted first."""
    if len(text) > JSON_VALUES and sum(map(text.count, ",[{")) > JSON_VALUES:
        raise beyond(source, f"{JSON_VALUES:,} values in a JSON document")
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        raise
    except (RecursionError, ValueError):
        raise beyond(source, "500 levels of nesting, or 4,000 digits in a number") from None


def read_yaml(path: Path) -> Any:
    return load_yaml(read_bytes(path, CONFIG_CHARACTERS), path)


def load_yaml(text: str | bytes, source: object) -> Any:
    check_config(text, source)
    return yaml.safe_load(text)


def check_config(text: str | bytes, source: object) -> None:
    """Measure YAML or JSON with its aliases written out, without building it. Nine short lines can hold 9^9 values."""
    if len(text) > CONFIG_CHARACTERS:
        raise beyond(source, f"{CONFIG_CHARACTERS:,} characters")
    values = characters = name = path = 0  # a setting is spelled with the path of all the names above it
    opened: list[tuple[str | None, int, int, int]] = []
    sizes: dict[str | None, tuple[int, int]] = {}
    for event in yaml.parse(text, yaml.SafeLoader):
        size = 0, 0
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values, characters, path))
            path += name
            size, sizes[event.anchor] = (1, 0), (CONFIG_VALUES, 0)  # one that holds itself has no end
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before, path = opened.pop()
            sizes[anchor] = values - values_before, characters - characters_before
        elif isinstance(event, yaml.ScalarEvent):
            size = sizes[event.anchor] = 1, len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            size = sizes.get(event.anchor, size)
        name = size[1]
        values, characters = values + size[0], characters + size[1] + size[0] * path
        if len(opened) > CONFIG_LEVELS:
            raise beyond(source, f"{CONFIG_LEVELS} levels of nesting")
        if values > CONFIG_VALUES or characters > CONFIG_CHARACTERS:
            raise beyond(
                source, f"{CONFIG_VALUES:,} values or {CONFIG_CHARACTERS:,} characters, aliases included"
            )
