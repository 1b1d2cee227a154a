"""What comparing costs, and how often `check_parity` names the right settings.

`head` takes the probe's peak memory on a large head, `kernels` counts the operations of a probed step, `healthy`
counts false divergences, `smollm2` times `check_parity` on a real layer, and `swaps` draws blocks with wrong settings.
"""

import argparse
import contextlib
import ctypes
import gc
import re
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import guardtrain
from benchmarks.harness import SMALL, print_table, run
from benchmarks.loops import trainer_step
from benchmarks.timing import measure_and_exit
from guardtrain import te_reference
from guardtrain.compat.pytorch import TorchDispatchMode
from guardtrain.records.folder import RunFolder
from guardtrain.trainer.models.config import ModelConfig
from guardtrain.trainer.models.layers import Linear
from guardtrain.trainer.models.llama import Head
from guardtrain.trainer.run import quieten
from tests.support.swaps import draw_swap, mistakes_in

VOCABULARY, WIDTH, TOKENS = 49_152, 2_048, 256
_M_MMAP_THRESHOLD = -3


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


class HeadOnly(L.LightningModule):
    """Notes each step's peak resident memory, over what the step holds after backward: weights and gradients."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head, self.peaks = head, list[int]()
        for weight in head.parameters():
            nn.init.normal_(weight, float(weight.ndim == 1), 0.02)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        x, targets = batch[0].requires_grad_(), batch[1]
        if isinstance(self.head, Head):
            return self.head(x, targets).mean()
        return F.cross_entropy(self.head(x).float().flatten(0, 1), targets.flatten())

    def on_train_batch_start(self, *_: Any) -> None:
        self.zero_grad()
        gc.collect()  # or an earlier model, freed in mid-step, would count towards the peak
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark

    def on_before_optimizer_step(self, *_: Any) -> None:
        self.peaks.append(_resident("VmHWM") - _resident("VmRSS"))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 1e-3)


def head_rows() -> Iterator[list[object]]:
    """Step 1 has the first probe, with its comparison in fp32. Step 2 has none, and step 3 a later one."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 65536)  # glibc then hands every freed tensor back
    heads = {
        "A linear layer": lambda: Linear(WIDTH, VOCABULARY),
        "The trainer's, with its loss": lambda: Head(ModelConfig(dim=WIDTH, vocab_size=VOCABULARY)),
    }
    batches = [(torch.randn(2, TOKENS // 2, WIDTH), torch.randint(VOCABULARY, (2, TOKENS // 2)))] * 4
    for name, build in heads.items():
        for precision, budget in (("32-true", 2.0), ("32-true", 1.0), ("bf16-true", 2.0)):
            probe = guardtrain.DivergenceProbe("head", from_step=1, every_n_steps=3, memory_budget_gb=budget)
            module = HeadOnly(build())
            with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
                quiet: Any = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
                L.Trainer(
                    accelerator="cpu", max_steps=4, precision=precision, default_root_dir=folder,
                    callbacks=[probe], enable_model_summary=False, **quiet,
                ).fit(module, iter(batches))  # fmt: skip
                summary = RunFolder(folder).read_summary()
            _, first, plain, later = module.peaks
            peaks = [f"{peak / 1e9:.2f}" for peak in (plain, first, later)]
            yield [name, precision, budget, *peaks, summary["probed"]["head"]["checked"]]


class Kernels(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


def kernel_rows() -> Iterator[list[object]]:
    """One block and the head of `te_llama_1b`, on a micro-batch of one of 8 ranks. Step 2 is probed, and 1 is not."""
    shape = ("recipe=te_llama_1b", "model.n_layers=1", "data.tokenizer=bytes", "trainer.accelerator=cpu")
    one = (
        "data.batch_size=1",
        "trainer.accumulate_grad_batches=1",
        "trainer.precision=bf16",
        "trainer.strategy=fsdp",
    )
    step, counts = trainer_step(None, *shape, *one, "guards.probe.every_n_steps=2"), []
    step()
    for _ in range(2):
        with Kernels() as kernels:
            step()
        counts.append(kernels.count)
    yield [counts[0], counts[1] - counts[0]]


HEALTHY = {
    "bf16": ("recipe=te_llama",),
    **{
        f"FP8, {kind}": ("recipe=te_llama_fp8", f"model.fp8={kind}")
        for kind in ("current", "delayed", "block")
    },
}
INPUTS = {
    "whole": (),
    "cut": ("guards.probe.memory_budget_gb=0.002",),
    "batches of one": ("data.batch_size=1",),
    "cut batches of one": ("data.batch_size=1", "guards.probe.memory_budget_gb=0.002"),
}


def healthy_rows(seeds: range, steps: int = 45) -> Iterator[list[object]]:
    """Each seed has one kind of input, in each precision. A probe is one comparison of a block or of the head."""
    for name, recipe in HEALTHY.items():
        ratios, events = [], []
        for seed in seeds:
            sizes = [*INPUTS.values()][seed % len(INPUTS)]
            with warnings.catch_warnings(action="ignore"):
                done = run(*recipe, *SMALL, *sizes, f"seed={seed}", f"trainer.max_steps={steps}")
            ratios += [series.values for key, series in done.series.items() if key.startswith("divergence/")]
            events += [f"seed {seed}, step {e['step']}" for e in done.events if e["kind"] == "divergence"]
        every = np.concatenate(ratios)
        yield [name, len(every), f"{np.median(every):.1f}", f"{every.max():.1f}", "; ".join(events) or "none"]


def smollm2() -> None:
    import transformer_engine.pytorch as te
    from transformer_engine.pytorch.attention import RotaryPositionEmbedding
    from transformers import AutoModel

    model = AutoModel.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32)
    config, length = model.config, 512
    layer = te.TransformerLayer(
        config.hidden_size, config.intermediate_size, config.num_attention_heads,
        num_gqa_groups=config.num_key_value_heads, layernorm_epsilon=config.rms_norm_eps, normalization="RMSNorm",
        activation="swiglu", bias=False, attn_input_format="bshd", device="cpu",
    ).eval()  # fmt: skip
    x = torch.randn(1, length, config.hidden_size)
    table: dict[str, Any] = {}
    for _ in range(2):
        angles, start = RotaryPositionEmbedding(config.head_dim, **table)(length), time.perf_counter()
        result = guardtrain.check_parity(layer, model.layers[3], x, te_kwargs={"rotary_pos_emb": angles})
        print(f"{result}\n{time.perf_counter() - start:.1f} s on {torch.get_num_threads()} thread(s)\n")
        table |= result.fixes


def swap_rows(count: int) -> Iterator[list[object]]:
    import transformer_engine.pytorch as te

    for number, precision in enumerate(("fp32", "fp32, with TE in TF32", "bf16"), 1):
        right, matmul = [0, 0, 0], "tf32" if "TF32" in precision else None
        for seed in range(10**6 * number, 10**6 * number + count):
            swap = draw_swap(te, seed, torch.bfloat16 if precision == "bf16" else torch.float32)
            with te_reference.emulate_tf32() if matmul else contextlib.nullcontext():
                result = guardtrain.check_parity(swap.layer, swap.block, swap.x, matmul=matmul)
            right[len(swap.fixes)] += mistakes_in(result) == (len(swap.fixes), swap.fixes)
        yield [precision, *(f"{each} of {count // 3}" for each in right)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["head", "kernels", "healthy", "smollm2", "swaps"])
    parser.add_argument("--first-seed", type=int, default=1000, help="of the 20 for `healthy`")
    options = parser.parse_args()
    what = options.what
    quieten()
    if what == "head":
        peaks = ["Unprobed", "First probe", "A later one"]
        print_table(["Head", "Precision", "Budget, GB", *peaks, "Checked"], head_rows())
        return
    te_reference.install()
    if what == "kernels":
        measure_and_exit(["In a step", "More in a probed one"], kernel_rows())
    elif what == "healthy":
        seeds = range(options.first_seed, options.first_seed + 20)
        print_table(["Precision", "Probes", "Median ratio", "Highest", "Divergences"], healthy_rows(seeds))
    elif what == "smollm2":
        smollm2()
    else:
        print_table(["Precision", "No wrong setting", "One", "Two"], swap_rows(300))


if __name__ == "__main__":
    main()
