"""How a run ended, in a few lines: its verdict, its first cause, and the next thing to try. Every view shows these."""

from collections.abc import Iterable

from guardtrain.records.event import COUNTERS
from guardtrain.records.journal import Record

Story = list[tuple[str, str]]
"""Lines, each with its label. The first label is the verdict."""

WORRYING = ("suspect", "degraded")
COLOURS = {"healthy": "#047857", "recovered": "#0e7490", "suspect": "#b45309", "degraded": "#b91c1c"}
"""No view gives them another meaning."""
GREY = "#64748b"
_FAILED = ("halted", "crashed", "invalid", "non-finite")


def colour_of(verdict: str) -> str:
    return COLOURS.get("degraded" if verdict in _FAILED else verdict, GREY)


def gravest(verdicts: Iterable[str]) -> str:
    order = [*COLOURS, *_FAILED]
    return max(
        verdicts, key=lambda word: order.index(word) if word in order else order.index("recovered") + 0.5
    )


def is_verdict(word: str) -> bool:
    return word in (*COLOURS, *_FAILED, "finished", "interrupted")


def counted(count: int, singular: str, plural: str) -> str:
    return f"{count:,} {singular if count == 1 else plural}"


def verdict_of(summary: Record) -> str:
    """The health, or else the status. A run that has not come to an end is not called well."""
    status, health = summary["status"], summary.get("health")
    has_ended = status in ("finished", "halted", "interrupted")
    return health if health and (has_ended or (status == "running" and health in WORRYING)) else status


def story_of(summary: Record, name: str) -> Story:
    steps = counted(summary.get("steps", 0), "step", "steps")
    how = {
        "finished": f"finished {steps}",
        "running": f"is running, or was killed, after {steps}",
        "invalid": "did not start",
        "interrupted": f"was interrupted after {steps}",
    }.get(summary["status"], f"{summary['status']} after {steps}")
    done = [counted(summary[many], one, many) for one, many in COUNTERS.items() if summary.get(many)]
    if remedies := summary.get("remedies"):
        done.append(counted(len(remedies), "remedy", "remedies"))
    story = [(verdict_of(summary), f"{name} {how}{', with ' * bool(done)}{', '.join(done)}.")]

    cause = summary.get("first_cause") or {}
    reasons = summary.get("ailments") or [cause.get("text")]
    for index, text in enumerate(filter(None, [*reasons, summary.get("error")])):
        story.append(("then" if index else "first cause", f"{text.removesuffix('.')}."))
    if cause.get("advice"):
        story.append(("next", cause["advice"]))
    if story[0][0] in WORRYING and summary.get("healthy_checkpoint"):
        story.append(("to go back", f"The last healthy checkpoint is {summary['healthy_checkpoint']}."))
    return story


def as_text(story: Story) -> str:
    return "\n".join(f"{label}: {text}" for label, text in story)
