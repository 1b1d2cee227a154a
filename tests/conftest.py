import gc
import logging
import math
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

SLOW = (
    "device/",
    "exact/test_ranks.py",
    "test_project.py",
    "trainer/test_resume.py",
    "auditing/test_command.py",
    "trainer/test_nodes.py",
    "remedies/test_trainer.py",
    "guards/test_distributed.py",
    "cli/test_plugins.py",
    "trainer/test_incident_recipes.py",
    "scripts/test_run.py",
    "trainer/test_tracking.py",
    "cli/test_sweep.py",
    "trainer/test_ranks.py",
    "parity/test_models.py",
    "models/test_te_loading.py",
    "scripts/test_trl.py",
    "install/",
    "healthy/",
    "parity/test_check.py",
    "trainer/test_probe.py",
    "trainer/test_health.py",
)
"""What spends its time in other processes or in long runs. `make quick` leaves it out, and each `test_on_two_ranks`."""
SLOWEST_FIRST = (
    *SLOW,
    "exact/",
    "trainer/",
    "parity/",
    "cli/",
    "remedies/",
    "loops/",
    "safety/",
    "scripts/",
    "guards/",
)
"""So that no xdist worker starts a long file as the other runs out of work."""


def pytest_configure(config):
    servers = ExitStack()
    config.add_cleanup(servers.close)
    servers.enter_context(forks.serving())


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(items):
    def path(item):
        return item.nodeid.removeprefix("tests/")

    def rank(item):
        return next((n for n, start in enumerate(SLOWEST_FIRST) if path(item).startswith(start)), math.inf)

    items.sort(key=rank)
    for item in items:
        if path(item).startswith(SLOW) or item.name.startswith("test_on_two_ranks"):
            item.add_marker(pytest.mark.slow)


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
