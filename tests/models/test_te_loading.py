"""Each way that TE can fail to load, in a fresh process."""

import subprocess
import sys

import pytest
import torch


def error_of(device, setup=""):
    code = f"{setup}\nfrom guardtrain.models.te_loading import load_te\n"
    code += f"try: load_te({device!r})\nexcept ValueError as e: print(e)"
    (line,) = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    return line


@pytest.mark.skipif(torch.cuda.is_available(), reason="the compiled part may be here")
def test_a_gpu_without_the_compiled_part():
    line = error_of("cuda")
    assert "transformer_engine[pytorch]" in line and "trainer.accelerator=cpu" in line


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
