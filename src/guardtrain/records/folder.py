"""The run folder: the one place where the names of its files are known."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import yaml

from guardtrain.errors import InputError
from guardtrain.files import write_text
from guardtrain.records.event import COUNTERS
from guardtrain.records.journal import (
    FORMAT_VERSION,
    Journal,
    Record,
    check_version,
    read_document,
    write_document,
)

_SIGNATURE = b'{"format_version":'


class RunFolder:
    """The files of one run. Making this object creates nothing on disk."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.events = Journal(self.path / "events.jsonl")
        self.metrics = Journal(self.path / "metrics.jsonl")
        self.config = self.path / "config.yaml"
        self._earlier_configs = Journal(self.path / "config.superseded.jsonl")
        self.summary = self.path / "summary.json"
        self.report = self.path / "report.html"
        self.checkpoints = self.path / "checkpoints"
        self.incidents = self.path / "incidents"
        self.snapshots = self.path / "remedy_snapshots"

    def records(self) -> list[Path]:
        """The small files that the guards keep up to date."""
        journals = (self.events, self.metrics)
        return [*(path for j in journals for path in (j.path, j.superseded_path)), self.summary]

    def is_run(self) -> bool:
        return self.summary.exists() or self.events.path.exists() or self.metrics.path.exists()

    def holds_foreign_files(self) -> bool:
        """Whether somebody else's file has the name of one of our records."""
        for path in (self.summary, self.events.path, self.metrics.path):
            if path.is_file():
                with path.open("rb") as file:
                    start = b"".join(file.read(32).split())
                if start[: len(_SIGNATURE)] != _SIGNATURE[: len(start)]:
                    return True
        return False

    def write_config(self, config: Record, step: int = 0) -> None:
        """`config` holds from `step` on. One that it replaces is kept, for the steps before."""
        if (earlier := self.read_config()) and earlier != config:
            self._earlier_configs.append({"step": step, "config": earlier})
        versioned = {"format_version": FORMAT_VERSION, **config}
        write_text(self.config, yaml.safe_dump(versioned, sort_keys=False, allow_unicode=True))

    def read_config(self) -> Record:
        """The trainer's config. A library user's folder has none, or someone else's."""
        try:
            config = yaml.safe_load(self.config.read_bytes()) if self.config.exists() else None
        except yaml.YAMLError as error:
            raise InputError(f"{self.config} is damaged: {error}") from None
        if not isinstance(config, dict) or "format_version" not in config:
            return {}
        return {k: v for k, v in check_version(config, self.config).items() if k != "format_version"}

    def config_at(self, step: int) -> Record:
        """The config with which `step` was last taken."""
        config = self.read_config()
        for earlier in reversed(list(self._earlier_configs)):
            if earlier["step"] <= step:
                break
            config = earlier["config"]
        return config

    def write_summary(self, summary: Record) -> None:
        write_document(self.summary, summary)

    def read_summary(self) -> Record:
        return read_document(self.summary) if self.summary.exists() else {}

    def continue_from(self, step: int) -> None:
        """Set aside the records of steps that a run starting at `step` will take again."""

        def is_past(record: Record) -> bool:
            return record["step"] < step or (
                record["step"] == step > 0
                and (record.get("phase") == "validation" or record.get("action") == "halt")
            )

        self.path.mkdir(parents=True, exist_ok=True)
        for journal in (self.events, self.metrics):
            journal.keep_only(is_past)
            journal.path.touch()

    def _refuse_if_foreign(self) -> None:
        is_ours = self.read_config() or (self.is_run() and not self.config.exists())
        names = (self.config, self.summary, self.report, self.checkpoints, self.incidents)
        taken = [path.name for path in (*names, self.events.path, self.metrics.path) if path.exists()]
        if taken and (not is_ours or self.holds_foreign_files()):
            raise InputError(
                f"{self.path} is not a guardtrain run, and a run would write to its {', '.join(taken)}. "
                "Choose another output_dir."
            )

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold the folder against other runs. The lock dies with the process."""
        self._refuse_if_foreign()
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        is_new = not self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another live run holds {self.path}. Stop it, or choose another output_dir."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path} ({error.strerror}). Set output_dir.") from None
        try:
            yield
        finally:
            lock.release()
            if is_new and not self.is_run():  # it was refused before it began
                shutil.rmtree(self.path, ignore_errors=True)


def tally(events: Iterable[Record]) -> Record:
    """The part of a summary that follows from the events."""
    events = list(events)
    counts = {name: sum(e["action"] == action for e in events) for action, name in COUNTERS.items()}
    diverged = (e["step"] for e in events if e["kind"] == "divergence")
    return counts | {"events": len(events), "first_divergence_step": min(diverged, default=None)}
