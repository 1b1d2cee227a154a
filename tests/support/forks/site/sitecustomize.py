"""The proxy of `tests.support.forks`. Python runs this at every start, since its folder is on PYTHONPATH."""

import os
import sys

_FORKED_MODULES = (
    "benchmarks.gpu",
    "benchmarks.gpu_parts",
    "guardtrain.trainer.models.te_trial",
    "guardtrain.cli.worker",
    "tests.support.ranks",
)
_FORKED_COMMANDS = ("replay", "doctor", "export")


def _would_import_torch(module, arguments):
    """The launcher does not, and so always starts for real."""
    if module != "guardtrain":
        return module in _FORKED_MODULES
    is_rank = "TORCHELASTIC_RUN_ID" in os.environ or "SLURM_PROCID" in os.environ
    return is_rank or (
        any(first in _FORKED_COMMANDS for first in arguments[:1]) and "--help" not in arguments
    )


def _hand_over(folder, module, arguments):
    """Returns only if the server declines, and this process then goes on by itself."""
    import json
    import signal
    import socket

    passed_on = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2]
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, passed_on)
    request = {
        "module": module,
        "arguments": arguments,
        "folder": os.getcwd(),
        "path": [os.getcwd()] * (not sys.flags.safe_path) + sys.path,
        "environment": dict(os.environ),
        "blocked": list(blocked),
        "ignored": [number for number in passed_on if signal.getsignal(number) == signal.SIG_IGN],
    }
    rank = int(os.getenv("RANK") or os.getenv("LOCAL_RANK") or os.getenv("SLURM_PROCID") or 0)
    with socket.socket(socket.AF_UNIX) as server, server.makefile() as replies:
        server.connect(f"{folder}/{rank % 2}")
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps(request).encode() + b"\n")
        if not replies.readline():
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            return
        for number in passed_on:
            signal.signal(number, lambda number, frame: server.send(bytes([number])))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, passed_on)
        code = int(replies.readline())
    if code < 0:
        if -code in passed_on:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code)


_options = [option for option in sys.orig_argv[1:] if option not in ("-u", "-P")]  # torchrun adds -u
if (
    os.getenv("GUARDTRAIN_TEST_FORKS")
    and _options[:1] == ["-m"]
    and _would_import_torch(_options[1], sys.argv[1:])
):
    _hand_over(os.environ["GUARDTRAIN_TEST_FORKS"], _options[1], sys.argv[1:])
