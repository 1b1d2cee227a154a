"""Checkpoint folders: their names, their manifest, and whether they are whole."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from guardtrain.errors import InputError
from guardtrain.records.console import say
from guardtrain.records.folder import RunFolder
from guardtrain.records.journal import Record, read_document

MANIFEST = "manifest.json"


def folder_for(root: Path, step: int) -> Path:
    return root / f"step-{step:08d}"


def list_checkpoints(root: Path) -> dict[int, Path]:
    """By step, oldest first. One that is still being written has another name."""
    found = {int(m[1]): path for path in root.glob("step-*") if (m := re.fullmatch(r"step-(\d+)", path.name))}
    return dict(sorted(found.items()))


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint, if anything. One from a later release is an error, not damage."""
    try:
        json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return f"{MANIFEST} is missing or unreadable"
    manifest = read_document(folder / MANIFEST)
    for name, digest in manifest["files"].items():
        if not (folder / name).is_file() or file_digest(folder / name) != digest:
            return f"{name} is missing or does not match its checksum"
    return None


def newest_sound(root: Path, on_damage: Callable[[Path, str], None]) -> Path | None:
    for folder in reversed(list_checkpoints(root).values()):
        if (problem := damage(folder)) is None:
            return folder
        on_damage(folder, problem)
    return None


def find_sound(source: Path) -> Path:
    """`source` is a checkpoint, or a run whose newest sound one is taken."""
    if (source / MANIFEST).exists():
        if problem := damage(source):
            raise InputError(f"{source} is not a whole checkpoint: {problem}. Name another.")
        return source
    found = newest_sound(RunFolder(source).checkpoints, lambda path, why: say(f"Passing over {path}: {why}."))
    if found is None:
        raise InputError(
            f"{source} has no sound checkpoint. Name a run folder, or a folder under its checkpoints/."
        )
    return found


def saved_architecture(output_dir: str, resume_from: str | None) -> Record | None:
    """That of the checkpoints from which a run would resume, without the time that checking them takes."""
    for source in map(Path, filter(None, (output_dir, resume_from))):
        for folder in (source, *list_checkpoints(RunFolder(source).checkpoints).values()):
            with suppress(OSError, ValueError, KeyError):
                return json.loads((folder / MANIFEST).read_bytes())["architecture"]
    return None
