"""Imports torch and Lightning faster than a plain `import` does."""

import gc
import importlib
import sys


def load_training_libraries() -> None:
    """Import the trainer's libraries with the garbage collector off.

    They make about a million objects that are never freed, and the collector would walk them again and again.
    """
    if "torch" in sys.modules:
        return
    gc.disable()
    try:
        importlib.import_module("guardtrain.trainer.run")
    finally:
        gc.freeze()
        gc.enable()
