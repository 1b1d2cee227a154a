"""Other people's training code under `guardtrain run`: is a healthy run unchanged, and is recovery exact?

Each layout runs four times: plain, guarded, guarded with a NaN activation and a NaN weight, and plain without the
updates that the guards say were lost. docs/benchmarks.md says what to install.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness import free_port, print_table
from benchmarks.stacks_on_cpu import STEPS
from guardtrain.reports.run import Run

LAYOUTS = {
    "nanogpt": {"eager": ["compile=False"], "compiled": ["compile=True"]},
    "megatron": {
        f"{layout}, {precision}": [layout, precision]
        for layout in ("tensor", "pipeline", "optimizer")
        for precision in ("fp32", "bf16")
    },
    "torchtitan": {
        "FSDP2": [],
        "tensor": ["parallelism.tensor_parallel_degree=2"],
        "pipeline": ["parallelism.pipeline_parallel_degree=2"],
    },
}


def launch(arguments: Sequence[str], is_guarded: bool, **trial: Any) -> tuple[list[Any], Path]:
    """What each rank has saved, and the run folder."""
    folder = Path(tempfile.mkdtemp())
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    guard = [sys.executable, "-m", "guardtrain", "run", "--output-dir", folder / "records"] * is_guarded
    ranks = ["-m", "torch.distributed.run", "--nproc-per-node=2", *address] * (arguments[0] != "nanogpt")
    trial = {"folder": str(folder), "has_faults": False, "leave_out": []} | trial
    uncompiled = {"TORCHDYNAMO_DISABLE": "1"} if arguments[0] == "megatron" else {}
    done = subprocess.run(
        [*guard, sys.executable, *ranks, "-m", "benchmarks.stacks_on_cpu", *arguments],
        env=os.environ | uncompiled | {"TRIAL": json.dumps(trial), "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    saved = [json.loads(file.read_text()) for file in sorted(folder.glob("rank-*.json"))]
    if len(saved) < 1 + bool(ranks):
        sys.exit(done.stdout + done.stderr)
    return saved, folder / "records"


def error_of(key: str, place: int, saved: list[Any], folder: Path) -> str:
    """The largest relative difference between our metric and the mean of what the stack's ranks report."""
    errors = []
    for row in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()):
        pairs = (each["reported"].get(str(row["step"]), [None, None]) for each in saved)
        if theirs := [pair[place] for pair in pairs if pair[place] is not None]:
            errors.append(abs(row.get(key, math.inf) * len(theirs) / sum(theirs) - 1))
    return f"{max(errors):.0e}" if errors else ""


def row(arguments: Sequence[str]) -> list[object]:
    plain, _ = launch(arguments, False)
    healthy, folder = launch(arguments, True)
    faulty, records = launch(arguments, True, has_faults=True)
    acted = [event for event in Run.load(records).events if event["action"] != "log"]
    lost = [s for e in acted for s in range(e["restored_step"] or e["step"], e["step"] + 1)]
    oracle, _ = launch(arguments, False, leave_out=lost)
    summary = Run.load(folder).summary
    failures = [*summary.get("watch_failures", ()), *Run.load(records).summary.get("watch_failures", ())]
    return [
        healthy == plain and summary["steps"] == STEPS,
        summary["events"] + len(failures),
        error_of("train/loss", 0, healthy, folder),
        error_of("grad_norm/total", 1, healthy, folder),
        "; ".join(f"{e['step']} {e['action']} {e['where']} {e['ranks']}" for e in acted),
        [each["weights"] for each in faulty] == [each["weights"] for each in oracle],
    ]


def assets_for_torchtitan() -> str:
    """A tokenizer and text, which its package lacks."""
    from pydoc_data.topics import topics

    from tokenizers import ByteLevelBPETokenizer

    folder, tokenizer = Path(tempfile.mkdtemp()), ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(topics.values(), 2000, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "text").mkdir()
    (folder / "text/train.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in topics.values()))
    return str(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stack", choices=LAYOUTS)
    parser.add_argument("checkout", nargs="?", help="nanoGPT's, with its shakespeare_char prepared")
    parser.add_argument("--layout", action="append")
    options = parser.parse_args()
    places = [os.path.abspath(options.checkout)] if options.checkout else []
    places += [assets_for_torchtitan()] if options.stack == "torchtitan" else []
    layouts = LAYOUTS[options.stack]
    print_table(
        ["Layout", "Unchanged", "Alarms", "Error of the loss", "Of the norm", "With faults", "Exact"],
        ([name, *row([options.stack, *places, *layouts[name]])] for name in options.layout or layouts),
    )
