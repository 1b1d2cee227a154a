"""Builds an incident's event: what happened, where, what was tried and what was done."""

import math
import os
from collections.abc import Mapping
from typing import Any

from guardtrain.diagnosis.origin import Origin
from guardtrain.engine.findings import Incident, Outcome, Surprise
from guardtrain.numerics.norms import LISTED, spell
from guardtrain.numerics.shards import world_size
from guardtrain.records.event import Event

_EXPERIMENTS = {
    "same batch": ("passes when run again", "fails again on this batch"),
    "uncompiled": ("passes uncompiled", "fails uncompiled"),
    "no FP8": ("passes without FP8", "fails without FP8"),
    "fp32": ("passes in fp32", "fails in fp32"),
    "reference": ("passes on the reference", "fails on the reference"),
    "last good batch": ("passes on the last good batch", "fails on the last good batch too"),
}
_OF_SURPRISE = {
    "same batch": ("passes when run again", "it repeats when run again"),
    "canary": (
        "the model does as well as ever on an earlier batch",
        "the model is worse on an earlier batch too",
    ),
}


def build_event(incident: Incident, outcome: Outcome) -> Event:
    details = dict(incident.finding.details)
    if incident.origin:  # the tensors that the detector saw are only where it spread to
        details = {key: value for key, value in details.items() if key not in ("rows", "tensors")}
        details |= incident.origin.details()
    sentences = [_headline(incident) + place(incident.phase, incident.ranks, details) + "."]
    if incident.exception:
        details["exception"] = incident.exception
        sentences.append(f"The forward pass raised {incident.exception.partition(':')[0]}.")
    if results := incident.experiments:
        details["experiments"] = {name: "passed" if ok else "failed" for name, ok in results.items()}
        is_surprise = isinstance(incident.finding, Surprise)
        phrases = _EXPERIMENTS | (_OF_SURPRISE if is_surprise else {})
        tried = [texts[not results[name]] for name, texts in phrases.items() if name in results]
        text = (", and " if is_surprise else ", ").join(tried)
        sentences.append(f"{text[:1].upper()}{text[1:]}.")
    if incident.comes_back:
        sentences.append(
            "It comes back step after step, so it is no accident. Look at what differs in a first pass."
        )
    if incident.provenance:
        details["documents"] = incident.provenance.documents
        sentences.append(incident.provenance.sentence)
    if incident.cure:
        details |= {"remedy": incident.cure.change, "permanent": incident.cure.permanent}
        sentences.append(f"From here on, {incident.cure.change}.")
    if outcome.reason:
        sentences.append(outcome.reason)
    if incident.advice:
        sentences.append(incident.advice)
    if outcome.restored_step is not None:
        sentences.append(f"Back to the state before step {outcome.restored_step}.")
    if outcome.details.get("replay") and outcome.action not in ("retry", "remedy"):
        sentences.append(f"Inspect: {outcome.details['replay']}")
    return Event(
        step=incident.step,
        kind=incident.finding.kind,
        phase=incident.phase,
        where=incident.where,
        ranks=incident.ranks,
        cause=incident.cause,
        action=outcome.action,
        restored_step=outcome.restored_step,
        message=" ".join(sentences),
        details=details | dict(outcome.details),
    )


def _headline(incident: Incident) -> str:
    finding, origin = incident.finding, incident.origin
    if origin is None:
        return finding.message if finding.message.endswith("...") else finding.message.rstrip(".")
    subject = name_of_origin(origin, "the training step")
    if finding.kind == "spike":
        return finding.message.rstrip(".") + (f", starting in {subject}" if origin.where else "")
    if not origin.is_norm:
        return f"{spell(origin.value)} in {subject}"
    what = "An absurd value" if finding.kind == "blowup" else "NaN" if math.isnan(origin.value) else "inf"
    return f"{what} in {subject}"


def listed(noun: str, values: list[int]) -> str:
    more = ", ..." if len(values) >= LISTED else ""
    return f"{noun}{'s' * (len(values) > 1)} {', '.join(map(str, values[:LISTED]))}{more}"


def name_of_origin(origin: Origin, step_name: str) -> str:
    return origin.where or {"data": "the batch", "loss": "the loss"}.get(origin.phase, step_name)


def place(phase: str | None, ranks: list[int] | None, details: Mapping[str, Any]) -> str:
    """What goes in brackets after the name of the module."""
    parts = [phase]
    if ranks and world_size() > 1:
        parts.append(listed("rank", ranks))
    if details.get("operation"):
        source = f" at {os.path.basename(details['source'])}" if details.get("source") else ""
        parts.append(details["operation"] + source)
    parts += [listed(noun, details[f"{noun}s"]) for noun in ("sample", "token") if details.get(f"{noun}s")]
    text = "; ".join(filter(None, parts))
    return f" ({text})" if text else ""
