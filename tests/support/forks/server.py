"""The server of `tests.support.forks`. It imports nothing until it is first asked, and ends with pytest."""

import atexit
import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading

PRELOADED = ("lightning.pytorch", "torch.distributed.checkpoint")
READ_AT_IMPORT = ("CUDA_", "HF_", "LD_", "MKL_", "OMP_", "PYTHONHASHSEED", "PYTORCH_", "TORCH_LOGS")
"""A process that sets one of these variables differently cannot be a fork."""


def read_at_import(environment):
    return {name: value for name, value in environment.items() if name.startswith(READ_AT_IMPORT)}


def accept(listener):
    """Returns a proxy's connection, in a new process for each."""
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        if "torch" not in sys.modules:
            gc.disable()
            for name in PRELOADED:
                importlib.import_module(name)
            gc.freeze()
            gc.enable()
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no zombies are left
        proxy, _ = listener.accept()
        if not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return proxy
        proxy.close()
    os._exit(0)


def watch(pid, proxy):
    """Pass the proxy's signals to the fork, and its exit code back. A proxy that is killed takes its fork along."""
    with contextlib.suppress(ConnectionError):
        proxy.sendall(b"started\n")
        ended = os.pidfd_open(pid)
        while ended not in select.select([ended, proxy], [], [])[0]:
            if not (number := proxy.recv(1)):
                break
            os.kill(pid, number[0])
        else:
            proxy.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os._exit(0)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    os._exit(0)


def become(request, streams):
    """Make this fork what the proxy would have been after the same imports."""
    import numpy
    import torch
    from lightning.fabric.utilities import rank_zero

    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.path[:] = request["path"]
    sys.argv[1:] = request["arguments"]
    importlib.invalidate_caches()
    tempfile.tempdir = None
    torch.seed()
    numpy.random.seed()
    rank_zero.rank_zero_only.rank = rank_zero._get_rank() or 0  # Lightning read it when it was imported
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])


def run(module):
    """End as Python does, but without freeing each of torch's objects, which takes longer than many a job."""
    code = 0
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        if not isinstance(code := ending.code or 0, int):
            raise
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def main():
    settings = read_at_import(os.environ)
    proxy = accept(socket.socket(fileno=int(sys.argv[1])))
    _, streams, _, _ = socket.recv_fds(proxy, 1, 3)
    with proxy.makefile() as lines:
        request = json.loads(lines.readline())
    if read_at_import(request["environment"]) != settings:
        os._exit(0)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # until the fork has the proxy's mask
    for number in request["ignored"]:
        signal.signal(number, signal.SIG_IGN)  # in the fork, this would discard a pending one
    if pid := os.fork():
        os.setpgid(pid, pid)
        for stream in streams:
            os.close(stream)
        watch(pid, proxy)
    proxy.close()
    become(request, streams)
    run(request["module"])


if __name__ == "__main__":
    main()
