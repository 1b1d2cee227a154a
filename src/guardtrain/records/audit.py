"""The report of an audit. It needs no torch, since the command that prints it has none."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from guardtrain.errors import InputError, choices

OF_A_STEP = (
    *("not finite", "repeatability", "uninitialised memory", "recomputation"),
    *("no gradient", "stale weights", "detached term", "derivative"),
    *("later tokens", "labels", "padding", "packing", "samples"),
    *("micro-batches", "probabilities", "first loss"),
    *("dropout in eval", "precision", "compiler", "attention"),
)
OF_A_RUN = ("same data", "workers", "replicas", "old gradients")


class CannotTell(Exception):
    """A check does not apply to this step. Its text says why."""


class Finding(NamedTuple):
    where: str | None
    message: str


def known_topics(topics: Iterable[str]) -> list[str]:
    named = [topics] if isinstance(topics, str) else list(topics)
    for topic in named:
        if topic not in OF_A_STEP + OF_A_RUN:
            raise InputError(
                f"{topic!r} is not a topic of the audit. {choices(str(topic), OF_A_STEP + OF_A_RUN)}"
            )
    return named


@dataclass
class Report:
    findings: list[dict[str, Any]] = field(default_factory=list)
    """Each has a `topic`, a `message`, and as its `where` the name of a module or weight, or None."""
    checked: list[str] = field(default_factory=list)
    not_checked: dict[str, str] = field(default_factory=dict)
    """Why, for each topic that the audit could not judge."""
    notes: list[str] = field(default_factory=list)
    passes: int = 0

    @property
    def ok(self) -> bool:
        return not self.findings

    def add(self, topic: str, where: str | None = None, message: str | None = None) -> None:
        """Note that a topic was checked, and with a message, what was found."""
        if topic not in self.checked:
            self.checked.append(topic)
        self.not_checked.pop(topic, None)
        if message:
            self.findings.append({"topic": topic, "where": where or None, "message": message})

    @classmethod
    def merged(cls, reports: Iterable["Report"]) -> "Report":
        """Of several processes. Ranks that train together have the same findings."""
        whole = cls()
        for report in reports:
            whole.findings += [each for each in report.findings if each not in whole.findings]
            whole.checked += [topic for topic in report.checked if topic not in whole.checked]
            whole.notes += [note for note in report.notes if note not in whole.notes]
            reasons = whole.not_checked | report.not_checked
            whole.not_checked = {topic: reasons[topic] for topic in reasons if topic not in whole.checked}
            whole.passes = max(whole.passes, report.passes)
        return whole

    def __str__(self) -> str:
        lines = []
        for each in self.findings:
            place = f" in {each['where']}" if each["where"] else ""
            lines.append(f"{each['topic']}{place}: {each['message']}")
        if self.checked and self.ok:
            lines.append("Nothing was found.")
        lines += [*self.notes, f"Checked: {', '.join(self.checked) or 'nothing'}."]
        by_reason = defaultdict(list)
        for topic, reason in self.not_checked.items():
            by_reason[reason].append(topic)
        lines += [
            f"Not checked: {', '.join(topics)}, because {reason}." for reason, topics in by_reason.items()
        ]
        return "\n".join(lines)

    __repr__ = __str__
