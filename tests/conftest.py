import logging
import os
import shutil
import tempfile

import pytest

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "OMP_NUM_THREADS": "1"}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of the many subprocesses would compile the source
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault(
    "GUARDTRAIN_CACHE", os.path.join(tempfile.gettempdir(), f"guardtrain-tests-{os.getuid()}")
)


def pytest_runtest_setup(item):
    import lightning
    import torch

    logging.getLogger(lightning.pytorch.__name__).setLevel(logging.ERROR)
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("browser") and not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A scratch folder that a module's tests share."""
    return tmp_path_factory.mktemp("shared")


@pytest.fixture
def te():
    from guardtrain.models.te_loading import load_te

    load_te("cpu")
    import transformer_engine.pytorch

    return transformer_engine.pytorch
