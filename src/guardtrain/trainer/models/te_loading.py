"""Imports Transformer Engine with the kernels that suit the device, or says why it cannot."""

import ctypes
import importlib
import sys
from importlib import metadata
from pathlib import Path
from typing import Literal

import torch  # TE finds pip's NCCL only if torch has loaded it
from packaging.specifiers import SpecifierSet

from guardtrain import te_reference
from guardtrain.errors import InputError
from guardtrain.hardware import first_sentence
from guardtrain.te_reference.importer import reveal_te

REFERENCE_VERSIONS = SpecifierSet(">=2.21,<2.22")  # the reference kernels follow private signatures
CUDA_VERSIONS = SpecifierSet(">=2.21")
CUBLAS = "nvidia-cublas==13.2.2.2"
"""The cuBLAS that TE's CUDA kernels need. Keep it equal to the pin in requirements-cublas.txt."""
_BUILD = "Run `make install KERNELS=cuda` in guardtrain's checkout"


def load_te(device_type: str) -> Literal["cuda", "reference"]:
    """Import TE, and return which kernels it runs on. A GPU never falls back to the reference ones."""
    if (version := _installed("transformer-engine")) is None:
        raise InputError(
            "Transformer Engine is not installed. Install guardtrain's `te` extra "
            '(pip install ".[te]" in its checkout), or set model.backend=native.'
        )
    supported = CUDA_VERSIONS if device_type == "cuda" else REFERENCE_VERSIONS
    if not supported.contains(version, prereleases=True):
        raise InputError(
            f"Transformer Engine {version} is not supported on {device_type}. "
            f'Run: pip install "transformer-engine{supported}"'
        )
    if device_type != "cuda":
        te_reference.install()
    elif te_reference.is_installed():
        raise InputError("This process has TE on its CPU reference kernels. Start a new one for the GPU.")
    try:
        if device_type == "cuda":
            reveal_te()  # its own error says what it lacks
            _prefer_libraries_from_pip()
        importlib.import_module("transformer_engine.pytorch")
    except Exception as error:
        said = first_sentence(error)
        advice = (
            f"{_diagnose(said)}, or set model.backend=native or trainer.accelerator=cpu"
            if device_type == "cuda"
            else 'Run pip install ".[te]" in the guardtrain checkout'
        )
        raise InputError(
            f"Transformer Engine {version} does not load on {device_type} ({said}). {advice}."
        ) from None
    return "cuda" if device_type == "cuda" else "reference"


def _prefer_libraries_from_pip() -> None:
    """Make TE bind to the NVRTC and cuDNN that came with torch. The first library with a symbol supplies it.

    TE would load those of any toolkit under CUDA_HOME or /usr/local/cuda, and yet compile its norms with pip's
    headers, which an NVRTC of another CUDA refuses. A container has no such libraries, and keeps its own.
    """
    major = str(torch.version.cuda).partition(".")[0]
    for pattern in (f"*/lib/libnvrtc.so.{major}", "cudnn/lib/libcudnn*.so.*") if torch.version.cuda else ():
        in_each_site = (sorted(Path(site, "nvidia").glob(pattern)) for site in sys.path)
        for library in next(filter(None, in_each_site), []):
            ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def _diagnose(error: str) -> str:
    """The cause and the fix, since the loader names only the symbol or the file that it missed."""
    if "undefined symbol: cublas" in error:
        return (
            f"It needs a newer cuBLAS than {_installed('nvidia-cublas') or 'the one that was loaded'}, and pip "
            "goes back to torch's whenever it installs a package that needs torch. "
            f"Run `pip install --no-deps {CUBLAS}`"
        )
    if "undefined symbol" in error and "transformer_engine_torch" in error:
        return f"Its extension was built for another torch than {torch.__version__}. {_BUILD}"
    if "meta package" in error or "Could not find shared object file" in error:
        return f"Its compiled part, transformer_engine[pytorch], is not installed. {_BUILD}"
    return _BUILD


def _installed(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)
