"""The signals on which a job finishes its step, saves and leaves.

SLURM sends its request to requeue once, whatever the job is doing, and a job that died of it would end for
good. So the command blocks it from the start, and its workers inherit that. It stays pending until a process
is ready for it.
"""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

REQUEUE = signal.SIGUSR1
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, REQUEUE)


def hold_requeue() -> None:
    """Block the requeue signal. Call this before any thread starts, and so before NumPy is imported."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [REQUEUE])


@contextmanager
def receiving_requeue(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Unblock the requeue signal and give it to `handler`, along with one that was pending."""
    before = signal.signal(REQUEUE, handler)
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, [REQUEUE])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        # A thread that has started meanwhile does not block it, and the process must not die through that one.
        signal.signal(REQUEUE, signal.SIG_IGN if REQUEUE in mask else before)
