"""Moves weights, optimizer state, buffers and FP8 scales to and from a sharded checkpoint.

Everything goes by native names, so a checkpoint loads under either backend and any number of ranks.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.optim import Optimizer

from guardtrain.errors import InputError
from guardtrain.files import file_digest, sync
from guardtrain.numerics import shards
from guardtrain.numerics.buffers import Buffers
from guardtrain.records.journal import Record, write_document
from guardtrain.trainer.checkpoint_files import MANIFEST, delete
from guardtrain.trainer.checkpoint_reader import Reader
from guardtrain.trainer.models.weights import parameters_of
from guardtrain.trainer.optimizer import parts_of

T = TypeVar("T")


def _parameters(model: nn.Module) -> dict[str, Tensor]:
    shards.reshard(model)
    return parameters_of(model)


def _kind(optimizer: Optimizer) -> str:
    return " and ".join(f"{type(part).__module__}.{type(part).__qualname__}" for part in parts_of(optimizer))


def _buffers_to_save(model: nn.Module) -> dict[str, Tensor]:
    """Running statistics differ between ranks. A rank saves its own wherever they are not rank 0's."""
    live = Buffers(model).live()
    digests = {
        name: hashlib.sha256(
            buffer.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
        ).digest()
        for name, buffer in live.items()
    }
    first = shards.gather(digests)[0]
    if shards.rank() == 0:
        return {f"buffers/{name}": buffer for name, buffer in live.items()}
    return {f"{_own_buffers()}/{name}": live[name] for name in live if digests[name] != first.get(name)}


def _own_buffers() -> str:
    return f"buffers of rank {shards.rank()} of {shards.world_size()}"


def save(folder: Path, model: nn.Module, optimizer: Optimizer, manifest: Record) -> None:
    """Write a checkpoint under a scratch name, and give it `folder`'s name once it is complete.

    All ranks must call this together, and all get an OSError if any could not write.
    """
    parameters = _parameters(model)
    tensors = {f"weights/{name}": parameter.detach() for name, parameter in parameters.items()}
    tensors |= _buffers_to_save(model)
    values: dict[str, Any] = {}
    for name, parameter in parameters.items():
        for key, value in optimizer.state.get(parameter, {}).items():
            (tensors if isinstance(value, Tensor) else values)[f"optimizer/{name}/{key}"] = value
    scratch = folder.with_name(f".{folder.name}.partial")

    def write() -> dict[str, str]:
        dcp.save(tensors, checkpoint_id=scratch, no_dist=not dist.is_initialized())
        mine = sorted(scratch.iterdir())[shards.rank() :: shards.world_size()]
        return {path.name: file_digest(path) for path in mine}

    def complete(files: dict[str, str]) -> None:
        if shards.rank() == 0:
            write_document(
                scratch / MANIFEST,
                manifest | {"optimizer": _kind(optimizer), "optimizer_values": values, "files": files},
            )
            _publish(scratch, folder)

    try:
        files = {name: digest for part in _on_every_rank(write) for name, digest in part.items()}
        _on_every_rank(lambda: complete(files))
    except OSError:
        delete(scratch)
        raise


def _on_every_rank(work: Callable[[], T]) -> list[T]:
    """Every rank's result. If the disk fails one rank, all get its OSError, and so take the same path."""
    result: Any = None
    problem = None
    try:
        result = work()
    except dcp.CheckpointException as error:
        problem = _reason(next(iter(error.failures.values()))[0])
    except OSError as error:
        problem = _reason(error)
    results, problems = zip(*shards.gather((result, problem)), strict=True)
    if any(problems):
        raise OSError(next(filter(None, problems)))
    return list(results)


def _reason(error: BaseException) -> str:
    """torch's writer reports a full disk as a failed assertion, which may or may not have the cause behind it."""
    if error.__context__:
        return _reason(error.__context__)
    is_assertion = "inline_container" in str(error)
    return "a write was cut short" if is_assertion else getattr(error, "strerror", None) or str(error)


def _publish(scratch: Path, folder: Path) -> None:
    sync(scratch)
    replaced = folder.with_name(f".{folder.name}.old.partial")
    if folder.exists():
        folder.rename(replaced)
    scratch.rename(folder)
    sync(folder.parent)
    delete(replaced)
    for kept in replaced.glob("*"):  # such as an export
        kept.rename(folder / kept.name)
    delete(replaced)  # only now is it empty


@torch.no_grad()
def load(folder: Path, model: nn.Module, optimizer: Optimizer, manifest: Record) -> None:
    """Load a checkpoint into `model` and `optimizer` in place. All ranks must call this together."""
    reader, parameters = Reader(folder), _parameters(model)
    stored = reader.stored
    tensors = {f"weights/{name}": parameter.detach() for name, parameter in parameters.items()}
    wanted = {key: tensor.shape for key, tensor in tensors.items()}
    found = {key: meta.size for key, meta in stored.items() if key.startswith("weights/")}
    if odd := wanted.items() ^ found.items():
        name = min(odd)[0].removeprefix("weights/")
        raise InputError(
            f"The weights in {folder} do not fit this model, starting at {name}. "
            "Use the settings that it was saved with, or another output_dir."
        )
    kind = _kind(optimizer)
    if kind != manifest["optimizer"]:
        raise InputError(
            f"{folder} holds the state of {manifest['optimizer']}, not {kind}. Choose another output_dir."
        )
    # Scales that the checkpoint lacks, as after a change of backend, start afresh. So does a cache of another size.
    for name, buffer in Buffers(model).live().items():
        for key in (f"{_own_buffers()}/{name}", f"buffers/{name}"):
            if key in stored and stored[key].size == buffer.shape:
                tensors[key] = buffer
                break
    optimizer.state.clear()
    on_device = any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)
    for key in [*stored, *manifest["optimizer_values"]]:
        if key.startswith("optimizer/"):
            _, name, field = key.split("/", 2)
            parameter, meta = parameters[name], stored.get(key)
            if meta is None:
                value = manifest["optimizer_values"][key]
            elif meta.size == parameter.shape:
                value = tensors[key] = torch.empty_like(parameter, dtype=meta.properties.dtype)
            else:
                device = parameter.device if on_device or field != "step" else "cpu"
                value = tensors[key] = torch.empty(meta.size, dtype=meta.properties.dtype, device=device)
            optimizer.state[parameter][field] = value
    reader.load(tensors, alone=not dist.is_initialized())


def read_weights(folder: Path, kind: str = "weights") -> dict[str, Tensor]:
    """Read the unsharded weights by native name, in one process. With `kind="buffers"`, read those instead."""
    reader = Reader(folder)
    tensors = {
        # What no file fills must not be this process's memory.
        k: torch.zeros(m.size, dtype=m.properties.dtype)
        for k, m in reader.stored.items()
        if k.startswith(f"{kind}/")
    }
    reader.load(tensors, alone=True)
    return {key.removeprefix(f"{kind}/"): tensor for key, tensor in tensors.items()}
