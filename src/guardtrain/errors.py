"""The error for mistakes that a user can put right, and how other errors are told."""

import difflib
import errno
import os
import sys
import traceback
from collections.abc import Iterable

FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class InputError(ValueError):
    """Bad input or a broken installation. The message names the cause and the fix, and a command exits with 2."""

    @staticmethod
    def from_os(error: OSError) -> "InputError":
        path = error.filename2 or error.filename  # the first of a rename's two is a scratch file
        is_full = error.errno in FULL_DISK
        fix = "Make room on the disk, and run it again" if is_full else "Check the path and its permissions"
        return InputError(f"{error.strerror or error}{f': {path}' if path else ''}. {fix}.")


def cause_of(error: BaseException) -> str:
    """An error's type and line, for a message that may be published. Its text may quote the user's data."""
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    frames = traceback.extract_tb(error.__traceback__)
    outside_torch = [frame for frame in frames if f"{os.sep}torch{os.sep}" not in frame.filename]
    place = "".join(f" at {os.path.basename(frame.filename)}:{frame.lineno}" for frame in outside_torch[-1:])
    return type(error).__name__ + place


def console_is_published() -> bool:
    """Whether a W&B run is uploading whatever is printed, as it does by default."""
    run = getattr(sys.modules.get("wandb"), "run", None)
    return run is not None and getattr(run.settings, "console", "off") != "off"


def refuse_url(path: object, name: str) -> None:
    """`Path` would take a URL for a folder such as `s3:`, which is lost with the machine."""
    if "://" in str(path):
        raise InputError(f"{name} is the URL {path}. Name a path on a local disk or a shared file system.")


def choices(wrong: str, options: Iterable[str]) -> str:
    """The tail of a message about a mistyped name: the nearest option, then all of them."""
    names = sorted(options)
    near = difflib.get_close_matches(wrong, names, n=1)
    return (f"Did you mean {near[0]}? " if near else "") + f"Choices: {', '.join(names)}."
