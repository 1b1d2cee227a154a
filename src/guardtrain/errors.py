"""The error for mistakes that a user can put right."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input or a broken installation. The message names the cause and the fix, and a command exits with 2."""

    @staticmethod
    def from_os(error: OSError) -> "InputError":
        path = error.filename2 or error.filename  # the first of a rename's two is a scratch file
        return InputError(f"{error.strerror or error}: {path}. Check the path and its permissions.")


def choices(wrong: str, options: Iterable[str]) -> str:
    """The tail of a message about a mistyped name: the nearest option, then all of them."""
    names = sorted(options)
    near = difflib.get_close_matches(wrong, names, n=1)
    return (f"Did you mean {near[0]}? " if near else "") + f"Choices: {', '.join(names)}."
