"""Words the events of the `DivergenceProbe`, from the ranks' verdicts and from what it knew before."""

from collections.abc import Mapping
from dataclasses import replace

from guardtrain.core.health import LOGITS, Health
from guardtrain.guards.differences import Differences
from guardtrain.parity.compare import Verdict
from guardtrain.parity.wording import advice_for, kind_of, message_for
from guardtrain.records.event import Event

Diverged = Mapping[str, Mapping[int, Verdict]]
"""For each module that differs from its reference, the verdict of each rank on which it does."""


def events_for(
    news: Diverged, step: int, known: Differences, health: Health, threshold: float
) -> list[Event]:
    """One for each group of modules that differ in the same way. `known` must not have taken in the news yet."""
    groups: dict[object, dict[str, Mapping[int, Verdict]]] = {}
    for name, by_rank in news.items():
        groups.setdefault(kind_of(first_verdict(by_rank)), {})[name] = by_rank
    return [_event(group, step, known, health, threshold) for group in groups.values()]


def first_verdict(by_rank: Mapping[int, Verdict]) -> Verdict:
    return next(iter(by_rank.values()))


def _event(group: Diverged, step: int, known: Differences, health: Health, threshold: float) -> Event:
    name, *others = group
    verdict, agreed = first_verdict(group[name]), known.last_agreed.get(name)
    was_reported = name in known.reported
    named = known.settings.get(name, []) if was_reported else []
    verdict = replace(
        verdict, differences=[each for each in verdict.differences if each.setting not in named]
    )
    since = agreed if agreed is not None and agreed < step - 1 else None
    event = Event(
        step=step,
        kind="divergence",
        phase=verdict.direction,
        where=name,
        ranks=list(group[name]),
        cause=verdict.cause,
        message=message_for(name, verdict, others, since, was_reported),
        details={
            "ratio": verdict.ratio,
            "fp32_ratio": verdict.fp32_ratio,
            "threshold": min(verdict.threshold, threshold),
            "tensor": verdict.tensor,
            "part": verdict.part,
            "micro_batch": verdict.micro_batch,
            "settings": [difference.setting for difference in verdict.differences],
            "blocks": list(group),
            "last_agreed_step": agreed,
            "advice": advice_for(verdict),
        },
    )
    if LOGITS not in health.findings or verdict.is_explained or verdict.differences:
        return event
    if verdict.cause == "precision":
        return event.noting("The runaway logits explain it.")
    if verdict.cause == "implementation" and verdict.part == "attention":
        return event.noting("Runaway logits can overcome a mask of -10,000, as TE's is.")
    return event
