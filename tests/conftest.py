import gc
import logging
import os
import shutil
import tempfile
from contextlib import ExitStack

import pytest

from tests.support import forks

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "OMP_NUM_THREADS": "1"}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of the many subprocesses would compile the source
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault(
    "GUARDTRAIN_CACHE", os.path.join(tempfile.gettempdir(), f"guardtrain-tests-{os.getuid()}")
)

SLOWEST_FIRST = (
    "device",
    "test_project.py",
    "trainer",
    "remedies",
    "healthy",
    "cli",
    "safety",
    "loops",
    "guards",
)
"""Folders and files under tests/."""


def pytest_configure(config):
    servers = ExitStack()
    config.add_cleanup(servers.close)
    servers.enter_context(forks.serving())


def pytest_collection_modifyitems(items):
    """Slow files go first, so that no xdist worker starts a long one as the other runs out of work."""
    rank = {name: index for index, name in enumerate(SLOWEST_FIRST)}
    items.sort(key=lambda item: min(rank.get(part, len(rank)) for part in item.path.parts[-2:]))


def pytest_collection_finish():
    gc.freeze()  # the libraries are imported by now, and each full collection would walk them again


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
    from guardtrain.trainer.models.te_loading import load_te

    load_te("cpu")
    import transformer_engine.pytorch

    return transformer_engine.pytorch
