"""Runs the real trainer in this process, which saves starting Python for each of many short runs."""

import contextlib
import io
import platform
import signal
import socket
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import hydra
import torch
from omegaconf import OmegaConf

from guardtrain.cli.hydra_app import register_recipes
from guardtrain.reports.run import Run
from guardtrain.trainer.job import Job, prepare
from guardtrain.trainer.rendezvous import local_group
from guardtrain.trainer.run import quieten, train
from guardtrain.trainer.settings import packaged

TINY = (
    "model.dim=32",
    "model.n_layers=2",
    "model.n_heads=2",
    "model.n_kv_heads=1",
    "model.ffn_dim=96",
    "data.seq_len=32",
)
SMALL = ("model.dim=64", "model.n_layers=2", "model.ffn_dim=176", "data.seq_len=64")


_register_recipes_once = cache(register_recipes)


def compose(*overrides: str) -> dict[str, Any]:
    _register_recipes_once()
    with hydra.initialize_config_dir(str(packaged("conf")), version_base="1.3"):
        values: Any = OmegaConf.to_container(hydra.compose("config", list(overrides)), resolve=True)
    return values | {
        "name": values["name"] or "run",
        "output_dir": values["output_dir"] or tempfile.mkdtemp(),
    }


def job_for(*overrides: str) -> Job:
    return prepare(compose("wandb.mode=disabled", "trainer.accelerator=cpu", *overrides))


def run(*overrides: str) -> Run:
    """One rank, with its console output dropped."""
    quieten()
    job = job_for(*overrides)
    interrupt = signal.getsignal(signal.SIGINT)
    with (
        tempfile.TemporaryDirectory() as scratch,
        local_group(Path(scratch), 0, 1, job.config.trainer) as environment,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        train(job, environment)
    signal.signal(signal.SIGINT, interrupt)
    return Run.load(Path(job.config.output_dir))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def table_lines(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Markdown, to paste into the docs."""
    yield f"| {' | '.join(header)} |\n|{'---|' * len(header)}"
    for row in rows:
        yield f"| {' | '.join(map(str, row))} |"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for line in table_lines(header, rows):
        print(line, flush=True)
    print(f"\ntorch {torch.__version__}, {platform.machine()} with {torch.backends.cpu.get_cpu_capability()}")
