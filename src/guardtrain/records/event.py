"""The event: one thing that a guard saw, and what was done about it."""

import re
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

Kind = Literal[
    "nonfinite", "spike", "blowup", "drift", "divergence", "regression", "stuck", "setup", "custom"
]
Phase = Literal["init", "data", "forward", "loss", "backward", "optimizer", "validation"]
Cause = Literal["transient", "batch", "state", "precision", "implementation", "unknown"]
Action = Literal["log", "retry", "skip", "rollback", "remedy", "halt"]

DONE: dict[str, str] = {
    "retry": "retried",
    "skip": "skipped",
    "rollback": "rolled back",
    "remedy": "remedied",
    "halt": "halted",
}
EVENTS_TABLE, VERDICT_PANEL = "guards/event_table", "guards/verdict"
"""The keys under which W&B gets the events, and the verdict with its reasons."""
STEP_KEY = "trainer/global_step"
"""The key under which W&B gets our step, which is the x axis of its charts."""
COUNTERS: dict[str, str] = {"retry": "retries", "skip": "skips", "rollback": "rollbacks"}
_QUOTED = 3


@dataclass(kw_only=True, frozen=True)
class Event:
    """One line of `events.jsonl`. docs/formats.md describes the fields."""

    step: int
    """The number of steps taken when this one began."""
    kind: Kind
    phase: Phase | None = None
    """The part of the step in which it began."""
    where: str | None = None
    """The qualified name of a module, parameter or buffer."""
    ranks: list[int] | None = None
    """The ranks it came from, not those it spread to."""
    cause: Cause | None = None
    action: Action = "log"
    restored_step: int | None = None
    """The updates from this step through `step` are gone."""
    message: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    """Further fields, which the record holds beside the others."""

    def noting(self, sentence: str = "", **details: Any) -> Self:
        """The same event, with one more sentence and more fields."""
        return replace(self, message=f"{self.message} {sentence}".rstrip(), details=self.details | details)

    def record(self) -> dict[str, Any]:
        fields = asdict(self)
        details = fields.pop("details")
        return fields | {key: value for key, value in details.items() if key not in fields}


def place_of(document: dict[str, Any]) -> str:
    """Such as `web.jsonl, line 8,812`, for one of an event's `documents`."""
    unit = next((unit for unit in ("line", "row", "token") if document.get(unit)), None)
    return f"{document['file']}, {unit} {document[unit]:,}" if unit else document["file"]


def documents_of(record: dict[str, Any]) -> list[dict[str, Any]]:
    """The documents that an event record names. A user's finding may keep anything under that key, so it is checked."""
    documents = record.get("documents")
    listed = documents if isinstance(documents, list) else []
    return [each for each in listed if isinstance(each, dict) and each.keys() >= {"file", "excerpt"}]


def quotations(record: dict[str, Any]) -> list[str]:
    """The lines that may quote the user's data: the start of an exception, and excerpts of the first few documents."""
    raised = [line[:200] for line in str(record.get("exception")).splitlines()[:1] if ": " in line]
    return raised + [f'{place_of(each)}: "{each["excerpt"]}"' for each in documents_of(record)[:_QUOTED]]


class Faults:
    """Tells which events are repeats: those that differ only in their step, their numbers and how much is known."""

    def __init__(self) -> None:
        self._places: dict[tuple[str, ...], list[str]] = {}

    def of(self, record: dict[str, Any]) -> tuple[str, ...]:
        where = str(record["where"])
        words = re.sub(r"\d[\d.,e+-]*", "", re.split(r" \(|\. ", record["message"].replace(where, ""))[0])
        fields = (str(record.get(key)) for key in ("kind", "action", "phase", "since", "remedy", "undone"))
        key = (words, *fields, *map(place_of, documents_of(record)))
        # Once the experiments are used up, only the block of a module is named.
        places = self._places.setdefault(key, [])
        if not (known := [place for place in places if f"{place}.".startswith(f"{where}.")]):
            places.append(where)
        return *key, known[0] if known else where


def pointers(record: dict[str, Any]) -> list[str]:
    """The lines that lead to what an event has saved."""
    return [f"{key.capitalize()}: {record[key]}" for key in ("replay", "checkpoint") if record.get(key)]


def without_quotations(record: dict[str, Any]) -> dict[str, Any]:
    """An event as it may be published, with only the type of its `exception`."""
    shared = {key: value for key, value in record.items() if key != "documents"}
    if text := str(record.get("exception") or ""):
        kind = text.partition(":")[0]
        quoted = text.splitlines()[0][:200].rstrip(".")  # early releases put this in the message
        shared |= {"exception": kind, "message": record["message"].replace(quoted, kind)}
    return shared


def label(record: dict[str, Any]) -> str:
    """One word or two for an event record: what was done, or else what was seen."""
    if "undone" in record:
        return "undone"
    return DONE.get(record["action"], record["kind"])
