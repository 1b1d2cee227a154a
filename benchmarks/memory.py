"""The memory that a run works out before it starts, beside the peak that it then reaches."""

import os
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.harness import TINY, job_for, print_table
from benchmarks.speed import Row
from guardtrain.hardware import host_bytes
from guardtrain.trainer.memory import Room, plan_memory

WIDE = "model.dim=1024 model.n_heads=16 model.n_kv_heads=4 model.ffn_dim=3072 data.batch_size=2"
BUSY = "data.batch_size=128"
VOCABULARY = "model.vocab_size=32768 data.batch_size=16"
NATIVE, TE = "recipe=native_llama", "recipe=te_llama guards.probe.enabled=false"
RUNS = {
    "Wide, native": f"{NATIVE} {WIDE}",
    "Wide, native, DDP in fp32": f"{NATIVE} {WIDE} trainer.strategy=ddp trainer.precision=fp32",
    "Wide, TE, probed": f"recipe=te_llama {WIDE}",
    "Wide, 2 ranks, reduced once a step": f"{NATIVE} {WIDE} data.batch_size=4 trainer.devices=2 "
    "trainer.accumulate_grad_batches=2",
    "Many tokens, native": f"{NATIVE} {BUSY}",
    "Many tokens, native, checkpointed": f"{NATIVE} {BUSY} model.activation_checkpointing=true",
    "Many tokens, TE": f"{TE} {BUSY}",
    "Many tokens, TE, probed": f"recipe=te_llama {BUSY}",
    "Long sequences, TE": f"{TE} data.seq_len=1024",
    "Large vocabulary, native": f"{NATIVE} {VOCABULARY}",
    "Large vocabulary in chunks, TE, probed": f"recipe=te_llama {VOCABULARY} model.loss_chunk_tokens=512",
}
SHORT = ("trainer.max_steps=3", "trainer.val_batches=1", "guards.recovery.snapshot_every_n_steps=1")


def peak_bytes(overrides: list[str]) -> int:
    """The largest rank's peak resident memory. glibc is told to hand every freed tensor back."""
    folder = job_for().config.output_dir
    fixed = ["trainer.accelerator=cpu", "wandb.mode=disabled", f"output_dir={folder}"]
    launcher = subprocess.Popen(
        [sys.executable, "-m", "guardtrain", *overrides, *fixed],
        env=os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"},
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(launcher.pid, 0)
    if status:
        raise RuntimeError(f"The run with {overrides} failed.")
    return usage.ru_maxrss * 1024


def rows(names: list[str]) -> Iterator[Row]:
    idle = peak_bytes([*NATIVE.split(), *TINY, *SHORT])
    for name in names:
        overrides = [*RUNS[name].split(), *SHORT]
        config = job_for(*overrides).config
        plan = plan_memory(config, Room(host_bytes(config.trainer.devices)))
        planned, measured = plan.device_bytes + plan.snapshots, peak_bytes(overrides) - idle
        yield [name, f"{planned / 1e9:.2f}", f"{measured / 1e9:.2f}", f"{planned / measured:.2f}"]


if __name__ == "__main__":
    chosen = [name for name in RUNS if all(word in name for word in sys.argv[1:])]
    print_table(["Run", "Worked out, GB", "Peak over a tiny run's, GB", "Ratio"], rows(chosen))
