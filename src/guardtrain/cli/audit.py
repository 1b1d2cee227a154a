"""`guardtrain audit`: starts a command with the audit in each of its Python processes, ends it, and reports."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import psutil

from guardtrain.cli import exits
from guardtrain.cli.run import check_command
from guardtrain.errors import InputError
from guardtrain.records.audit import OF_A_STEP, Report, known_topics
from guardtrain.records.console import say
from guardtrain.records.journal import write_document
from guardtrain.records.launch import Launch
from guardtrain.records.originals import Originals


def run_audit(
    command: Sequence[str], file: Path | None, ignore: Sequence[str], memory_budget_gb: float | None
) -> int:
    if command and "=" in command[0]:  # overrides for the trainer
        command = [sys.executable, "-m", "guardtrain", *command]
    check_command(command, "audit")
    if file and (file.is_dir() or not file.parent.is_dir()):
        raise InputError(f"--json is {file}. Name a file in a folder that exists.")
    # Under srun, the working folder is what the processes share.
    with tempfile.TemporaryDirectory(
        prefix=".guardtrain-audit-", dir="." if os.access(".", os.W_OK) else None, ignore_cleanup_errors=True
    ) as folder:
        launch = Launch(
            output_dir="",
            heal=False,
            replies=os.path.abspath(folder),
            audits=True,
            ignore=tuple(known_topics(ignore)),
            memory_budget_gb=memory_budget_gb,
        )
        try:
            code = _run_until_audited(command, launch)
        finally:
            if restored := Originals(launch.replies).put_back():
                say(
                    f"Put back {restored[0]}{' and others' * (len(restored) > 1)}, which the script had changed."
                )
        report = Report.merged(launch.reports())
    if not (report.checked or report.not_checked):
        exits.report(
            "Nothing was audited. No Python that has guardtrain was seen to take a step of a torch optimizer."
        )
        return code or exits.BAD_INPUT
    say(f"\n{report}")
    if file:
        write_document(file, {"ok": report.ok, **asdict(report)})
    if report.findings:
        return exits.HALTED
    is_unaudited = bool(report.not_checked.keys() & OF_A_STEP) and {*report.checked}.isdisjoint(OF_A_STEP)
    return code or (exits.BAD_INPUT if is_unaudited else exits.FINISHED)


def _run_until_audited(command: Sequence[str], launch: Launch) -> int:
    """Its processes are killed, since many would answer a gentler signal with a save."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    child = psutil.Popen(command, env=os.environ | launch.environment(), close_fds=False)
    try:
        while not launch.is_over():
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                code = int(child.wait(0.05))
                return 0 if launch.is_over() else exits.for_process(code)
        return 0
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in (child, *child.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            child.wait()
