"""The parts of `benchmarks.gpu`, which runs each as `python -m benchmarks.gpu_parts NAME DEVICE TFLOPS`."""

import gc
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import TINY, job_for, run
from benchmarks.loops import RANKS, trainer_step
from benchmarks.speed import Row
from benchmarks.timing import Step, alternate, seconds
from guardtrain.numerics import shards
from guardtrain.reports.run import Run
from guardtrain.trainer.device import room
from guardtrain.trainer.memory import plan_memory
from guardtrain.trainer.models.hf_config import to_hf_config
from guardtrain.trainer.models.sizes import flops_per_token
from guardtrain.trainer.models.te_loading import load_te
from guardtrain.trainer.run import quieten

ROW_MARK = "row: "
LARGE = (
    "model.dim=2048",
    "model.n_layers=8",
    "model.n_heads=32",
    "model.n_kv_heads=8",
    "model.ffn_dim=8192",
    "data.seq_len=2048",
)


@dataclass
class Setting:
    device: str
    peak_tflops: float
    quick: bool

    def job(self, *size: str, steps: int) -> tuple[str, ...]:
        size, steps = (TINY, 3) if self.quick else (size, steps)
        return (*size, f"trainer.accelerator={self.device}", f"trainer.max_steps={steps}")


def tests(setting: Setting) -> Iterator[Row]:
    side_by_side = (
        ["--numprocesses=4"] if setting.device == "cuda" and importlib.util.find_spec("xdist") else []
    )
    command = [sys.executable, "-m", "pytest", "-q", "tests/test_gpu.py", *side_by_side]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    yield ["GPU tests", done.stdout.splitlines()[-1]]
    done.check_returncode()


def noise(name: str, recipe: str, setting: Setting) -> Iterator[Row]:
    done = run(f"recipe={recipe}", *setting.job(steps=100))
    ratios = np.max(
        [series.values for key, series in done.series.items() if key.startswith("divergence/")], 0
    )
    yield [
        f"Probe, TE {name} ({done.summary['kernels']} kernels) against native",
        f"median {np.median(ratios):.1f}, highest {ratios.max():.1f}, {len(done.events)} events in {len(ratios)} steps",
    ]


def kernels(setting: Setting) -> Iterator[Row]:
    """The same seed gives the same weights and batch, so the first step's gradients can be compared."""
    job, folder = ("recipe=te_llama", *setting.job(steps=1), "trainer.val_batches=1"), tempfile.mkdtemp()
    on_cpu = ("trainer.accelerator=cpu", "wandb.mode=disabled", f"output_dir={folder}")
    # One process has either kind of kernel, but not both.
    subprocess.run([sys.executable, "-m", "guardtrain", *job, *on_cpu], check=True)
    here, reference = run(*job), Run.load(Path(folder)).series
    gap = max(
        abs(series.values[0] / reference[key].values[0] - 1)
        for key, series in here.series.items()
        if key.startswith(("grad_norm/", "train/loss"))
    )
    yield [
        f"First loss and gradient norms, {here.summary['kernels']} against reference kernels",
        f"{gap:.1e} relative",
    ]


def memory(setting: Setting) -> Iterator[Row]:
    job = ("recipe=te_llama", *setting.job(*LARGE, "model.n_layers=2", steps=2), "trainer.val_batches=1")
    config = job_for(*job).config
    planned = plan_memory(config, room(config.trainer)).device_bytes
    run(*job)
    peak = f"{torch.cuda.max_memory_allocated() / 1e9:.3g} GB" if setting.device == "cuda" else "not measured"
    yield ["Memory of a probed TE run: worked out, and the peak", f"{planned / 1e9:.3g} GB, {peak}"]


