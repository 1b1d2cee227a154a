"""Checks that the loss and the gradients agree on which weights matter."""

from collections.abc import Sequence
from functools import partial

import torch

from guardtrain.auditing import changes, constants
from guardtrain.auditing.subject import JITTER, CannotTell, Finding, Subject
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import named_modules
from guardtrain.numerics.norms import sample
from guardtrain.records.mistake import some

_COARSE = 1e-3
"""With a gradient below this share of the loss, a move may change the loss by less than its last bit."""


def no_gradient(subject: Subject) -> Finding | None:
    """Only a weight that the loss depends on counts, so an unused head is no mistake."""
    wide, weights, modules = subject.wide(), subject.weights, named_modules(subject.model)
    others = [subject.run(JITTER, backward=True, batch=i) for i in range(1, len(subject.batches))]
    traces = [subject.plain, subject.precision.trace, *others]
    trained = {name for name in weights if any(trace.has_gradient(name) for trace in traces)}

    def fingerprint(name: str) -> object:
        return weights[name].shape, *sample(shards.local(weights[name]))[:16].tolist()

    # A copy of a weight that does train is a target or a teacher, and so is a module in eval mode.
    originals = set(map(fingerprint, trained))
    suspects = [
        name
        for name in weights
        if fingerprint(name) not in originals and modules[name.rpartition(".")[0]].training
    ]

    def first_to_matter(names: Sequence[str]) -> str | None:
        move, half = partial(changes.moved, size=0.1, names=names), len(names) // 2
        if not wide.loss_differs(wide.run(move)):
            return None
        if half:
            return first_to_matter(names[:half]) or first_to_matter(names[half:])
        # A weight behind a ReLU that is off has no gradient there, and gets one nearby.
        return None if subject.run(*wide.changes, move, backward=True).has_gradient(names[0]) else names[0]

    found = first_to_matter(suspects) if suspects else None
    if found is None:
        return None
    if found.rpartition(".")[0] in wide.run(constants.recording).extras["constants"].estimators:
        raise CannotTell(f"{found} gets its gradient from an estimator, which gives none on this batch")
    count = f" (trainable weights without one: {len(suspects)})" if suspects[1:] else ""
    return Finding(
        found,
        f"The loss depends on {found}, but it gets no gradient{count}. Look for detach, no_grad or rounding, and for "
        "reentrant checkpointing of a block whose input needs no gradient. To freeze it, set requires_grad=False.",
    )


def stale_weights(subject: Subject) -> Finding | None:
    """Copies that are kept outside autograd leave no trace in its graph. If all are stale, a move does nothing."""
    plain = subject.as_given.reference
    names = [name for name, weight in subject.weights.items() if plain.has_gradient(name) and weight.ndim > 1]
    if not names:
        raise CannotTell("no matrix has a gradient")
    # A loss can be too coarse to show the change. The gradient then does.
    if subject.as_given.run(partial(changes.moved, size=0.1, names=names)).means != plain.means:
        return None
    if torch.tensor([size for key, size in plain.means.items() if key != "loss"]).norm() < _COARSE * abs(
        plain.loss
    ):
        raise CannotTell("the loss is so large that rounding hides a change of the weights")
    return Finding(
        names[0],
        f"Changing {some(names)} does not change the loss, in spite of a gradient. The forward pass uses stale "
        "copies. Refresh any cached or quantised copy after each update.",
    )
