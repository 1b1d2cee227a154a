"""Installs guardtrain into `.venv`, for the Makefile. It needs only the standard library.

Transformer Engine (TE) has three parts: Python code, a compiled core, and an extension that must be
built against the installed torch. The reference kernels need only the first, so `pip install` is enough
for them. For NVIDIA's kernels it is not:

- The extension needs CUDA's headers. They come from pip, because a toolkit may be absent or of another
  version than torch's, and lacks those of cuDNN and NCCL.
- The core needs a newer cuBLAS than torch asks for. pip goes back to torch's whenever it installs
  anything that depends on torch, so cuBLAS is installed last, and without dependencies.

A TE that loads already, as in NVIDIA's containers, is kept along with its torch.
"""

from __future__ import annotations  # so that an old Python gets as far as our message

import argparse
import math
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

VENV = Path(".venv")
PYTHON = str(VENV / "bin" / "python")
BUILD_LOG = VENV / "te-build.log"
KEPT = ("torch", "transformer-engine")

BUILD_CORE_MINUTES = 35
BUILD_FILES = 34
BYTES_PER_COMPILER = 3e9
WITHOUT_GPU = "To train on the CPU instead, run: make run KERNELS=reference ARGS=trainer.accelerator=cpu"

# TE finds pip's NCCL only if torch has loaded it.
LOAD_TE = "import torch, transformer_engine.pytorch"


class Failure(Exception):
    """The message names the cause and the fix."""


def install(extra: str, kernels: str) -> None:
    if not (3, 11) <= sys.version_info < (3, 14):
        raise Failure(
            f"{sys.executable} is not Python 3.11 to 3.13. Name one, as in: make run PYTHON=python3.12"
        )
    if not Path(PYTHON).exists():
        create_environment()
    if error_of("import pip") and (
        error := error_of("import ensurepip; ensurepip.bootstrap(default_pip=True)")
    ):
        raise Failure(f"{VENV} has no pip, and cannot get one ({error}). Install python3-venv.")
    is_kept = error_of(LOAD_TE) is None
    if is_kept:
        say(f"Keeping Transformer Engine {version('transformer-engine')} and torch {version('torch')}.")
        install_beside_te(extra)
        if kernels == "cuda":
            check_gpu()
    else:
        say(f"Installing into {VENV}.")
        pip("--constraint", "constraints.txt", "--editable", f".[{extra}]")
        if kernels == "cuda":
            add_nvidia_kernels()
    device = "cuda" if is_kept or kernels == "cuda" else "cpu"
    trial = subprocess.run(
        [PYTHON, "-m", "guardtrain.trainer.models.te_trial", device], capture_output=True, text=True
    )
    if trial.returncode:
        raise Failure(
            f"Transformer Engine is installed, but does not work: {last_line(trial)}\n"
            "If LD_LIBRARY_PATH or CUDA_HOME points at another CUDA, unset it and run make again. "
            f"Otherwise remove {VENV} to start afresh. {WITHOUT_GPU}"
        )
    say(trial.stdout.strip())


def create_environment() -> None:
    """It sees the system's packages only if that gives it a TE that loads and is recent enough."""
    if error_of(LOAD_TE, sys.executable) is None:
        make_venv("--system-site-packages")
        if not (problem := error_of(LOAD_TE) or too_old()):
            return
        say(f"The system's Transformer Engine cannot be used ({problem}), so {VENV} gets its own.")
    make_venv()


def make_venv(*flags: str) -> None:
    if subprocess.run([sys.executable, "-m", "venv", "--without-pip", *flags, VENV]).returncode:
        raise Failure(f"{sys.executable} cannot create {VENV}. Install its venv module, or set PYTHON.")


def too_old() -> str | None:
    """Only the first two numbers count, since NVIDIA's builds of torch are pre-releases such as 2.13.0a0."""
    for requirement in requirements("te"):
        name, floor = name_of(requirement), re.search(r">=([\d.]+)", requirement)
        if name in KEPT and floor and numbers(version(name) or "0")[:2] < numbers(floor[1]):
            return f"{name} is {version(name)}, and guardtrain needs {floor[1]}"
    return None


def install_beside_te(extra: str) -> None:
    """Install everything but torch and TE, which pip would replace if it did not like their versions."""
    cublas = version("nvidia-cublas")
    wanted = [requirement for requirement in requirements(extra) if name_of(requirement) not in KEPT]
    is_pinned = all(version(name) == pin(name) for name in KEPT)  # a container has pins of its own
    pip(*wanted, f"torch==={version('torch')}", *["--constraint=constraints.txt"] * is_pinned)
    pip("--no-deps", "--editable", ".")
    if cublas and version("nvidia-cublas") != cublas:
        pip("--no-deps", f"nvidia-cublas=={cublas}")


