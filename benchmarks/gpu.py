"""Everything that needs a GPU, as one table. `--device cpu --quick` runs the same logic without one."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import guardtrain
from benchmarks.harness import TINY, job_for, print_table
from benchmarks.speed import Row, trainer_step
from benchmarks.timing import Step, alternate, ratio
from guardtrain.reports.run import Run
from guardtrain.training.run import quieten

LARGE = (
    "model.dim=2048",
    "model.n_layers=8",
    "model.n_heads=32",
    "model.n_kv_heads=8",
    "model.ffn_dim=8192",
    "data.seq_len=2048",
)


def train(device: str, *overrides: str) -> Run:
    """In a process of its own, since one process has either kind of kernel but not both."""
    folder = tempfile.mkdtemp()
    command = [sys.executable, "-m", "guardtrain", f"trainer.accelerator={device}", "wandb.mode=disabled"]
    subprocess.run([*command, f"output_dir={folder}", *overrides], check=True, stdout=subprocess.DEVNULL)
    return Run.load(Path(folder))


def test_rows() -> Iterator[Row]:
    tests = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "tests/test_gpu.py"], capture_output=True, text=True
    )
    if tests.returncode:
        print(tests.stdout, file=sys.stderr)
    yield ["GPU tests", tests.stdout.splitlines()[-1]]


def agreement_rows(device: str, size: tuple[str, ...], steps: int) -> Iterator[Row]:
    job = (*size, f"trainer.max_steps={steps}")
    runs = {
        name: train(device, *job, f"recipe={recipe}")
        for name, recipe in (("bf16", "te_llama"), ("FP8", "te_llama_fp8"))
    }
    for name, run in runs.items():
        ratios = np.max(
            [series.values for key, series in run.series.items() if key.startswith("divergence/")], 0
        )
        noise = f"median {np.median(ratios):.1f}, highest {ratios.max():.1f}, {len(run.events)} events in {steps} steps"
        yield [f"Probe, TE {name} ({run.summary['kernels']} kernels) against native", noise]
    # The same seed gives the same weights and batch, so the first step's gradients can be compared.
    here, reference = runs["bf16"].series, train("cpu", *job, "trainer.stop_after_step=0").series
    gap = max(
        abs(here[key].values[0] / reference[key].values[0] - 1)
        for key in here
        if key.startswith(("grad_norm/", "train/loss"))
    )
    yield [
        f"First loss and gradient norms, {runs['bf16'].summary['kernels']} against reference kernels",
        f"{gap:.1e} relative",
    ]


def host_syncs(step: Step) -> int:
    """As torch's own detector counts them. It does not see inside TE's kernels."""
    if not torch.cuda.is_initialized():
        return 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        step()
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchroniz" in str(warning.message) for warning in caught)


def speed_rows(device: str, size: tuple[str, ...], rounds: int, peak_tflops: float) -> Iterator[Row]:
    job = (*size, f"trainer.accelerator={device}", "trainer.precision=bf16")
    loops = {
        "unguarded native": trainer_step([], *job),
        "native": trainer_step(guardtrain.default_guards(), *job),
        "TE": trainer_step(guardtrain.default_guards(), *job, "model.backend=te"),
    }
    times = alternate(loops, rounds)
    yield [
        "Step time with `default_guards()`",
        f"{ratio(times['native'], times['unguarded native'], rounds):.3f}",
    ]
    yield [
        "Host syncs that the guards add to a step",
        host_syncs(loops["native"]) - host_syncs(loops["unguarded native"]),
    ]
    config = job_for(*job).config
    model, length = config.model, config.data.seq_len
    block = (
        model.dim * (sum(model.qkv_sizes) + model.qkv_sizes[0] + 3 * model.ffn_dim)
        + length * model.qkv_sizes[0]
    )
    flops_per_token = 6 * (
        model.n_layers * block + model.dim * model.vocab_size
    )  # causal attention counted as half
    for name in ("native", "TE"):
        speed = config.data.batch_size * length / statistics.mean(times[name])
        yield [
            f"Tokens per second, {name}",
            f"{speed:,.0f} (MFU {speed * flops_per_token / peak_tflops / 1e12:.1%})",
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--quick", action="store_true", help="tiny models and a few steps")
    parser.add_argument(
        "--peak-tflops", type=float, default=989, help="dense bf16; the default is an H100 SXM's"
    )
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. To try the command without one, add --device cpu --quick.")
    quieten()
    rows = [
        *test_rows(),
        *agreement_rows(options.device, *((TINY, 3) if options.quick else ((), 300))),
        *speed_rows(options.device, *((TINY, 3) if options.quick else (LARGE, 100)), options.peak_tflops),
    ]
    print_table(
        ["What", torch.cuda.get_device_name() if options.device == "cuda" else "CPU (not a GPU result)"], rows
    )
    sys.stdout.flush()
    os._exit("failed" in str(rows[0][1]))  # the loops are paused in mid-fit
