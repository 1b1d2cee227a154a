"""Takes a pass out of what TRL's trainers are going to log. Their `compute_loss` collects that as it goes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from guardtrain.compat import huggingface

Undo = list[Callable[[], object]]


@contextmanager
def noting_logs(trainer: Any, undo: Undo) -> Iterator[None]:
    """Adds to `undo` what takes back the values that are collected meanwhile, and none of those before or after."""
    logs = huggingface.collected_metrics(trainer)
    before = {name: (values, len(values)) for name, values in logs.items()}
    tokens = huggingface.count_tokens(trainer)
    try:
        yield
    finally:
        undo.append(partial(huggingface.count_tokens, trainer, tokens - huggingface.count_tokens(trainer)))
        for name, values in logs.items():
            earlier, length = before.get(name, (values, 0))
            undo.append(partial(_take_back, logs, name, earlier, slice(length, len(earlier))))


def _take_back(logs: dict[str, list[Any]], name: str, earlier: list[Any], added: slice) -> None:
    """Most lists are appended to, and a running total gets a new one."""
    del earlier[added]
    logs[name] = earlier
    if not earlier:  # whose mean the trainer could not take
        del logs[name]


def take_back(undo: Undo) -> None:
    while undo:
        undo.pop()()
