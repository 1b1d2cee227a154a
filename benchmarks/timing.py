"""Times several training loops in one run, a step of each in turn, so that all meet the same noise."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import greenlet
import torch
from lightning.pytorch import Callback, Trainer

Step = Callable[[], object]


class _Pause(Callback):
    def on_train_batch_start(self, *_: Any) -> None:
        greenlet.getcurrent().parent.switch()


def stepwise(make_trainer: Callable[[Callback], Trainer], *fit_arguments: Any) -> Step:
    """Turns `Trainer.fit` into a function that runs one whole step, Lightning's loop included."""
    loop = greenlet.greenlet(lambda: make_trainer(_Pause()).fit(*fit_arguments))
    loop.switch()
    return loop.switch


def seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def alternate(steps: Mapping[str, Step], rounds: int, warmup: int = 3) -> dict[str, list[float]]:
    names, times = list(steps), {name: [] for name in steps}  # type: ignore[var-annotated]
    for index in range(warmup + rounds):
        shift = index % len(names)
        for name in names[shift:] + names[:shift]:
            times[name].append(seconds(steps[name]))
    return {name: values[warmup:] for name, values in times.items()}


def ratio(times: list[float], baseline: list[float], period: int = 1) -> float:
    """The median ratio of stretches of `period` steps, which must cover whatever happens only now and then."""
    starts = range(0, max(len(times) - period, 0) + 1, period)
    return statistics.median(sum(times[i : i + period]) / sum(baseline[i : i + period]) for i in starts)
