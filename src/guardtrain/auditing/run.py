"""`guardtrain.audit`, and its list of checks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from torch import Tensor, nn

from guardtrain.auditing import agreement, derivative, gradients, influence, predictions
from guardtrain.auditing.subject import Subject
from guardtrain.core.ranks import OutOfStep
from guardtrain.errors import InputError, cause_of
from guardtrain.records.audit import CannotTell, Finding, Report, known_topics

Check = Callable[[Subject], Finding | None]
CHECKS: dict[str, Check] = {
    "not finite": agreement.finite,
    "repeatability": agreement.repeatability,
    "uninitialised memory": agreement.uninitialised_memory,
    "recomputation": agreement.recomputation,
    "no gradient": gradients.no_gradient,
    "stale weights": gradients.stale_weights,
    "detached term": gradients.detached_term,
    "derivative": derivative.derivative,
    "later tokens": influence.later_tokens,
    "labels": influence.labels,
    "padding": influence.padding,
    "packing": influence.packing,
    "samples": influence.samples,
    "micro-batches": predictions.micro_batches,
    "probabilities": predictions.probabilities,
    "first loss": predictions.first_loss,
    "dropout in eval": agreement.dropout_in_eval,
    "precision": agreement.precision,
    "compiler": agreement.compiler,
    "attention": agreement.attention,
}


def audit(
    model: nn.Module,
    loss_fn: Callable[[Any], Tensor],
    *micro_batches: Any,
    ignore: Iterable[str] = (),
    memory_budget_gb: float | None = None,
) -> Report:
    """Test a training step before the run, for mistakes that no retry cures and that may never cause a NaN.

    It runs the step in ways that must agree, and names the first module at which they do not. So it calls `loss_fn`
    many times. The model, its gradients and the global random streams are left as they were. With several ranks, all of
    them call it.

    Example:
        def loss_fn(batch):
            return torch.nn.functional.mse_loss(model(batch[0]), batch[1])

        report = guardtrain.audit(model, loss_fn, next(iter(loader)))
        assert report.ok, report

    Args:
        model: What `loss_fn` calls, with its wrappers, and in the mode in which it trains.
        loss_fn: Takes a batch and returns its loss, as in `GuardedLoop`.
        *micro_batches: One real batch, or the micro-batches of one step.
        ignore: Topics that are not checked, for what you do on purpose.
        memory_budget_gb: What the passes in a higher precision may take. By default, three times a step's memory.

    Returns:
        A report that prints well. It has `ok`, and `findings` with a `topic`, a `where` and a `message` each.
    """
    if not isinstance(model, nn.Module) or not callable(loss_fn) or not micro_batches:
        raise InputError("audit takes a model, a loss function and at least one batch, in that order.")
    if memory_budget_gb is not None and not (
        isinstance(memory_budget_gb, int | float) and memory_budget_gb > 0
    ):
        raise InputError(f"memory_budget_gb is {memory_budget_gb!r}. Give a positive number.")
    ignored = known_topics(ignore)
    checks = {topic: function for topic, function in CHECKS.items() if topic not in ignored}
    return run_checks(model, loss_fn, micro_batches, checks, memory_budget_gb)


def run_checks(
    model: nn.Module,
    loss_fn: Callable[[Any], Tensor],
    batches: Sequence[Any],
    checks: Mapping[str, Check],
    memory_budget_gb: float | None = None,
) -> Report:
    subject = Subject(model, loss_fn, batches, memory_budget_gb and memory_budget_gb * 1e9)

    def experiment() -> Report:
        report = Report(notes=subject.notes)
        subject.plain  # noqa: B018 - an error in the user's own pass is theirs to see
        for topic, function in checks.items():
            check(report, topic, partial(function, subject))
        report.passes = subject.passes
        return report

    with closing(subject):
        return subject.on_all_ranks(experiment)


def check(report: Report, topic: str, function: Callable[[], Finding | None]) -> None:
    try:
        found = function()
    except OutOfStep:
        raise
    except Exception as error:
        report.not_checked[topic] = (
            str(error) if isinstance(error, CannotTell) else f"it raised {cause_of(error)}"
        )
    else:
        report.add(topic, *found or ())
