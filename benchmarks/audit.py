"""What does the audit find in transformers, is each finding true, and what does an audit cost?

python -m benchmarks.audit zoo [NAME ...]    tiny models of every architecture that the installed release has
python -m benchmarks.audit size              SmolLM2-135M, and ten times the layers
"""

import argparse
import copy
import multiprocessing
import resource
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import guardtrain
from benchmarks import architectures
from benchmarks.harness import print_table
from guardtrain.records.audit import Report
from guardtrain.trainer.data.readers import builtin_text

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
Batch = dict[str, Tensor]

# Direct experiments, which use nothing of the audit. They change tokens, and look at the logits.


def logits_of(model: nn.Module, batch: Batch) -> Tensor:
    with torch.no_grad():
        return model(**{key: x.double() if x.is_floating_point() else x for key, x in batch.items()}).logits


def changes(model: nn.Module, batch: Batch, other: Batch, watched: Tensor) -> bool:
    model = copy.deepcopy(model).double().eval()
    for weight in model.parameters():  # at the first weights, a leak can be below any rounding
        weight.data += 0.1 * torch.randn_like(weight)
    one, two = (logits_of(model, each)[:, -watched.shape[1] :][watched] for each in (batch, other))
    return bool((one - two).abs().max() > 1e-12 * one.abs().max())


def sees_later_tokens(model: nn.Module, batch: Batch) -> bool:
    """The first row has no padding. A decoder's inputs are made of its labels."""
    key = "labels" if model.config.is_encoder_decoder else "input_ids"
    tokens = batch[key]
    is_first, positions = torch.arange(len(tokens))[:, None] == 0, torch.arange(tokens.shape[1])
    others = {
        cut: batch | {key: tokens.masked_fill(is_first & (positions >= cut), 7)} for cut in positions[1:]
    }
    return any(changes(model, batch, other, is_first & (positions < cut)) for cut, other in others.items())


def attentions_differ(model: nn.Module, batch: Batch) -> bool:
    fused = logits_of(model.double().eval(), batch)
    model.set_attn_implementation("eager")
    return not torch.allclose(fused, logits_of(model, batch), atol=1e-6)


def sees_padding(model: nn.Module, batch: Batch) -> bool:
    real = batch["attention_mask"].bool()
    return changes(model, batch, batch | {"input_ids": batch["input_ids"].where(real, 7)}, real)


def entropy(model: nn.Module, batch: Batch, shift: int) -> tuple[float, float, int]:
    """The model's own loss, that of its logits against the labels so many places on, and the number of classes."""
    with torch.no_grad():
        output = model.eval()(**batch)
    labels = batch["labels"]
    logits = output.logits[:, -labels.shape[1] :][:, : labels.shape[1] - shift]
    return output.loss.item(), F.cross_entropy(logits.mT, labels[:, shift:]).item(), logits.shape[-1]


def has_wrong_shift(model: nn.Module, batch: Batch) -> bool:
    """A decoder shifts its inputs, and any other model its labels."""
    own, right, _ = entropy(model, batch, 0 if model.config.is_encoder_decoder else 1)
    return abs(own - right) > 1e-5


def has_huge_loss(model: nn.Module, batch: Batch) -> bool:
    own, _, classes = entropy(model, batch, 0)
    return own > 2 * torch.tensor(classes).log().item()


EXPERIMENTS: dict[str, Callable[[nn.Module, Batch], bool]] = {
    "later tokens": sees_later_tokens,
    "padding": sees_padding,
    "labels": has_wrong_shift,
    "first loss": has_huge_loss,
    "attention": attentions_differ,
}
"""A finding of any other topic counts as false."""


def audited(model: nn.Module, batch: Batch) -> Report:
    return guardtrain.audit(model, lambda batch: model(**batch).loss, batch)


def prepared(name: str, side: str) -> tuple[nn.Module, Batch]:
    """With no padding there is no mask either, and many models then take another path."""
    model, batch = architectures.build(name, "left" if side == "left" else "right")
    if side == "none" and "attention_mask" in batch:
        length = int(batch.pop("attention_mask").sum(1).min())
        batch = {key: x[:, :length].contiguous() if x.ndim == 2 else x for key, x in batch.items()}
    return model, batch


def zoo(names: Sequence[str]) -> None:
    found: dict[tuple[str, bool], dict[str, None]] = defaultdict(dict)
    checked: dict[str, set[str]] = defaultdict(set)
    for name in names:
        for side, dtype in (("right", torch.float32), ("left", torch.bfloat16), ("none", torch.float32)):
            model, batch = prepared(name, side)
            narrow = {key: x.to(dtype) if x.is_floating_point() else x for key, x in batch.items()}
            try:
                model.to(dtype)(**narrow).loss.backward()
            except RuntimeError:  # the model itself does not train so
                continue
            report = audited(model, narrow)
            for topic in report.checked:
                checked[topic].add(name)
            for topic in (each["topic"] for each in report.findings):
                is_true = topic in EXPERIMENTS and EXPERIMENTS[topic](*prepared(name, side))
                found[topic, is_true][name] = None
    rows = [
        [topic, "yes" if is_true else "no", ", ".join(found[topic, is_true])]
        for topic, is_true in sorted(found)
    ]
    print_table(["Finding", "Confirmed", "Models"], rows)
    false = {name for (_, is_true), models in found.items() for name in models if not is_true}
    print(
        f"transformers {transformers.__version__}: {len(false)} of {len(names)} models have a false finding."
    )
    print("Checked in:", ", ".join(f"{topic} {len(models)}" for topic, models in checked.items()))


def cost(dtype: torch.dtype, is_audited: bool) -> tuple[float, float, str]:
    """Seconds and the process's peak memory in GB. The step has no optimizer, whose state would flatter the audit."""
    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    tokens = tokenizer(builtin_text()[:3000], return_tensors="pt").input_ids[0, :256].view(2, 128)
    batch, start, outcome = {"input_ids": tokens, "labels": tokens}, time.perf_counter(), ""
    if is_audited:
        report = audited(model, batch)
        outcome = f"{report.passes} passes, {len(report.checked)} checks, {len(report.findings)} findings"
    else:
        model(**batch).loss.backward()
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, outcome


class WrongSilu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return F.silu(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * ctx.saved_tensors[0].sigmoid()


def passes(layers: int, is_broken: bool) -> str:
    model, batch = architectures.build("LlamaForCausalLM")
    model = type(model)(type(model.config)(**model.config.to_dict() | {"num_hidden_layers": layers}))
    if is_broken:
        model.model.layers[1].mlp.act_fn.forward = WrongSilu.apply
    report = audited(model, batch)
    return " ".join([str(report.passes), *(f"({each['where']})" for each in report.findings)])


def size() -> None:
    rows = []
    for dtype in (torch.float32, torch.bfloat16):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            (step, step_memory, _), (seconds, memory, outcome) = pool.map(cost, [dtype] * 2, [False, True])
        rows.append(
            [
                dtype,
                outcome,
                f"{seconds:.0f} s",
                f"{seconds / step:.0f}",
                f"{memory:.1f} GB",
                f"{memory / step_memory:.1f}",
            ]
        )
    print_table(["SmolLM2-135M", "Audit", "Time", "In steps", "Memory", "In steps"], rows)
    print_table(
        ["Passes", "3 layers", "30 layers"],
        [
            [title, passes(3, is_broken), passes(30, is_broken)]
            for title, is_broken in (("Healthy", False), ("A wrong backward", True))
        ],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["zoo", "size"])
    parser.add_argument("names", nargs="*", metavar="NAME")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    zoo(options.names or architectures.names()) if options.part == "zoo" else size()
