"""Checks that the loss and the gradients agree on which weights matter."""

from collections.abc import Collection, Sequence
from functools import partial

import torch
from torch import Tensor

from guardtrain.auditing import changes, constants
from guardtrain.auditing.baseline import Baseline
from guardtrain.auditing.changes import Pass
from guardtrain.auditing.subject import JITTER, Subject
from guardtrain.auditing.trace import Key
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import named_modules
from guardtrain.numerics.norms import sample
from guardtrain.parity.noise import ENOUGH
from guardtrain.records.audit import CannotTell, Finding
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


def detached_term(subject: Subject) -> Finding | None:
    """A constant that is added to the loss, and changes with the weights, was meant to train them."""
    wide, layers = subject.wide(), {name.rpartition(".")[0] for name in subject.weights}

    def constants_at_the_end(*more: changes.Change) -> list[tuple[constants.Call, float]]:
        trace = wide.run(*more, partial(constants.recording, keeps_checkpoints=True))
        last = max((n for n, key in enumerate(trace.crossings) if key.name in layers - {""}), default=-1)
        calls = [call for call in trace.extras["constants"].calls if call.is_scalar and call.crossings > last]
        return [(call, float(value)) for call in calls for value in call.constants]

    trained = [name for name in subject.weights if subject.precision.trace.has_gradient(name)]
    first = constants_at_the_end()
    second = constants_at_the_end(partial(changes.moved, size=0.1, names=trained)) if first else []
    if len(first) != len(second):
        raise CannotTell("the loss has other terms when the weights move")
    moving = [(call, one) for (call, one), (_, other) in zip(first, second, strict=True) if one != other]
    added = [(call, value) for call, value in moving if "add" in call.function or call.function == "stack"]
    # To add one detached value and subtract another is how a loss gets the gradient of a surrogate.
    if not added or any("sub" in call.function for call, _ in moving):
        return None
    return Finding(
        added[0][0].owner,
        f"A term of the loss (about {added[0][1]:.2g}) depends on the weights, and sends them no gradient. Look for "
        "detach or item, and for a value that is collected inside a reentrant checkpoint.",
    )


def stale_weights(subject: Subject) -> Finding | None:
    """Each module that holds a matrix gets a fixed input, so that only its own weights can change its result."""
    matrices = [
        name
        for name, weight in subject.weights.items()
        if weight.ndim > 1 and subject.plain.has_gradient(name)
    ]
    names = {name.rpartition(".")[0]: name for name in matrices}

    def unmoved(modules: Collection[str], eps: float, *more: changes.Change) -> list[str]:
        isolated = Baseline(subject.run, (*more, JITTER, partial(_isolating, modules=modules)), eps)
        other, has_moved = isolated.run(partial(changes.moved, size=1.0)), dict[str, bool]()
        for key, value in isolated.reference.values.items():
            again = other.values.get(key)
            if key.kind == "out" and key.name in modules and again and value.excerpt.numel() >= ENOUGH:
                has_moved[key.name] = (
                    has_moved.get(key.name) or again.shape != value.shape or isolated.differs(key, again)
                )
        if not has_moved:
            raise CannotTell("no module that holds a matrix returns enough values")
        return [name for name in has_moved if not has_moved[name]]

    # An alias of a weight sees it move only in the user's own precision, and a small effect shows only in a wide one.
    suspects = unmoved([*names], subject.plain.eps)
    if suspects:
        suspects = unmoved(suspects, subject.precision.eps, *subject.precision.changes)
    stale = [names[name] for name in suspects]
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
