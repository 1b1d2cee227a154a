"""Bytes, or a Hugging Face tokenizer."""

import hashlib
import json
from pathlib import Path
from typing import Protocol

import numpy as np

from guardtrain.errors import InputError
from guardtrain.hub import fetch

_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


class Tokenizer(Protocol):
    vocab_size: int
    separator: int | None
    """The token that stands between documents."""
    fingerprint: str
    address: str
    """A name by which `load_tokenizer` finds it again without the network, to decode."""

    def encode(self, texts: list[str]) -> list[np.ndarray]: ...

    def encode_lines(self, texts: list[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """The same tokens, and for each line end the index of the first token that begins after it."""

    def decode(self, tokens: np.ndarray) -> str: ...


class ByteTokenizer:
    """One token for each byte of UTF-8."""

    vocab_size, fingerprint, address = 256, "bytes", "bytes"
    separator: int | None = 0

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def encode_lines(self, texts: list[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(tokens, np.flatnonzero(tokens == ord("\n")) + 1) for tokens in self.encode(texts)]

    def decode(self, tokens: np.ndarray) -> str:
        return bytes(tokens.tolist()).decode(errors="replace")


class HubTokenizer:
    """A tokenizer.json: a file, or that of a model folder or of a model on the hub."""

    def __init__(self, name: str) -> None:
        import tokenizers

        path = Path(name).expanduser()
        if not path.is_file():
            path = fetch(name, "tokenizer.json", "data.tokenizer")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{path} is not a tokenizer.json ({error}). Set data.tokenizer.") from None
        self.address = str(path.absolute())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.vocab_size = max(self._tokenizer.get_vocab().values()) + 1
        ids = (self._tokenizer.token_to_id(token) for token in (*_declared_end_token(name), *_END_TOKENS))
        self.separator = next((token for token in ids if token is not None), None)
        self.fingerprint = f"{hashlib.sha256(path.read_bytes()).hexdigest()}/{self.separator}"

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.array(e.ids) for e in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_lines(self, texts: list[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """By the tokens' offsets in the text, since some tokenizers have no token for a line end."""
        found = []
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        for text, encoding in zip(texts, encodings, strict=True):
            starts = np.fromiter((start for start, _ in encoding.offsets), np.int64)
            ends = np.flatnonzero(np.frombuffer(text.encode("utf-32-le"), "<u4") == ord("\n"))
            found.append((np.array(encoding.ids), np.searchsorted(starts, ends, "right")))
        return found

    def decode(self, tokens: np.ndarray) -> str:
        return self._tokenizer.decode(tokens.tolist(), skip_special_tokens=False)


def _declared_end_token(name: str) -> list[str]:
    try:
        settings = json.loads(fetch(name, "tokenizer_config.json", "data.tokenizer").read_bytes())
    except ValueError:
        return []
    token = settings.get("eos_token")
    return [token["content"] if isinstance(token, dict) else token] if token else []


def load_tokenizer(name: str) -> Tokenizer:
    return ByteTokenizer() if name == "bytes" else HubTokenizer(name)
