"""What the default guards add to a healthy step, in each kind of loop.

Each case runs three loops, which take a step in turn: a plain one, a second plain one that shows the noise, and a
guarded one. For two ranks: `torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m benchmarks.overhead llama`.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import cycle
from subprocess import PIPE
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn

import guardtrain
from benchmarks.harness import job_for
from benchmarks.loops import RANKS, SIZES, bare_trainer, text_batches, trainer_step
from benchmarks.timing import Step, alternate, measure_and_exit, pause, ratio, stepwise
from guardtrain.records.launch import Launch
from guardtrain.trainer.models import weights
from guardtrain.trainer.models.llama import Llama
from guardtrain.trainer.module import compute_dtype


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.ln_1(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.ln_2(x))))


def linear(width: int) -> nn.Module:
    """The least that a block can do, so that nothing hides the cost of watching it. Thousands can be chained."""
    layer = nn.Linear(width, width)
    nn.init.eye_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class Experts(nn.Module):
    """Each token goes to one of 1,250 tiny experts, so in any step nearly all weights are idle."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, 1250)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)) for _ in range(1250)
        )

    def forward(self, x: Tensor) -> Tensor:
        share, chosen = self.router(x).softmax(-1).max(-1)
        y = torch.zeros_like(x)
        for index in chosen.unique().tolist():
            y[chosen == index] = self.experts[index](x[chosen == index])
        return x + share[..., None] * y


class GPT(nn.Module):
    """It reads the first `shape` sequences and tokens of a batch."""

    def __init__(
        self, block: Callable[[int], nn.Module], width: int, layers: int, shape: tuple[int, int]
    ) -> None:
        super().__init__()
        self.shape = shape
        self.wte, self.wpe = nn.Embedding(256, width), nn.Embedding(shape[1], width)
        self.h = nn.Sequential(*(block(width) for _ in range(layers)))
        self.ln_f, self.lm_head = nn.LayerNorm(width), nn.Linear(width, 256)

    def forward(self, batch: Tensor) -> Tensor:
        batch = batch[: self.shape[0], : self.shape[1] + 1]
        logits = self.lm_head(self.ln_f(self.h(self.wte(batch[:, :-1]) + self.wpe.weight)))
        return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    """Fused, because a slower optimizer would make the guards look cheaper. Deep models need a low rate."""
    trained = list(model.parameters())
    return torch.optim.AdamW(trained, 0.02 / len(trained), fused=True)


