"""Starts a job's workers, watches them, and shows how the job ended.

The launcher stays alive beside its workers, without torch. It passes signals on to them, ends them all if one
dies, and writes the summary if they could not. Under torchrun or srun the ranks exist already, so each trains
in its own process and starts nothing.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from guardtrain.cli import exits, slurm
from guardtrain.cli.startup import load_training_libraries
from guardtrain.cli.views import show_outcome
from guardtrain.errors import InputError
from guardtrain.records.console import say
from guardtrain.records.folder import RunFolder, tally
from guardtrain.reports.origin import Origin
from guardtrain.signals import REQUEUE, STOP_SIGNALS, hold_requeue, receiving_requeue
from guardtrain.trainer.checkpoint_files import list_checkpoints
from guardtrain.trainer.job import Job

REQUEUED = 128 + REQUEUE


def is_started_by_cluster() -> bool:
    """Whether torchrun or srun has made this process one rank of several."""
    return "TORCHELASTIC_RUN_ID" in os.environ or slurm.is_one_task_of_several()


def is_first_rank() -> bool:
    return not is_started_by_cluster() or int(os.environ.get("RANK") or os.environ["SLURM_PROCID"]) == 0


def run(
    job: Job,
    show: bool = True,
    origin: Origin | None = None,
    stop: Callable[[], int | None] = lambda: None,
    resumes: bool = False,
) -> int:
    """Run a job to its end, and return its exit code.

    `show` prints the outcome and writes the report. `stop` is polled while the workers run, and may return a
    signal to send them. `resumes` says that the same command would come back to this folder, so that the first
    rank under srun may requeue the job.
    """
    folder = RunFolder(job.config.output_dir)
    if is_started_by_cluster():
        return _run_as_rank(job, folder, origin, resumes)
    if job.config.trainer.num_nodes > 1:
        raise InputError("trainer.num_nodes above 1 needs torchrun or srun to start the ranks.")
    with _holding(folder, origin), tempfile.TemporaryDirectory(prefix="guardtrain-") as scratch:
        code, failure = _supervise(job, Path(scratch), stop)
        if code == exits.BAD_INPUT:
            raise InputError(failure)
        if failure:
            exits.report(failure)
            with contextlib.suppress(OSError):  # a full disk may be the failure
                if not folder.config.exists():  # it has not lived to write it
                    folder.write_config(job.stored)
            with contextlib.suppress(OSError):
                record_failure(folder, "crashed" if code == exits.CRASHED else "interrupted", failure)
        if show and folder.is_run() and not _is_due_for_requeue(code):
            show_outcome(folder)
    return code


def record_failure(folder: RunFolder, status: str, error: str) -> None:
    """Write the summary of a run whose workers died before they could."""
    known = {"name": folder.read_config().get("name")} | folder.read_summary()
    if known.get("status", "running") == "running":  # a rank's own counts may be past what a full disk kept
        steps = max((row["step"] + 1 for row in folder.metrics if "train/loss" in row), default=0)
        known |= tally(folder.events, known) | {"steps": steps}
    folder.write_summary(known | {"status": status, "error": error})


def make_way(folder: RunFolder) -> None:
    """A run that left no checkpoint cannot be resumed, and the one that starts in its folder must not replace it."""
    if folder.has_records() and not list_checkpoints(folder.checkpoints):
        say(
            f"{folder.path} holds a run with no checkpoint to resume. Its files move to {folder.set_aside()}."
        )


def _is_due_for_requeue(code: int) -> bool:
    """The job's time is then running out, so no report is written."""
    return code == REQUEUED and slurm.is_batch_job()


@contextlib.contextmanager
def _holding(folder: RunFolder, origin: Origin | None) -> Iterator[None]:
    """Lock the run folder, and record how its config was asked for.

    A resume may still be refused, so it replaces the earlier record only after it has run.
    """

    def write_origin() -> None:
        with contextlib.suppress(OSError):  # a comparison can do without it
            if origin:
                origin.write(folder.path)

    with folder.held():
        make_way(folder)
        if not list_checkpoints(folder.checkpoints):
            write_origin()
        yield
        write_origin()


def requeue(interrupted: list[RunFolder]) -> None:
    """Ask SLURM to start this command again, so that it resumes the `interrupted` runs."""
    if not is_started_by_cluster():  # otherwise the first rank has seen to it
        _requeue(interrupted)


