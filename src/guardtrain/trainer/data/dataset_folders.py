"""Hugging Face dataset folders: which of their files are for training, which for validation, and which for neither.

The `datasets` library says which files belong to which split. Our own readers then read them, because
`load_dataset` would copy them into a cache first, and could not name the file and row of a bad document.
"""

import glob
import json
import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from guardtrain import limits
from guardtrain.errors import InputError, choices
from guardtrain.records.console import say
from guardtrain.text import open_bytes
from guardtrain.trainer.data.formats import (
    FORMATS,
    TOKEN_FORMATS,
    Reading,
    format_of,
    suffix_of,
    unpacked_name,
)
from guardtrain.trainer.data.readers import PAPERWORK, files_under, find_files, matches

Splits = dict[str, list[Path]]

_TRAINING = {"train", "training"}
_VALIDATION = ("validation", "valid", "val", "dev")
_HELD_OUT = (*_VALIDATION, "test", "testing", "eval", "evaluation")
_CARD_KEYS = {"configs", "dataset_info", "license", "pretty_name", "size_categories", "task_categories"}
_LISTINGS = ("dataset_dict.json", "dataset_info.json", "state.json")  # of `save_to_disk`


@dataclass(frozen=True)
class Selection:
    """The settings under `data` that choose among the parts of a dataset."""

    subset: str | None = None
    split: str | None = None
    val_split: str | None = None


def find_data(
    paths: list[str], val_paths: list[str], reading: Reading, selection: Selection
) -> tuple[list[Path], list[Path]]:
    """The files for training, and those for validation: from `val_paths`, or else from the datasets in `paths`."""
    training: list[Path] = []
    validation: list[Path] = []
    has_dataset = False
    for patterns, trains in ((paths, True), (val_paths, False)):
        for pattern in patterns:
            folders = matches(pattern)
            if not folders or not all(map(is_dataset, folders)):
                found = find_files([pattern], reading)
                if trains:
                    found, held_out = _split_by_name(found, folders)
                    validation += [] if val_paths else held_out
                (training if trains else validation).extend(found)
                continue
            has_dataset = True
            for folder in folders:
                ours, theirs = _choose(folder, selection, trains, validates=not (trains and val_paths))
                training += ours
                validation += theirs
    if not has_dataset and (given := [key for key, value in vars(selection).items() if value]):
        raise InputError(
            f"data.{given[0]} chooses a part of a Hugging Face dataset folder, and "
            f"{', '.join(paths) or 'the built-in text'} is not one. Unset it, or name the dataset's top folder."
        )
    validation = _once(validation)
    return _without(_once(training), validation), validation


def _content(file: Path) -> Path:
    """The same for a file and for its compressed twin, which unpacking often leaves beside it."""
    return file.with_name(unpacked_name(file)).resolve()


def _once(files: list[Path]) -> list[Path]:
    """Twins have one name when unpacked, and begin alike. The longest is read, in case unpacking was cut short."""

    def start(file: Path) -> bytes:
        with open_bytes(file) as raw:
            return raw.read(1024)

    def length(file: Path) -> int:
        with open_bytes(file) as raw:
            return sum(map(len, iter(partial(raw.read, 2**20), b"")))

    contents = {file: _content(file) for file in files}
    counts = Counter(contents.values())
    twins: dict[tuple[Path, bytes], list[Path]] = {}
    for file, content in contents.items():
        twins.setdefault((content, start(file) if counts[content] > 1 else b""), []).append(file)
    kept = [max(each, key=length) if each[1:] else each[0] for each in twins.values()]
    if copies := sorted(set(files) - set(kept)):
        say(f"Leaving out {copies[0]}{' and others' * (len(copies) > 1)}, as a copy of a file that is read.")
    return kept


def _without(training: list[Path], validation: list[Path]) -> list[Path]:
    """Take the validation files out of the training files, since a folder often holds both.

    If that would leave nothing, the user has chosen to validate on the training files, and they are kept.
    """
    held_out = set(map(_content, validation))
    rest = [file for file in training if _content(file) not in held_out] or training
    if len(rest) < len(training):
        say(f"Not training on {min(set(training) - set(rest))} or any other file of data.val_path.")
    return rest


