"""Chooses the device of a run, and sets it up."""

import os

import torch
from lightning.pytorch.utilities import rank_zero_warn

from guardtrain import hardware
from guardtrain.errors import InputError
from guardtrain.trainer.config import TrainerConfig
from guardtrain.trainer.memory import Room


def device_type(config: TrainerConfig) -> str:
    """`cuda` or `cpu`. Raises `InputError` if the config asks for GPUs that torch cannot use."""
    if config.accelerator == "cpu":
        return "cpu"
    problem = hardware.why_gpu_is_unusable()
    visible = torch.cuda.device_count() if torch.cuda.is_available() and not problem else 0
    if config.accelerator == "auto" and not visible:
        return "cpu"
    if problem:
        raise InputError(f"{problem} To train without it, set trainer.accelerator=cpu.")
    if visible < config.devices:
        raise InputError(
            f"trainer.devices={config.devices} needs that many GPUs, and torch sees {visible}. "
            "Lower it, or set trainer.accelerator=cpu."
        )
    return "cuda"


def prepare(config: TrainerConfig) -> str:
    """Set torch up for the run and return the device type. Call it before TE is imported or a GPU is used."""
    chosen = device_type(config)
    if config.accelerator == "auto" and (problem := hardware.why_gpu_is_unusable()):
        rank_zero_warn(f"guardtrain: This run is on the CPU. {problem}")
    if config.deterministic:
        os.environ["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = "0"
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        # It would write NaN to every new tensor, and the Llama reads none before writing it.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    return chosen


def room(config: TrainerConfig) -> Room:
    """The memory that one rank has. It goes by totals, not what is free now, so that a resume is planned alike."""
    host = hardware.host_bytes(config.devices)
    if device_type(config) == "cpu":
        return Room(host)
    return Room(host, min(torch.cuda.get_device_properties(i).total_memory for i in range(config.devices)))