def under_lightning(model: nn.Module, is_guarded: bool) -> Step:
    class Module(LightningModule):
        def training_step(self, batch: Tensor) -> Tensor:
            return self.model(batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return adamw(self)

    module = Module()
    module.model = model
    trainer = bare_trainer(guardtrain.default_guards() if is_guarded else [])
    return stepwise(partial(trainer.fit, module, cycle(text_batches())))


def in_a_plain_loop(model: nn.Module, is_guarded: bool) -> Step:
    optimizer, batches = adamw(model), cycle(text_batches())
    loop = guardtrain.GuardedLoop(model, optimizer, model, tempfile.mkdtemp()).__enter__()

    def step() -> None:
        if is_guarded:
            assert loop.forward_backward(next(batches)).ok
        else:
            optimizer.zero_grad()
            model(next(batches)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def under_hugging_face(model: nn.Module, is_guarded: bool) -> Step:
    import transformers

    class Trainer(transformers.Trainer):
        def compute_loss(self, model: nn.Module, inputs: Any, *_: Any, **__: Any) -> Tensor:
            return model(inputs["tokens"])

    class Pause(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            pause()

    settings = transformers.TrainingArguments(
        tempfile.mkdtemp(),
        use_cpu=True,
        max_steps=100_000,
        save_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    rows = [{"tokens": row} for batch in text_batches() for row in batch]
    trainer = Trainer(
        model, settings, train_dataset=rows, optimizers=(adamw(model), None), callbacks=[Pause()]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return stepwise((guardtrain.guard_hf_trainer(trainer) if is_guarded else trainer).train)


def other_model(loop: Callable[[nn.Module, bool], Step], size: tuple[Any, ...], is_guarded: bool) -> Step:
    torch.manual_seed(0)
    return loop(GPT(*size), is_guarded)


class LlamaLoss(nn.Module):
    """Our Llama, for the loops that are not our trainer's."""

    def __init__(self, size: str) -> None:
        super().__init__()
        config = job_for("recipe=native_llama", "trainer.precision=fp32", *SIZES[size]).config
        self.llama = Llama(config.model, compute_dtype(config))
        weights.fill(self.llama, config.model, weights.random_weights(config.model, 0))

    def forward(self, batch: Tensor) -> Tensor:
        return self.llama(batch[:, :-1], batch[:, 1:]).mean()


def llama(size: str, is_guarded: bool) -> Step:
    layout = ("trainer.strategy=fsdp", "trainer.precision=bf16") if RANKS > 1 else ()
    return trainer_step(guardtrain.default_guards() if is_guarded else [], *SIZES[size], *layout)


def script(size: str) -> None:
    """An ordinary loop, which takes a step for each line that it reads."""
    torch.manual_seed(0)
    model = GPT(*_GPT) if size == "gpt" else LlamaLoss(size)
    optimizer = adamw(model)
    for _, batch in zip(sys.stdin, cycle(text_batches())):
        optimizer.zero_grad()
        model(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        print(flush=True)


def under_run(size: str, is_guarded: bool) -> Step:
    """`guardtrain run` changes torch for a whole process, so each loop has its own, and all share one core."""
    guard = [sys.executable, "-m", "guardtrain", "run", "--output-dir", tempfile.mkdtemp()] * is_guarded
    code = f"import torch; torch.set_num_threads(1); from benchmarks.overhead import script; script({size!r})"
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    child = subprocess.Popen([*guard, sys.executable, "-c", code], 0, stdin=PIPE, stdout=PIPE)
    return lambda: (child.stdin.write(b"\n"), child.stdout.readline() or sys.exit("The loop has ended."))


def start_of_python(is_guarded: bool) -> Step:
    """As under `guardtrain run`, for a process that never imports torch."""
    variables = Launch("", False, "").environment() if is_guarded else {}
    return partial(subprocess.run, [sys.executable, "-c", ""], env=os.environ | variables)


_GPT, _DEEP, _CHAIN = (Block, 128, 4, (8, 128)), (Block, 16, 416, (2, 16)), (linear, 16, 2500, (2, 16))
CASES: dict[str, Callable[[bool], Step]] = {
    "gpt": partial(other_model, under_lightning, _GPT),
    "gpt-plain": partial(other_model, in_a_plain_loop, _GPT),
    "gpt-hf": partial(other_model, under_hugging_face, _GPT),
    "gpt-run": partial(under_run, "gpt"),
    "llama-run": partial(under_run, "1M"),
    "start": start_of_python,
    "llama": partial(llama, "1M"),
    "28M": partial(llama, "28M"),
    "28M-plain": lambda is_guarded: in_a_plain_loop(LlamaLoss("28M"), is_guarded),
    "28M-hf": lambda is_guarded: under_hugging_face(LlamaLoss("28M"), is_guarded),
    "28M-run": partial(under_run, "28M"),
    "deep": partial(other_model, under_lightning, _DEEP),
    "deep-plain": partial(other_model, in_a_plain_loop, _DEEP),
    "chain": partial(other_model, under_lightning, _CHAIN),
    "experts": partial(other_model, under_lightning, (Experts, 16, 1, (2, 128))),
}
_STRETCH = 100
"""Each stretch of this many steps has all that the guards do now and then: snapshots, and samples for drift."""


def row(name: str, steps: int) -> list[object]:
    make = CASES[name]
    times = alternate({"plain": make(False), "again": make(False), "guarded": make(True)}, steps)
    guarded, again = (ratio(times[loop], times["plain"], _STRETCH) for loop in ("guarded", "again"))
    whole = sum(times["guarded"]) / sum(times["plain"])
    return [
        name,
        f"{statistics.median(times['plain']) * 1e3:.0f} ms",
        *(f"{each:.3f}" for each in (guarded, again, whole)),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args()
    measure_and_exit(
        ["Case", "Plain step", "Guarded over plain", "Plain over plain", "Guarded, all steps"],
        (row(name, options.steps) for name in options.cases),
    )
