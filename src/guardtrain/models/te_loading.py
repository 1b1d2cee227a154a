"""Imports Transformer Engine with the kernels that suit the device, or says why it cannot."""

import importlib
from importlib import metadata
from typing import Literal

from packaging.specifiers import SpecifierSet

from guardtrain import te_reference
from guardtrain.errors import InputError

REFERENCE_VERSIONS = SpecifierSet(">=2.10,<2.22")  # the reference kernels follow private signatures
CUDA_VERSIONS = SpecifierSet(">=2.10")


def load_te(device_type: str) -> Literal["cuda", "reference"]:
    """Import TE, and return which kernels it runs on. A GPU never falls back to the reference ones."""
    try:
        version = metadata.version("transformer-engine")
    except metadata.PackageNotFoundError:
        raise InputError(
            "Transformer Engine is not installed. Install guardtrain's `te` extra "
            '(pip install ".[te]" in its checkout), or set model.backend=native.'
        ) from None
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
        importlib.import_module("transformer_engine.pytorch")
    except (ImportError, RuntimeError, OSError, AssertionError) as error:
        reason = str(error).strip().partition("\n")[0]
        fix = (
            f'pip install --no-build-isolation "transformer_engine[pytorch]=={version}", '
            "or set trainer.accelerator=cpu"
            if device_type == "cuda"
            else 'pip install ".[te]" in the guardtrain checkout'
        )
        raise InputError(
            f"Transformer Engine does not load on {device_type} ({reason}). Run {fix}."
        ) from None
    return "cuda" if device_type == "cuda" else "reference"
