"""What this machine has: NVIDIA GPUs, whether torch can use them, and host memory.

GPUs are looked for without torch, because the case that matters is the one in which torch sees none.
"""

import os
import re
import subprocess
import sys
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    import torch

_ROOT = Path("/")
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version
_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H200 NVL": 835,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H200": 989,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
}
"""By the first part of a GPU's name that matches."""
_CGROUP_NAMES = {
    "": ("memory.max", "memory.current", "(?:in)?active_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
}


def _ask_driver(field: str) -> list[str]:
    """One answer for each GPU, and none if the driver is missing or broken."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.run(
            command, capture_output=True, text=True, timeout=30, check=True
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def has_driver() -> bool:
    """Whether NVIDIA's driver shows a GPU here, even if it is too old or broken."""
    return any(_ROOT.glob("dev/nvidia[0-9]*")) or bool(_ask_driver("name"))


def _has_card() -> bool:
    return any(
        vendor.read_text().strip() == _NVIDIA_VENDOR
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in _ROOT.glob("sys/bus/pci/devices/*/vendor")
    )


def largest_gpu_bytes() -> int | None:
    sizes = [int(text) * 2**20 for text in _ask_driver("memory.total") if text.strip().isdigit()]
    return max(sizes, default=None)


@cache
def why_gpu_is_unusable() -> str | None:
    """The cause and the fix if there is a GPU that torch cannot use. Otherwise None."""
    import torch

    with warnings.catch_warnings(record=True) as complaints:  # torch gives its reason once, as a warning
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    visible, cuda = os.environ.get("CUDA_VISIBLE_DEVICES"), torch.version.cuda
    if is_available:
        reason = _blame_architecture() if cuda else None
    elif complaints:
        reason = _blame_driver(cuda, first_sentence(complaints[0].message))
    elif not has_driver():
        advice = "Install it or, in a container, pass the GPU in with --gpus all"
        reason = f"NVIDIA's driver is not loaded. {advice}" if _has_card() else None
    elif not cuda:
        reason = f"torch {torch.__version__} is built without CUDA. Install a CUDA build, as `make run` does"
    elif visible is not None:
        reason = f"CUDA_VISIBLE_DEVICES={visible!r} hides it. Correct or unset that variable"
    else:
        reason = _blame_driver(cuda, "CUDA finds no device")
    return reason and f"This machine has an NVIDIA GPU that torch cannot use: {reason}."


def _blame_architecture() -> str | None:
    """torch offers a GPU that is older than all of its kernels, and fails at the first operation."""
    import torch

    major, minor = torch.cuda.get_device_capability()
    oldest = min((int(re.sub(r"\D", "", name)) for name in torch.cuda.get_arch_list()), default=0)
    if 10 * major + minor >= oldest:
        return None
    return (
        f"its compute capability is {major}.{minor}, and this torch has kernels from {oldest / 10} on. "
        "Install a torch that is built for an older CUDA"
    )


def _blame_driver(cuda: str | None, complaint: str) -> str:
    needed = _OLDEST_DRIVERS.get(str(cuda).partition(".")[0], 0)
    driver = "".join(_ask_driver("driver_version")[:1]).strip()
    if (major := driver.partition(".")[0]).isdigit() and int(major) < needed:
        return (
            f"the driver is {driver}, and this torch is built for CUDA {cuda}, which needs {needed} or later. "
            "Update the driver, or install a torch that is built for an older CUDA"
        )
    return f"{complaint}. Check that nvidia-smi works, and that the driver suits CUDA {cuda}"


def first_sentence(message: object) -> str:
    """The cause of one of torch's failures, without the lines of general advice that follow it."""
    return str(message).strip().partition("\n")[0].partition(". ")[0].rstrip(".")


def peak_flops(device: "torch.device") -> float | None:
    """In dense bf16, from NVIDIA's data sheets. None for a device that is not listed."""
    import torch

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    # An RTX A1000 is no A100.
    return next(
        (tflops * 1e12 for part, tflops in _TFLOPS.items() if re.search(rf"{part}(?!\d)", name)), None
    )


def peak_bytes(device: "torch.device") -> int:
    """The most that tensors have taken on a GPU so far, or else the most that this process has held."""
    import resource

    import torch

    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def host_bytes(ranks: int) -> int:
    """The most memory that each of `ranks` processes on this machine could ever have."""
    import resource

    shared = min(
        [psutil.virtual_memory().total + psutil.swap_memory().total, *(limit for limit, _ in _cgroups())]
    )
    own, _ = resource.getrlimit(resource.RLIMIT_AS)
    return shared // ranks if own == resource.RLIM_INFINITY else min(shared // ranks, own)


def pinned_bytes(size: int) -> int:
    """What `size` bytes take once pinned: torch rounds each such allocation up to a power of two."""
    return size and 1 << (size - 1).bit_length()


def spare_host_bytes() -> int:
    """What is free now. In a container or a SLURM job, that is what its processes have left of its limit."""
    return min([psutil.virtual_memory().available, *(max(limit - used, 0) for limit, used in _cgroups())])


def _cgroups() -> list[tuple[int, int]]:
    """The limit and the use of memory in this process's control group and in those above it, in cgroup v1 or v2."""
    found = []
    for listing in _ROOT.glob("proc/self/cgroup"):
        for _, controllers, path in (line.split(":", 2) for line in listing.read_text().splitlines()):
            group = Path(path.lstrip("/"))
            for each in (group, *group.parents) if controllers in _CGROUP_NAMES else ():
                folder = _ROOT / "sys/fs/cgroup" / controllers / each
                limit, used, cache = _CGROUP_NAMES[controllers]
                with suppress(OSError, ValueError):  # no such file, or "max"
                    most, taken = int((folder / limit).read_text()), int((folder / used).read_text())
                    found.append((most, taken - _cached_bytes(folder, cache)))
    return found


def _cached_bytes(group: Path, names: str) -> int:
    """Cached files count as used, and give way when memory is needed."""
    try:
        listing = (group / "memory.stat").read_text()
    except OSError:  # some sandboxes have none
        return 0
    return sum(map(int, re.findall(rf"^{names} (\d+)", listing, re.MULTILINE)))
