"""Incident bundles: JSON and safetensors only, so that opening one runs no code.

`incident.json` describes the incident. Each rank adds `rank-N.json`, a tree of plain values that
points at the tensors in `rank-N.safetensors`.
"""

import collections
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from guardtrain.errors import InputError
from guardtrain.files import file_digest
from guardtrain.records import older
from guardtrain.records.journal import Record, read_document, write_document

MANIFEST = "incident.json"


def write_part(folder: Path, rank: int, tree: Any) -> None:
    """Write one rank's part of a bundle. `tree` is any nest of containers, tensors and plain values."""
    tensors: dict[str, torch.Tensor] = {}
    packed = _pack(tree, tensors)
    path = folder / f"rank-{rank}.safetensors"
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path)
    write_document(path.with_suffix(".json"), {"sha256": file_digest(path), "tree": packed})


def read_part(folder: Path, rank: int) -> Any:
    """Read back what `write_part` wrote, after checking its checksum."""
    path = folder / f"rank-{rank}.safetensors"
    part = read_document(path.with_suffix(".json"))
    if not path.is_file() or file_digest(path) != part.get("sha256"):
        raise InputError(f"{path} is missing or damaged. Copy the whole bundle folder again.")
    try:
        return _unpack(part["tree"], load_file(path))
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, SafetensorError) as error:
        raise InputError(f"{path.with_suffix('.json')} is damaged ({error!r}). Copy it again.") from None


def read_manifest(folder: Path) -> Record:
    """Read and check a bundle's `incident.json`."""
    if not (folder / MANIFEST).exists():
        raise InputError(f"{folder} is not an incident bundle. Name a folder under a run's incidents/.")
    manifest = read_document(folder / MANIFEST)
    if missing := {"event", "world_size", "precision", "has_state", "guards"} - manifest.keys():
        raise InputError(f"{folder / MANIFEST} is damaged: it lacks {', '.join(sorted(missing))}.")
    return older.bundle_manifest(manifest)


def _pack(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return {"float": repr(value)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": _pack(torch.from_numpy(value.copy()), tensors)}
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        key = str(len(tensors))
        tensors[key] = value.detach().to("cpu", copy=True).contiguous()
        return {"tensor": key}
    if isinstance(value, Mapping):
        return {"dict": [[_pack(k, tensors), _pack(v, tensors)] for k, v in value.items()]}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {"namedtuple": _pack(dict(zip(value._fields, value, strict=True)), tensors)}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_pack(v, tensors) for v in value]}
    if dataclasses.is_dataclass(value):
        return {"fields": _pack({f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, tensors)}
    return {"opaque": type(value).__qualname__}


def _unpack(packed: Any, tensors: dict[str, torch.Tensor]) -> Any:
    match packed:
        case {"float": text}:
            return float(text)
        case {"tensor": key}:
            return tensors[key]
        case {"array": tensor}:
            return _unpack(tensor, tensors).numpy()
        case {"dict": pairs}:
            return {_unpack(k, tensors): _unpack(v, tensors) for k, v in pairs}
        case {"list": items}:
            return [_unpack(item, tensors) for item in items]
        case {"tuple": items}:
            return tuple(_unpack(item, tensors) for item in items)
        case {"namedtuple": items}:
            fields = _unpack(items, tensors)
            return collections.namedtuple("Batch", fields)(**fields)
        case {"fields": items}:
            return SimpleNamespace(**_unpack(items, tensors))
        case {"opaque": name}:
            raise InputError(
                f"The batch held a {name}, which a bundle cannot store without code. To replay "
                "incidents, make batches of tensors, numbers, strings, containers and dataclasses."
            )
    return packed
