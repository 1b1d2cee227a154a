"""Joins the ranks of one machine through a file, so that no port is chosen and none faces the network."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment

from guardtrain.trainer.config import TrainerConfig
from guardtrain.trainer.device import device_type


class _StartedRanks(LightningEnvironment):
    def __init__(self, rank: int) -> None:
        super().__init__()
        self._rank = rank

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self._rank

    def node_rank(self) -> int:
        return 0


@contextmanager
def local_group(
    folder: Path, rank: int, world_size: int, config: TrainerConfig
) -> Iterator[LightningEnvironment]:
    """Make the process group, and yield an environment that has Lightning use it and start no processes."""
    if config.strategy == "single":
        yield _StartedRanks(rank)
        return
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    gpu = torch.device("cuda", rank) if device_type(config) == "cuda" else None
    if gpu:
        torch.cuda.set_device(gpu)
    dist.init_process_group(
        "nccl" if gpu else "gloo",
        store=dist.FileStore(str(folder / "rendezvous"), world_size),
        rank=rank,
        world_size=world_size,
        timeout=timedelta(minutes=config.timeout_minutes),
        device_id=gpu,
    )
    try:
        yield _StartedRanks(rank)
        dist.barrier()  # rank 0 may still be writing
    finally:
        if world_size == 1 or sys.exception() is None:  # after an error, it could wait for the others
            dist.destroy_process_group()