def _requeue(interrupted: list[RunFolder]) -> None:
    """A job that could not save is not requeued, or it might take the same steps for ever."""
    if not slurm.is_batch_job():
        return
    if all(run.read_summary().get("steps") in list_checkpoints(run.checkpoints) for run in interrupted):
        slurm.requeue()
    else:
        exits.report("The job was not requeued, because its last step was not saved.")


def _run_as_rank(job: Job, folder: RunFolder, origin: Origin | None, resumes: bool) -> int:
    load_training_libraries()
    from guardtrain.numerics import shards
    from guardtrain.trainer.run import train

    ranks, settings = int(os.environ.get("WORLD_SIZE") or os.environ["SLURM_NTASKS"]), job.config.trainer
    if ranks != settings.world_size:
        raise InputError(
            f"{ranks} ranks were started, and trainer.devices x trainer.num_nodes is {settings.world_size}. "
            "Set them to the ranks on each node and the number of nodes."
        )
    is_first = is_first_rank()
    with _holding(folder, origin) if is_first else contextlib.nullcontext():
        code = exits.for_summary(train(job))
        if is_first and not _is_due_for_requeue(code):
            show_outcome(folder)
    if code == REQUEUED:
        if is_first and resumes:
            _requeue([folder])
        shards.wait_for_all()  # srun may kill the first rank as soon as another exits with this code
    return code


def _supervise(job: Job, scratch: Path, stop: Callable[[], int | None]) -> tuple[int, str | None]:
    """Start the workers and wait. Returns the exit code, and any error that they could not record themselves."""
    (scratch / "job.json").write_text(job.model_dump_json(), encoding="utf-8")
    ranks = job.config.trainer.devices
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    environment = {"OMP_NUM_THREADS": str(max(cores // ranks, 1)), **os.environ, "WORLD_SIZE": str(ranks)}
    # A sweep sets it, and a script that a callback starts may need its folder.
    environment.pop("PYTHONSAFEPATH", None)
    workers: list[subprocess.Popen[bytes]] = []
    received: list[int] = []

    def forward(number: int, frame: Any) -> None:
        received.append(number)
        for worker in workers:
            worker.send_signal(signal.SIGKILL if received.count(signal.SIGINT) > 1 else number)

    def heed_stop() -> None:
        if not received and (number := stop()):
            forward(number, None)

    handlers = {number: signal.signal(number, forward) for number in (signal.SIGINT, signal.SIGTERM)}
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])  # a sweep under a launcher blocks it
    try:
        for rank in range(ranks):
            command = [sys.executable, "-P", "-m", "guardtrain.cli.worker", str(scratch)]
            # A worker exits when its standard input closes, so none outlives a killed launcher.
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            workers.append(subprocess.Popen(command, env=environment | place, stdin=subprocess.PIPE))
        with receiving_requeue(forward):
            rank, code = _first_failure(workers, heed_stop)
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if code in (exits.BAD_INPUT, exits.CRASHED) and (told := scratch / f"error-{rank}").exists():
        return code, job.conceal(told.read_text(encoding="utf-8"))
    if _is_orderly(code):
        if REQUEUE in received and code < 128:  # too late for this job, so the next of a sweep gets it
            hold_requeue()
            signal.raise_signal(REQUEUE)
        return code, None
    if received:
        problem = (
            "The run was stopped before it could save. The same command resumes from the last checkpoint."
        )
        return 128 + received[0], problem
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"failed with exit code {code}"
    return (
        exits.CRASHED,
        f"Rank {rank} {how}. To resume from the last checkpoint, run again with output_dir={job.config.output_dir}",
    )


def _is_orderly(code: int) -> bool:
    return code in (exits.FINISHED, exits.HALTED) or code - 128 in STOP_SIGNALS


def _first_failure(workers: list[subprocess.Popen[bytes]], meanwhile: Callable[[], None]) -> tuple[int, int]:
    """Wait for a rank to fail, or for rank 0, which writes the records, to end. Returns the rank and its code."""
    while True:
        codes = [worker.poll() for worker in workers]
        failed = [
            (code, rank) for rank, code in enumerate(codes) if code is not None and not _is_orderly(code)
        ]
        if failed:
            # The others fail in turn with 1, as their collectives break.
            code, rank = min(failed, key=lambda pair: pair[0] == exits.CRASHED)
            return rank, code
        if codes[0] is not None:
            return 0, codes[0]
        time.sleep(0.05)
        meanwhile()
