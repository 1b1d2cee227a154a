"""This rank's share of each global batch."""

from collections.abc import Iterator
from itertools import count

import torch
from torch import Tensor

from guardtrain.data.batches import Sequences
from guardtrain.numerics import shards
from guardtrain.training.config import RunConfig


class Loader:
    """Micro-batches from `cursor` on, for `steps` global batches or for ever."""

    def __init__(self, sequences: Sequences, config: RunConfig, steps: int | None = None) -> None:
        self._sequences, self._config, self._steps = sequences, config, steps
        self.cursor = 0
        """How many sequences earlier steps have used."""

    def __iter__(self) -> Iterator[Tensor]:
        size, accumulate = self._config.micro_batch_size, self._config.trainer.accumulate_grad_batches
        for index in count() if self._steps is None else range(self._steps * accumulate):
            start = self.cursor + (index * shards.world_size() + shards.rank()) * size
            yield torch.from_numpy(self._sequences.take(start, size))
