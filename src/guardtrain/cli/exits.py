"""Exit codes, and how an error reaches the user."""

import sys
from typing import Any

FINISHED, CRASHED, BAD_INPUT, HALTED = 0, 1, 2, 3


def for_summary(summary: dict[str, Any]) -> int:
    """The exit code of a run that ended with this summary."""
    if summary["status"] == "interrupted":
        return 128 + summary["signal"]
    if summary["status"] == "finished" and summary.get("health") == "degraded":
        return HALTED  # a script must not take its weights for good ones
    return {"halted": HALTED, "crashed": CRASHED}.get(summary["status"], FINISHED)


def for_process(returncode: int) -> int:
    """The exit code that a shell would give. Python's is negative for a process that a signal killed."""
    return returncode if returncode >= 0 else 128 - returncode


def report(error: object) -> None:
    print(f"error: {error}", file=sys.stderr, flush=True)
