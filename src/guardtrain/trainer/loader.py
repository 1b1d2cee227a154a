"""This rank's share of each global batch."""

from collections.abc import Iterator
from itertools import count

import torch
from torch import Tensor

from guardtrain.numerics import shards
from guardtrain.trainer.config import RunConfig
from guardtrain.trainer.data.batches import InTurn, Mixture, Sequences, Stream
from guardtrain.trainer.job import Job


class Loader:
    """Micro-batches from `cursor` on, for `steps` global batches or for ever."""

    def __init__(self, sequences: Stream, config: RunConfig, steps: int | None = None) -> None:
        self.sequences, self._config, self._steps = sequences, config, steps
        self.cursor = 0
        """How many sequences earlier steps have used."""

    def position(self, index: int) -> int:
        """Where this rank's `index`th micro-batch since the cursor begins, counted in sequences."""
        return self.cursor + (index * shards.world_size() + shards.rank()) * self._config.micro_batch_size

    def __iter__(self) -> Iterator[Tensor]:
        size, accumulate = self._config.micro_batch_size, self._config.trainer.accumulate_grad_batches
        for index in count() if self._steps is None else range(self._steps * accumulate):
            yield torch.from_numpy(self.sequences.take(self.position(index), size))


def loaders_for(job: Job) -> tuple[Loader, Loader]:
    """The training loader, and the validation loader, which takes `val_batches` from each source in turn."""
    config, data, batches = job.config, job.config.data, job.config.trainer.val_batches
    tokens = [source.tokens(data) for source in job.sources]
    training = [Sequences(each, data.seq_len, config.seed) for each, _ in tokens]
    validation = [Sequences(each, data.seq_len, seed=0) for _, each in tokens]
    return (
        Loader(Mixture(training, [source.weight for source in job.sources]), config),
        Loader(InTurn(validation, batches * data.batch_size), config, batches * len(tokens)),
    )
