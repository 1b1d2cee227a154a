"""What `guardtrain run` or `audit` and the Python processes under it tell each other.

The command passes its options in one variable. Each process that guards something answers with a small file in the
output folder, since under `srun` that is all that they share.
"""

import json
import os
import socket
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote

from guardtrain.files import write_text
from guardtrain.records.audit import Report

DEFAULT_OUTPUT_DIR = "guardtrain_run"
VARIABLE = "PYTHON_GUARDTRAIN_RUN"
"""DeepSpeed's launcher passes only variables with some prefixes on to other machines, and this is one of them.
`_guardtrain_startup.py` has the name too."""


@dataclass(frozen=True)
class Launch:
    output_dir: str
    heal: bool
    replies: str
    audits: bool = False
    ignore: Sequence[str] = field(default=(), compare=False)
    memory_budget_gb: float | None = None

    @classmethod
    def of_this_process(cls) -> Self | None:
        return cls(**json.loads(unquote(os.environ[VARIABLE]))) if os.environ.get(VARIABLE) else None

    def environment(self) -> dict[str, str]:
        return {VARIABLE: quote(json.dumps(asdict(self)))}  # launchers paste it into shell commands

    def addresses(self) -> list[str]:
        """The run folders of all processes that have answered, oldest first."""
        files = sorted(Path(self.replies).glob("*"), key=os.path.getmtime)
        return list(dict.fromkeys(filter(None, (os.fsdecode(file.read_bytes()) for file in files))))

    def reply(self, report: Report, is_last: bool = False) -> None:
        """A process that audits does so after each step, since the script may end at any time."""
        with suppress(OSError):
            write_text(
                Path(self.replies, f"{socket.gethostname()}-{os.getpid()}.json"), json.dumps(asdict(report))
            )
            if is_last:
                Path(self.replies, "over").touch()

    def is_over(self) -> bool:
        return Path(self.replies, "over").exists()

    def reports(self) -> list[Report]:
        return [Report(**json.loads(file.read_bytes())) for file in sorted(Path(self.replies).glob("*.json"))]


def tell_launcher(address: str) -> None:
    if (launch := Launch.of_this_process()) and not launch.audits:
        with suppress(OSError):  # a machine that does not share the folder
            Path(launch.replies, uuid.uuid4().hex).write_bytes(
                os.fsencode(address if "://" in address else os.path.abspath(address))
            )
