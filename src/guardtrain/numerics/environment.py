"""Describes the software and the device that a result came from."""

import platform
from importlib import metadata

import torch


def environment(device: torch.device) -> dict[str, str]:
    """Versions and hardware. No host name, path or environment variable: bundles get sent to others."""
    found = {"python": platform.python_version(), "system": f"{platform.system()} {platform.machine()}"}
    for package in ("guardtrain", "torch", "lightning", "transformer-engine"):
        found[package] = next((d.version for d in metadata.distributions(name=package)), "not installed")
    cpu = f"cpu ({torch.backends.cpu.get_cpu_capability()})"
    found["device"] = {"cpu": cpu}.get(device.type, device.type)
    if device.type == "cuda":
        found["device"] = f"{torch.cuda.get_device_name(device)} (CUDA {torch.version.cuda})"
    return found
