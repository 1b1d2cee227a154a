"""Cuts tokens into sequences, so that the nth sequence depends only on the seed and on n.

There is no iterator state to save. A run resumes from one number, its cursor, with any number of ranks, and the
data of any past step can be found again.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from fractions import Fraction

import numpy as np


def shuffled(index: int, count: int, key: str) -> int:
    """The `index`th member of a random permutation of `range(count)`, which is never built.

    A Feistel network permutes a power of four, and is applied again until it lands in range.
    """
    half = max(1, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(4):
            digest = hashlib.blake2b(f"{key}/{turn}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(digest) & mask)
        index = (left << half) | right
        if index < count:
            return index


class Stream(ABC):
    """An endless series of sequences, any of which can be read by its position."""

    @abstractmethod
    def sequence(self, position: int) -> np.ndarray: ...

    def take(self, cursor: int, size: int) -> np.ndarray:
        """The `size` sequences from position `cursor` on, with shape [size, length + 1]."""
        return np.stack([self.sequence(n) for n in range(cursor, cursor + size)]).astype(np.int64)


class Sequences(Stream):
    """Windows of `length` inputs and one more token for the last target. An epoch visits each once."""

    def __init__(self, tokens: np.ndarray, length: int, seed: int) -> None:
        self._tokens, self._length, self._seed = tokens, length, seed
        self.count = (len(tokens) - 1) // length

    def start(self, position: int) -> int:
        """The index of the first token of the `position`th sequence."""
        epoch, index = divmod(position, self.count)
        return shuffled(index, self.count, f"{self._seed}/{epoch}") * self._length

    def sequence(self, position: int) -> np.ndarray:
        start = self.start(position)
        return self._tokens[start : start + self._length + 1]


class Mixture(Stream):
    """Several sources, interleaved evenly in proportion to their weights. Each goes through epochs of its own.

    Nothing is drawn at random, so no count has to be kept: the first source has its share of the first n positions,
    rounded, and the others divide the remaining positions in the same way.
    """

    def __init__(self, sources: Sequence[Sequences], weights: Sequence[float]) -> None:
        self.sources = sources
        exact = [Fraction(str(weight)) for weight in weights]
        self._shares = [weight and weight / sum(exact[i:]) for i, weight in enumerate(exact)]

    def locate(self, position: int) -> tuple[int, int]:
        """The index of a sequence's source, and its position there."""
        for index, share in enumerate(self._shares[:-1]):
            top, bottom = share.as_integer_ratio()
            before, after = ((2 * n * top + bottom) // (2 * bottom) for n in (position, position + 1))
            if after > before:
                return index, before
            position -= before
        return len(self._shares) - 1, position

    def sequence(self, position: int) -> np.ndarray:
        index, position = self.locate(position)
        return self.sources[index].sequence(position)


class InTurn(Stream):
    """The first `count` sequences of each source, one source after another."""

    def __init__(self, sources: Sequence[Sequences], count: int) -> None:
        self._sources, self._count = sources, count

    def sequence(self, position: int) -> np.ndarray:
        index, position = divmod(position, self._count)
        return self._sources[index].sequence(position)


def hold_out(tokens: np.ndarray, fraction: float, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The training tokens, and the tail that is kept for validation: at least one sequence."""
    size = max(int(len(tokens) * fraction), length + 1)
    return tokens[:-size], tokens[-size:]
