"""A sweep under any of Hydra's launchers and sweepers: what a job returns, how it stops, and how it ends.

A launcher may send a copy of the `Sweep` to another process for each job, and nothing that the copy learns comes
back. So results travel through the run folders and the `Ledger`, for Hydra's own launcher too.
"""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig

from guardtrain import limits
from guardtrain.cli import exits, jobs, launch
from guardtrain.cli.ledger import Entry, Ledger
from guardtrain.cli.views import show_comparison
from guardtrain.errors import InputError
from guardtrain.files import write_text
from guardtrain.records.console import say
from guardtrain.records.folder import RunFolder
from guardtrain.records.secrets import map_leaves, redacted, redacted_override
from guardtrain.reports.pages import free_page
from guardtrain.reports.run import Run
from guardtrain.signals import receiving_requeue


class Stop(BaseException):
    """Ends the sweep at once. Hydra would take a plain `Exception` for one job's failure, and start the next."""


@dataclass(frozen=True)
class NoLoss:
    """What a failed job returns.

    Optuna's sweeper marks a trial as failed and goes on if its result does not convert to a float. It gives up the
    whole sweep if the job raises or returns NaN, and it takes infinity for a result.
    """

    reason: str
    ends_sweep: bool = False

    def __float__(self) -> float:
        raise Stop if self.ends_sweep else RuntimeError(self.reason)


@contextmanager
def _ctrl_c_kept_from_children() -> Iterator[None]:
    """Hide Ctrl-C from the processes that a Hydra launcher starts.

    A terminal sends it to them too, and their death would kill the jobs before they save. They inherit this
    thread's signal mask, so it is blocked here, and an idle thread receives it for this process.
    """
    resource_tracker.ensure_running()  # joblib would start it later, and that unblocks the signal
    ended = threading.Event()
    threading.Thread(target=ended.wait, daemon=True).start()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        ended.set()


def _process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


