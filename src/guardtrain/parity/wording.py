"""Puts a probe's verdict on one module into words."""

import math

from guardtrain.parity.compare import AMPLIFIED_ROUNDING, Verdict
from guardtrain.parity.measure import BudgetNote


def advice_for(verdict: Verdict) -> str:
    if verdict.cause == "transient":
        return "Check the device with `guardtrain doctor`."
    if verdict.cause == "precision" and not verdict.is_explained:
        return "Lower the learning rate, or compute that module in fp32."
    return (
        ". ".join(
            _named(verdict) or ["Use the reference in its place or, if it is compiled, try it uncompiled"]
        )
        + "."
    )


def _named(verdict: Verdict) -> list[str]:
    """What is known of how the two differ."""
    notes = [note for note in verdict.notes if not isinstance(note, BudgetNote)]
    return [each.text for each in verdict.differences] + notes


def kind_of(verdict: Verdict) -> tuple[object, ...]:
    """The same for modules that differ from their references in the same way."""
    named = _named(verdict)
    if verdict.cause == "implementation" and named:
        return tuple(named)
    return verdict.cause, verdict.direction if verdict.cause == "implementation" else None


def message_for(name: str, verdict: Verdict, others: list[str], agreed: int | None, is_known: bool) -> str:
    sizes = [(verdict.ratio, "rounding noise")]
    if verdict.fp32_ratio and not math.isclose(verdict.fp32_ratio, verdict.ratio, rel_tol=0.01):
        sizes.append((verdict.fp32_ratio, "fp32 noise"))  # in an fp32 run, it would only repeat the first
    size = " and ".join(f"{ratio:,.0f}x {unit}" for ratio, unit in sizes if 4 <= ratio < math.inf)
    micro_batch = f"micro-batch {verdict.micro_batch}" if verdict.micro_batch else None
    place = "; ".join(filter(None, [micro_batch, verdict.direction, verdict.part, verdict.tensor]))
    sentences = [f"{name} differs from its reference{f' by {size}' if size else ''} ({place})"]
    if others:
        sentences.append(f"So do {len(others)} other modules" if others[1:] else f"So does {others[0]}")
    if is_known:
        sentences.append("That is new")
    if verdict.cause == "precision" and not verdict.is_explained:
        sentences.append(AMPLIFIED_ROUNDING)
    elif verdict.cause == "transient":
        sentences.append("They agree when run again, so suspect the device. `guardtrain doctor` checks it")
    elif (
        verdict.cause == "implementation"
        and verdict.ratio < 2
        and not (verdict.other_dropout or verdict.fp8_shares)
    ):
        sentences.append("So far that is within the run's own rounding")
    if agreed is not None and not is_known:
        sentences.append(f"They last agreed at step {agreed}")
    return ". ".join([*sentences, *(each.text for each in verdict.differences), *verdict.notes]) + "."
