"""Checks on what enters torch's cross-entropies. With a loss that is computed in another way, they cannot tell."""

import math

import torch

from guardtrain.auditing.subject import Subject
from guardtrain.auditing.trace import Prediction, Trace
from guardtrain.records.audit import CannotTell, Finding

_UNEQUAL = 1.05
"""Weights that differ by less than this factor count as equal."""


def _entropies(trace: Trace) -> list[Prediction]:
    found = [each for each in trace.predictions if each.function != "gather" and each.counts.any()]
    if not found:
        raise CannotTell("the loss is not one of torch's cross-entropies")
    return found


def probabilities(subject: Subject) -> Finding | None:
    for prediction in _entropies(subject.plain):
        takes_logs = prediction.function == "nll_loss"
        if prediction.classes > 1 and (
            prediction.given == "probabilities" or (prediction.given and takes_logs)
        ):
            fix = (
                "Put log_softmax alone before it"
                if takes_logs
                else "Leave out the softmax or sigmoid before it"
            )
            wanted = "the logarithms of probabilities" if takes_logs else "logits"
            return Finding(
                prediction.given_by,
                f"{prediction.function} is given {prediction.given}, and expects {wanted}. {fix}.",
            )
    return None


def _is_contrastive(targets: torch.Tensor | None) -> bool:
    """Then each row's target is its partner's row, or all have theirs first. A low temperature makes the loss high."""
    if targets is None or len(targets) < 3:
        return False
    return bool((targets.diff() % len(targets) == 1).all() or not targets.any())


def first_loss(subject: Subject) -> Finding | None:
    for prediction in _entropies(subject.plain):
        mean, guessing = prediction.losses[prediction.counts].mean().item(), math.log(prediction.classes)
        if mean > max(1.5 * guessing, guessing + 3) and not _is_contrastive(prediction.targets):
            return Finding(
                None,
                f"The first loss is {mean:.3g}, where guessing among {prediction.classes:,} classes gives "
                f"{guessing:.3g}. Give the last layer, and an embedding that is tied to it, small first values. If the "
                "model is pretrained, check that its weights were loaded and its tokenizer fits.",
            )
    return None


def micro_batches(subject: Subject) -> Finding | None:
    """A mean of means: each micro-batch has the same weight, however many targets it has."""
    if len(subject.batches) < 2:
        raise CannotTell("there is only one")
    counts, totals = [], []
    for batch in range(len(subject.batches)):
        found = _entropies(subject.run(backward=True, batch=batch) if batch else subject.plain)
        weights = torch.cat([each.weights[each.counts] for each in found if each.classes == found[0].classes])
        counts.append(len(weights))
        totals.append(weights.sum().item())
    if max(counts) < _UNEQUAL * min(counts) and len(set(counts)) > 1:
        raise CannotTell("they have almost the same number of targets")
    if len(set(counts)) == 1 or not 0 < max(totals) < 1.01 * min(totals):
        return None
    return Finding(
        None,
        f"A target weighs {max(counts) / min(counts):.2g} times as much in one micro-batch as in another, since each "
        "takes its own mean. Sum the losses, and divide by the number of targets in the whole step.",
    )