def _split_by_name(files: list[Path], places: list[Path]) -> tuple[list[Path], list[Path]]:
    """The files for training, and those for validation.

    A folder has splits if two of its names differ only in their split and their numbers, as train.bin and val.bin do.
    One word would not show that, since a book may be called the_test.txt.
    """
    any_split = re.compile(rf"(?<![a-z])({'|'.join([*_TRAINING, *_HELD_OUT])})(?![a-z])")
    validation: list[Path] = []
    for folder in filter(Path.is_dir, places):
        words = {file: _words(file, folder) for file in files if file.is_relative_to(folder)}
        held_out = [file for file in words if words[file] & set(_HELD_OUT)]
        training = [file for file in words if words[file] & _TRAINING and file not in held_out]
        shape = {file: re.sub(r"\d", "", any_split.sub("*", str(file.relative_to(folder)))) for file in words}
        if {shape[file] for file in training} & {shape[file] for file in held_out}:
            others = words.keys() - training
            files = [file for file in files if file not in others]
            validation += [file for file in held_out if words[file] & set(_VALIDATION)]
            say(
                f"{folder} has splits, so {min(others)}{' and others are' if len(others) > 1 else ' is'} not trained "
                "on. To train on all of its files, name them with a glob."
            )
    return files, validation


def _words(file: Path, folder: Path) -> set[str]:
    return set(re.split(r"[-._ 0-9/\\]", str(file.relative_to(folder))))


def is_dataset(folder: Path) -> bool:
    """Whether `folder` is a Hugging Face dataset, whose splits must be kept apart.

    It is if it was saved or downloaded as one, if it has a dataset card, or if it holds tables with a README or
    with names like splits. Text files alone never make one.
    """
    if not folder.is_dir() or _is_saved(folder):
        return folder.is_dir()
    data = _data_files(files_under(folder))
    suffixes, card = set(map(suffix_of, data)), _read_card(folder)
    if not data or "configs" in card:
        return bool(data)
    if card.keys() & _CARD_KEYS or (folder / ".cache/huggingface").is_dir():
        return ".md" not in suffixes or any(FORMATS[suffix] != "text" for suffix in suffixes)
    if any(FORMATS[suffix] in ("text", *TOKEN_FORMATS) for suffix in suffixes):
        return False
    words = {word for file in data for word in _words(file, folder)}
    has_splits = bool(words & _TRAINING and words & set(_HELD_OUT))
    return has_splits or ((folder / "README.md").is_file() and len(suffixes) == 1)


def _is_saved(folder: Path) -> bool:
    is_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_split or (folder / "dataset_dict.json").is_file()


def _data_files(files: list[Path]) -> list[Path]:
    return [file for file in files if suffix_of(file) in FORMATS and not _is_paperwork(file)]


def _is_paperwork(file: Path) -> bool:
    return bool(PAPERWORK.fullmatch(file.stem)) and format_of(file) in ("text", "jsonl")


def _read_card(folder: Path) -> dict[str, Any]:
    """The YAML at the top of the README."""
    readme = folder / "README.md"
    text = readme.read_text("utf-8-sig", "replace") if readme.is_file() else ""
    if not (block := re.match(r"\s*---[ \t]*\n(.*?)\n---", text, re.DOTALL)):
        return {}
    try:
        card = limits.load_yaml(block[1], readme)
    except (yaml.YAMLError, ValueError) as error:
        if re.search("^configs:", block[1], re.MULTILINE):
            problem = " ".join(str(error).split())
            raise InputError(f"The YAML at the top of {readme} is damaged ({problem}). Fix it.") from None
        return {}
    return card if isinstance(card, dict) else {}


def _choose(
    folder: Path, selection: Selection, trains: bool, validates: bool
) -> tuple[list[Path], list[Path]]:
    """The training and the validation files of one dataset. It prints what is read and what is left out."""
    subset, splits = (None, _saved_splits(folder)) if _is_saved(folder) else _splits(folder, selection.subset)
    title = f"{folder}{f' ({subset})' if subset else ''}"

    def named(key: str, name: str | None) -> str:
        if name is None or name not in splits:
            wanted = name or ("train" if key == "split" else "validation")
            raise InputError(
                f"{title} has no split {wanted!r}. Set data.{key}, or name its files. {choices(wanted, splits)}"
            )
        return name

    only = next(iter(splits)) if len(splits) == 1 else None
    uses: dict[str, str] = {}
    if trains:
        usual = "train" if "train" in splits or only in _HELD_OUT else only
        uses["training"] = named("split", selection.split or usual)
    if validates:
        usual = next((name for name in _VALIDATION if name in splits), None if trains else only)
        if selection.val_split or not trains or usual not in (None, uses.get("training")):
            uses["validation"] = named("val_split", selection.val_split or usual)
    taken = {use: splits[name] for use, name in uses.items()}
    if both := set(taken.get("training", ())) & set(taken.get("validation", ())):
        raise InputError(
            f"{min(both)} is in both the training and the validation split of {title}. Name the files with "
            "data.path and data.val_path."
        )
    for file in (file for files in taken.values() for file in files):
        _check_is_downloaded(file)
    _say_what_is_read(folder, title, splits, uses)
    return taken.get("training", []), taken.get("validation", [])


