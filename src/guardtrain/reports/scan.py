"""What the guards' tests say of a finished log, with each incident listed once.

One incident fails several tests: a loss that jumps and stays is a spike at first and then a regression, and the
gradient norm and the validation loss go with it. So the tests run on each curve alone, and then the lesser spans are
folded into the graver ones that they coincide with.
"""

import bisect
import json
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from guardtrain.files import write_text
from guardtrain.numerics.curves import GRAD_NORM_RISE, LOSS_RISE, SPIKE_WINDOW, WARMUP, Recent, margin
from guardtrain.records.event import Event
from guardtrain.records.journal import FORMAT_VERSION, Record
from guardtrain.records.story import counted
from guardtrain.reports import spans
from guardtrain.reports.log import Log, Stretch
from guardtrain.reports.log_columns import is_total, run_of
from guardtrain.reports.log_steps import Curve
from guardtrain.reports.spans import Span
from guardtrain.reports.wording import few

_NOUNS = {
    "regression": ("regression", "regressions"),
    "nonfinite": ("stretch of NaN or infinity", "stretches of NaN or infinity"),
    "stuck": ("stuck loss", "stuck losses"),
    "spike": ("spike", "spikes"),
}
"""The gravest first."""
_named = partial(few, most=8)


@dataclass(frozen=True)
class Scan:
    """A log, with the events that were found in it."""

    log: Log
    events: list[Record]
    tested: list[Stretch]
    """The log's stretches, each with the history that it has kept through its restart."""

    @property
    def is_judged(self) -> bool:
        return any(map(_is_judged, self.tested))

    def verdict(self) -> str:
        """One sentence, and for several runs one more."""
        kinds, stretches = [event["kind"] for event in self.events], self.log.stretches
        steps = np.concatenate([each.lead.steps for each in stretches])
        found = ", ".join(counted(kinds.count(kind), *_NOUNS[kind]) for kind in _NOUNS if kind in kinds)
        what = "loss" if stretches[0].losses else "validation loss"
        extent = f"{counted(len(steps), 'value', 'values')} of the {what}, from step {steps.min()} to {steps.max()}"
        runs, wrong = {each.run for each in stretches}, {run_of(event["column"]): 0 for event in self.events}
        if len(runs) > 1:
            extent += (
                f". {len(wrong) or 'None'} of {len(runs)} runs went wrong{': ' * bool(wrong)}{_named(wrong)}"
            )
        if not self.is_judged:
            return f"Too few rows to judge spikes and regressions{found and ', but ' + found}: {extent}."
        return f"{found or 'No spike, regression or NaN'} in {extent}."

    def facts(self) -> dict[str, str]:
        log = self.log
        facts = {"log": str(log.path), "step": log.step_name or "(row number)"}
        for title, curves in (
            ("loss", [curve for each in log.stretches for curve in each.losses + each.parts]),
            ("gradient norm", [curve for each in log.stretches for curve in each.norms]),
            ("validation", [curve for each in log.stretches for curve in each.val_losses]),
        ):
            facts[title] = _named(curve.name for curve in curves) or "(none read)"
        for loss in [each.losses[0] for each in log.stretches if each.losses and _is_judged(each)][:1]:
            facts["spike test"] = (
                f"from step {loss.steps[np.isfinite(loss.values)][WARMUP]}, after {WARMUP} values"
            )
        return facts

    def notes(self) -> list[str]:
        short = [
            curve.name + each.suffix
            for each in self.tested
            for curves, warmup in ((each.losses + each.norms, WARMUP), (each.val_losses, 1))
            for curve in curves
            if _count(curve) <= warmup
        ]
        note = (
            f"Too short to be checked for spikes and regressions: {_named(short)}. The tests need {WARMUP + 1} finite "
            "values, or 2 of validation."
        )
        return self.log.notes + [note] * bool(short)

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


def _is_judged(stretch: Stretch) -> bool:
    return _count(stretch.lead) > (WARMUP if stretch.losses else 1)


def scan(log: Log) -> Scan:
    """Find the spikes, regressions, stuck losses and non-finite values in a log."""
    result = Scan(log, [], [])
    for stretch in log.stretches:
        losses, start = stretch.losses, stretch.curves[0].steps[0]
        if stretch.restart and losses:
            stretch = replace(stretch, losses=[_resumed(loss, result.tested[-1].losses) for loss in losses])
        is_resumed = stretch.curves[0].steps[0] < start
        result.tested.append(stretch)
        result.events.extend(
            _event(span, stretch).record()
            for span in _incidents(stretch)
            if span.seen >= start or not is_resumed
        )
    return result


def _resumed(loss: Curve, earlier: list[Curve]) -> Curve:
    """A loss that goes on from where it was at that step before the restart keeps its history, and needs no warm-up."""
    for old in (each for each in earlier if each.name == loss.name):
        kept = np.flatnonzero((old.steps < loss.steps[0]) & np.isfinite(old.values))[-SPIKE_WINDOW:]
        recent = Recent(SPIKE_WINDOW, old.values[kept].tolist())
        if abs(loss.values[0] - recent.median) <= margin(recent.median, LOSS_RISE, recent.noise):
            return Curve(
                loss.name, np.append(old.steps[kept], loss.steps), np.append(old.values[kept], loss.values)
            )
    return loss


