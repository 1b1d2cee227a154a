"""Checks on what a classifier or a language model predicts: its first loss, and whether it can see later tokens.

Both run one micro-batch and watch the calls of `embedding` and `cross_entropy`, so they know nothing of the
model. With a loss that is computed in another way, they cannot tell.
"""

import math
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from guardtrain.auditing.subject import CannotTell, Subject
from guardtrain.numerics import shards
from guardtrain.parity.modes import argument
from guardtrain.records.mistake import Mistake

_ROWS = 1024
"""Losses are computed for this many tokens at a time, since a second copy of all logits may not fit."""
_LEAK, _LEAK_IN_FP32 = 0.05, 1e-3
"""How much of its effect on later tokens a change must have on an earlier one. Rounding has less."""


class _Watch(TorchFunctionMode):
    """Notes the tokens that are embedded, and each target with its loss. It can turn the later embeddings over."""

    def __init__(self, turned: tuple[int, int] | None = None) -> None:
        """`turned` is the number of a call of `embedding`, and the axis along which its text runs."""
        super().__init__()
        self._turned, self.classes, self.is_narrow = turned, 0, False
        self.tokens: list[Tensor] = []
        self.soft_loss: float | None = None
        """The mean loss, if the targets are probabilities."""
        self._targets: list[Tensor] = []
        self._losses: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.is_narrow |= isinstance(result, Tensor) and result.dtype in (torch.bfloat16, torch.float16)
        if func is F.embedding and args[0].ndim == 2:
            self.tokens.append(args[0])
            if self._turned and self._turned[0] == len(self.tokens) - 1:
                earlier, later = result.tensor_split([args[0].shape[self._turned[1]] // 2], self._turned[1])
                return torch.cat([earlier, -later], self._turned[1])
        elif func in (F.cross_entropy, F.nll_loss, F.binary_cross_entropy_with_logits):
            with torch.no_grad(), suppress(Exception):  # looking must never break a pass
                logits, targets = args[0], argument(args, kwargs, 1, "target")
                if targets.is_floating_point():
                    self.classes = logits.shape[1] if func is F.cross_entropy else 2
                    self.soft_loss = func(logits.float(), targets.float()).item()
                else:
                    self._note(logits, targets, kwargs.get("ignore_index", -100))
        return result

    def _note(self, logits: Tensor, targets: Tensor, ignored: int) -> None:
        targets = targets.flatten().masked_fill(targets.flatten() == ignored, -100)
        rows = zip(logits.movedim(1, -1).flatten(0, -2).split(_ROWS), targets.split(_ROWS), strict=True)
        self._losses += [F.cross_entropy(each.float(), wanted, reduction="none") for each, wanted in rows]
        self._targets.append(targets)
        self.classes = max(self.classes, logits.shape[1])

    def results(self) -> tuple[Tensor, Tensor]:
        """The targets, which are negative where they are ignored, and their losses."""
        return torch.cat(self._targets or [torch.zeros(0)]), torch.cat(self._losses or [torch.zeros(0)])


def _watched(subject: Subject, turned: tuple[int, int] | None = None) -> _Watch:
    watch = _Watch(turned)
    subject.run(subject.batches[:1], inside=watch)
    return watch


def first_loss(subject: Subject) -> Mistake | None:
    watch = _watched(subject)
    if not all(shards.gather(watch.classes > 1)):
        raise CannotTell("the loss is not one of torch's cross-entropies")
    targets, losses = watch.results()
    mean = losses[targets >= 0].mean().item() if watch.soft_loss is None else watch.soft_loss
    guessing = math.log(watch.classes)
    if not mean > max(1.5 * guessing, guessing + 3):
        return None
    message = (
        f"The first loss is {mean:.3g}, where guessing among {watch.classes:,} classes gives "
        f"{guessing:.3g}. Initialise the last layer, and an embedding that is tied to it, with "
        "small values, and scale the inputs. If the model is pretrained, check that its weights were loaded and "
        "its tokenizer fits."
    )
    return Mistake("first loss", "init", None, message)


def _next_token_layout(watch: _Watch) -> tuple[int, int, tuple[int, ...]] | None:
    """If the targets are the next tokens of some text: which, the axis along which it runs, and their shape."""
    targets = watch.results()[0]
    for call, tokens in enumerate(watch.tokens):
        for axis in (1, 0):
            length, count = tokens.shape[axis], tokens.shape[1 - axis]
            if length < 4 or len(targets) not in (count * length, count * (length - 1)):
                continue
            shape = (count, -1) if axis else (-1, count)
            wanted, text = targets.view(shape).movedim(axis, 1)[:, : length - 1], tokens.movedim(axis, 1)
            telling = (wanted >= 0) & (text[:, 1:] != text[:, :-1])
            if telling.sum() >= 8 and (wanted == text[:, 1:])[telling].float().mean() > 0.95:
                return call, axis, shape
    return None


def later_tokens(subject: Subject) -> Mistake | None:
    """Change the second half of the text, and see whether the losses in the first half move."""
    with subject.nudged(list(subject.weights)):  # a layer that starts at zero would hide a leak
        plain = _watched(subject)
        layout = _next_token_layout(plain)
        if not all(shards.gather(layout)) or layout is None:
            raise CannotTell("the targets are not the next tokens of an embedded text")
        call, axis, shape = layout
        repeated, turned = _watched(subject), _watched(subject, (call, axis))
    half, losses = plain.tokens[call].shape[axis] // 2, plain.results()[1]

    def changes(watch: _Watch) -> tuple[float, float]:
        """The largest at any earlier position, and the mean at the later ones."""
        again = watch.results()[1]
        if again.shape != losses.shape:
            return math.nan, math.nan
        by_position = (again - losses).abs().view(shape).mean(1 - axis)
        return by_position[:half].max().item(), by_position[half:].mean().item()

    has_fp8 = any(vars(each).get("fp8") for each in subject.model.modules())
    least = _LEAK if plain.is_narrow or has_fp8 else _LEAK_IN_FP32
    noise, (earlier, later) = changes(repeated)[0], changes(turned)
    if not all(shards.gather(noise < least * later)):
        raise CannotTell("the step gives other losses when it runs again, or the same ones for another text")
    if not earlier > max(least * later, noise / _LEAK):
        return None
    message = (
        "The model can see later tokens: changing the second half of a text changes its predictions in the first "
        "half. Its loss will fall further than it should, and it will not generate. Make the attention mask "
        "causal, and check every other layer that mixes positions."
    )
    return Mistake("later tokens", "forward", None, message)
