"""The trainer's W&B run: offline unless asked, never prompting, and never in training's way."""

import contextlib
import os
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import WandbLogger

from guardtrain.compat.lightning import wandb_init_arguments
from guardtrain.records.console import say
from guardtrain.training.config import RunConfig


class TolerantWandbLogger(WandbLogger):
    _has_failed = False

    def log_metrics(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().log_metrics(*args, **kwargs)
        except Exception as error:
            if not self._has_failed:
                say(f"Logging to W&B failed, and training goes on: {error!r}")
            self._has_failed = True


def start_wandb(config: RunConfig) -> WandbLogger | None:
    """Call on rank 0 only."""
    settings = config.wandb
    if settings.mode == "disabled":
        return None
    if settings.mode == "offline":
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        import wandb

        if settings.mode == "online" and not wandb.login(prompt=False):
            raise RuntimeError("there is no API key: run `wandb login`, or set WANDB_API_KEY")
        logger = TolerantWandbLogger(
            name=Path(config.output_dir).name,
            save_dir=config.output_dir,
            project=settings.project,
            entity=settings.entity,
            group=settings.group,
            mode=settings.mode,
            config=config.model_dump(mode="json"),
            settings=wandb.Settings(silent=settings.mode == "offline", console="off"),
        )
        arguments = wandb_init_arguments(logger)
        arguments.pop("anonymous", None)  # Lightning always passes it, and W&B warns that it is gone
        # A W&B service that a parent process started has another working directory.
        arguments["dir"] = os.path.abspath(config.output_dir)
        _ = logger.experiment  # starts the run
    except Exception as error:
        say(f"W&B did not start ({error}). The run folder still gets every record.")
        return None
    return logger


def finish_wandb(logger: WandbLogger, summary: dict[str, Any]) -> None:
    with contextlib.suppress(Exception):
        logger.experiment.summary.update(summary)
        logger.experiment.finish(exit_code=0 if summary.get("status") == "finished" else 1)
