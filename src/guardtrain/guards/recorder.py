"""Writes events and metrics to the run folder, and shows them on the console and in the loggers."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_warn

from guardtrain.guards.wandb_view import WandbView
from guardtrain.records.console import print_event
from guardtrain.records.event import COUNTERS, Event
from guardtrain.records.folder import RunFolder

log = logging.getLogger("guardtrain")


class Recorder:
    def __init__(self) -> None:
        self.row: dict[str, float] = {}
        """The metrics of the step that is running. Any guard may add to them."""
        self.row_is_rare = False
        """Whether the loggers must get this step's row, whatever their interval."""
        self.outcome: dict[str, Any] = {}
        self._counts: dict[str, Any] = dict.fromkeys([*COUNTERS.values(), "events"], 0)
        self._first_divergence: int | None = None
        self._said: set[str] = set()

    def start(self, trainer: Trainer) -> None:
        self._trainer, self._writes = trainer, trainer.is_global_zero
        self.folder = RunFolder(trainer.log_dir or trainer.default_root_dir)
        if trainer.strategy.broadcast(self._writes and self.folder.holds_foreign_files()):
            self.folder = RunFolder(self.folder.path / "guardtrain")
            self.notice(
                f"The log directory has other files with our names, so records go to {self.folder.path}."
            )
        self._views = [
            WandbView(lg) for lg in trainer.loggers if isinstance(lg, WandbLogger) and self._writes
        ]
        if self._writes:
            with self.unbreakable(f"Writing to {self.folder.path}"):
                self.folder.continue_from(trainer.global_step)
                self._write_summary("running", trainer.global_step)

    @contextmanager
    def unbreakable(self, what: str) -> Iterator[None]:
        """A view or a record that fails is reported once, and training goes on."""
        try:
            yield
        except Exception as error:
            if what not in self._said:
                self._said.add(what)
                log.warning("guardtrain: %s failed, and training goes on: %r", what, error)

    def notice(self, message: str) -> None:
        """Tell the user, once, of a limit on what the guards can do."""
        if message not in self._said:
            self._said.add(message)
            rank_zero_warn(f"guardtrain: {message}")

    def event(self, event: Event) -> None:
        """All ranks call this with the same event."""
        self._counts["events"] += 1
        if event.action in COUNTERS:
            self._counts[COUNTERS[event.action]] += 1
        is_first_divergence = event.kind == "divergence" and self._first_divergence is None
        if is_first_divergence:
            self._first_divergence = event.step
        self.row_is_rare = True
        if not self._writes:
            return
        record = event.record()
        with self.unbreakable(f"Writing to {self.folder.path}"):
            self.folder.events.append(record)
        print_event(record)
        for view in self._views:
            with self.unbreakable("Sending an event to W&B"):
                view.event(record, is_first_divergence)
        self._to_loggers({}, event.step)

    def finish_step(self, step: int) -> None:
        row, self.row = self.row, {}
        is_rare, self.row_is_rare = self.row_is_rare, False
        interval = self._trainer.log_every_n_steps  # type: ignore[attr-defined]
        self.write_row(step, row)
        if row and self._writes and (is_rare or (interval and (step + 1) % interval == 0)):
            self._to_loggers(row, step)

    def write_row(self, step: int, row: dict[str, Any]) -> None:
        if row and self._writes:
            with self.unbreakable(f"Writing to {self.folder.path}"):
                self.folder.metrics.append({"step": step, **row})

    def _to_loggers(self, row: dict[str, float], step: int) -> None:
        counts = {f"guards/{name}": count for name, count in self._counts.items()}
        for logger in self._trainer.loggers:
            with self.unbreakable(f"Logging to {type(logger).__name__}"):
                logger.log_metrics(row | counts, step)

    def finish(self, status: str, steps: int) -> None:
        if not self._writes:
            return
        with self.unbreakable(f"Writing to {self.folder.path}"):
            self._write_summary(status, steps)
        for view in self._views:
            with self.unbreakable("Sending the outcome to W&B"):
                view.summarise(self.outcome)

    def _write_summary(self, status: str, steps: int) -> None:
        self.outcome |= {"status": status, "steps": steps, "world_size": self._trainer.world_size}
        self.outcome |= self._counts | {"first_divergence_step": self._first_divergence}
        self.folder.write_summary(self.outcome)

    def state_dict(self) -> dict[str, Any]:
        return {"counts": dict(self._counts), "first_divergence_step": self._first_divergence}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._counts, self._first_divergence = dict(state["counts"]), state["first_divergence_step"]
