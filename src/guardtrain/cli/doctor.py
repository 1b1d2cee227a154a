"""`guardtrain doctor`: prints versions, runs a TE layer, and checks a device's arithmetic against float64."""

import subprocess
import sys

import torch

from guardtrain import hardware
from guardtrain.cli import exits
from guardtrain.errors import InputError
from guardtrain.numerics.device_check import check_device
from guardtrain.numerics.environment import environment
from guardtrain.records.console import say
from guardtrain.trainer.models import te_trial


def examine(name: str | None) -> int:
    problem = hardware.why_gpu_is_unusable()
    name = name or ("cuda" if torch.cuda.is_available() and not problem else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError) as error:
        reason = problem if problem and name.startswith("cuda") else f"{hardware.first_sentence(error)}."
        raise InputError(f"The device {name} cannot be used. {reason} Try --device cpu.") from None
    facts, failed = environment(device), []
    try:
        facts["TE kernels"] = te_trial.try_layer(device)
    except InputError as error:
        facts["TE kernels"] = f"none. {error}"
        failed += ["TE's layer"] * ("transformer_engine.pytorch" in sys.modules)  # a run can do without TE
    if device.type != "cuda":  # loading NVIDIA's kernels needs no GPU, so a login node can check them
        command = [sys.executable, "-P", "-m", te_trial.__name__, "cuda"]
        trial = subprocess.run(command, capture_output=True, text=True)
        why = trial.stderr.strip().rpartition("\n")[2] or f"Python ended with {trial.returncode}."
        facts["TE kernels on a GPU"] = f"none. {why}" if trial.returncode else trial.stdout.strip()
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
    failed += [check.name for check in checks if not check.passed]
    if failed:
        exits.report(
            f"{device} fails: {', '.join(failed)}. Do not train on it; try another driver or torch build."
        )
        return exits.CRASHED
    return exits.FINISHED