class Sweep:
    """Runs each job for Hydra, and compares the runs at the end.

    `resumes` says that the same command would come back to this folder, so SLURM may requeue it. `has_launcher`
    is false under Hydra's basic launcher, which runs one job after another in this process. `swept` has the keys
    that the sweep varies.
    """

    def __init__(self, folder: Path, resumes: bool, has_launcher: bool, swept: set[str]) -> None:
        self._ledger, self._resumes, self._has_launcher = Ledger(folder), resumes, has_launcher
        self._command, self._swept = _process(), swept
        self._hydras_record = folder.absolute() / "multirun.yaml"
        self._earlier_record = self._hydras_record.read_bytes() if self._hydras_record.is_file() else None

    def pass_signals_on(self, until: ExitStack) -> None:
        """Until `until` closes, a signal to the command makes its jobs save and stop, and no more start."""
        before = {number: signal.signal(number, self._stop) for number in (signal.SIGINT, signal.SIGTERM)}
        for number, handler in before.items():
            until.callback(signal.signal, number, handler)
        if self._has_launcher:  # otherwise it stays pending for the job that runs now or next
            until.enter_context(receiving_requeue(self._stop))
            until.enter_context(_ctrl_c_kept_from_children())

    def _redact_hydras_record(self) -> None:
        """Every sweeper writes the config and the command line there, just before the first job."""
        with suppress(OSError, InputError, yaml.YAMLError):
            written = limits.read_yaml(self._hydras_record)
            clean = map_leaves(
                lambda _, v: redacted_override(v) if isinstance(v, str) else v, redacted(written)
            )
            if clean != written:
                write_text(self._hydras_record, yaml.safe_dump(clean, sort_keys=False, allow_unicode=True))

    def has_begun(self) -> bool:
        return bool(self._ledger.entries())

    def _stop(self, number: int, frame: Any) -> None:
        if self._ledger.stop_signal() is None:
            self._ledger.ask_to_stop(number)
            self._ledger.wait()  # here, because joblib kills its jobs as an exception passes
            raise Stop
        if number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise Stop

    def run_job(self, request: Callable[[], jobs.Request]) -> float | NoLoss:
        """Run one job, and return its final validation loss for the sweeper to optimise."""
        settings, ledger, is_in_command = HydraConfig.get(), self._ledger, _process() == self._command
        folder = Path(settings.sweep.dir) / str(settings.sweep.subdir)
        entry = Entry(settings.job.num, settings.runtime.output_dir if settings.job.chdir else str(folder))
        if ledger.is_refused() or ledger.stop_signal():
            return NoLoss("the sweep has stopped", ends_sweep=True)
        # Under torchrun, each rank is a command with a ledger. Under submitit, a job's ranks share one.
        write = ledger.write if is_in_command or launch.is_first_rank() else lambda entry: None
        write(entry)
        self._redact_hydras_record()
        try:
            code = jobs.run_in_sweep(request(), entry, ledger, self._swept, is_in_command)
        except InputError as error:
            ledger.refuse(replace(entry, code=exits.BAD_INPUT, refusal=str(error)))
            return NoLoss(str(error), ends_sweep=True)
        write(replace(entry, code=code))
        if code > 128 and is_in_command:
            raise Stop
        if not RunFolder(entry.folder).is_run():
            return NoLoss(f"job {entry.number} did not start")
        run = Run.load(Path(entry.folder))
        loss, failure = run.final("val/loss"), run.failure()
        if code == exits.FINISHED and loss is not None and not failure:
            return loss
        return NoLoss(f"job {entry.number} {failure[0] if failure else 'has no final validation loss'}")

    def finish(self, error: Exception | None) -> int:
        """Compare the runs, and give the exit code. `error` is what the launcher or the sweeper raised."""
        self._ledger.wait()
        self._redact_hydras_record()
        entries, stopped_by = self._ledger.entries(), self._ledger.stop_signal()
        if not (self._has_launcher and (stopped_by or any(entry.code is None for entry in entries))):
            self._ledger.remove()  # otherwise a job may yet start, and must find that it is not to
        if refusal := next((entry.refusal for entry in entries if entry.refusal), None):
            if self._earlier_record:  # the folder is still the earlier sweep's
                self._hydras_record.write_bytes(self._earlier_record)
            raise InputError(refusal)
        if error and not entries:
            raise error
        codes = [128 + stopped_by] if stopped_by else [entry.code or exits.FINISHED for entry in entries]
        for entry in entries:
            if entry.code is None:
                _mark_as_lost(RunFolder(entry.folder), "interrupted" if stopped_by else "crashed")
        folders = [folder for entry in entries if (folder := RunFolder(entry.folder)).is_run()]
        # This comes first, since the time of the job is running out.
        if max(codes, default=0) == launch.REQUEUED and self._resumes:
            launch.requeue([f for f in folders if f.read_summary().get("status") == "interrupted"])
        if folders:
            home = Path(os.path.commonpath([folder.path.parent for folder in folders]))
            show_comparison([folder.path for folder in folders], free_page(home / "comparison.html"))
        if self._has_launcher:  # what the jobs said is in its logs, or mixed up with each other
            for entry in entries:
                if problem := RunFolder(entry.folder).read_summary().get("error"):
                    exits.report(f"Job {entry.number}: {problem}")
        if error:
            exits.report(f"The sweep ended early. {error}".strip())
            codes.append(exits.BAD_INPUT if isinstance(error, InputError) else exits.CRASHED)
        if stopped_by:
            say("The sweep was stopped before its end.", "yellow")
        return max(codes, default=exits.FINISHED)


def _mark_as_lost(folder: RunFolder, status: str) -> None:
    """Give `status` to the run of a killed job, which has left it as `running` or has left none.

    A job that is still alive on another machine holds its folder, and is left alone.
    """
    if folder.read_summary().get("status") == "running" or (status == "crashed" and not folder.is_run()):
        with suppress(InputError), folder.held():
            launch.record_failure(
                folder, status, "Its launcher's process was killed. The same command resumes it."
            )
