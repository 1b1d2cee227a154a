"""`guardtrain.audit`, and its report."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from guardtrain.auditing import gradients, predictions
from guardtrain.auditing.subject import CannotTell, Subject
from guardtrain.errors import InputError, choices
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import unwrapped
from guardtrain.records.mistake import Mistake

CHECKS: dict[str, Callable[[Subject], Mistake | None]] = {
    "first loss": predictions.first_loss,
    "later tokens": predictions.later_tokens,
    "no gradient": gradients.no_gradient,
    "stale weights": gradients.stale_weights,
}


@dataclass
class Report:
    findings: list[dict[str, Any]] = field(default_factory=list)
    """Each has a `topic`, the name of a weight or None as its `where`, and a `message`."""
    checked: list[str] = field(default_factory=list)
    not_checked: dict[str, str] = field(default_factory=dict)
    """Why, for each topic that the audit could not judge."""

    @property
    def ok(self) -> bool:
        return not self.findings

    def __str__(self) -> str:
        lines = [f"{each['topic']}: {each['message']}" for each in self.findings] or ["Nothing was found."]
        lines.append(f"Checked: {', '.join(self.checked) or 'nothing'}.")
        lines += [f"Not checked: {topic}, because {reason}." for topic, reason in self.not_checked.items()]
        return "\n".join(lines)


def audit(
    model: nn.Module, loss_fn: Callable[[Any], Tensor], *micro_batches: Any, ignore: Iterable[str] = ()
) -> Report:
    """Test a training step before the run, for mistakes that never cause a NaN.

    It finds a first loss far above that of guessing, a language model that can see later tokens, weights that
    matter and get no gradient, and a forward pass that does not read its weights. To do so it calls `loss_fn` many
    times. The weights, gradients, buffers and global random streams are left as they were. With several ranks,
    all of them call it.

    Example:
        def loss_fn(batch):
            return torch.nn.functional.mse_loss(model(batch[0]), batch[1])

        report = guardtrain.audit(model, loss_fn, next(iter(loader)))
        assert report.ok, report

    Args:
        model: What `loss_fn` calls, in the mode in which it trains.
        loss_fn: Takes a batch and returns its loss, as in `GuardedLoop`.
        *micro_batches: One real batch, or several.
        ignore: Topics that are not checked, for what you do on purpose.

    Returns:
        A report that prints well. It has `ok`, and `findings` with a `topic`, a `where` and a `message` each.
    """
    if not isinstance(model, nn.Module) or not callable(loss_fn) or not micro_batches:
        raise InputError("audit takes a model, a loss function and at least one batch, in that order.")
    ignored = [ignore] if isinstance(ignore, str) else list(ignore)
    for topic in ignored:
        if topic not in CHECKS:
            raise InputError(f"{topic!r} is not a topic of the audit. {choices(topic, CHECKS)}")

    subject, report = Subject(unwrapped(model), loss_fn, micro_batches), Report()
    shards.gather_on(subject.device)
    for topic, check in CHECKS.items():
        if topic in ignored:
            continue
        try:
            found = next(filter(None, shards.gather(check(subject))), None)
        except CannotTell as reason:
            report.not_checked[topic] = str(reason)
            continue
        report.checked.append(topic)
        if found:
            report.findings.append({"topic": topic, "where": found.where, "message": found.message})
    return report
