"""Times several training loops in one run, a step of each in turn, so that all meet the same noise."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn

import greenlet
import torch

from benchmarks.harness import print_table
from guardtrain.trainer.run import quieten

Step = Callable[[], object]


def pause() -> None:
    """Call this before each step of a loop that `stepwise` runs."""
    greenlet.getcurrent().parent.switch()


def stepwise(train: Callable[[], object]) -> Step:
    """Turns a trainer's whole loop, which calls `pause`, into a function that runs one step of it."""
    loop = greenlet.greenlet(train)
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


def measure_and_exit(header: Sequence[str], rows: Iterable[Sequence[object]]) -> NoReturn:
    """Work out `rows` on one thread, and print them on the first rank."""
    quieten()
    torch.set_num_threads(1)
    rows = list(rows)
    if os.environ.get("RANK", "0") == "0":
        print_table(header, rows)
    sys.stdout.flush()
    os._exit(0)  # the loops are paused in mid-run
