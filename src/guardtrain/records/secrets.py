"""Keeps secrets out of stored configs, as references to environment variables that can bring them back."""

import os
import re
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

REFERENCE = re.compile(r"\$\{oc\.env:([^${}]+)\}")
Key = tuple[str | int, ...]

_SECRET_NAME = re.compile(
    r"(secrets?|tokens?|pass(word|wd|phrase)|credentials?|apikey)$"
    r"|(^|[_.-])(pwd|auth|authorization|cookie|dsn|webhook(_url)?|key(_id)?)$"
)
_NOT_SECRET = re.compile(
    r"(bos|eos|pad|unk|sep|cls|mask|special|stop)_token|(sort|input|output|label|text|metric)_key"
)
_URL_WITH_PASSWORD = re.compile(r"://[^/\s:]*:[^/\s]+@")
_MOST_SOUGHT = 100
"""A stored config may be anybody's, and looking for each of its values in all the others would take hours."""
_SHORTEST = 8
"""A shorter value is not looked for in other texts, where it would match by chance."""


def map_leaves(change: Callable[[Key, Any], Any], value: Any, key: Key = ()) -> Any:
    if isinstance(value, dict):
        return {name: map_leaves(change, item, (*key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(change, item, (*key, index)) for index, item in enumerate(value)]
    return change(key, value)


def leaves(value: Any) -> dict[Key, Any]:
    found: dict[Key, Any] = {}
    map_leaves(found.__setitem__, value)
    return found


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def reference_for(key: Key) -> str:
    """Such as `${oc.env:GUARDTRAIN_MODEL_MODULE_TOKEN}`, for a value that has no variable of its own."""
    return "${oc.env:" + re.sub(r"\W", "_", f"guardtrain.{dotted(key)}").upper() + "}"


def redacted(config: Any) -> Any:
    """The config with a reference for each literal secret."""
    secrets = {key: value for key, value in leaves(config).items() if _is_secret(key, value)}
    references = {key: reference_for(key) for key in secrets}
    texts = {str(value): references[key] for key, value in secrets.items()}
    copies = {text: texts[text] for text in islice(texts, _MOST_SOUGHT) if len(text) >= _SHORTEST}

    def change(key: Key, value: Any) -> Any:
        """An interpolation may have copied a secret to a key with a harmless name."""
        return references.get(key) or (concealed(copies, value) if isinstance(value, str) else value)

    return map_leaves(change, config)


def redacted_override(text: str) -> str:
    """An override of the command line, or several in a row, cut off where the first secret begins."""
    for match in re.finditer(r"([\w.-]+)[=:](?![ '\"]*\$\{)|" + _URL_WITH_PASSWORD.pattern, text):
        if not match[1] or is_named_like_a_secret(match[1]):
            return text[: match.end() if match[1] else match.start()] + "..."
    return text


def is_named_like_a_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _NOT_SECRET.search(words)


def _is_secret(key: Key, value: Any) -> bool:
    if key[:2] in (("data", "mix"), ("optimizer", "groups")):
        key = key[3:]  # the user names these sections, and `key` may be a group of weights
    names = [name for name in map(str, key) if is_named_like_a_secret(name)]
    if not isinstance(value, str):  # a token that is a number stands for a word, or for a count
        keys = [name.lower() for name in names if "token" not in name.lower()]
        return type(value) is int and any("pass" in name or len(str(value)) >= _SHORTEST for name in keys)
    is_literal = bool(value) and not REFERENCE.search(value) and "_target_" not in key
    return is_literal and bool(names or _URL_WITH_PASSWORD.search(value))


def references_in(config: Any) -> dict[Key, str]:
    """The values that hold a reference."""
    return {key: value for key, value in leaves(config).items() if REFERENCE.search(str(value))}


def variables_in(text: str) -> dict[str, str]:
    """From the value of each variable that `text` refers to, to its reference."""
    return {os.environ[m[1]]: m[0] for m in REFERENCE.finditer(text) if os.environ.get(m[1])}


def secrets_of(true: Any, stored: Any) -> dict[str, str]:
    """Each text of the `true` config that the `stored` one has only as a reference, with that reference."""
    values = leaves(true)
    found: dict[str, str] = {}
    for key, text in references_in(stored).items():
        found |= variables_in(text) | ({str(values[key]): text} if REFERENCE.fullmatch(text) else {})
    found |= {repr(secret)[1:-1]: reference for secret, reference in found.items()}
    return {secret: reference for secret, reference in found.items() if len(secret) >= _SHORTEST}


def concealed(secrets: Mapping[str, str], text: str) -> str:
    """`text`, such as the message of an error, with each secret in it replaced by its reference."""
    longest_first = map(re.escape, sorted(secrets, key=len, reverse=True))
    return re.sub("|".join(longest_first), lambda match: secrets[match[0]], text) if secrets else text