def _check_is_downloaded(file: Path) -> None:
    with suppress(OSError), file.open("rb") as raw:  # its reader says why it cannot be opened
        if raw.read(64).startswith(b"version https://git-lfs"):
            raise InputError(f"{file} is a Git LFS pointer, and not the data. Run `git lfs pull` there.")


def _say_what_is_read(folder: Path, title: str, splits: Splits, uses: dict[str, str]) -> None:
    read = [
        f"{name} ({len(splits[name])} file{'s' * (len(splits[name]) > 1)}) for {use}"
        for use, name in uses.items()
    ]
    in_splits = {file for files in splits.values() for file in files}
    others = [
        str(file.relative_to(folder))
        for file in files_under(folder)
        if file not in in_splits and file.name not in _LISTINGS
    ]
    left_out = [f"the split {name}" for name in splits if name not in uses.values()] + others[:3]
    if others[3:]:
        left_out.append(f"{len(others) - 3} more")
    ending = f" Leaving out {', '.join(left_out)}." if left_out else ""
    say(f"{title} is a Hugging Face dataset. Reading {' and '.join(read)}.{ending}")


def _saved_splits(folder: Path) -> Splits:
    """As `save_to_disk` lists them. `load_from_disk` would map every shard into memory to tell the same."""

    def shards(split: Path) -> list[Path]:
        return [
            split / each["filename"]
            for each in json.loads((split / "state.json").read_bytes())["_data_files"]
        ]

    try:
        if (listing := folder / "dataset_dict.json").is_file():
            splits = {name: shards(folder / name) for name in json.loads(listing.read_bytes())["splits"]}
        else:
            splits = {"train": shards(folder)}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder} is a damaged saved dataset ({error!s}). Copy or save it again.") from None
    return {name: files for name, files in splits.items() if files}


def _splits(folder: Path, subset: str | None) -> tuple[str | None, Splits]:
    """The name of the config, if there are several, and its splits.

    `load_dataset_builder` would tell the same, but it fetches any URL that a card names, and fails on a download
    that lacks the card's first config.
    """
    try:
        from datasets.data_files import get_data_patterns, sanitize_patterns
    except ImportError:
        raise InputError(
            f"{folder} is a Hugging Face dataset. Install guardtrain's `datasets` extra to find its splits, or "
            "name its files with data.path and data.val_path."
        ) from None

    def splits_of(config: dict[str, Any]) -> Splits:
        base = folder / (config.get("data_dir") or "")
        if not base.is_dir():
            return {}
        given = config.get("data_files")
        patterns = sanitize_patterns(given) if given else get_data_patterns(_escaped(base))
        return {str(name): files for name, each in patterns.items() if (files := _files_of(base, each))}

    try:
        listed = _read_card(folder).get("configs") or [{"config_name": "default"}]
        configs = {str(config["config_name"]): config for config in listed}
        defaults = [name for name, config in configs.items() if name == "default" or config.get("default")]
        if subset and subset not in configs:
            raise InputError(
                f"{folder} has no config {subset!r}. Set data.subset. {choices(subset, configs)}"
            )
        for names in ([subset],) if subset else (defaults, list(configs)):
            if present := {name: splits for name in names if (splits := splits_of(configs[name]))}:
                break
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"Cannot tell the splits of {folder} ({error!r}). Fix the `configs` in its README.md, or name its "
            "files with data.path and data.val_path."
        ) from None
    if not present:
        raise InputError(
            f"{folder} holds none of the files of {f'its config {subset}' if subset else 'its splits'}. "
            "Download them, or name the files with data.path."
        )
    if len(present) > 1:
        raise InputError(f"{folder} has several configs. Set data.subset to one of {', '.join(present)}.")
    ((name, splits),) = present.items()
    return name if len(configs) > 1 else None, splits


def _escaped(folder: Path) -> str:
    return glob.escape(os.path.abspath(folder))


def _files_of(base: Path, patterns: list[str]) -> list[Path]:
    """As in `datasets`, a split has files of one type, so that a `stats.json` beside the shards is not read."""
    from datasets.data_files import resolve_pattern

    found: list[Path] = []
    for pattern in (pattern for pattern in patterns if "://" not in pattern):  # a card may name a URL
        with suppress(FileNotFoundError):
            found += (base / os.path.relpath(name, base) for name in resolve_pattern(pattern, _escaped(base)))
    files = _data_files(list(dict.fromkeys(found)))
    sizes: Counter[str] = Counter()
    for file in files:
        sizes[suffix_of(file)] += file.stat().st_size
    return [file for file in files if suffix_of(file) == sizes.most_common(1)[0][0]]
