"""The enumerations of TE's compiled extension whose values or names the kernels depend on."""

from enum import IntEnum
from importlib import metadata
from pathlib import Path
from typing import Any

import torch


class DType(IntEnum):
    kByte = 0
    kInt32 = 2
    kFloat32 = 4
    kFloat16 = 5
    kBFloat16 = 6
    kFloat8E4M3 = 7
    kFloat8E5M2 = 8
    kFloat8E8M0 = 9
    kFloat4E2M1 = 10
    kFloat8UE5M3 = 11


def installed_dtypes() -> Any:
    """A TE that has a `DType` of its own refuses an extension whose members differ from it."""
    constants = metadata.distribution("transformer-engine").locate_file(
        "transformer_engine/pytorch/constants.py"
    )
    source = Path(str(constants)).read_text(encoding="utf-8")
    known = {m.name: m.value for m in DType if m.name in source or "class DType" not in source}
    return IntEnum("DType", known)


# Positions in a module's vector of FP8 scales.
FP8FwdTensors = IntEnum(  # type: ignore[misc]
    "FP8FwdTensors", [f"GEMM{n}_{role}" for n in "123" for role in ("INPUT", "WEIGHT", "OUTPUT")], start=0
)
FP8BwdTensors = IntEnum(  # type: ignore[misc]
    "FP8BwdTensors", [f"GRAD_{role}{n}" for n in "123" for role in ("OUTPUT", "INPUT")], start=0
)

_TORCH_DTYPES = {
    DType.kFloat32: torch.float32,
    DType.kFloat16: torch.float16,
    DType.kBFloat16: torch.bfloat16,
    DType.kFloat8E4M3: torch.float8_e4m3fn,
    DType.kFloat8E5M2: torch.float8_e5m2,
}


def torch_dtype(te_dtype: int) -> torch.dtype:
    return _TORCH_DTYPES[DType(int(te_dtype))]
