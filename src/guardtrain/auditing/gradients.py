"""Checks that the loss and the gradients agree on which weights matter."""

from collections.abc import Collection, Sequence
from functools import partial

import torch
from torch import Tensor

from guardtrain.auditing import changes, constants
from guardtrain.auditing.changes import Pass
from guardtrain.auditing.subject import JITTER, Baseline, CannotTell, Finding, Subject
from guardtrain.auditing.trace import Key
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import named_modules
from guardtrain.numerics.norms import sample
from guardtrain.parity.noise import ENOUGH
from guardtrain.records.mistake import some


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
    """Each module that holds a matrix gets a fixed input, so that only its own weights can change its result."""
    names = {
        name.rpartition(".")[0]: name
        for name, w in subject.weights.items()
        if w.ndim > 1 and subject.plain.has_gradient(name)
    }
    isolated = Baseline(subject, (JITTER, partial(_isolating, modules={*names})), subject.plain.eps)
    other = isolated.run(partial(changes.moved, size=1.0))
    results: dict[str, bool] = {}
    for key, value in isolated.reference.values.items():
        again = other.values.get(key)
        if (
            key.kind == "out"
            and key.name in names
            and again
            and again.shape == value.shape
            and value.excerpt.numel() >= ENOUGH
        ):
            results[key.name] = results.get(key.name, True) and not isolated.differs(key, again)
    if not results:
        raise CannotTell("no module that holds a matrix is called")
    stale = [names[module] for module, is_same in results.items() if is_same]
    if not stale:
        return None
    return Finding(
        stale[0],
        f"Changing {some(stale)} changes nothing, in spite of a gradient. The forward pass uses a stale copy. "
        "Refresh any cached or quantised copy after each update.",
    )


def _isolating(run: Pass, modules: Collection[str]) -> None:
    def at_edge(key: Key, tensor: Tensor) -> Tensor:
        is_input = key.kind == "in" and key.name in modules and key.part == 0
        return tensor * 0 + changes.random_like(torch.ones_like(tensor), key) if is_input else tensor

    run.tracer.at_edge = at_edge
