"""One rank, started by `launch`. It does not use Hydra, which would run a whole sweep again in each."""

import os
import signal
import sys
import threading
import traceback
from pathlib import Path

from guardtrain.cli import exits
from guardtrain.errors import InputError


def _exit_with_launcher() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(exits.CRASHED)


def work(scratch: Path) -> int:
    from guardtrain.training.job import Job
    from guardtrain.training.rendezvous import local_group
    from guardtrain.training.run import quieten, train

    quieten()
    rank, job = int(os.environ["RANK"]), Job.model_validate_json((scratch / "job.json").read_bytes())
    try:
        with local_group(scratch, rank, job.config.trainer.devices, job.config.trainer) as environment:
            return exits.for_summary(train(job, environment))
    except InputError as error:
        (scratch / f"error-{rank}").write_text(str(error), encoding="utf-8")
        return exits.BAD_INPUT


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until training starts, there is nothing to save
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    try:
        code = work(Path(sys.argv[1]))
    except Exception:
        traceback.print_exc()
        code = exits.CRASHED
    if code in (exits.CRASHED, exits.BAD_INPUT):
        sys.stdout.flush()
        os._exit(code)  # a normal exit could wait for ranks that are stuck in a collective
    sys.exit(code)
