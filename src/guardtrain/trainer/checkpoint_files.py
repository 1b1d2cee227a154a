"""Finds, checks and deletes checkpoint folders.

This needs no torch, so the launcher can use it. `checkpoint_io` moves the tensors, and `checkpointer` decides
when.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from guardtrain.errors import InputError
from guardtrain.files import file_digest
from guardtrain.records.console import say
from guardtrain.records.folder import RunFolder
from guardtrain.records.journal import LaterFormat, Record, read_document

MANIFEST, METADATA = "manifest.json", ".metadata"
_OURS = re.compile(r"\.?manifest\.json(\.\d+\.partial)?|\.metadata(\.tmp)?|__\d+_\d+\.distcp")
_FIELDS = {"step": int, "cursor": int, "files": dict, "config": dict, "architecture": dict, "callbacks": dict}

Check = Callable[[Path], str | None]


def folder_for(root: Path, step: int) -> Path:
    return root / f"step-{step:08d}"


def list_checkpoints(root: Path) -> dict[int, Path]:
    """The checkpoints in `root` by step, oldest first. One that is still being written is not listed."""
    found = {int(m[1]): path for path in root.glob("step-*") if (m := re.fullmatch(r"step-(\d+)", path.name))}
    return {step: path for step, path in sorted(found.items()) if _own_files(path)}


def _own_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if _OURS.fullmatch(path.name))


def delete(folder: Path) -> None:
    """Delete a checkpoint. What else was put in its folder, such as an export, stays, and so does a link's target."""
    if folder.is_symlink():
        folder.unlink()
        return
    for path in _own_files(folder):
        path.unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def read_manifest(folder: Path) -> Record:
    """A checkpoint's step, config, checksums and other plain values."""
    manifest = read_document(folder / MANIFEST)
    if odd := [name for name, kind in _FIELDS.items() if not isinstance(manifest.get(name), kind)]:
        raise InputError(f"{folder / MANIFEST} is damaged: it has no valid {odd[0]}. Restore it from a copy.")
    return manifest


def damage(folder: Path, rank: int = 0, ranks: int = 1) -> str | None:
    """What is wrong with a rank's share of a checkpoint, or None. One from a later release raises `InputError`."""
    try:
        files = read_manifest(folder)["files"]
    except LaterFormat:
        raise
    except InputError:
        return f"{MANIFEST} is missing or unreadable"
    if METADATA not in files or not all(map(_OURS.fullmatch, files)):
        return f"{MANIFEST} does not list the files of a checkpoint"
    for name in sorted(files)[rank::ranks]:
        if not (folder / name).is_file() or file_digest(folder / name) != files[name]:
            return f"{name} is missing or does not match its checksum"
    return None


def newest_sound(
    folders: Iterable[Path], on_damage: Callable[[Path, str], None], check: Check
) -> Path | None:
    """The last of `folders` that is undamaged. `on_damage` gets each later one, with what is wrong with it."""
    for folder in reversed(list(folders)):
        if (problem := check(folder)) is None:
            return folder
        on_damage(folder, problem)
    return None


def find_sound(source: Path, check: Check = damage, tell: Callable[[str], None] = say) -> Path:
    """`source` itself if it is a checkpoint, or the newest undamaged checkpoint if it is a run folder."""
    if (source / MANIFEST).exists():
        if problem := check(source):
            raise InputError(f"{source} is not a whole checkpoint: {problem}. Name another.")
        return source
    saved = list_checkpoints(RunFolder(source).checkpoints).values()
    found = newest_sound(
        saved, lambda path, why: tell(f"Skipping the damaged checkpoint {path}: {why}."), check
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
            with suppress(InputError):
                return read_manifest(folder)["architecture"]
    return None
