"""From a token of a store back to the file, and the line or row, that it came from.

The index has one entry for each document, and for each line of a text file, in the order of the tokens. It is
searched on disk. It knows a file only by its index, because one store serves the same content under any name.
"""

import bisect
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path

import numpy as np

from guardtrain.trainer.data.formats import Chunk

INDEX = "places.bin"
_ENTRY = np.dtype([("token", "<i8"), ("file", "<i4"), ("number", "<i8")])


@dataclass(frozen=True)
class Place:
    """The tokens from `start` up to `end` come from one line or row. In a flat array of tokens, `number` is 0."""

    file: int
    number: int
    start: int
    end: int


def entries_for(chunk: Chunk, file: int, tokens_before: int) -> np.ndarray:
    entries = np.empty(len(chunk.starts), _ENTRY)
    entries["token"], entries["file"], entries["number"] = chunk.starts + tokens_before, file, chunk.numbers
    return entries


class Places:
    """Looks tokens up in a store's index."""

    def __init__(self, store: Path, token_count: int) -> None:
        self._entries, self._token_count = np.memmap(store / INDEX, _ENTRY, "r"), token_count

    def at(self, token: int) -> Place:
        following = bisect.bisect_right(self._entries, token, key=itemgetter("token"))
        start, file, number = self._entries[following - 1].item()
        end = self._entries[following]["token"] if following < len(self._entries) else self._token_count
        return Place(file, number, start, int(end))

    def between(self, start: int, end: int) -> list[Place]:
        """The lines or rows that the tokens from `start` up to `end` come from."""
        places = [self.at(start)]
        while places[-1].end < end:
            places.append(self.at(places[-1].end))
        return places
