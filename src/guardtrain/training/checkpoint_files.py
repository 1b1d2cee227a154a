"""Finds checkpoint folders, and checks their files against the checksums in their manifest.

This needs no torch, so the launcher can use it. `checkpoint_io` moves the tensors, and `checkpointer` decides
when.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from guardtrain.errors import InputError
from guardtrain.files import file_digest
from guardtrain.records.console import say
from guardtrain.records.folder import RunFolder
from guardtrain.records.journal import Record, read_document

MANIFEST = "manifest.json"


def folder_for(root: Path, step: int) -> Path:
    return root / f"step-{step:08d}"


def list_checkpoints(root: Path) -> dict[int, Path]:
    """The checkpoints in `root` by step, oldest first. One that is still being written is not listed."""
    found = {int(m[1]): path for path in root.glob("step-*") if (m := re.fullmatch(r"step-(\d+)", path.name))}
    return dict(sorted(found.items()))


def read_manifest(folder: Path) -> Record:
    """A checkpoint's step, config, checksums and other plain values."""
    return read_document(folder / MANIFEST)


def damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint, or None. One from a later release is not damaged, and raises `InputError`."""
    try:
        json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return f"{MANIFEST} is missing or unreadable"
    for name, digest in read_manifest(folder)["files"].items():
        if not (folder / name).is_file() or file_digest(folder / name) != digest:
            return f"{name} is missing or does not match its checksum"
    return None


def newest_sound(root: Path, on_damage: Callable[[Path, str], None]) -> Path | None:
    """The newest undamaged checkpoint. `on_damage` gets each newer one, with what is wrong with it."""
    for folder in reversed(list_checkpoints(root).values()):
        if (problem := damage(folder)) is None:
            return folder
        on_damage(folder, problem)
    return None


def find_sound(source: Path) -> Path:
    """`source` itself if it is a checkpoint, or the newest undamaged checkpoint if it is a run folder."""
    if (source / MANIFEST).exists():
        if problem := damage(source):
            raise InputError(f"{source} is not a whole checkpoint: {problem}. Name another.")
        return source
    found = newest_sound(
        RunFolder(source).checkpoints,
        lambda path, why: say(f"Skipping the damaged checkpoint {path}: {why}."),
    )
    if found is None:
        raise InputError(
            f"{source} has no sound checkpoint. Name a run folder, or a folder under its checkpoints/."
        )
    return found


def saved_architecture(output_dir: str, resume_from: str | None) -> Record | None:
    """The model's shape in the checkpoints that a run would resume from. It is quick, as no checksum is checked."""
    for source in map(Path, filter(None, (output_dir, resume_from))):
        for folder in (source, *list_checkpoints(RunFolder(source).checkpoints).values()):
            with suppress(InputError, KeyError):
                return read_manifest(folder)["architecture"]
    return None
