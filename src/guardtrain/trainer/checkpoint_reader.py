"""Reads torch's sharded checkpoints as data. Their `.metadata` is a pickle, which torch itself would simply run."""

import io
import pickle
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from guardtrain import limits
from guardtrain.compat.pytorch import CHECKPOINT_METADATA
from guardtrain.errors import InputError
from guardtrain.hardware import first_sentence
from guardtrain.trainer.checkpoint_files import METADATA, read_manifest

_METADATA_BYTES = 2**31


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":  # where the checkpoint was first saved
            return PurePosixPath
        # Python 3.11.2 and earlier pickle a member of an enum this way.
        if (module, name) == ("builtins", "getattr"):
            return lambda enum, member: enum.__members__[member]
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in CHECKPOINT_METADATA.get(module, ()):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names the code {module}.{name}")


class Reader(dcp.FileSystemReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._folder, files = folder, read_manifest(folder)["files"]
        try:
            pickled = limits.read_bytes(folder / METADATA, _METADATA_BYTES)
            self._metadata = _Unpickler(io.BytesIO(pickled)).load()
            self.stored: dict[str, dcp.TensorStorageMetadata] = dict(self._metadata.state_dict_metadata)
            if not {item.relative_path for item in self._metadata.storage_data.values()} <= files.keys():
                raise ValueError("it names a file that is not the checkpoint's")
            needed = sum(each.size.numel() * each.properties.dtype.itemsize for each in self.stored.values())
            if needed > sum((folder / name).stat().st_size for name in files):
                raise ValueError("its tensors are larger than its files")
        except Exception as error:  # a pickle can fail in any way
            raise self._refusal(error) from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata

    def load(self, tensors: dict[str, Tensor], alone: bool) -> None:
        """Fill `tensors` in place. Unless it is `alone`, all ranks call this together."""
        try:
            dcp.load(tensors, storage_reader=self, no_dist=alone)
        except dcp.CheckpointException as error:
            raise self._refusal(next(iter(error.failures.values()))[0]) from None

    def _refusal(self, error: BaseException) -> InputError:
        return InputError(
            f"{self._folder} cannot be read as a checkpoint of tensors: {first_sentence(error)}. Name another."
        )
