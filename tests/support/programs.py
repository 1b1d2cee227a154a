"""Stand-ins for programs that this machine lacks."""

import os


def stand_in(name, script, folder, monkeypatch):
    """Put a shell script first on the PATH of this process and of those that it starts."""
    program = folder / "bin" / name
    program.parent.mkdir(exist_ok=True)
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