def _incidents(stretch: Stretch) -> list[Span]:
    def rises(loss: Curve) -> list[Span]:
        # One that keeps crossing 0, as a policy gradient's does, is no better for being lower.
        hovers = np.count_nonzero(np.diff(loss.values[loss.values != 0] < 0)) > len(loss.values) / 10
        return ([] if hovers else spans.find_regressions(loss)) + spans.find_spikes(loss, LOSS_RISE)

    total, places = stretch.curves[0], {curve.name: place for place, curve in enumerate(stretch.curves)}
    # GRPO's loss is 0 by construction, and yet has gradients.
    learns = any(
        len(np.unique(norm.values[np.isfinite(norm.values)])) > spans.STILL for norm in stretch.norms
    )
    # For each curve in order of importance, what its tests find.
    found = [
        rises(loss) + (spans.find_stuck(loss) if loss.values.any() or not learns else [])
        for loss in stretch.losses
    ]
    found += map(rises, stretch.parts)
    found += (spans.find_spikes(norm, GRAD_NORM_RISE) for norm in stretch.norms)
    found += map(spans.find_validation_rises, stretch.val_losses)
    for curve, own in zip(stretch.curves, found, strict=True):
        own += spans.find_nonfinite(curve)

    wholes = {part.name: total for part in stretch.parts}
    for whole in (each for each in stretch.val_losses[:1] if is_total(each.name)):
        wholes |= {part.name: whole for part in stretch.val_losses if not is_total(part.name)}
    incidents: dict[str, list[Span]] = {kind: [] for kind in _NOUNS}
    for gravity, (kind, kept) in enumerate(incidents.items()):
        for curve, own in zip(stretch.curves, found, strict=True):
            left = [span for span in own if span.kind == kind]
            for graver in [kept] if kind == "nonfinite" else list(incidents.values())[: gravity + 1]:
                left = [span for span in left if not _fold(span, graver, total.steps, places)]
            is_part = kind != "nonfinite" and curve.name in wholes
            kept += (span for span in left if not is_part or _is_felt(span, curve, wholes[curve.name]))
            kept.sort(key=lambda span: span.last)
    return sorted((span for kept in incidents.values() for span in kept), key=lambda span: span.seen)


def _fold(span: Span, graver: list[Span], steps: np.ndarray, places: dict[str, int]) -> bool:
    """Hand `span` to the first graver one that it overlaps, if it is part of that. `places` ranks the curves."""
    index = bisect.bisect_left(graver, span.first, key=lambda each: each.last)
    if index == len(graver):
        return False
    other = graver[index]
    # From the row before, since a bad gradient shows in the next step's loss.
    start = (
        other.first
        if other.column == span.column
        else steps[max(bisect.bisect_left(steps, other.first) - 1, 0)]
    )
    # What a lesser curve does while it lasts belongs to it. Of the others, only what happens as it begins.
    is_later = places[span.column] <= places[other.column] and span.first > max(
        other.climbs_until, other.seen
    )
    if span.last < start or is_later:
        return False
    other.others.append(span)
    return True


def _is_felt(span: Span, part: Curve, total: Curve) -> bool:
    """A penalty may rise by design. So a part counts by itself only if it rises by half of the total."""
    during = part.values[slice(*np.searchsorted(part.steps, [span.first, span.last + 1]))]
    height = span.peak if span.kind == "spike" else np.nanmedian(during)
    return height - span.level > abs(np.interp(span.first, total.steps, total.values)) / 2


def _event(span: Span, stretch: Stretch) -> Event:
    details: dict[str, Any] = {
        "column": span.column,
        "last_step": span.last,
        "came_back": span.back_at is not None,
    }
    if span.kind in ("spike", "regression"):
        details |= {"peak": span.peak, "peak_step": span.peak_step}
        details |= {"usual": span.level} if span.kind == "spike" else {"best": span.level}
    if span.kind == "regression":
        details["since"] = span.first
    if stretch.restart:
        details["restart"] = stretch.restart
    sentences = [f"After restart {stretch.restart}:"] * bool(stretch.restart) + [
        _sentence(span),
        _ending(span),
    ]
    firsts = {other.column: other for other in reversed(span.others) if other.column != span.column}
    if firsts:
        details["also"] = sorted(firsts)
        sentences += [_sentence(firsts[name], says_step=True) for name in details["also"][:3]]
    return Event(
        step=span.seen,
        kind=span.kind,
        phase="validation" if span.column in [curve.name for curve in stretch.val_losses] else None,
        message=" ".join(sentences),
        details=details,
    )


def _sentence(span: Span, says_step: bool = False) -> str:
    name, peak, level = span.column, f"{span.peak:.4g}", f"{span.level:.4g}"
    if span.kind == "regression":
        return (
            f"{name} has been above its best of {level} since step {span.first}, "
            f"and peaks at {peak} at step {span.peak_step}."
        )
    if span.kind == "stuck":
        how = "never moves from" if np.isnan(span.level) else f"goes from {level} to exactly"
        return f"{name} {how} {peak}, and stays there from step {span.first} to {span.last}."
    is_long = span.last > span.first
    when = f" from step {span.first} to {span.last}" if is_long else f" at step {span.first}" * says_step
    if span.kind == "nonfinite":
        return f"{name} is {'not finite' if is_long else peak.replace('nan', 'NaN')}{when}."
    return f"{name} is {'up to ' * is_long}{peak}{when}, against a usual {level}."


def _ending(span: Span) -> str:
    if span.back_at is not None:
        return f"It came back at step {span.back_at}."
    if span.kind == "stuck":
        return "Look for an overflow in fp16, labels that are all masked, or weights that get no update."
    return "It stayed up." if span.kind == "spike" else "It never came back."
