"""`guardtrain doctor`: prints versions and TE's kernels, and checks a device's arithmetic against float64."""

import subprocess
import sys

import torch

from guardtrain import hardware
from guardtrain.cli import exits
from guardtrain.errors import InputError
from guardtrain.models.te_loading import load_te
from guardtrain.numerics.device_check import check_device
from guardtrain.numerics.environment import environment
from guardtrain.records.console import say
from guardtrain.training.run import quieten

_KERNELS = {"cuda": "NVIDIA's", "reference": "guardtrain's CPU reference kernels"}


def examine(name: str | None) -> int:
    quieten()
    problem = hardware.why_gpu_is_unusable()
    name = name or ("cuda" if torch.cuda.is_available() and not problem else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError) as error:
        reason = problem if problem and name.startswith("cuda") else f"{hardware.first_sentence(error)}."
        raise InputError(f"The device {name} cannot be used. {reason} Try --device cpu.") from None
    facts = environment(device) | {"TE kernels": _kernels(device.type)}
    if device.type != "cuda":
        # A process has one kind of kernel only. Loading NVIDIA's needs no GPU, so a login node can check them.
        loader = subprocess.run([sys.executable, "-m", __name__], capture_output=True, text=True)
        facts["TE kernels on a GPU"] = (
            loader.stdout.strip() or f"none. Loading them ended Python with {loader.returncode}."
        )
    for key, value in facts.items():
        say(f"{key:<21}{value}")
    if problem:
        say(f"\n{problem}", "yellow")
    say("\nAgainst float64 on the CPU:")
    checks = check_device(device)
    for check in checks:
        say(
            f"  {'ok' if check.passed else 'FAILED':<8}{check.name:<24}{check.detail}",
            "" if check.passed else "bold red",
        )
    if failed := [check.name for check in checks if not check.passed]:
        exits.report(
            f"{device} fails: {', '.join(failed)}. Do not train on it; try another driver or torch build."
        )
        return exits.CRASHED
    return exits.FINISHED


def _kernels(device_type: str) -> str:
    try:
        return _KERNELS[load_te(device_type)]
    except InputError as error:
        return f"none. {error}"


if __name__ == "__main__":
    print(_kernels("cuda"))
