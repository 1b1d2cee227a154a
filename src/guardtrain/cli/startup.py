"""Imports torch and Lightning faster than a plain `import` does."""

import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

_SIGNAL = "scipy.signal"


def load_training_libraries() -> None:
    """Import the trainer's libraries with the garbage collector off.

    They make about a million objects that are never freed, and the collector would walk them again and again.
    """
    if "torch" in sys.modules:
        return
    gc.disable()
    try:
        with _scipy_signal_deferred():
            importlib.import_module("guardtrain.training.run")
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _scipy_signal_deferred() -> Iterator[None]:
    """Put off importing `scipy.signal` until something really uses it.

    Wherever SciPy is installed, torchmetrics spends a second on that import, only to see whether it has
    `hamming`.
    """
    stand_in = ModuleType(_SIGNAL)

    def withdraw() -> None:
        if sys.modules.get(_SIGNAL) is stand_in:
            del sys.modules[_SIGNAL]

    def from_the_real_one(name: str) -> Any:
        if name.startswith("__"):  # torch looks at the `__file__` of every module
            raise AttributeError(name)
        withdraw()
        return getattr(importlib.import_module(_SIGNAL), name)

    vars(stand_in).update(hamming=None, __getattr__=from_the_real_one)
    sys.modules.setdefault(_SIGNAL, stand_in)
    try:
        yield
    finally:
        withdraw()
