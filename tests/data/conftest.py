import pytest

from guardtrain.trainer.data import readers
from guardtrain.trainer.data.formats import Reading
from guardtrain.trainer.data.store import build_store, open_store
from guardtrain.trainer.data.tokenizer import load_tokenizer


@pytest.fixture
def tokens(tmp_path):
    def read(name, content=None, tokenizer="bytes", vocab_size=256, **options):
        if content is not None:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        files = readers.find_files([str(tmp_path / name)])
        store = build_store(
            files,
            load_tokenizer(tokenizer),
            cache=tmp_path / ".cache",
            vocab_size=vocab_size,
            reading=Reading(**options),
        )
        return open_store(store).tolist()

    return read
