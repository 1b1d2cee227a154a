"""Batches by cursor: the nth sequence depends on the seed and on n, and on nothing else."""

import hashlib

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


class Sequences:
    """Windows of `length` inputs and one more token for the last target. An epoch visits each once."""

    def __init__(self, tokens: np.ndarray, length: int, seed: int) -> None:
        self._tokens, self._length, self._seed = tokens, length, seed
        self.count = (len(tokens) - 1) // length

    def take(self, cursor: int, size: int) -> np.ndarray:
        """[size, length + 1]"""
        rows = []
        for position in range(cursor, cursor + size):
            epoch, index = divmod(position, self.count)
            start = shuffled(index, self.count, f"{self._seed}/{epoch}") * self._length
            rows.append(self._tokens[start : start + self._length + 1])
        return np.stack(rows).astype(np.int64)


def hold_out(tokens: np.ndarray, fraction: float, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The training tokens, and the tail that is kept for validation: at least one sequence."""
    size = max(int(len(tokens) * fraction), length + 1)
    return tokens[:-size], tokens[-size:]
