"""Checks that the loss and the gradients agree on which weights matter."""

from collections.abc import Sequence

from guardtrain.auditing.subject import CannotTell, Result, Subject
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import named_modules
from guardtrain.records.mistake import Mistake, some

_COARSE = 1e-3
"""With a gradient below this share of the loss, a nudge may move the loss by less than its last bit."""


def _repeated(subject: Subject) -> Result:
    first = subject.run(subject.batches)
    if subject.run(subject.batches).losses != first.losses:
        raise CannotTell("the step gives another loss, or NaN, when it runs again")
    return first


def no_gradient(subject: Subject) -> Mistake | None:
    """Only a weight that the loss depends on counts, so an unused head is no mistake."""
    plain, weights, modules = _repeated(subject), subject.weights, named_modules(subject.model)

    def fingerprint(name: str) -> object:
        return weights[name].shape, *shards.gather(shards.local(weights[name]).detach().float().norm().item())

    # A copy of a weight that does train is a target or a teacher, and so is a module in eval mode.
    originals = {fingerprint(name) for name in weights if plain.has_gradient(name)}
    suspects = [
        name
        for name in weights
        if not plain.has_gradient(name) and fingerprint(name) not in originals
        if modules[name.rpartition(".")[0]].training
    ]

    def first_to_matter(names: Sequence[str]) -> str | None:
        """By itself. Two factors that are both zero matter together, and their true gradient is zero."""
        with subject.nudged(names):
            nudged = subject.run(subject.batches)
        half = len(names) // 2
        # A weight at a minimum of the loss has no gradient there, and gets one beside it.
        if nudged.losses == plain.losses or (not half and nudged.has_gradient(names[0])):
            return None
        return (first_to_matter(names[:half]) or first_to_matter(names[half:])) if half else names[0]

    found = first_to_matter(suspects) if suspects else None
    if found is None:
        return None
    others = f" (trainable weights without one: {len(suspects)})" if suspects[1:] else ""
    message = (
        f"The loss depends on {found}, but it gets no gradient{others}. Look for detach, no_grad or rounding "
        "on the way, or for reentrant checkpointing of a block whose input needs no gradient. If it is meant "
        "to be frozen, set requires_grad=False."
    )
    return Mistake("no gradient", "backward", found, message)


def stale_weights(subject: Subject) -> Mistake | None:
    """Copies that are kept outside autograd leave no trace in its graph. If all are stale, a nudge does nothing."""
    plain = _repeated(subject)
    names = [name for name, weight in subject.weights.items() if plain.has_gradient(name) and weight.ndim > 1]
    if not names:
        raise CannotTell("no matrix has a gradient")
    with subject.nudged(names):
        nudged = subject.run(subject.batches)
    # A loss can be too coarse to show the change. The gradient then does.
    if nudged.losses != plain.losses or nudged.grad_norms != plain.grad_norms:
        return None
    size = max(sum(each.get(name, 0) for name in names) for each in plain.grad_norms)
    if size < _COARSE * max(map(abs, plain.losses)):
        raise CannotTell("the loss is so large that rounding hides a change of the weights")
    message = (
        f"Changing {some(names)} does not change the loss, in spite of a gradient. The forward pass uses stale "
        "copies. Refresh any cached or quantised copy after each update."
    )
    return Mistake("stale weights", "forward", names[0], message)
