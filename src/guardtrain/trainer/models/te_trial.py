"""Runs one small Transformer Engine layer, for `doctor` and the installer.

TE compiles some kernels only when they are first used, so an install that imports may still not train.
A process has one kind of kernel only, so `python -m guardtrain.trainer.models.te_trial DEVICE` tries the other kind.
"""

import importlib
import sys

import torch

from guardtrain.errors import InputError
from guardtrain.hardware import first_sentence
from guardtrain.trainer.models.config import ModelConfig
from guardtrain.trainer.models.te_loading import load_te

_KERNELS = {"cuda": "NVIDIA's kernels", "reference": "guardtrain's CPU reference kernels"}


def try_layer(device: torch.device) -> str:
    """Say what was seen to work, or raise `InputError`. With no GPU, NVIDIA's kernels can only be loaded."""
    kernels = _KERNELS[load_te(device.type)]
    if device.type == "cuda" and not torch.cuda.is_available():
        return f"{kernels} load. No layer was run on them, since there is no GPU here."
    device = device if device.type == "cuda" else torch.device("cpu")
    try:
        with device, torch.accelerator.device_index(device.index if device.type == "cuda" else None):
            block = importlib.import_module("guardtrain.trainer.models.te").TEBlock(
                ModelConfig.model_validate({})
            )
            x_BTD = torch.randn(2, 16, block.config.dim, dtype=torch.bfloat16, requires_grad=True)
            y_BTD = block(x_BTD)
            y_BTD.float().square().sum().backward()
            results = [y_BTD, x_BTD.grad, *(weight.grad for weight in block.parameters())]
            if not all(each is not None and each.isfinite().all() and each.any() for each in results):
                raise ArithmeticError("an output or a gradient is missing, zero or not finite")
    except Exception as error:
        raise InputError(
            f"{kernels} load, and a small layer fails on them ({first_sentence(error)}). If CUDA_HOME or "
            "LD_LIBRARY_PATH points at another CUDA than torch's, unset it. Otherwise run `make install` again."
        ) from None
    return f"{kernels} load, and run a small layer forward and backward."


if __name__ == "__main__":
    try:
        print(try_layer(torch.device(sys.argv[1])))
    except InputError as error:
        sys.exit(str(error))
