"""The run folder: the one place where the names of its files are known."""

import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import yaml

from guardtrain import limits
from guardtrain.errors import InputError
from guardtrain.files import new_folder, write_text
from guardtrain.records.event import COUNTERS
from guardtrain.records.journal import (
    FORMAT_VERSION,
    Journal,
    Record,
    check_version,
    encode,
    read_document,
)

_SIGNATURE = b'{"format_version":'
_SUMMARY_ROOM = 2**14


class RunFolder:
    """The files of one run. Making this object creates nothing on disk.

    A folder `is_published` if its framework uploads it, as Hugging Face's Trainer does to the Hub.
    """

    def __init__(self, path: str | Path, is_published: bool = False) -> None:
        self.path, self.is_published = Path(path), is_published
        self.events = Journal(self.path / "events.jsonl")
        self.metrics = Journal(self.path / "metrics.jsonl")
        self.config = self.path / "config.yaml"
        self._earlier_configs = Journal(self.path / "config.superseded.jsonl")
        self.origin = self.path / "origin.json"
        self.summary = self.path / "summary.json"
        self._earlier_summaries = Journal(self.path / "summary.superseded.jsonl")
        self.report = self.path / "report.html"
        self.checkpoints = self.path / "checkpoints"
        self.incidents = self.private("incidents")
        self.snapshots = self.private("remedy_snapshots")

    def private(self, name: str) -> Path:
        """The Trainer uploads no path that begins with an underscore."""
        return self.path / ("_" * self.is_published + name)

    def records(self) -> list[Path]:
        """The small files that the guards keep up to date."""
        journals, summaries = (self.events, self.metrics), (self._earlier_summaries.path, self.summary)
        return [*(path for j in journals for path in (j.path, j.superseded_path)), *summaries]

    def is_run(self) -> bool:
        return self.summary.exists() or self.events.path.exists() or self.metrics.path.exists()

    def later_runs(self, names: Iterable[str] | None = None) -> list[Path]:
        """The subfolders of runs that were given this folder too. `names` is its listing, if it is remote."""
        names = [path.name for path in self.path.glob("*run-*")] if names is None else names
        later = [name for name in names if re.fullmatch(r"_?run-\d+", name)]
        return [self.path / name for name in sorted(later, key=lambda name: (len(name), name))]

    def has_records(self) -> bool:
        return any(path.is_file() and path.stat().st_size for path in self.records() if path != self.summary)

    def is_used(self) -> bool:
        """Whether a new run here would write over something. One that failed before its first step leaves nothing."""
        return (
            self.has_records() or self.holds_foreign_files() or self.read_summary().get("status") == "running"
        )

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
        if not self.config.exists():
            return {}
        try:
            config = limits.read_yaml(self.config)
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
        """A running summary is padded, so that the last one has room in the same file if the disk has filled up."""
        text = encode(summary, indent=2)
        try:
            write_text(self.summary, text.ljust(_SUMMARY_ROOM) if summary["status"] == "running" else text)
        except OSError:
            if not self.summary.is_file() or len(text) > (room := self.summary.stat().st_size):
                raise
            with self.summary.open("r+b") as file:
                file.write(text.encode().ljust(room))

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
        with suppress(InputError):  # a damaged summary has nothing to keep
            if (summary := self.read_summary()).get("steps", 0) > step:
                self._earlier_summaries.append(summary)
        for journal in (self.events, self.metrics):
            journal.keep_only(is_past)
            if not journal.path.is_symlink():
                journal.path.touch()

    def set_aside(self) -> Path:
        """Move a run's files, whole, to a new subfolder. The config is copied, since it marks the folder as ours."""
        aside = new_folder(self.path / "earlier")
        settings = (self.config, self._earlier_configs.path, self.origin)
        for path in filter(Path.exists, (*self.records(), *settings, self.report, self.incidents)):
            (shutil.copyfile if path == self.config else Path.rename)(path, aside / path.name)
        return aside

    def lock(self) -> filelock.BaseFileLock:
        """Raises `filelock.Timeout` if a live run has the folder. The lock dies with the process."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.private(".lock"), timeout=0, thread_local=False)
        lock.acquire()
        return lock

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
        """Hold the folder for a run of the trainer. One that is refused before it begins leaves nothing behind."""
        self._refuse_if_foreign()
        at_start = (self.private(".lock"), self.origin, self.config, self.path / "wandb")
        is_new, made = not self.path.exists(), [path for path in at_start if not path.exists()]
        try:
            lock = self.lock()
        except filelock.Timeout:
            raise InputError(
                f"Another live run holds {self.path}. Stop it, or choose another output_dir."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path} ({error.strerror}). Set output_dir.") from None
        try:
            yield
        finally:
            with suppress(OSError):
                for path in filter(Path.exists, () if self.is_run() else made):
                    (shutil.rmtree if path.is_dir() else Path.unlink)(path)
                if is_new:
                    self.path.rmdir()
            lock.release()


def tally(events: Iterable[Record], summary: Record) -> Record:
    """The part of a summary that follows from the events. `summary` may know of a divergence in an earlier folder."""
    events = list(events)
    counts = {name: sum(e["action"] == action for e in events) for action, name in COUNTERS.items()}
    diverged = [e["step"] for e in events if e["kind"] == "divergence"]
    diverged += [step for step in [summary.get("first_divergence_step")] if step is not None]
    return counts | {"events": len(events), "first_divergence_step": min(diverged, default=None)}
