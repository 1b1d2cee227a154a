"""Speed and memory, each as a ratio within one run. `benchmarks.overhead` has the cost of the default guards."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import psutil
import torch

import guardtrain
from benchmarks.harness import job_for
from benchmarks.loops import SIZES, trainer_step
from benchmarks.timing import alternate, measure_and_exit, ratio, seconds
from guardtrain.loops.lightning import Supervisor
from guardtrain.trainer.models.hf_config import to_hf_config

Row = list[object]


def remedies() -> Iterator[Row]:
    """The 100 steps have one snapshot on disk."""
    loops = {"guarded": [], "again": [], "healing": [guardtrain.Remedies()]}
    steps = {
        name: trainer_step(guardtrain.default_guards(*own), *SIZES["135M"]) for name, own in loops.items()
    }
    times = alternate(steps, 100)
    slower, noise = (ratio(times[name], times["guarded"], 100) for name in ("healing", "again"))
    yield ["Step time with `Remedies()` over the default guards, 135M", f"{slower:.3f} (noise {noise:.3f})"]


def lora() -> Iterator[Row]:
    """Adapters of rank 8 on the queries and values, as peft puts them by default."""
    import peft
    import transformers

    shape = to_hf_config(job_for(*SIZES["135M"]).config.model, 128)
    model = peft.get_peft_model(
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape)), peft.LoraConfig()
    )
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    recovery = guardtrain.Recovery(snapshot_every_n_steps=1)
    guards = guardtrain.default_guards(recovery)
    with guardtrain.GuardedLoop(
        model, optimizer, lambda x: model(x, labels=x).loss, tempfile.mkdtemp(), guards=guards
    ) as loop:
        for _ in range(4):
            if loop.forward_backward(torch.randint(256, (1, 16))).ok:
                optimizer.step()
        held = recovery.bytes_held()
    frozen = sum(weight.nbytes for weight in model.parameters() if not weight.requires_grad)
    yield ["Host memory of the snapshots for LoRA over the frozen weights, 135M", f"{held / frozen:.3f}"]


def scaling() -> Iterator[Row]:
    """A tiny model, in which the guards' cost is not hidden by the step's."""
    tiny = ("model.dim=16", "model.ffn_dim=16", "model.n_heads=2", "data.seq_len=8")
    loops = {
        f"{name}{layers}": trainer_step(
            guardtrain.default_guards() if name == "guarded" else [], *tiny, f"model.n_layers={layers}"
        )
        for layers in (4, 40)
        for name in ("plain", "guarded")
    }
    times = {name: statistics.median(values) for name, values in alternate(loops, 200).items()}
    yield [
        "Guard cost at 40 layers over 4",
        f"{(times['guarded40'] - times['plain40']) / (times['guarded4'] - times['plain4']):.1f}",
    ]
    pair, costs, memory = {name: loops[name] for name in ("plain4", "guarded4")}, [], []
    for _ in range(10):
        stretch = alternate(pair, 200, warmup=0)
        costs.append(ratio(stretch["guarded4"], stretch["plain4"]))
        memory.append(psutil.Process().memory_info().rss)
    yield ["Step time with guards after 2,200 steps over after 200", f"{costs[-1] / costs[0]:.2f}"]
    yield ["Process memory, likewise", f"{memory[-1] / memory[0]:.3f}"]


def rollback() -> Iterator[Row]:
    for size in ("1M", "28M"):
        recovery = guardtrain.Recovery(snapshot_every_n_steps=2)
        supervisor = Supervisor()
        step = trainer_step([supervisor, *guardtrain.default_guards(recovery)], *SIZES[size])
        usual = statistics.median([seconds(step) for _ in range(8)])
        engine = supervisor.session.engine
        assert engine and engine.run.snapshots
        optimizer, snapshot = engine.state.optimizers[0], engine.run.snapshots.get(6)
        assert snapshot
        state = sum(t.nbytes for p, each in optimizer.state.items() for t in (p, *each.values()))
        spent = seconds(snapshot.restore) + seconds(engine.passes.measure_state)
        yield [f"A rollback, with its check, over one step, {size}", f"{spent / usual:.2f}"]
        yield [
            f"Snapshot memory over weights and optimizer state, {size}",
            f"{recovery.bytes_held() / state:.2f}",
        ]


def probe() -> Iterator[Row]:
    te = ("model.backend=te", "trainer.precision=bf16")
    times = alternate(
        {
            "off": trainer_step(None, *te, "guards.probe.enabled=false"),
            "on": trainer_step(None, *te, "guards.probe.every_n_steps=1"),
        },
        30,
    )
    probed = ratio(times["on"], times["off"])
    yield [
        "A probed TE step over an unprobed one, 1M",
        f"{probed:.1f}, so {(probed - 1) / 200:.1%} more time at one probe in 200 steps",
    ]


def bf16() -> Iterator[Row]:
    """To see a CPU without fast bf16 on one that has it, set ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2."""
    fsdp = "trainer.strategy=fsdp"
    times = alternate(
        {"fp32": trainer_step(None, fsdp), "bf16": trainer_step(None, fsdp, "trainer.precision=bf16")}, 60
    )
    yield ["FSDP bf16 step time over fp32, 1M", f"{ratio(times['bf16'], times['fp32']):.2f}"]


_LOSS = """
import resource, sys, torch
from guardtrain.trainer.models.config import ModelConfig
from guardtrain.trainer.models.llama import Head
chunk = int(sys.argv[1])
head = Head(ModelConfig(vocab_size=49152, dim=256, loss_chunk_tokens=chunk if chunk < 8192 else None))
torch.nn.init.normal_(head.out.weight, 0, 0.02)
x, y = torch.randn(8192, 256, requires_grad=True), torch.randint(49152, (8192,))
head(x[:2], y[:2]).sum().backward()
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
torch.cat([head(*part) for part in zip(x.split(chunk), y.split(chunk))]).mean().backward()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


def loss() -> Iterator[Row]:
    chunked, whole = (
        int(subprocess.check_output([sys.executable, "-c", _LOSS, size])) for size in ("1024", "8192")
    )
    yield [
        "Peak memory of the loss in chunks of 1,024 over full logits (49,152 x 8,192)",
        f"{chunked / whole:.2f}",
    ]


def start() -> Iterator[Row]:
    times = [
        seconds(lambda: subprocess.check_output([sys.executable, "-m", "guardtrain", "--help"]))
        for _ in range(5)
    ]
    yield ["`--help`", f"{statistics.median(times):.2f} s"]


MEASURES: dict[str, Any] = {
    f.__name__: f for f in (remedies, lora, scaling, rollback, probe, bf16, loss, start)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="+", choices=MEASURES)
    names = parser.parse_args().what
    measure_and_exit(["What", "Measured"], (row for name in names for row in MEASURES[name]()))
