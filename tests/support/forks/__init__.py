"""Saves each process that the tests launch the five seconds that importing torch and Lightning takes.

A server imports them once. When a worker, a rank or a subcommand starts, `site/sitecustomize.py` asks the
server for a fork, which takes over its arguments, environment, folder and standard streams. The process
that was launched stays as a proxy: it passes signals on, and exits as the fork does. So neither the tests
nor guardtrain's launcher know of this, and all of guardtrain is still imported afresh in every process.

Forks of one server share a hash seed, which would hide ranks that disagree on the order of a set. So odd
and even ranks have a server each.

A test that kills, signals or limits a worker needs the real thing, and adds `FRESH` to its environment.
To run all tests that way, set GUARDTRAIN_TEST_FORKS to nothing.
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from guardtrain.hardware import has_driver

VARIABLE = "GUARDTRAIN_TEST_FORKS"
FRESH = {VARIABLE: ""}


@contextmanager
def serving():
    """Does nothing where a parent already serves, as in xdist's workers. CUDA does not survive a fork."""
    if VARIABLE in os.environ or sys.platform != "linux" or has_driver():
        yield
        return
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory(prefix="forks-") as folder, ExitStack() as servers:
        for name in "01":
            with socket.create_server(f"{folder}/{name}", family=socket.AF_UNIX) as listener:
                command = [sys.executable, "-P", here / "server.py", str(listener.fileno())]
                server = subprocess.Popen(
                    command, pass_fds=[listener.fileno()], stdin=subprocess.PIPE, start_new_session=True
                )
                servers.enter_context(server)
        os.environ[VARIABLE] = folder
        os.environ["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(here / "site"), os.getenv("PYTHONPATH")])
        )
        yield
