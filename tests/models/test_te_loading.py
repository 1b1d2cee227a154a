"""Each way that TE can fail to load, in a fresh process."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

from guardtrain.models.te_loading import CUBLAS


def error_of(device, setup=""):
    code = f"{setup}\nfrom guardtrain.models.te_loading import load_te\n"
    code += f"try: load_te({device!r})\nexcept ValueError as e: print(e)"
    (line,) = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    return line


@pytest.mark.skipif(any(metadata.distributions(name="transformer-engine-torch")), reason="it is here")
@pytest.mark.skipif(torch.cuda.is_available(), reason="a container may have it under another name")
def test_a_gpu_without_the_compiled_part():
    line = error_of("cuda")
    assert "transformer_engine[pytorch]" in line and "trainer.accelerator=cpu" in line


def broken_te(folder, error):
    (folder / "transformer_engine").mkdir()
    (folder / "transformer_engine/__init__.py").write_text(
        f"import sys; sys.modules['torch']; raise {error!r}"
    )
    return f"import sys; sys.path.insert(0, {str(folder)!r})"


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        (
            OSError("libtransformer_engine.so: undefined symbol: cublasLtGroupedMatrixLayoutInit_internal"),
            "pip install --no-deps nvidia-cublas==",
        ),
        (
            ImportError("transformer_engine_torch.so: undefined symbol: _ZN3c104cuda"),
            "built for another torch",
        ),
        (AttributeError("module 'onnx' has no attribute 'helper'"), "make install KERNELS=cuda"),
    ],
)
def test_a_compiled_part_that_does_not_load(error, fix, tmp_path):
    line = error_of("cuda", broken_te(tmp_path, error))
    assert str(error) in line and fix in line


def test_the_cublas_that_is_advised_is_the_pinned_one():
    assert CUBLAS in (Path(__file__).parents[2] / "requirements-cublas.txt").read_text().splitlines()


def test_an_unsupported_version(tmp_path):
    (tmp_path / "transformer_engine-1.13.0.dist-info").mkdir()
    (tmp_path / "transformer_engine-1.13.0.dist-info/METADATA").write_text(
        "Name: transformer_engine\nVersion: 1.13.0\n"
    )
    line = error_of("cpu", f"import sys; sys.path.insert(0, {str(tmp_path)!r})")
    assert "1.13.0 is not supported" in line and "pip install" in line


def test_a_missing_extra():
    hide_packages = (
        "import sys, guardtrain.models.te_loading; sys.path = [p for p in sys.path if 'packages' not in p]"
    )
    assert "`te` extra" in error_of("cpu", hide_packages)


def test_a_gpu_never_gets_the_reference_kernels():
    assert "reference kernels" in error_of(
        "cuda", "from guardtrain import te_reference; te_reference.install()"
    )
