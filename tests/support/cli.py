"""The command line, as a user runs it."""

import json
import subprocess
import sys
import time

from benchmarks.harness import TINY
from tests.support.toy import read_lines

QUICK = (*TINY, "trainer.accelerator=cpu", "trainer.val_batches=1", "wandb.mode=disabled")
COMMAND = (sys.executable, "-m", "guardtrain")


def guardtrain(*arguments, cwd=None, code=0):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=380
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done


def refused(*arguments, cwd):
    """The one line of a refusal."""
    (line,) = guardtrain(*arguments, cwd=cwd, code=2).stderr.splitlines()
    return line


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def events(folder):
    return read_lines(folder / "events.jsonl")


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.002)


def steps_done(folder):
    metrics = folder / "metrics.jsonl"
    return metrics.read_text().count("train/loss") if metrics.exists() else 0
