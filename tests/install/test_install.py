"""The real Makefile and installer, over a stand-in for pip. The real build takes too long for the suite."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.install import pip
from tests.support.programs import stand_in

ROOT = Path(__file__).parents[2]


class Checkout:
    def __init__(self, path):
        self.path = path
        for name in ("Makefile", "pyproject.toml", "constraints.txt", "requirements-cublas.txt"):
            shutil.copy(ROOT / name, path)
        shutil.copytree(ROOT / "scripts", path / "scripts")
        (path / "system").mkdir()
        shutil.copy(pip.__file__, path / "system")

    def make(self, *arguments, **environment):
        (self.path / "pip.log").write_text("")
        inherited = {
            name: value for name, value in os.environ.items() if name not in ("MAKEFLAGS", "KERNELS")
        }
        environment = inherited | {"PYTHONPATH": "system", "PYTHONDONTWRITEBYTECODE": "1"} | environment
        command = ["make", f"PYTHON={sys._base_executable}", *arguments]
        done = subprocess.run(command, cwd=self.path, env=environment, capture_output=True, text=True)
        self.output, self.calls = done.stdout + done.stderr, (self.path / "pip.log").read_text()
        self.stamps = sorted(stamp.stem for stamp in self.path.glob(".venv/*.installed"))
        return done.returncode == 0


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


@pytest.mark.skipif(any(Path("/dev").glob("nvidia[0-9]*")), reason="this machine has a GPU")
def test_the_kernels_follow_the_machine_and_are_built_once(checkout, tmp_path, monkeypatch):
    stand_in("nvidia-smi", "echo No devices were found; exit 6", tmp_path, monkeypatch)
    assert checkout.make("install") and checkout.stamps == ["te-reference"] and "wheel" not in checkout.calls

    stand_in("nvidia-smi", "echo GPU 0: H100", tmp_path, monkeypatch)
    assert checkout.make("install", MAX_JOBS="4"), checkout.output
    assert checkout.stamps == ["te-cuda", "te-reference"]
    assert checkout.output.index("MAX_JOBS=4 that takes about") < checkout.output.index(
        "NVIDIA's kernels load"
    )

    # Installing the test tools makes pip go back to torch's cuBLAS.
    assert checkout.make(".venv/dev-cuda.installed") and "Keeping" in checkout.output, checkout.output
    assert "pytest" in checkout.calls and "wheel --" not in checkout.calls

    subprocess.run([tmp_path / ".venv/bin/python", pip.__file__, "install", "peft"], cwd=tmp_path, check=True)
    assert checkout.make("install") and "kernels load" in checkout.output and "wheel --" not in checkout.calls


def test_a_users_own_environment_is_kept_with_its_te(checkout):
    subprocess.run([sys._base_executable, "-m", "venv", "--without-pip", checkout.path / ".venv"], check=True)
    (site,) = checkout.path.glob(".venv/lib/*/site-packages")
    pip.put_torch("2.13.0+cu126", site)
    pip.put("transformer-engine", "2.21.0", site, transformer_engine__pytorch="")
    assert checkout.make("install", "KERNELS=cuda", "PYTHON=false")
    assert "Keeping Transformer Engine 2.21.0 and torch 2.13.0+cu126" in checkout.output


def test_each_failure_is_explained_and_none_is_recorded_as_done(checkout):
    for environment, words in [
        ({"PIP_FAILS_ON": "editable"}, "pip failed"),
        ({"DRIVER_PROBLEM": "The driver is 550."}, "The driver is 550. To train on the CPU instead"),
        ({"CXX": "no-such-compiler"}, "Install g++"),
        ({"PIP_FAILS_ON": "^wheel"}, "The build failed: common.h:24: fatal error: cudnn.h"),
        ({"CUBLAS_FOUND": "13.0"}, "does not work: AssertionError: undefined symbol: cublasLt"),
        ({"LAYER_PROBLEM": "A small layer fails."}, "does not work: A small layer fails."),
    ]:
        assert not checkout.make("run", "KERNELS=cuda", **environment)
        assert words in checkout.output and checkout.stamps == [] and "Traceback" not in checkout.output
    assert checkout.make("install", "KERNELS=cuda") and "wheel --" not in checkout.calls


@pytest.mark.parametrize(("torch", "is_kept"), [("2.13.0a0+nv26", True), ("2.9.0a0+nv25", False)])
def test_a_containers_te_is_kept_if_it_is_recent_enough(checkout, torch, is_kept):
    system = checkout.path / "system"
    pip.put_torch(torch, system)
    pip.put("transformer-engine", "2.30.0+abc", system, transformer_engine__pytorch="import torch")
    assert checkout.make("install", "KERNELS=cuda")
    assert (f"include-system-site-packages = {is_kept}".lower()) in (
        checkout.path / ".venv/pyvenv.cfg"
    ).read_text()
    if is_kept:
        assert f"torch==={torch}" in checkout.calls and "lightning" in checkout.calls
        assert not any(word in checkout.calls for word in ("transformer-engine", "torch>=", "wheel"))
    else:
        assert f"torch is {torch}, and guardtrain needs 2.13" in checkout.output