def add_nvidia_kernels() -> None:
    """Whatever can be known to fail is checked before the long build."""
    if error_of("import torch; assert torch.version.cuda"):
        say("Replacing torch's CPU build with its CUDA build.")
        pip(f"torch==={pin('torch')}")  # unlike ==, this does not match 2.13.0+cpu
    if error_of("import torch; assert torch.version.cuda.startswith('13.')"):
        raise Failure(
            f"The pinned Transformer Engine is for CUDA 13, and torch {version('torch')} is not. Install one "
            f"that suits this torch into {VENV}, and it will be kept. {WITHOUT_GPU}"
        )
    check_gpu()
    # A wheel fits only the torch that it was built against, which pip's own cache does not know.
    wheels = VENV / "wheels" / f"te-{pin('transformer-engine')}-torch-{version('torch')}"
    if not any(wheels.glob("*.whl")):
        build_extension(wheels)
    pip("--no-deps", "--force-reinstall", *wheels.glob("*.whl"))
    pip("--constraint", "constraints.txt", "transformer-engine[pytorch]")  # the core, and what TE imports
    pip("--no-deps", "--requirement", "requirements-cublas.txt")


def check_gpu() -> None:
    """Having no GPU is fine, as on a cluster's login node. Having one that torch cannot use is not."""
    code = "from guardtrain.hardware import *; raise SystemExit(why_gpu_is_unusable() if has_driver() else 0)"
    if error := error_of(code):
        raise Failure(f"{error} {WITHOUT_GPU}")


def build_extension(wheels: Path) -> None:
    if not shutil.which(os.environ.get("CXX", "c++").split()[-1]):
        raise Failure(f"The build needs a C++ compiler. Install g++, or set CXX. {WITHOUT_GPU}")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise Failure(f"The build needs Python's headers. Install python3-dev. {WITHOUT_GPU}")
    pip("--constraint", "constraints.txt", "setuptools", "wheel", "ninja", "cuda-toolkit[crt,cccl]", "torch")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    affordable = min(len(os.sched_getaffinity(0)), max(int(memory / BYTES_PER_COMPILER), 1))
    jobs = int(os.environ.get("MAX_JOBS") or affordable)
    minutes = math.ceil(BUILD_CORE_MINUTES / min(jobs, BUILD_FILES)) + 1
    say(
        f"Building Transformer Engine's extension, once. With MAX_JOBS={jobs} that takes about "
        f"{minutes} minutes. The compiler's output goes to {BUILD_LOG}."
    )
    settings = {
        "MAX_JOBS": str(jobs),
        "NVTE_BUILD_USE_NVIDIA_WHEELS": "1",
        "NVTE_PYTORCH_FORCE_BUILD": "TRUE",  # or it first looks on GitHub, with no timeout
        "NVTE_WITH_NCCL_EP": "0",  # expert parallelism needs a newer NCCL than torch brings
        "PATH": f"{VENV.absolute() / 'bin'}{os.pathsep}{os.environ['PATH']}",  # for ninja
    }
    flags = ["--verbose", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--wheel-dir", str(wheels)]
    command = [PYTHON, "-m", "pip", "wheel", *flags, f"transformer-engine-torch=={pin('transformer-engine')}"]
    start = time.monotonic()
    with BUILD_LOG.open("wb") as log:
        build = subprocess.run(command, env=os.environ | settings, stdout=log, stderr=subprocess.STDOUT)
    if build.returncode:
        error = re.search(r"(?i).*error:.*", BUILD_LOG.read_text(errors="replace"))
        raise Failure(
            f"The build failed: {error[0].strip() if error else 'it was stopped'}\n{BUILD_LOG} has the rest. "
            f"If the compiler was killed, memory ran out: run make again with MAX_JOBS=1. {WITHOUT_GPU}"
        )
    say(f"Built in {(time.monotonic() - start) / 60:.0f} minutes.")


def pip(*arguments: str | Path) -> None:
    """Its output is shown only on failure: it warns of the newer cuBLAS, which is there on purpose."""
    command = [PYTHON, "-m", "pip", "install", "--quiet", *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise Failure(f"pip failed. Put right what it says below, and run make again.\n{done.stdout}")


def error_of(code: str, python: str = PYTHON) -> str | None:
    """Run `code` in a new process, and return the last line of its error if it fails."""
    done = subprocess.run([python, "-c", code], capture_output=True, text=True)
    return last_line(done) if done.returncode else None


def last_line(done: subprocess.CompletedProcess[str]) -> str:
    return done.stderr.strip().rpartition("\n")[2] or f"Python exited with {done.returncode}"


def version(package: str) -> str | None:
    code = f"from importlib import metadata; print(metadata.version({package!r}))"
    return subprocess.run([PYTHON, "-c", code], capture_output=True, text=True).stdout.strip() or None


def pin(package: str) -> str:
    lines = Path("constraints.txt").read_text().splitlines()
    return next(line.partition("==")[2] for line in lines if line.startswith(f"{package}=="))


def requirements(extra: str) -> list[str]:
    """What `.[extra]` asks for, with the extras that it includes spelled out."""
    import tomllib

    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    found = list(project["dependencies"])
    for requirement in project["optional-dependencies"][extra]:
        included = re.fullmatch(r"guardtrain\[(.*)]", requirement)
        found += (
            [r for name in included[1].split(",") for r in requirements(name)] if included else [requirement]
        )
    return list(dict.fromkeys(found))


def name_of(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def say(text: str) -> None:
    print(text, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Install guardtrain into .venv.")
    parser.add_argument("extra", help="te or dev")
    parser.add_argument("kernels", metavar="KERNELS", choices=["cuda", "reference"])
    options = parser.parse_args()
    try:
        install(options.extra, options.kernels)
    except Failure as failure:
        sys.exit(f"error: {failure}")
