"""Recognising a SLURM job, and handing it back to the queue."""

import os
import subprocess

from guardtrain.cli import exits
from guardtrain.records.console import say


def is_batch_job() -> bool:
    return "SLURM_JOB_ID" in os.environ and os.environ.get("SLURM_JOB_NAME") not in ("bash", "interactive")


def is_one_task_of_several() -> bool:
    return is_batch_job() and "SLURM_STEP_ID" in os.environ and int(os.environ.get("SLURM_NTASKS", 1)) > 1


def requeue() -> None:
    """SLURM then ends the job, and later starts the same command again."""
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_TASK_ID" in os.environ:  # one task's job ID is also that of the whole array
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    say(f"Requeueing SLURM job {job}.")
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        exits.report(f"The job was not requeued ({error}). Submit it again, and it resumes.")
