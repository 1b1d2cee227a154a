"""Tokenising each form of data at two sizes, and the report of a million steps. Each runs in a process of its own."""

import bz2
import csv
import json
import lzma
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

from benchmarks.harness import print_table
from guardtrain.records.journal import encode
from guardtrain.trainer.data.readers import builtin_text

_TOKENISE = """
import sys
from pathlib import Path
from guardtrain.trainer.data.dataset_folders import Reading, Selection, find_data
from guardtrain.trainer.data.places import Places
from guardtrain.trainer.data.store import build_store, open_store
from guardtrain.trainer.data.tokenizer import load_tokenizer
files, _ = find_data([sys.argv[1]], [], Reading(), Selection())
store = build_store(files, load_tokenizer(sys.argv[2]), cache=Path(sys.argv[1]).parent, vocab_size=2**20)
count = len(open_store(store))
Places(store, count).between(count // 3, count // 3 + 4096)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
_TEXT = builtin_text()
_DOCUMENTS = _TEXT.split("\n\n")
_LINES = "".join(json.dumps({"text": text}) + "\n" for text in _DOCUMENTS).encode()


def write_repeated(part: bytes, path: Path, copies: int) -> None:
    with path.open("wb") as file:
        file.writelines([part] * copies)


def write_csv(path: Path, copies: int) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(_DOCUMENTS * copies)])


def write_download(path: Path, copies: int) -> None:
    """All in one row group, which is the hardest case."""
    (path / "data").mkdir(parents=True)
    (path / "README.md").write_text("---\nlicense: mit\n---\n")
    table, shard = pyarrow.table({"text": _DOCUMENTS * copies}), path / "data/train-00000-of-00001.parquet"
    pyarrow.parquet.write_table(table, shard, row_group_size=len(table), use_dictionary=False)


def write_saved(path: Path, copies: int) -> None:
    import datasets

    datasets.disable_progress_bars()
    datasets.Dataset.from_dict({"text": _DOCUMENTS * copies}).save_to_disk(path)


def write_npy(order: str, path: Path, copies: int) -> None:
    tokens = np.frombuffer(_TEXT.encode() * copies, np.uint8)
    np.save(path, tokens[: len(tokens) // 128 * 128].reshape(-1, 128).astype(np.uint16, order))


FORMS: dict[str, Callable[[Path, int], None]] = {
    "a.txt": partial(write_repeated, _TEXT.encode()),
    "a.jsonl.zst": partial(write_repeated, pyarrow.compress(_LINES, "zstd", asbytes=True)),
    "a.jsonl.xz": partial(write_repeated, lzma.compress(_LINES)),
    "a.jsonl.bz2": partial(write_repeated, bz2.compress(_LINES)),
    "a.csv": write_csv,
    "downloaded dataset": write_download,
    "saved dataset": write_saved,
    "a.npy": partial(write_npy, "C"),
    "by-column.npy": partial(write_npy, "F"),
    "32-bit.bin": partial(write_repeated, np.frombuffer(_TEXT.encode(), np.uint8).astype("<u4").tobytes()),
}


def tokenise(form: str, megabytes: int, tokenizer: str) -> tuple[float, float]:
    """CPU seconds and peak memory in MB, for this much text and for finding one sequence's documents in it."""
    with tempfile.TemporaryDirectory() as scratch:
        FORMS[form](path := Path(scratch) / form, megabytes * 10**6 // len(_TEXT.encode()))
        os.sync()
        start = sum(os.times()[2:4])
        output = subprocess.check_output([sys.executable, "-c", _TOKENISE, path, tokenizer])
        return sum(os.times()[2:4]) - start, int(output.split()[-1]) / 1e3


def growth(form: str, small: int, tokenizer: str = "bytes") -> list[object]:
    (time_1, memory_1), (time_10, memory_10) = (
        tokenise(form, size, tokenizer) for size in (small, 10 * small)
    )
    return [
        f"Tokenising {10 * small:,} MB over {small} MB, {form}, {tokenizer}",
        f"{time_10 / time_1:.1f} x the CPU time ({time_10:.0f} s), "
        f"{memory_10 / memory_1:.2f} x the memory ({memory_10:.0f} MB)",
    ]


def long_report(steps: int) -> list[object]:
    chance = random.Random(0)
    spikes = set(chance.sample(range(0, steps, 1000), 100))
    blocks = ["embed", *(f"blocks.{index}" for index in range(4)), "head"]
    with tempfile.TemporaryDirectory() as scratch:
        with (Path(scratch) / "metrics.jsonl").open("w") as file:
            for step in range(steps):
                loss = 77.777 if step in spikes else 2 + 3 * math.exp(-step / 1e5) + chance.gauss(0, 0.05)
                norms = {f"grad_norm/{name}": chance.random() for name in ("total", *blocks)}
                ratios = {f"divergence/{name}": 1 + chance.random() for name in blocks[1:]}
                file.write(encode({"step": step, "train/loss": loss, "train/lr": 1e-3, **norms, **ratios}))
        start = time.perf_counter()
        subprocess.check_output([sys.executable, "-m", "guardtrain", "report", scratch])
        spent, page = time.perf_counter() - start, (Path(scratch) / "report.html").read_text()
    return [
        f"Report of {steps:,} steps",
        f"{spent:.0f} s, {len(page) / 1e6:.1f} MB, {page.count('77.777')} of {len(spikes)} spikes shown",
    ]


def main() -> None:
    rows = [growth("a.txt", 100), growth("a.txt", 10, "HuggingFaceTB/SmolLM2-135M")]
    rows += [growth(form, 20) for form in FORMS if form != "a.txt"]
    print_table(["What", "Measured"], [*rows, long_report(1_000_000)])


if __name__ == "__main__":
    main()
