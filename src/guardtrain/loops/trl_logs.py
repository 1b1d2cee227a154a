"""Takes a pass out of what TRL's trainers are going to log. Their `compute_loss` collects that as it goes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from guardtrain.compat import huggingface


class CollectedLogs:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._undo: list[Callable[[], object]] = []
        """Takes back what this step's passes have collected, and nothing from before, between or after them."""

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Surrounds `compute_loss`."""
        trainer, undo = self._trainer, self._undo
        logs = huggingface.collected_metrics(trainer)
        before = {name: (values, len(values)) for name, values in logs.items()}
        tokens = huggingface.count_tokens(trainer)
        try:
            yield
        finally:
            undo.append(
                partial(huggingface.count_tokens, trainer, tokens - huggingface.count_tokens(trainer))
            )
            for name, values in logs.items():
                earlier, length = before.get(name, (values, 0))
                undo.append(partial(_remove, logs, name, earlier, slice(length, len(earlier))))

    @contextmanager
    def rerunning(self, is_retry: bool) -> Iterator[None]:
        """A retry's values take the place of the failed passes'. Those of an experiment are dropped."""
        if is_retry:
            self._take_back()
        count = len(self._undo)
        try:
            yield
        finally:
            if not is_retry:
                self._take_back(down_to=count)

    def end_step(self, is_kept: bool) -> None:
        if not is_kept:
            self._take_back()
        self._undo.clear()

    def _take_back(self, down_to: int = 0) -> None:
        while len(self._undo) > down_to:
            self._undo.pop()()


def _remove(logs: dict[str, list[Any]], name: str, earlier: list[Any], added: slice) -> None:
    """Most lists are appended to, and a running total gets a new one."""
    del earlier[added]
    logs[name] = earlier
    if not earlier:  # whose mean the trainer could not take
        del logs[name]
