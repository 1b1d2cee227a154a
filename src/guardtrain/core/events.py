"""Builds an incident's event: what happened, where, what was tried and what was done."""

import math
import os
from collections.abc import Mapping
from typing import Any

from guardtrain.core.findings import Experiment, Incident
from guardtrain.core.origin import Origin
from guardtrain.core.policy import Decision
from guardtrain.numerics.norms import LISTED, spell
from guardtrain.numerics.shards import world_size
from guardtrain.records.event import Event

_EXPERIMENTS = {
    Experiment.SAME_BATCH: ("passes when run again", "fails again on this batch"),
    Experiment.UNCOMPILED: ("passes uncompiled", "fails uncompiled"),
    Experiment.NO_FP8: ("passes without FP8", "fails without FP8"),
    Experiment.FP32: ("passes in fp32", "fails in fp32"),
    Experiment.REFERENCE: ("passes on the reference", "fails on the reference"),
    Experiment.LAST_GOOD_BATCH: ("passes on the last good batch", "fails on the last good batch too"),
}


def build_event(incident: Incident, decision: Decision, more: Mapping[str, Any] | None = None) -> Event:
    """`more` has further fields, such as where the bundle is."""
    details = dict(incident.finding.details)
    if incident.origin:  # the tensors that the guard saw are only where it spread to
        details = {key: value for key, value in details.items() if key not in ("rows", "tensors")}
        details |= incident.origin.details()
    sentences = [_headline(incident) + place(incident.phase, incident.ranks, details) + "."]
    if incident.exception:
        details["exception"] = incident.exception
        sentences.append(f"The forward pass raised {incident.exception.partition(':')[0]}.")
    if results := incident.experiments:
        details["experiments"] = {name.value: "passed" if ok else "failed" for name, ok in results.items()}
        tried = ", ".join(texts[not results[name]] for name, texts in _EXPERIMENTS.items() if name in results)
        sentences.append(f"{tried[:1].upper()}{tried[1:]}.")
    if incident.comes_back:
        sentences.append("It comes back step after step, so it is no accident.")
    sentences += [*incident.notes, decision.reason]
    if decision.action != "log":
        details.setdefault("advice", _advice(incident))
    details |= {**incident.details, **(more or {})}
    if decision.restore is not None:
        sentences.append(f"Back to the state before step {decision.restore}.")
    return Event(
        step=incident.step,
        kind=incident.finding.kind,
        phase=incident.phase,
        where=incident.where,
        ranks=incident.ranks,
        cause=incident.cause,
        action=decision.action,
        restored_step=decision.restore,
        message=" ".join(filter(None, sentences)),
        details=details,
    )


def _advice(incident: Incident) -> str:
    """What the experiments leave to try."""
    where, finding = incident.where or "the model", incident.finding
    if incident.is_remedied:
        return f"To have the remedy from the start: {incident.details.get('permanent')}"
    if incident.is_users:
        return "Look at what your detector has found."
    if incident.comes_back:
        return "Look at what differs in a step's first pass, such as a cache."
    if incident.call_passes and not incident.where:
        return "Look at your code around the model's call, such as the loss."
    if finding.scope == "settings":
        return "Check the schedule, and any code that sets it."
    if incident.experiments.get(Experiment.UNCOMPILED):
        return f"Leave {where} uncompiled."
    return {
        "transient": "If it keeps happening, check the device with `guardtrain doctor`.",
        "batch": "Fix or filter the samples of that batch.",
        "precision": f"Compute {where} in fp32.",
        "implementation": f"Use the reference in place of {where}.",
        "state": "Check the learning rate, the optimizer's epsilon, and any code that writes to the weights.",
        "unknown": f"Look at what {where} computes in that step.",
    }[incident.cause]


def _headline(incident: Incident) -> str:
    finding, origin = incident.finding, incident.origin
    if origin is None:
        return finding.message if finding.message.endswith("...") else finding.message.rstrip(".")
    subject = name_of_origin(origin, "the training step")
    if not finding.is_bad_value:
        return finding.message.rstrip(".") + (f", starting in {subject}" if origin.where else "")
    if not origin.is_norm:
        return f"{spell(origin.value)} in {subject}"
    what = "An absurd value" if finding.kind == "blowup" else "NaN" if math.isnan(origin.value) else "inf"
    return f"{what} in {subject}"


def listed(noun: str, values: list[int]) -> str:
    more = " and more" if len(values) >= LISTED else ""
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
    for noun in ("sample", "token"):  # a full list says only that it is everywhere
        if 0 < len(indices := details.get(f"{noun}s") or []) < LISTED:
            parts.append(listed(noun, indices))
    text = "; ".join(filter(None, parts))
    return f" ({text})" if text else ""
