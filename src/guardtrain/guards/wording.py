"""The sentences of an incident: what happened, where, what was tried and what was done."""

import os
import shlex

from guardtrain.guards.base import Incident
from guardtrain.numerics.norms import LISTED
from guardtrain.numerics.origin import Origin
from guardtrain.numerics.shards import world_size

_EXPERIMENTS = {
    "same batch": ("passes when run again", "fails again on this batch"),
    "uncompiled": ("passes uncompiled", "fails uncompiled"),
    "fp32": ("passes in fp32", "fails in fp32"),
    "reference": ("passes on the reference", "fails on the reference"),
    "last good batch": ("passes on the last good batch", "fails on the last good batch too"),
}


def listed(noun: str, values: list[int]) -> str:
    more = ", ..." if len(values) >= LISTED else ""
    return f"{noun}{'s' * (len(values) > 1)} {', '.join(map(str, values[:LISTED]))}{more}"


def birthplace(origin: Origin, step_name: str) -> str:
    return origin.where or {"data": "the batch", "loss": "the loss"}.get(origin.phase, step_name)


def place(phase: str | None, ranks: list[int] | None, details: dict) -> str:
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


def incident_message(incident: Incident, reason: str) -> str:
    event = incident.event
    sentences = [event.message.rstrip(".") + place(event.phase, event.ranks, event.details) + "."]
    tried = [
        texts[not incident.experiments[n]] for n, texts in _EXPERIMENTS.items() if n in incident.experiments
    ]
    if tried:
        event.details["experiments"] = {
            n: "passed" if ok else "failed" for n, ok in incident.experiments.items()
        }
        sentences.append(", ".join(tried).capitalize() + ".")
    if reason:
        sentences.append(reason)
    if event.restored_step is not None:
        sentences.append(f"Back to the state before step {event.restored_step}.")
    if event.details.get("replay") and event.action != "retry":
        sentences.append(f"Inspect: {event.details['replay']}")
    return " ".join(sentences)


def replay_command(bundle: str, from_cli: bool) -> str:
    return (
        f"guardtrain replay {shlex.quote(bundle)}" if from_cli else f"guardtrain.replay({bundle!r}, module)"
    )
