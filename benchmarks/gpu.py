"""Everything that needs a GPU, as one table. `--device cpu --quick` runs the same logic without one.

Each part is a process of its own with a deadline, so one that fails or hangs costs only its own rows.
The table is written to `--output` again as each part ends.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.gpu_parts import ROW_MARK, TIMED_PARTS, UNTIMED_PARTS
from benchmarks.harness import free_port, table_lines
from benchmarks.speed import Row
from guardtrain.files import write_text
from guardtrain.hardware import why_gpu_is_unusable
from guardtrain.numerics.environment import environment

FAILED = "FAILED"
UNTIMED_SHARE = 0.6
"""Of the time. These parts run side by side, and the timed ones then have all GPUs to themselves."""


def run_part(name: str, arguments: list[str], deadline: float, log: Path, ranks: int) -> list[Row]:
    """Its rows, as far as it got, and one more if it failed."""
    command, parts = [sys.executable, "-m", "benchmarks.gpu_parts", name, *arguments], []
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with log.open("w") as output:
        for rank in range(ranks):
            place = meeting | {"WORLD_SIZE": str(ranks), "RANK": str(rank), "LOCAL_RANK": str(rank)}
            environment = os.environ | (place if name in TIMED_PARTS else {})
            parts.append(
                subprocess.Popen(command, env=environment, stdout=output, stderr=output, process_group=0)
            )
    try:
        failure = "it crashed" if any(part.wait(deadline - time.monotonic()) for part in parts) else None
    except subprocess.TimeoutExpired:
        failure = "it ran out of time"
    finally:
        for part in parts:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(part.pid, signal.SIGKILL)  # with the runs that it started
            part.wait()
    lines = log.read_text(errors="replace").splitlines()
    rows = [json.loads(line.removeprefix(ROW_MARK)) for line in lines if line.startswith(ROW_MARK)]
    return [*rows, [f"Part `{name}`", f"{FAILED}: {failure}. See {log}"]] if failure else rows


def main(options: argparse.Namespace) -> bool:
    """Returns whether every part passed."""
    start, seconds = time.monotonic(), 60 * options.minutes
    device = torch.device(options.device)
    header = ["What", torch.cuda.get_device_name() if device.type == "cuda" else "CPU (not a GPU result)"]
    versions = ", ".join(f"{name} {value}" for name, value in environment(device).items())
    arguments = [options.device, str(options.peak_tflops), *["--quick"] * options.quick]
    logs = options.output.with_suffix(".logs")
    logs.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []

    def report() -> str:
        table = "\n".join(table_lines(header, rows))
        return f"{table}\n\n{versions}. It took {time.monotonic() - start:.0f} s.\n"

    # Each takes about two cores, mostly to import.
    for parts, width, share, ranks in (
        (UNTIMED_PARTS, max(os.cpu_count() // 2, 1), UNTIMED_SHARE, 1),
        (TIMED_PARTS, 1, 1, torch.cuda.device_count() if device.type == "cuda" else 2),
    ):
        deadline = start + share * seconds
        with ThreadPoolExecutor(width) as pool:
            names = [name for name in parts if name in options.parts]
            for done in [
                pool.submit(run_part, n, arguments, deadline, logs / f"{n}.txt", ranks) for n in names
            ]:
                rows += done.result()
                write_text(options.output, report())
    print(f"{report()}This is also in {options.output}.")
    return not any(str(value).startswith(FAILED) for _, value in rows)


if __name__ == "__main__":
    everything = [*UNTIMED_PARTS, *TIMED_PARTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--quick", action="store_true", help="tiny models and a few steps")
    parser.add_argument("--parts", nargs="+", choices=everything, default=everything)
    parser.add_argument("--minutes", type=float, default=9.5, help="for all the parts together")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu.md"))
    parser.add_argument(
        "--peak-tflops", type=float, default=989, help="dense bf16; the default is an H100 SXM's"
    )
    chosen = parser.parse_args()
    if chosen.device == "cuda" and ((problem := why_gpu_is_unusable()) or not torch.cuda.is_available()):
        parser.error(
            f"{problem or 'There is no GPU.'} To try the command without one, add --device cpu --quick."
        )
    sys.exit(not main(chosen))
