"""`guardtrain doctor`."""

import torch

from guardtrain.cli import exits
from guardtrain.errors import InputError
from guardtrain.guards.bundles import environment
from guardtrain.models.te_loading import load_te
from guardtrain.numerics.device_check import check_device
from guardtrain.records.console import say
from guardtrain.training.run import quieten

_KERNELS = {"cuda": "NVIDIA's", "reference": "guardtrain's CPU reference kernels"}


def examine(name: str | None) -> int:
    quieten()
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise InputError(f"The device {name} cannot be used ({reason}). Try --device cpu.") from None
    try:
        kernels = _KERNELS[load_te(device.type)]
    except InputError as error:
        kernels = f"none. {error}"
    for key, value in (environment(device) | {"TE kernels": kernels}).items():
        say(f"{key:<20}{value}")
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