def host_syncs(step: Step) -> int:
    """As torch's own detector counts them. It does not see inside TE's kernels."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        step()
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def repeat(step: Step, count: int) -> None:
    for _ in range(count):
        step()


def speed(backend: str, setting: Setting) -> Iterator[Row]:
    """Under FSDP on all ranks, for 200 steps. Those hold ten snapshots and, with TE blocks, one probe.

    The device is waited for only between stretches of steps. Waiting after each would hide the guards' own waits.
    """
    stretch, rounds = (2, 2) if setting.quick else (20, 10)
    job = (
        *setting.job(*LARGE, steps=1),
        *("trainer.max_steps=1000", "trainer.precision=bf16", "trainer.strategy=fsdp"),
        *(f"trainer.devices={RANKS}", f"data.batch_size={8 * RANKS}", f"model.backend={backend}"),
        f"guards.probe.every_n_steps={stretch * rounds}",
    )
    plain, guarded = trainer_step([], *job), trainer_step(None, *job)
    stretches = {"plain": partial(repeat, plain, stretch), "guarded": partial(repeat, guarded, stretch)}
    spent = {name: sum(times) for name, times in alternate(stretches, rounds, warmup=1).items()}
    which = "the default guards" + " and the probe" * (backend == "te")
    yield [
        f"Step time with {which}, {backend}, {RANKS} ranks",
        f"{spent['guarded'] / spent['plain']:.3f}",
    ]
    config = job_for(*job).config
    length = config.data.seq_len
    tokens = config.data.batch_size * length * stretch * rounds / spent["guarded"]
    utilisation = tokens * flops_per_token(config.model, length) / (RANKS * setting.peak_tflops * 1e12)
    yield [f"Tokens per second, {backend}", f"{tokens:,.0f} (MFU {utilisation:.1%})"]
    if setting.device == "cuda":
        yield [
            f"Host syncs that the guards add to a step, {backend}",
            host_syncs(guarded) - host_syncs(plain),
        ]


def one_billion(setting: Setting) -> Iterator[Row]:
    """`te_llama_1b` on one GPU with its guards, and the same model in transformers, each on 8 x 2,048 tokens a step.

    Both have fp32 weights, bf16 arithmetic, clipping and fused AdamW. Our 200 steps hold ten snapshots and a probe.
    """
    import transformers

    job = (
        "recipe=te_llama_1b",
        "data.tokenizer=bytes",
        "data.val_fraction=0.1",
        "trainer.accumulate_grad_batches=1",
    )
    job += ("trainer.precision=bf16", "trainer.strategy=fsdp", f"trainer.accelerator={setting.device}")
    config = job_for(*job, "data.batch_size=8").config
    length = config.data.seq_len
    load_te(setting.device)

    def measure(step: Step, count: int) -> tuple[list[float], float]:
        torch.cuda.reset_peak_memory_stats()
        repeat(step, 3)
        return [seconds(step) for _ in range(count)], torch.cuda.max_memory_allocated() / 1e9

    def in_transformers() -> Step:
        with torch.device(setting.device):
            model = transformers.LlamaForCausalLM(
                transformers.LlamaConfig(**to_hf_config(config.model, length))
            )
        optimizer = torch.optim.AdamW(model.parameters(), 4e-4, fused=True)

        def step() -> None:
            batch = torch.randint(256, (8, length), device=setting.device)
            with torch.autocast(setting.device, torch.bfloat16):
                loss = model(batch, labels=batch, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        return step

    theirs, their_peak = measure(in_transformers(), 20)
    gc.collect()
    ours, peak = measure(trainer_step(None, *job), 200)
    usual, speed = np.median(ours), 8 * length / np.mean(ours)
    utilisation = speed * flops_per_token(config.model, length) / (setting.peak_tflops * 1e12)
    yield ["Tokens per second, `te_llama_1b`", f"{speed:,.0f} (MFU {utilisation:.1%})"]
    yield ["Over transformers", f"{np.mean(theirs) / np.mean(ours):.2f}"]
    yield ["Peak memory, and that of transformers", f"{peak:.1f} GB, {their_peak:.1f} GB"]
    yield [
        "A usual step, one with a snapshot, and the probed one",
        ", ".join(f"{t:.3f} s" for t in (usual, np.median(ours[17::20]), ours[197])),
    ]


Part = Callable[[Setting], Iterator[Row]]
UNTIMED_PARTS: dict[str, Part] = {
    "bf16": partial(noise, "bf16", "te_llama"),
    "fp8": partial(noise, "FP8", "te_llama_fp8"),
    "kernels": kernels,
    "memory": memory,
    "tests": tests,
}
TIMED_PARTS: dict[str, Part] = {"native": partial(speed, "native"), "te": partial(speed, "te")}

if __name__ == "__main__":
    quieten()
    part, device, tflops = sys.argv[1:4]
    for row in (UNTIMED_PARTS | TIMED_PARTS | {"1b": one_billion})[part](
        Setting(device, float(tflops), "--quick" in sys.argv)
    ):
        if os.environ.get("RANK", "0") == "0":
            print(f"\n{ROW_MARK}{json.dumps(row)}", flush=True)
    shards.wait_for_all()
    os._exit(0)  # the timed loops are paused in mid-fit
