"""Each way that TE can fail to load, in a fresh process."""

import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

from guardtrain.cli.doctor import examine
from guardtrain.trainer.models.te_loading import CUBLAS


def error_of(device, setup=""):
    code = f"{setup}\nfrom guardtrain.trainer.models.te_loading import load_te\n"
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
    hide_packages = "import sys, guardtrain.trainer.models.te_loading\n"
    hide_packages += "sys.path = [p for p in sys.path if 'packages' not in p]"
    assert "`te` extra" in error_of("cpu", hide_packages)


def test_a_gpu_never_gets_the_reference_kernels():
    assert "reference kernels" in error_of(
        "cuda", "from guardtrain import te_reference; te_reference.install()"
    )


@pytest.mark.skipif(any(metadata.distributions(name="transformer-engine-torch")), reason="it has its kernels")
def test_libraries_that_look_for_te_import_beside_one_without_kernels_and_it_still_runs():
    code = """if True:
        import os, sys, peft, torch, transformers.trainer
        from trl import SFTTrainer
        assert "guardtrain" not in sys.modules
        from guardtrain.trainer.models.te_trial import try_layer
        assert "forward and backward" in try_layer(torch.device("cpu"))
        assert not [name for name in os.environ if name.startswith("NVTE")]  # a child on a GPU would obey them
    """
    clean = {name: value for name, value in os.environ.items() if not name.startswith("NVTE")}
    subprocess.run([sys.executable, "-c", code], env=clean, check=True)


def test_a_te_with_kernels_is_not_hidden(tmp_path):
    (tmp_path / "transformer_engine/wheel_lib").mkdir(parents=True)
    for name in ("__init__.py", "wheel_lib/libtransformer_engine.so"):
        (tmp_path / "transformer_engine" / name).touch()
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", "import transformer_engine"], env=environment, check=True)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.skipif(bool(torch.version.cuda), reason="torch has loaded the real NVRTC")
def test_te_binds_to_the_nvrtc_from_pip_although_it_loads_a_toolkits_first(tmp_path):
    """TE's core leaves NVRTC's symbols to whichever library was first loaded for all to see."""
    libraries = {
        "toolkit/libnvrtc.so.12": "int nvrtcVersion() { return 12; }",
        "nvidia/cu13/lib/libnvrtc.so.13": "int nvrtcVersion() { return 13; }",
        "core.so": "int nvrtcVersion(); int bound() { return nvrtcVersion(); }",
    }
    for name, source in libraries.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        command = ["c++", "-x", "c", "-shared", "-fPIC", "-o", tmp_path / name, "-"]
        subprocess.run(command, input=source.encode(), check=True)
    setup = broken_te(tmp_path, None) + "; import torch; torch.version.cuda = '13.0'"
    (tmp_path / "transformer_engine/__init__.py").write_text(
        f"import ctypes; ctypes.CDLL('{tmp_path}/toolkit/libnvrtc.so.12', ctypes.RTLD_GLOBAL)\n"
        f"raise OSError('NVRTC %d' % ctypes.CDLL('{tmp_path}/core.so').bound())"
    )
    assert "(NVRTC 13)" in error_of("cuda", setup)


def test_doctor_fails_if_te_loads_and_its_layer_does_not_run(te, monkeypatch, capsys):
    def failing(*_, **__):
        raise RuntimeError("NVRTC Error: NVRTC_ERROR_COMPILATION")

    monkeypatch.setattr(te.LayerNormMLP, "forward", failing)
    assert examine("cpu") == 1
    said = capsys.readouterr()
    assert "a small layer fails on them (NVRTC Error" in said.out and "fails: TE's layer" in said.err
