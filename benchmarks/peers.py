"""Our trainer, with its guards on, against transformers and litgpt. It needs `pip install --no-deps litgpt`.

All keep their weights in fp32, compute in bf16, clip their gradients and use fused AdamW.
"""

import argparse
import resource
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle

import litgpt
import psutil
import torch
import transformers
from litgpt.utils import chunked_cross_entropy
from torch import Tensor, nn

import guardtrain
from benchmarks.harness import job_for
from benchmarks.loops import SIZES, text_batches, trainer_step
from benchmarks.timing import Step, alternate, measure_and_exit, ratio, seconds
from guardtrain.trainer.models.hf_config import to_hf_config

SNAPSHOT_EVERY = 20


def peer_step(model: nn.Module, loss: Callable[[Tensor, Tensor], Tensor], is_compiled: bool) -> Step:
    optimizer, batches = torch.optim.AdamW(model.parameters(), 3e-4, fused=True), cycle(text_batches())
    loss = torch.compile(loss) if is_compiled else loss

    def step() -> None:
        batch = next(batches)
        with torch.autocast("cpu", torch.bfloat16):
            value = loss(batch[:, :-1].contiguous(), batch[:, 1:].contiguous())
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def of_transformers(size: str, is_compiled: bool, attention: str) -> Step:
    settings = to_hf_config(job_for(*SIZES[size]).config.model, 128)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings, attn_implementation=attention))
    return peer_step(
        model, lambda x, y: model(x, labels=y, shift_labels=y, use_cache=False).loss, is_compiled
    )


def of_litgpt(size: str, is_compiled: bool, head_chunk: int, loss_chunk: int) -> Step:
    ours = job_for(*SIZES[size]).config.model
    config = litgpt.Config.from_name(
        "Llama-3.2-1B", n_layer=ours.n_layers, n_head=ours.n_heads, n_embd=ours.dim, n_query_groups=ours.n_kv_heads,
        head_size=ours.head_size, intermediate_size=ours.ffn_dim, padded_vocab_size=ours.vocab_size, block_size=128,
    )  # fmt: skip
    model = litgpt.GPT(config)
    model.transformer.wte.weight = model.lm_head.weight

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return chunked_cross_entropy(model(x, lm_head_chunk_size=head_chunk), y, loss_chunk)

    return peer_step(model, loss, is_compiled)


def of_ours(size: str, is_compiled: bool, snapshots: bool = True) -> Step:
    compiling = ("compile.blocks=true", "compile.head=true") * is_compiled
    guards = None if snapshots else guardtrain.default_guards(guardtrain.Recovery(snapshot_budget_gb=0))
    return trainer_step(guards, *SIZES[size], *compiling)


PEERS: dict[str, dict[str, Callable[[str, bool], Step]]] = {
    "transformers": {name: partial(of_transformers, attention=name) for name in ("sdpa", "eager")},
    "litgpt": {
        "whole loss": partial(of_litgpt, head_chunk=0, loss_chunk=0),
        "chunked loss": partial(of_litgpt, head_chunk=0, loss_chunk=128),
        "chunked head": partial(of_litgpt, head_chunk=16, loss_chunk=128),
    },
}


def fastest(settings: dict[str, Callable[[str, bool], Step]], size: str, is_compiled: bool) -> str:
    def time_of(name: str) -> float:
        step = settings[name](size, is_compiled)
        return statistics.median([seconds(step) for _ in range(7)][2:])

    return min(settings, key=time_of)


def speed(size: str, is_compiled: bool, steps: int) -> Iterator[list[object]]:
    """A second loop of the first peer shows the noise. Each stretch of steps has a snapshot."""
    best = {peer: fastest(settings, size, is_compiled) for peer, settings in PEERS.items()}
    loops = {peer: PEERS[peer][name](size, is_compiled) for peer, name in best.items()}
    loops |= {
        "again": PEERS["transformers"][best["transformers"]](size, is_compiled),
        "ours": of_ours(size, is_compiled),
    }
    times, what = alternate(loops, steps), f"{size}, {'compiled' if is_compiled else 'eager'}"
    for peer, name in best.items():
        yield [
            f"Tokens per second over {peer} ({name}), {what}",
            f"{ratio(times[peer], times['ours'], SNAPSHOT_EVERY):.2f}",
        ]
    yield [
        f"transformers over itself, {what}",
        f"{ratio(times['again'], times['transformers'], SNAPSHOT_EVERY):.2f}",
    ]
    yield [f"Our step, {what}", f"{statistics.mean(times['ours']):.2f} s"]


def own_peak(peer: str, name: str) -> None:
    """Prints what training adds to the memory of a process that has only imported the libraries."""
    torch.set_num_threads(1)
    before = psutil.Process().memory_info().rss
    step = PEERS[peer][name]("28M", False) if peer in PEERS else of_ours("28M", False, snapshots=False)
    for _ in range(5):
        step()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before, flush=True)


def memory() -> Iterator[list[object]]:
    def peak(peer: str, name: str = "") -> int:
        code = f"import os, benchmarks.peers as p; p.own_peak({peer!r}, {name!r}); os._exit(0)"
        return int(subprocess.check_output([sys.executable, "-c", code]).split()[-1])

    ours = peak("ours")
    for peer, settings in PEERS.items():
        least, name = min((peak(peer, name), name) for name in settings)
        yield [f"Peak memory over {peer} ({name}), 28M", f"{ours / least:.2f} ({ours / 1e9:.2f} GB)"]


MEASURES: dict[str, Callable[[], Iterator[list[object]]]] = {
    "eager": partial(speed, "28M", False, 60),
    "compiled": partial(speed, "28M", True, 60),
    "135M": partial(speed, "135M", False, 20),
    "memory": memory,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="+", choices=MEASURES)
    names = parser.parse_args().what
    measure_and_exit(["What", "Measured"], (row for name in names for row in MEASURES[name]()))
