"""What `guardtrain run` and the Python processes under it tell each other.

The command passes its options in one variable. Each process that guards something answers with a small file in the
output folder, since under `srun` that is all that they share.
"""

import json
import os
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote

DEFAULT_OUTPUT_DIR = "guardtrain_run"
VARIABLE = "PYTHON_GUARDTRAIN_RUN"
"""DeepSpeed's launcher passes only variables with some prefixes on to other machines, and this is one of them.
`_guardtrain_startup.py` has the name too."""


@dataclass(frozen=True)
class Launch:
    output_dir: str
    heal: bool
    replies: str

    @classmethod
    def of_this_process(cls) -> Self | None:
        return cls(**json.loads(unquote(os.environ[VARIABLE]))) if os.environ.get(VARIABLE) else None

    def environment(self) -> dict[str, str]:
        return {VARIABLE: quote(json.dumps(asdict(self)))}  # launchers paste it into shell commands

    def addresses(self) -> list[str]:
        """The run folders of all processes that have answered, oldest first."""
        files = sorted(Path(self.replies).glob("*"), key=os.path.getmtime)
        return list(dict.fromkeys(filter(None, (os.fsdecode(file.read_bytes()) for file in files))))


def tell_launcher(address: str) -> None:
    if launch := Launch.of_this_process():
        with suppress(OSError):  # a machine that does not share the folder
            Path(launch.replies, uuid.uuid4().hex).write_bytes(
                os.fsencode(address if "://" in address else os.path.abspath(address))
            )
