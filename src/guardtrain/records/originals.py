"""Keeps the files that a script deletes or overwrites under `guardtrain audit`, and puts them back afterwards.

A script that begins by clearing its output folder expects to fill it again, and the audit stops it long before that.
"""

import os
import shutil
import socket
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from guardtrain.errors import InputError


class Originals:
    """Each lies under its own absolute path, in a folder for its machine, or for the file system that all share."""

    def __init__(self, scratch: str) -> None:
        self._scratch, self._folder = Path(scratch), Path(f"{scratch}-originals")
        self._began = time.time()

    def watch(self) -> None:
        """In a process of the script. It sees what Python does, and not what compiled code does."""
        sys.addaudithook(self._on_event)

    def _on_event(self, event: str, args: Any) -> None:
        if event == "open" and args[2] & os.O_TRUNC:
            self.keep(args[0], is_written_over=True)
        elif event == "os.remove" and args[1] == -1:  # or it is relative to an open folder, as in rmtree
            self.keep(args[0])
        elif event == "os.rename":
            self.keep(args[1])
        elif event == "shutil.rmtree":
            for folder, _, names in os.walk(os.fsdecode(args[0])):
                for name in names:
                    self.keep(os.path.join(folder, name))

    def keep(self, name: Any, is_written_over: bool = False) -> None:
        """If that fails, as on a full disk, the script gets the error and the file stays as it is."""
        if not isinstance(name, str | bytes | os.PathLike) or not os.path.isfile(name):
            return
        path = Path(os.fsdecode(name))
        is_cache = path.suffix == ".pyc" or (path.is_symlink() and not is_written_over)
        path, status = path.resolve(), path.stat()
        if is_cache or not status.st_size or status.st_mtime >= self._began:
            return
        place = "shared" if status.st_dev == self._scratch.stat().st_dev else socket.gethostname()
        kept, copy = self._folder / place / path.relative_to(path.anchor), self._scratch / uuid.uuid4().hex
        kept.parent.mkdir(parents=True, exist_ok=True)
        # It appears whole, and of several ranks the first wins, since a later one may find the file emptied.
        if not is_written_over:
            with suppress(OSError):  # between file systems it takes a copy
                os.link(path, kept)
        if not kept.exists():
            shutil.copy2(path, copy)
            if not kept.exists():
                copy.rename(kept)

    def put_back(self) -> list[Path]:
        """In the command, once the script has ended. Returns the files."""
        restored = []
        for root in (self._folder / "shared", self._folder / socket.gethostname()):
            for kept in sorted(filter(Path.is_file, root.rglob("*"))):
                with suppress(OSError):
                    path = Path(root.anchor, kept.relative_to(root))
                    path.parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(kept, path)
                    kept.unlink(missing_ok=True)  # a move onto another link to the same file does nothing
                    restored.append(path)
        if any(path.is_file() for path in self._folder.rglob("*")):
            raise InputError(
                f"The script deleted or overwrote files that could not be put back. Copy them from {self._folder}."
            )
        shutil.rmtree(self._folder, ignore_errors=True)
        return restored
