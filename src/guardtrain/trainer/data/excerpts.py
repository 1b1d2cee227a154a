"""A short piece of a document, decoded from its tokens, that is safe to print."""

import numpy as np

from guardtrain.records.console import printable
from guardtrain.trainer.data.places import Place
from guardtrain.trainer.data.tokenizer import Tokenizer

_LENGTH = 80
"""Characters, before any are escaped."""
_REACH = 4 * _LENGTH
"""Tokens that are decoded to either side. A character may take four."""
_LEAD = 16
"""An excerpt that would begin this near the start of its document begins there."""


def excerpt(tokens: np.ndarray, place: Place, token: int, tokenizer: Tokenizer, separator: int | None) -> str:
    """Decode a short excerpt that begins at index `token` of the store.

    It begins earlier if the document would end too soon, and never goes outside `place`.
    """
    end = place.end - bool(tokens[place.end - 1] == separator)
    first, last = max(place.start, token - _REACH), min(end, token + _REACH)

    def decode(part: np.ndarray) -> str:
        # A file of tokens may come with no tokenizer that knows them.
        is_known = tokens[first:last].max(initial=0) < tokenizer.vocab_size
        return tokenizer.decode(part) if is_known else " ".join(map(str, part))

    text = decode(tokens[first:last]).rstrip("\n")
    begin = min(len(decode(tokens[first:token]).rstrip("\ufffd")), len(text) - _LENGTH)
    if begin < (_LEAD if first == place.start else 0):
        begin = 0
    is_cut_before, is_cut_after = begin or first > place.start, begin + _LENGTH < len(text) or last < end
    shown = printable(text[begin : begin + _LENGTH])
    return f"{'...' if is_cut_before else ''}{shown}{'...' if is_cut_after else ''}"
