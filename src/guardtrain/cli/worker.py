"""One rank, started by `launch`. It does not use Hydra, which would run a whole sweep again in each."""

import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

from guardtrain.cli import exits
from guardtrain.cli.startup import load_training_libraries
from guardtrain.compat.versions import moved_name
from guardtrain.errors import FULL_DISK, InputError
from guardtrain.signals import REQUEUE


def _exit_with_launcher() -> None:
    """Wait for standard input to close, which happens when the launcher dies, and then exit."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(exits.CRASHED)


def work(scratch: Path) -> int:
    """Train the job that the launcher left in `scratch`. An error is written there for the launcher to show."""
    load_training_libraries()
    from guardtrain.trainer.job import Job
    from guardtrain.trainer.rendezvous import local_group
    from guardtrain.trainer.run import train

    rank, job = int(os.environ["RANK"]), Job.model_validate_json((scratch / "job.json").read_bytes())
    try:
        with local_group(scratch, rank, job.config.trainer.devices, job.config.trainer) as environment:
            summary = train(job, environment)
        code, problem = exits.for_summary(summary), summary.get("error")
    except InputError as error:
        code, problem = exits.BAD_INPUT, str(error)
    except OSError as error:
        if error.errno not in FULL_DISK:
            raise
        code, problem = exits.CRASHED, str(InputError.from_os(error))
    if problem:
        (scratch / f"error-{rank}").write_text(problem, encoding="utf-8")
    return code


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until training starts, there is nothing to save
    # submitit's warning of a time-out. The launcher gets it too, and then asks us to save.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    try:
        code = work(Path(sys.argv[1]))
    except Exception as error:
        traceback.print_exc()
        if moved := moved_name(error):
            exits.report(moved)
        code = exits.CRASHED
    if code in (exits.CRASHED, exits.BAD_INPUT, 128 + REQUEUE):
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(code)  # a normal exit could wait for ranks that are stuck in a collective, or for W&B
    sys.exit(code)
