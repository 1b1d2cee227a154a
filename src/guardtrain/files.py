"""Writing to disk so that a crash or a full disk leaves the old content or the new, never a mix."""

import hashlib
import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs


def cache_dir() -> Path:
    """Where token stores and other things that can be rebuilt are kept."""
    return Path(os.environ.get("GUARDTRAIN_CACHE") or platformdirs.user_cache_dir("guardtrain"))


def numbered(path: Path, suffix: str) -> Iterator[Path]:
    """`a.pt`, `a-2.pt`, `a-3.pt` and so on, from which to take a name that is free. `suffix` stays at the end."""
    yield path
    for number in itertools.count(2):
        yield path.with_name(f"{path.name.removesuffix(suffix)}-{number}{suffix}")


def new_folder(path: Path) -> Path:
    """Make `path`, or else `path-2` and so on. Of several processes that ask at once, each gets its own."""
    for folder in numbered(path, suffix=""):
        try:
            folder.mkdir(parents=True)
            break
        except FileExistsError:
            if not os.path.lexists(folder):  # it is a parent that is in the way
                raise
    return folder


def file_digest(path: Path) -> str:
    """The SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which takes `path`'s name once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield scratch
        for written in [*scratch.glob("*"), scratch]:
            sync(written)
        scratch.replace(path)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")
