"""Where a run's records go: a local folder, or any URL that fsspec opens, such as `s3://bucket/run`.

Object stores cannot append to a file or rename one. So records for a URL are written to a temporary local run
folder, as ever, and copied from there. Events and bundles go at once. New metrics go once a minute, from another
thread, as a part of their own. When the run ends, the whole file takes the place of its parts.
"""

import shutil
import tempfile
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import filelock
import fsspec
from fsspec.implementations.local import LocalFileSystem

from guardtrain.files import numbered
from guardtrain.records.folder import RunFolder

_SECONDS_BETWEEN_COPIES = 60
_GLANCE_BYTES = 32


class Destination:
    """A run folder at a local path or a URL. For a local path, the methods that copy do nothing."""

    def __init__(self, address: str, is_published: bool = False) -> None:
        self._address = address.rstrip("/")
        self.is_remote = False
        if "://" in address:
            self._files, address = fsspec.url_to_fs(address)
            self.is_remote = not isinstance(self._files, LocalFileSystem)
        self._root = address
        if self.is_remote:
            address = tempfile.mkdtemp(prefix="guardtrain-")
            weakref.finalize(self, shutil.rmtree, address, ignore_errors=True)
        else:
            self._files = LocalFileSystem()
        self.folder = RunFolder(address, is_published)
        """The local folder to write to."""
        self._lock: filelock.BaseFileLock | None = None
        self._copy: Future[None] | None = None
        self._copied_at, self._copied_bytes = time.monotonic(), 0

    def address_of(self, *names: str) -> str:
        """The path or URL to show the user, for the folder or for something in it."""
        return "/".join([self._address, *names]) if self.is_remote else str(self.folder.path.joinpath(*names))

    def unused(self, path: Path) -> Path:
        """`path` in the local folder, with a number added if something at the address has its name."""
        return next(each for each in numbered(path, path.suffix) if not self._files.exists(self._there(each)))

    def bytes_in(self, path: Path) -> int:
        return self._files.du(self._there(path)) if self._files.exists(self._there(path)) else 0

    # Sharing a folder with other runs

    def inside(self, name: str) -> "Destination":
        return Destination(self.address_of(self.folder.private(name).name), self.folder.is_published)

    def later_runs(self) -> list["Destination"]:
        return [self.inside(path.name.lstrip("_")) for path in self.folder.later_runs(self._names())]

    def glance(self) -> RunFolder:
        """Enough of the records at the address to tell whose they are: the summary, and how the others begin."""
        if not self.is_remote:
            return self.folder
        seen = RunFolder(self.folder.path / "glance")
        seen.path.mkdir(exist_ok=True)
        for path in seen.records():
            if self._files.isfile(there := self._there(self.folder.path / path.name)):
                with self._files.open(there) as file:
                    path.write_bytes(file.read(-1 if path == seen.summary else _GLANCE_BYTES))
        return seen

    def lock(self) -> bool:
        """False if a live run has the folder. Where there are no locks, only that run's summary shows it."""
        try:
            self._lock = None if self.is_remote else self.folder.lock()
        except OSError as error:
            return not isinstance(error, filelock.Timeout)
        return True

    def unlock(self) -> None:
        if self._lock:
            self._lock.release()
        self._lock = None

    # Copying

    def fetch_records(self) -> None:
        """Bring the records of an earlier run to the local folder."""
        if self.is_remote:
            ours = {path.name for path in self.folder.records()}
            self._fetch([name for name in self._names() if name in ours or self.folder.metrics.is_part(name)])

    def fetch_all(self) -> Path:
        """Download the files at the address, such as a bundle's, and return their local folder."""
        if self.is_remote:
            self._fetch([name.rpartition("/")[2] for name in self._files.find(self._root, maxdepth=1)])
        return self.folder.path

    def publish(self, *paths: Path) -> None:
        if not self.is_remote:
            return
        for path in paths:
            self._files.makedirs(self._there(path).rpartition("/")[0], exist_ok=True)
            self._files.put_file(str(path), self._there(path))

    def publish_records(self) -> None:
        if not self.is_remote:
            return
        wait([self._copy] if self._copy else [])
        self._copy, metrics = None, self.folder.metrics
        self.publish(*(path for path in self.folder.records() if path.exists()))
        self._copied_at, self._copied_bytes = time.monotonic(), metrics.path.stat().st_size
        for name in filter(metrics.is_part, self._names()):
            self._files.rm_file(self._there(self.folder.path / name))

    def publish_new_metrics(self) -> None:
        """Start a copy if one is due, and raise the error of the last one. What that left out goes with this one."""
        is_due = self.is_remote and time.monotonic() - self._copied_at > _SECONDS_BETWEEN_COPIES
        if not is_due or (self._copy and not self._copy.done()):
            return
        last, thread, self._copied_at = self._copy, ThreadPoolExecutor(1), time.monotonic()
        self._copy = thread.submit(self._copy_metrics_up_to, self.folder.metrics.path.stat().st_size)
        thread.shutdown(wait=False)
        if last:
            last.result()

    def _copy_metrics_up_to(self, end: int) -> None:
        metrics, start = self.folder.metrics, self._copied_bytes
        with metrics.path.open("rb") as file:
            file.seek(start)
            self._files.pipe_file(self._there(metrics.part(start)), file.read(end - start))
        self._copied_bytes = end

    def hand_over(self, folder: Path) -> None:
        """Publish a folder of large files, and keep no second copy of it."""
        if self.is_remote:
            self.publish(*(path for path in folder.rglob("*") if path.is_file()))
            shutil.rmtree(folder)

    def _fetch(self, names: list[str]) -> None:
        for path in map(self.folder.path.joinpath, names):
            self._files.get_file(self._there(path), str(path))

    def _names(self) -> list[str]:
        found = self._files.ls(self._root, detail=False) if self._files.exists(self._root) else []
        return sorted(name.rstrip("/").rpartition("/")[2] for name in found)

    def _there(self, path: Path) -> str:
        return f"{self._root.rstrip('/')}/{path.relative_to(self.folder.path).as_posix()}"
