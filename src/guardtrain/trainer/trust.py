"""A stored config may be anybody's. Without `--trust` it names no code to run and no variable to read."""

import os
import re
from typing import Any

from guardtrain.errors import InputError
from guardtrain.records.secrets import REFERENCE, Key, dotted, leaves, map_leaves

_HARMLESS = re.compile(
    r"torch\.optim\.(lr_scheduler\.)?[A-Z]\w*"
    r"|guardtrain\.faults\.(standins\.(BadConversionIn|wrapping_matmul_backend)|row_momentum\.RowMomentum)"
)


def refuse_unless_harmless(stored: dict[str, Any], source: object) -> None:
    """`stored` is the part of a config that a command without `--trust` is going to use."""
    values = leaves(stored)
    for key, value in values.items():
        if "_target_" in key and value and not _HARMLESS.fullmatch(str(value)):
            raise distrust(source, f"names the code {value!r:.200}")
    for key, value in values.items():
        if "${" in str(value):
            raise distrust(
                source, f"names no code, but takes {dotted(key)} from your environment, as {value!r:.200}"
            )


def distrust(source: object, reason: str) -> InputError:
    return InputError(f"{source} {reason}. If you trust it, add --trust.")


def filled_in(stored: dict[str, Any], source: object) -> dict[str, Any]:
    """A trusted config, with the value of its variable in the place of each reference."""

    def fill(key: Key, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if unset := [name for name in REFERENCE.findall(value) if name not in os.environ]:
            raise InputError(f"{source} has only a reference for {dotted(key)}. Set the variable {unset[0]}.")
        return REFERENCE.sub(lambda match: os.environ[match[1]], value)

    return map_leaves(fill, stored)
