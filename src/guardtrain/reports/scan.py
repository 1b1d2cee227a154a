"""What the guards' tests say of a finished log, with each incident listed once.

One incident fails several tests: a loss that jumps and stays is a spike at first and then a regression, and the
gradient norm and the validation loss go with it. So the tests run on each curve alone, and then the lesser stretches
are folded into the graver ones that they coincide with.
"""

import bisect
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from guardtrain.files import write_text
from guardtrain.numerics.curves import GRAD_NORM_RISE, LOSS_RISE, WARMUP
from guardtrain.records.event import Event
from guardtrain.records.journal import FORMAT_VERSION, Record
from guardtrain.records.story import counted
from guardtrain.reports.log import Curve, Log
from guardtrain.reports.stretches import (
    Stretch,
    find_nonfinite,
    find_regressions,
    find_spikes,
    find_validation_rises,
)

_NOUNS = {
    "regression": ("regression", "regressions"),
    "nonfinite": ("stretch of NaN or infinity", "stretches of NaN or infinity"),
    "spike": ("spike", "spikes"),
}
"""The gravest first."""


@dataclass(frozen=True)
class Scan:
    """A log, with the events that were found in it."""

    log: Log
    events: list[Record]

    @cached_property
    def unjudged(self) -> list[Curve]:
        """The curves that are too short for their tests."""
        return [curve for curve in self.log.curves if _count(curve) <= self._warmup(curve)]

    def _warmup(self, curve: Curve) -> int:
        return 1 if any(curve is each for each in self.log.val_losses) else WARMUP

    @property
    def is_judged(self) -> bool:
        return not any(curve is self.log.loss for curve in self.unjudged)

    def verdict(self) -> str:
        """One sentence."""
        kinds, steps = [event["kind"] for event in self.events], self.log.loss.steps
        found = ", ".join(counted(kinds.count(kind), *_NOUNS[kind]) for kind in _NOUNS if kind in kinds)
        extent = f"{counted(len(steps), 'value', 'values')} of the loss, from step {steps[0]} to {steps[-1]}"
        if not self.is_judged:
            return f"Too few rows to judge spikes and regressions{found and ', but ' + found}: {extent}."
        return f"{found or 'No spike, regression or NaN'} in {extent}."

    def facts(self) -> dict[str, str]:
        log = self.log
        facts = {
            "log": str(log.path),
            "step": log.step_name or "(row number)",
            "loss": log.loss.name,
            "gradient norm": log.grad_norm.name if log.grad_norm else "(none read)",
            "validation": ", ".join(curve.name for curve in log.val_losses) or "(none read)",
        }
        if self.is_judged:
            first = log.loss.steps[np.isfinite(log.loss.values)][WARMUP]
            facts["spike test"] = f"from step {first}, after {WARMUP} values"
        return facts

    def notes(self) -> list[str]:
        return self.log.notes + [
            f"{curve.name} was checked only for NaN and infinity: it has "
            f"{counted(_count(curve), 'finite value', 'finite values')}, and the tests need {self._warmup(curve) + 1}."
            for curve in self.unjudged
        ]

    def gravest(self, most: int) -> list[Record]:
        """The `most` gravest events, in the order of their steps."""
        order = list(_NOUNS)
        kept = sorted(self.events, key=lambda event: order.index(event["kind"]))[:most]
        return sorted(kept, key=lambda event: event["step"])

    def write_json(self, path: Path) -> None:
        lines = (json.dumps({"format_version": FORMAT_VERSION} | e, allow_nan=False) for e in self.events)
        write_text(path, "[" + ",\n ".join(lines) + "]\n")


def _count(curve: Curve) -> int:
    return int(np.count_nonzero(np.isfinite(curve.values)))


def scan(log: Log) -> Scan:
    """Find the spikes, regressions and non-finite values in a log."""
    regressions = find_regressions(log.loss)
    # Only the spikes of its climb belong to a regression. Later ones stand out from the new level too.
    climbs = [each.first for each in regressions], [each.climbs_until for each in regressions]
    spikes = _fold(find_spikes(log.loss, LOSS_RISE), regressions, *climbs)
    nonfinite = find_nonfinite(log.loss)
    found = [*regressions, *spikes, *nonfinite]

    def apart_from(lesser: list[Stretch], *graver: list[Stretch]) -> list[Stretch]:
        for stretches in graver:
            # From the row before, since a bad gradient shows in the next step's loss.
            before = np.searchsorted(log.loss.steps, [each.first for each in stretches]) - 1
            starts = log.loss.steps[np.maximum(before, 0)].tolist()
            lesser = _fold(lesser, stretches, starts, [each.last for each in stretches])
        return lesser

    for curve in log.curves[1:]:
        rises = find_spikes(curve, GRAD_NORM_RISE) if curve is log.grad_norm else find_validation_rises(curve)
        found += apart_from([each for each in rises if each.kind == "regression"], regressions)
        found += apart_from([each for each in rises if each.kind == "spike"], spikes, nonfinite, regressions)
        found += apart_from(find_nonfinite(curve), nonfinite)
    validations = {curve.name for curve in log.val_losses}
    found.sort(key=lambda stretch: stretch.seen)
    return Scan(log, [_event(each, each.column in validations).record() for each in found])


def _fold(lesser: list[Stretch], graver: list[Stretch], starts: list[int], ends: list[int]) -> list[Stretch]:
    """Hand each lesser stretch to the first graver one whose span it overlaps. Returns those left over."""
    alone = []
    for stretch in lesser:
        index = bisect.bisect_left(ends, stretch.first)
        if index < len(graver) and starts[index] <= stretch.last:
            graver[index].others.append(stretch)
        else:
            alone.append(stretch)
    return alone


def _event(stretch: Stretch, is_validation: bool) -> Event:
    details: dict[str, Any] = {
        "column": stretch.column,
        "last_step": stretch.last,
        "came_back": stretch.back_at is not None,
    }
    if stretch.kind != "nonfinite":
        details |= {"peak": stretch.peak, "peak_step": stretch.peak_step}
        details |= {"usual": stretch.level} if stretch.kind == "spike" else {"best": stretch.level}
    if stretch.kind == "regression":
        details["since"] = stretch.first
    sentences = [_sentence(stretch), _ending(stretch)]
    firsts = {other.column: other for other in reversed(stretch.others) if other.column != stretch.column}
    if firsts:
        details["also"] = sorted(firsts)
        sentences += [_sentence(firsts[name], is_aside=True) for name in details["also"]]
    return Event(
        step=stretch.seen,
        kind=stretch.kind,
        phase="validation" if is_validation else None,
        message=" ".join(sentences),
        details=details,
    )


def _sentence(stretch: Stretch, is_aside: bool = False) -> str:
    name, peak, level = stretch.column, f"{stretch.peak:.4g}", f"{stretch.level:.4g}"
    if stretch.kind == "regression":
        return (
            f"{name} has been above its best of {level} since step {stretch.first}, "
            f"and peaks at {peak} at step {stretch.peak_step}."
        )
    is_long = stretch.last > stretch.first
    when = (
        f" from step {stretch.first} to {stretch.last}" if is_long else f" at step {stretch.first}" * is_aside
    )
    if stretch.kind == "nonfinite":
        return f"{name} is {'not finite' if is_long else peak.replace('nan', 'NaN')}{when}."
    return f"{name} is {'up to ' * is_long}{peak}{when}, against a usual {level}."


def _ending(stretch: Stretch) -> str:
    if stretch.back_at is not None:
        return f"It came back at step {stretch.back_at}."
    return "It stayed up." if stretch.kind == "spike" else "It never came back."
