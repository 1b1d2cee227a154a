"""Tokenising 100 MB and 1 GB, and the report of a million steps. Each runs in a process of its own."""

import math
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import print_table
from guardtrain.data.readers import builtin_text
from guardtrain.records.journal import encode

_TOKENISE = """
import sys
from pathlib import Path
from guardtrain.data.store import build_store
from guardtrain.data.tokenizer import load_tokenizer
file = Path(sys.argv[1])
build_store([file], load_tokenizer(sys.argv[2]), cache=file.parent, vocab_size=2**20)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def tokenise(megabytes: int, tokenizer: str) -> tuple[float, float]:
    """Seconds, and peak memory in MB."""
    text = builtin_text().encode()
    with tempfile.TemporaryDirectory() as scratch:
        with (path := Path(scratch) / "text.txt").open("wb") as file:
            for _ in range(megabytes * 10**6 // len(text)):
                file.write(text)
        os.sync()
        start = time.perf_counter()
        peak = int(subprocess.check_output([sys.executable, "-c", _TOKENISE, path, tokenizer]))
        return time.perf_counter() - start, peak / 1e3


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
    rows: list[list[object]] = []
    for tokenizer, small in (("bytes", 100), ("HuggingFaceTB/SmolLM2-135M", 10)):
        (time_1, memory_1), (time_10, memory_10) = tokenise(small, tokenizer), tokenise(10 * small, tokenizer)
        ratios = f"{time_10 / time_1:.1f} x the time ({time_10:.0f} s), "
        ratios += f"{memory_10 / memory_1:.2f} x the memory ({memory_10:.0f} MB)"
        rows.append([f"Tokenising {10 * small:,} MB over {small} MB, {tokenizer}", ratios])
    print_table(["What", "Measured"], [*rows, long_report(1_000_000)])


if __name__ == "__main__":
    main()
