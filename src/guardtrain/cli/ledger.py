"""How the jobs of one sweep and the command that started them tell each other things.

A launcher may run a job in another process or on another machine, and Hydra hands its result to the sweeper, never
to us. What all of them share is the sweep's folder. So each job notes there where its run is and how it ended, and
the command notes there that the jobs should stop. The notes last as long as the command does.
"""

import shutil
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import filelock

from guardtrain.records.journal import read_document, write_document


@dataclass(frozen=True)
class Entry:
    """One job of the sweep: where its run is, and how it ended."""

    number: int
    folder: str
    code: int | None = None
    """None while it runs, and if its process was killed."""
    refusal: str | None = None
    """A mistake that ends the whole sweep, and that the run folder must not or cannot record."""


class Ledger:
    """A hidden folder inside the sweep's, with a small file for each job and for each request to stop."""

    def __init__(self, sweep: Path) -> None:
        self._path = sweep.absolute() / f".jobs-{uuid.uuid4().hex[:12]}"

    @property
    def _here(self) -> Path:
        """This machine's part. Jobs in a cluster's queue are meant to outlive the command, so no stop reaches them."""
        return self._path / "hosts" / socket.gethostname()

    def write(self, entry: Entry) -> None:
        write_document(self._path / f"{entry.number}.json", asdict(entry))

    def entries(self) -> list[Entry]:
        records = map(read_document, self._path.glob("[0-9]*.json"))
        entries = (Entry(r["number"], r["folder"], r["code"], r["refusal"]) for r in records)
        return sorted(entries, key=lambda entry: entry.number)

    def refuse(self, entry: Entry) -> None:
        """Record a job's `refusal`, after which no more jobs start."""
        self.write(entry)
        (self._path / "refused").touch()

    def is_refused(self) -> bool:
        return (self._path / "refused").exists()

    def ask_to_stop(self, signal_number: int) -> None:
        write_document(self._here / "stop.json", {"signal": signal_number})

    def stop_signal(self) -> int | None:
        path = self._here / "stop.json"
        return read_document(path)["signal"] if path.exists() else None

    @contextmanager
    def training(self, number: int) -> Iterator[None]:
        """Hold a lock while the job trains, so that `wait` waits for it. A killed process lets go of it."""
        self._here.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self._here / f"{number}.lock"):
            yield

    def wait(self) -> None:
        """Block until no job is training on this machine."""
        for path in self._here.glob("*.lock"):
            with filelock.FileLock(path):
                pass

    def remove(self) -> None:
        shutil.rmtree(self._path, ignore_errors=True)
