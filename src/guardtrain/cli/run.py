"""`guardtrain run`: starts a command with the guards in each of its Python processes, and says how that went."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from guardtrain.cli import exits
from guardtrain.errors import InputError
from guardtrain.records.launch import Launch

_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_PASSED_ON = (*_FROM_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


def run_guarded(command: Sequence[str], output_dir: Path, heal: bool) -> int:
    check_command(command, "run")
    is_new = not output_dir.exists()
    output_dir.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".processes-", dir=output_dir) as replies:
            launch = Launch(os.path.abspath(output_dir), heal, os.path.abspath(replies))
            code = _wait_for(command, os.environ | launch.environment())
            addresses = launch.addresses()
    finally:
        with suppress(OSError):
            if is_new:
                output_dir.rmdir()  # unless it holds anything
    try:
        return _conclude(addresses, code)
    except (InputError, OSError) as error:  # the command's own code matters more
        exits.report(error)
        return code


def check_command(command: Sequence[str], verb: str) -> None:
    if not command:
        raise InputError(f"Give the command that trains, as in: guardtrain {verb} python train.py")
    if shutil.which(command[0]) is None:
        fix = (
            f"Write: guardtrain {verb} python {command[0]}"
            if command[0].endswith(".py")
            else "Check its name."
        )
        raise InputError(f"{command[0]} is not a program. {fix}")
    if not hasattr(sys.modules.get("_guardtrain_startup"), "guard_under_run"):
        raise InputError(
            "Python has not run this release's guardtrain.pth, which starts the guards. Install guardtrain "
            "again, with pip and into the environment that trains."
        )


def _wait_for(command: Sequence[str], environment: dict[str, str]) -> int:
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def pass_on(number: int, frame: Any) -> None:
        if child is None:
            early.append(number)
        elif not (number in _FROM_KEYBOARD and _has_terminal()):  # which has sent it to the command as well
            child.send_signal(number)

    for number in _PASSED_ON:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which the command is to inherit
            signal.signal(number, pass_on)
    child = subprocess.Popen(command, env=environment, close_fds=False)
    for received in early:
        child.send_signal(received)
    return exits.for_process(child.wait())


def _has_terminal() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _conclude(addresses: list[str], code: int) -> int:
    if not addresses:
        print(
            "guardtrain: Nothing was guarded. No Python that has guardtrain was seen to train with a torch optimizer.",
            file=sys.stderr,
        )
        return code
    from guardtrain.records.console import print_story, remark
    from guardtrain.reports.run import Run

    is_degraded = False
    for address in addresses:
        if not Path(address, "summary.json").exists():
            remark(f"The records are at {address}, which this machine does not see.")
            continue
        run = Run.load(Path(address))
        # A process that was killed, or left through `sys.exit`, could not say so itself.
        if code and (run.status == "running" or (run.status == "finished" and address == addresses[-1])):
            run.summary |= {"status": "interrupted" if code > 128 else "crashed", "steps": run.steps}
            run.folder.write_summary(run.summary)
        print_story([*run.story(), ("records", address)], is_guest=True)
        is_degraded |= run.status == "halted" or (run.is_degraded and not code)
    return exits.HALTED if is_degraded else code
