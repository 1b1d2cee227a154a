"""Where a run's records go: a local folder, or any URL that fsspec opens, such as `s3://bucket/run`.

Object stores cannot append to a file or rename one. So records for a URL are written to a temporary local run
folder, as ever, and copied from there: events and bundles at once, and metrics once a minute and at the end.
"""

import shutil
import tempfile
import time
import weakref
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from guardtrain.records.folder import RunFolder

_SECONDS_BETWEEN_COPIES = 60


class Destination:
    """A run folder at a local path or a URL. For a local path, the methods that copy do nothing."""

    def __init__(self, address: str) -> None:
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
        self.folder = RunFolder(address)
        """The local folder to write to."""
        self._published = time.monotonic()

    def address_of(self, *names: str) -> str:
        """The path or URL to show the user, for the folder or for something in it."""
        return "/".join([self._address, *names]) if self.is_remote else str(self.folder.path.joinpath(*names))

    def fetch_records(self) -> RunFolder:
        """Bring the records of an earlier run to the local folder."""
        for path in self.folder.records() if self.is_remote else ():
            if self._files.isfile(self._there(path)):
                self._files.get_file(self._there(path), str(path))
        return self.folder

    def fetch_all(self) -> Path:
        """Download the files at the address, such as a bundle's, and return their local folder."""
        for name in self._files.find(self._root, maxdepth=1) if self.is_remote else ():
            self._files.get_file(name, str(self.folder.path / name.rpartition("/")[2]))
        return self.folder.path

    def publish(self, *paths: Path) -> None:
        for path in paths if self.is_remote else ():
            self._files.makedirs(self._there(path).rpartition("/")[0], exist_ok=True)
            self._files.put_file(str(path), self._there(path))

    def publish_records(self) -> None:
        self._published = time.monotonic()
        if self.is_remote:
            self.publish(*(path for path in self.folder.records() if path.exists()))

    def publish_records_when_due(self) -> None:
        if self.is_remote and time.monotonic() - self._published > _SECONDS_BETWEEN_COPIES:
            self.publish_records()

    def hand_over(self, folder: Path) -> None:
        """Publish a folder of large files, and keep no second copy of it."""
        if self.is_remote:
            self.publish(*(path for path in folder.rglob("*") if path.is_file()))
            shutil.rmtree(folder)

    def next_bundle(self, step: int) -> tuple[int, str]:
        """The bytes that bundles take so far, and a name that no run before a resume has used."""
        root = self._there(self.folder.incidents)
        used = self._files.du(root) if self._files.exists(root) else 0
        name, attempt = str(step), 1
        while self._files.exists(f"{root}/{name}"):
            attempt += 1
            name = f"{step}-{attempt}"
        return used, f"{self.folder.incidents.name}/{name}"

    def _there(self, path: Path) -> str:
        return f"{self._root.rstrip('/')}/{path.relative_to(self.folder.path).as_posix()}"
