"""Stands in for pip and the packages that it installs, with the habits that the installer works around."""

import os
import re
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

SITE = Path(sysconfig.get_path("purelib"))
TE = """
import sys
from importlib.metadata import version
assert "torch" in sys.modules, "libnccl.so.2: cannot open shared object file"
version("transformer-engine-torch")
assert version("nvidia-cublas").startswith("13.2"), "undefined symbol: cublasLtGroupedMatrixLayoutInit_internal"
"""
HARDWARE = """
import os
def has_driver(): return "DRIVER_PROBLEM" in os.environ
def why_gpu_is_unusable(): return os.environ.get("DRIVER_PROBLEM", "NVIDIA's driver is not loaded.")
"""
TRIAL = """
import os, sys
if sys.argv[1] == "cuda":
    import torch, transformer_engine.pytorch
sys.exit(os.environ.get("LAYER_PROBLEM") or print("NVIDIA's kernels load" if sys.argv[1] == "cuda" else "A layer runs"))
"""


def put(name, version, site=SITE, **modules):
    files = {f"{name.replace('-', '_')}.dist-info/METADATA": f"Name: {name}\nVersion: {version}\n"}
    for path, text in (files | {f"{m.replace('__', '/')}.py": text for m, text in modules.items()}).items():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).write_text(text)


def put_torch(version, site=SITE):
    put("torch", version, site, torch=f"class version: cuda = {None if '+cpu' in version else '13.0'!r}")


def main(line):
    with open("pip.log", "a") as log:
        print(line, file=log)
    if re.search(os.environ.get("PIP_FAILS_ON", "^$"), line):
        sys.exit("noise\ncommon.h:24: fatal error: cudnn.h: No such file or directory\nmore noise")
    if line.startswith("wheel"):
        wheels = Path(re.search(r"--wheel-dir (\S+)", line)[1])
        wheels.mkdir(parents=True)
        (wheels / "extension.whl").touch()
    if "--editable" in line:
        put("guardtrain", "0", guardtrain__hardware=HARDWARE, guardtrain__trainer__models__te_trial=TRIAL)
    if "--editable .[" in line and not any(metadata.distributions(name="torch")):
        put_torch("2.13.0+cpu")
        put("transformer-engine", "2.21.0", transformer_engine__pytorch=TE)
    if line.endswith("--quiet torch===2.13.0"):
        put_torch("2.13.0")
    if ".whl" in line:
        put("transformer-engine-torch", "2.21.0")
    if "--no-deps" not in line:
        put("nvidia-cublas", "13.1.1.3")
    elif "cublas" in line:
        put("nvidia-cublas", os.environ.get("CUBLAS_FOUND", "13.2.2.2"))


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]))
