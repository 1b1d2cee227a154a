"""Imports torch and Lightning faster than a plain `import` does, and silences their advice."""

import gc
import sys


def load_training_libraries() -> None:
    """Import the trainer's libraries with the garbage collector off.

    They make about a million objects that are never freed, and the collector would walk them again and again.
    """
    is_first = "torch" not in sys.modules
    if is_first:
        gc.disable()
    try:
        from guardtrain.trainer.run import quieten
    finally:
        if is_first:
            gc.freeze()
            gc.enable()
    quieten()
