"""Refuses a user's block or model that cannot be trained as it is, before the first step.

Some breaches would raise later anyway, and get a clear message here. The others would not. A model that sees
later tokens has a fine loss and is useless, and one with hidden state can be neither replayed nor resumed.
"""

import math
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from guardtrain.auditing.changes import Pass
from guardtrain.auditing.influence import later_tokens
from guardtrain.auditing.run import run_checks
from guardtrain.auditing.subject import Subject
from guardtrain.errors import InputError
from guardtrain.numerics import rng, shards
from guardtrain.numerics.buffers import Buffers
from guardtrain.records.audit import Finding
from guardtrain.records.console import say
from guardtrain.trainer.config import RunConfig

_LIBRARIES = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]))
_TOKENS = 16
"""The audit needs about so many, to see that the targets are the next tokens."""
_ORDERS = 16
"""How many passes look for blocks that are left out at random. A rare one can still be missed."""
_BREACHES = {
    "state": "gives another result for the same input, weights, buffers and seed, so it can be neither replayed nor "
    "resumed. Keep what it changes in a buffer, and draw from the global generators.",
    "causal": "is not causal: its logits depend on later tokens. Mask those, as with is_causal=True, and pad "
    "convolutions on the left.",
}


@contextmanager
def explaining(key: str, failure: str) -> Iterator[None]:
    """Turns any error of the user's code into one line, with the place in that code."""
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        last = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)][-1:] or frames[-1:]
        reason = " ".join(str(error).split())
        raise InputError(
            f"{key} {failure}: {type(error).__name__} at {last[0].filename}:{last[0].lineno}: {reason}"
        ) from None


def check_weights(key: str, module: Any) -> None:
    """Refuse a module whose weights have no values, or that keeps layers where torch does not find them."""
    if not isinstance(module, nn.Module):
        raise InputError(f"{key} gave a {type(module).__name__}. It must be a torch.nn.Module.")
    for name, weight in module.named_parameters():
        if nn.parameter.is_lazy(weight) or weight.is_meta:
            raise InputError(
                f"{key} leaves {name} without values. Give it its size and its values in __init__."
            )
    registered = set(module.modules())
    for prefix, parent in module.named_modules():
        for name, value in vars(parent).items():
            if not isinstance(value, dict | list | tuple):
                continue
            members = value.values() if isinstance(value, dict) else value
            strays = (each for each in members if isinstance(each, nn.Module) and each not in registered)
            if any(weight.requires_grad for stray in strays for weight in stray.parameters()):
                raise InputError(
                    f"{key} keeps layers in the plain {type(value).__name__} {f'{prefix}.{name}'.lstrip('.')}, "
                    "where they are neither trained nor saved. Use nn.ModuleList or nn.ModuleDict."
                )


def hidden_state(output: Any, x_BTD: Tensor) -> Tensor:
    """Take the new hidden state out of what a block returned for `x_BTD`, and check it."""
    y_BTD = _first(output)
    if not isinstance(y_BTD, Tensor) or y_BTD.shape != x_BTD.shape:
        raise InputError(
            f"model.block returned {_describe(y_BTD)} for an input of shape {list(x_BTD.shape)}. "
            "It must return a tensor of the same shape: [batch, tokens, model.dim]."
        )
    if x_BTD.requires_grad and torch.is_grad_enabled() and not y_BTD.requires_grad:
        raise InputError(
            "model.block returned a tensor that has no gradient. Look for detach() or no_grad()."
        )
    return y_BTD


def logits(output: Any, tokens_BT: Tensor, vocab_size: int) -> Tensor:
    """Take the logits out of what a model returned for `tokens_BT`, and check them. The vocabulary may be padded."""
    logits_BTV = _first(getattr(output, "logits", output))
    if not isinstance(logits_BTV, Tensor) or logits_BTV.shape[:-1] != tokens_BT.shape:
        raise InputError(
            f"model.module returned {_describe(logits_BTV)} for tokens of shape {list(tokens_BT.shape)}. "
            "It must return the logits of every position: [batch, tokens, model.vocab_size]."
        )
    if logits_BTV.shape[-1] < vocab_size:
        raise InputError(
            f"model.module gives {logits_BTV.shape[-1]} logits a token, and model.vocab_size is {vocab_size}. "
            "Make them agree."
        )
    return logits_BTV


def _first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) and output else output


def _describe(value: Any) -> str:
    return f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def check_passes(model: nn.Module, run: RunConfig, device: torch.device) -> None:
    """Refuse a model that sees later tokens, or that gives two results for one input. It is an audit of two checks."""
    if not run.model.check:
        return
    key, length = f"model.{run.model.own_key}", run.data.seq_len
    # FP8 needs a round number of tokens.
    rows = run.micro_batch_size if run.model.fp8 else math.ceil(_TOKENS / length)
    text = torch.randint(
        run.model.vocab_size, (rows, length + 1), generator=torch.Generator().manual_seed(0)
    ).to(device)

    def loss_fn(text: Tensor) -> Tensor:
        losses_BT = model(text[:, :-1], text[:, 1:])
        if not losses_BT.requires_grad:
            raise InputError(f"{key} returned logits that have no gradient. Look for detach() or no_grad().")
        return losses_BT.mean()

    with explaining(key, f"fails on a sequence of {length} tokens"), rng.forked(device):
        if run.trainer.strategy == "fsdp" and run.trainer.world_size > 1 and run.model.own_key == "module":
            _check_order(model, text[:, :-1])
        report = run_checks(model.train(), loss_fn, [text], {"state": _hidden_state, "causal": later_tokens})
    if "causal" in report.not_checked and report.ok and shards.rank() == 0:
        say(f"Whether {key} is causal could not be checked, because {report.not_checked['causal']}.")
    for found in report.findings:
        place = f" The first sign of it is in {found['where']}." if found["where"] else ""
        raise InputError(
            f"{key} {_BREACHES[found['topic']]}{place} To train it as it is, set model.check=false."
        )


def _after_another_pass(run: Pass) -> None:
    """Only what a checkpoint holds goes back in between."""
    buffers = Buffers(run.model)
    buffers.save()
    run.loss_fn(run.batch)
    buffers.restore()


def _hidden_state(subject: Subject) -> Finding | None:
    baseline = subject.as_given
    key = baseline.first_to_vary(_after_another_pass)
    return Finding(baseline.owner(key), "It has hidden state.") if key else None


def _check_order(model: nn.Module, tokens_BT: Tensor) -> None:
    """FSDP gathers a block as it is called, so ranks that called different ones would crash or hang."""
    orders: list[list[nn.Module]] = []
    with ExitStack() as stack, torch.no_grad():
        for unit in (module for module in model.train().modules() if isinstance(module, FSDPModule)):
            stack.enter_context(unit.register_forward_pre_hook(lambda unit, _: orders[-1].append(unit)))
        for attempt in range(_ORDERS):
            rng.seed(f"order/{attempt}", tokens_BT.device)
            orders.append([])
            model(tokens_BT)
    if any(order != orders[0] for order in orders):
        raise InputError(
            "model.module leaves out blocks at random, and under FSDP every rank must call the same ones. "
            "Call each block and drop its result, or set trainer.strategy=ddp."
        )
