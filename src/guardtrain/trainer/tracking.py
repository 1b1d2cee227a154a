"""The trainer's W&B run: offline unless asked, never prompting, and never in training's way.

A run folder remembers its W&B run, and a resume names that again. Online, W&B then appends to it. Offline, each
start writes a part of its own under that ID, and `wandb sync` appends the parts in the order of their starts.
"""

import contextlib
import os
import sys
import threading
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import WandbLogger

from guardtrain.compat.lightning import wandb_init_arguments
from guardtrain.compat.patching import replaced
from guardtrain.errors import InputError
from guardtrain.records import older
from guardtrain.records.console import say
from guardtrain.records.folder import RunFolder
from guardtrain.records.journal import read_document, write_document
from guardtrain.records.secrets import redacted, redacted_override
from guardtrain.records.story import as_text, is_verdict, story_of
from guardtrain.signals import REQUEUE
from guardtrain.trainer.checkpoint_files import list_checkpoints
from guardtrain.trainer.job import Job

_REMEMBERED = Path("wandb", "run.json")
_LONGEST_TAG = 64
_SECONDS_TO_FINISH, _SECONDS_BEFORE_A_REQUEUE = 600, 5
"""How long W&B may take to upload the rest. What it has not sent stays on disk, for `wandb sync`."""


class TolerantWandbLogger(WandbLogger):
    _has_failed = False

    def log_metrics(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().log_metrics(*args, **kwargs)
        except Exception as error:
            if not self._has_failed:
                say(f"Logging to W&B failed, and training goes on: {error!r}")
            self._has_failed = True


def start_wandb(job: Job) -> WandbLogger | None:
    """Call on rank 0 only. W&B records the command line, which under torchrun or srun has the overrides."""
    with replaced(sys, "argv", [job.conceal(redacted_override(word)) for word in sys.argv]):
        return _start(job)


def _start(job: Job) -> WandbLogger | None:
    config = job.config
    settings, folder = config.wandb, Path(config.output_dir).resolve()
    if settings.mode == "disabled":
        return None
    if settings.mode == "offline":
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        import wandb

        if settings.mode == "online" and not wandb.login(prompt=False):
            raise RuntimeError("there is no API key: run `wandb login`, or set WANDB_API_KEY")
        logger = TolerantWandbLogger(
            name=job.stored["wandb"]["name"] or Path(config.output_dir).name,
            tags=[tag[:_LONGEST_TAG] for tag in job.stored["wandb"]["tags"] if tag],
            id=os.environ.get("WANDB_RUN_ID") or _earlier_id(folder),
            resume="allow",  # an offline part records this too, and without it a sync would overwrite
            save_dir=config.output_dir,
            project=settings.project,
            entity=settings.entity,
            group=settings.group,
            mode=settings.mode,
            config=job.stored,
            settings=wandb.Settings(
                silent=settings.mode == "offline", console="off", finish_timeout=_SECONDS_TO_FINISH
            ),
        )
        arguments = wandb_init_arguments(logger)
        arguments.pop("anonymous", None)  # Lightning always passes it, and W&B warns that it is gone
        # A W&B service that a parent process started has another working directory.
        arguments["dir"] = os.path.abspath(config.output_dir)
        run = logger.experiment  # starts the run
        if run.resumed:  # it has brought back how the run last ended
            run.summary.update({"status": "running", "error": None})
    except Exception as error:
        say(f"W&B did not start ({error}). The run folder still gets every record.")
        return None
    with contextlib.suppress(OSError):
        write_document(folder / _REMEMBERED, {"id": run.id, "folder": str(folder)})
    return logger


def _earlier_id(folder: Path) -> str | None:
    """Of the W&B run to continue. A folder without a checkpoint starts again, and a copy goes its own way."""
    if not list_checkpoints(RunFolder(folder).checkpoints):
        return None
    remembered = _remembered(folder)
    if not remembered:
        return older.wandb_id(folder)
    home = Path(remembered["folder"])
    is_copy = _remembered(home) == remembered and not home.samefile(folder)
    return None if is_copy else remembered["id"]


def _remembered(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(InputError):
        return read_document(folder / _REMEMBERED)
    return {}


def finish_wandb(logger: WandbLogger, summary: dict[str, Any]) -> None:
    """Call in the `finally` of the fit. A resume that was refused leaves the W&B run as its folder has it."""
    was_refused = isinstance(sys.exception(), InputError)

    def finish(summary: dict[str, Any]) -> None:
        with contextlib.suppress(Exception):
            if was_refused and (folder := RunFolder(str(logger.save_dir))).is_run():
                summary = {
                    k: v for k, v in folder.read_summary().items() if k not in ("error", "watch_failures")
                }
                logger.experiment.config.update(redacted(folder.read_config()), allow_val_change=True)
            run, story = logger.experiment, story_of(summary, "The run")
            run.summary.update(summary)
            # The list of runs shows both, and can filter by a tag.
            run.tags = [story[0][0], *(tag for tag in run.tags if not is_verdict(tag))]
            run.notes = as_text(story)
            run.finish(exit_code=0 if summary.get("status") == "finished" else 1)

    finishing = threading.Thread(target=finish, args=[summary], daemon=True)
    finishing.start()
    finishing.join(_SECONDS_BEFORE_A_REQUEUE if summary.get("signal") == REQUEUE else None)
