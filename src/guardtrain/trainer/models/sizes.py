"""The sizes of a model's weights, in elements, for the estimate of a job's memory.

It imports no torch, so that the launcher can refuse a model that is too large at once.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from guardtrain.trainer.models.config import ModelConfig


@dataclass(frozen=True)
class Weights:
    sizes: Counter[int]
    """How many weights there are of each size. For an absurd number of layers, a list would itself not fit in
    memory."""
    block: list[int]
    """The size of each weight of the largest block."""
    in_blocks: int
    """The number of elements in all blocks together."""

    @property
    def total(self) -> int:
        return sum(size * count for size, count in self.sizes.items())

    @classmethod
    def expected(cls, model: ModelConfig) -> Self:
        """The sizes that follow from the config. Those in a user's own block or model are unknown, and left out."""
        tables = [model.vocab_size * model.dim] * (1 if model.tie_embeddings else 2)
        sizes = Counter([] if model.own_key == "module" else [model.dim, *tables])
        if model.own_key:
            return cls(sizes, [], 0)
        rows = [sum(model.qkv_sizes), model.qkv_sizes[0], 2 * model.ffn_dim, model.ffn_dim, 1, 1]
        vectors = [model.head_size] * (2 * model.qk_norm) + [sum(model.qkv_sizes)] * model.qkv_bias
        block = [count * model.dim for count in rows] + vectors
        for size in block:
            sizes[size] += model.n_layers
        return cls(sizes, block, model.n_layers * sum(block))

    @classmethod
    def measured(cls, model: Any, blocks: Iterable[Any]) -> Self:
        """The sizes in a model that has been built."""
        blocks = list(blocks)
        each = [[weight.numel() for weight in block.parameters()] for block in blocks]
        in_blocks = {weight for block in blocks for weight in block.parameters()}
        sizes = Counter(weight.numel() for weight in model.parameters())
        return cls(sizes, max(each, key=sum, default=[]), sum(weight.numel() for weight in in_blocks))


def slab_rows(vocabulary: int, is_cpu: bool) -> int:
    """How many rows of logits the loss widens to fp32 at a time.

    A GPU needs larger slabs than its cache holds, or it would wait for the host to launch their kernels.
    """
    return max(2 ** (20 if is_cpu else 25) // vocabulary, 1)


def flops_per_token(model: ModelConfig, length: int) -> int:
    """Of the matrix products, forward and backward. Recomputation and what the mask hides do not count."""
    queries = model.qkv_sizes[0]
    block = model.dim * (sum(model.qkv_sizes) + queries + 3 * model.ffn_dim)
    reaches = (min(model.of_layer(index).sliding_window or length, length) for index in range(model.n_layers))
    attention = sum(queries * (2 * reach - reach**2 // length) for reach in reaches)
    return 6 * (model.n_layers * block + attention + model.dim * model.vocab_size)
