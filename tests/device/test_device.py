"""Runs the scenarios for the simulated device in a process of their own, which the device then takes over."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "c++")), reason="needs a C++ compiler")
@pytest.mark.skipif(torch.cuda.is_available(), reason="torch has room for one accelerator")
def test_on_a_second_device():
    scenarios = sorted(Path(__file__).parent.glob("*_scenarios.py"))
    command = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", "--disable-warnings", *scenarios]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
