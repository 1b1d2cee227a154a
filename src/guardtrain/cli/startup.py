"""Loads torch and Lightning faster."""

import gc
import importlib
import sys


def load_training_libraries() -> None:
    """They make about a million objects that live for ever, and the garbage collector would walk them many times."""
    if "torch" in sys.modules:
        return
    gc.disable()
    try:
        importlib.import_module("guardtrain.training.run")
    finally:
        gc.freeze()
        gc.enable()
