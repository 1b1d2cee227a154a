"""Writes events and metrics to the run folder, and hands them on to the console and the other views."""

import time
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from guardtrain.engine.health import Health
from guardtrain.numerics import shards
from guardtrain.records.console import print_event
from guardtrain.records.destination import Destination
from guardtrain.records.event import COUNTERS, Event
from guardtrain.records.folder import RunFolder
from guardtrain.records.views import View
from guardtrain.shield import Shield

_COUNTED_KINDS = {"regression": "regressions", "setup": "setup_findings"}


class Recorder:
    """It outlives a run, because its counts go into checkpoints and come back before the next run starts."""

    def __init__(self) -> None:
        self.outcome: dict[str, Any] = {}
        self.shield = Shield()
        self.shares_excerpts = False
        """Whether the views get an event's `documents`, which quote the user's data."""
        self._counts: dict[str, Any] = dict.fromkeys([*COUNTERS.values(), "events"], 0)
        self.health = Health()
        self.hard_batches = self.logged_surprises = 0
        """How many unusual steps were applied, and how many of those are events."""
        self._first_divergence: int | None = None
        self.topics: set[str] = set()
        self.probed: dict[str, dict[str, int]] = {}
        self._said: set[str] = set()
        self._views: Sequence[View] = ()
        self._kinds: Counter[str] = Counter()

    def start(
        self, address: str, step: int, views: Sequence[View], every_n_steps: int, is_first_rank: bool
    ) -> None:
        """`address` is a folder or an fsspec URL. The views get one row in `every_n_steps`, and the rare ones."""
        self._writes, self._interval = is_first_rank, every_n_steps
        self._views = views if self._writes else ()
        self._row: dict[str, float] = {}
        self._row_is_rare = False
        self.destination, self._writing = Destination(address), f"Writing to {address}"
        if elsewhere := shards.gather(self._reason_to_go_elsewhere() if self._writes else None)[0]:
            self.destination = Destination(self.destination.address_of(elsewhere[0]))
            self.notice(f"{elsewhere[1]}, so records go to {self.destination.address_of()}.")
        if self._writes:
            with self.shield(self._writing):
                folder = self.destination.fetch_records() if elsewhere else self.folder
                folder.continue_from(step)
                self._write_summary("running", step)
                self._recall(list(folder.events))

    def _recall(self, earlier: list[dict[str, Any]]) -> None:
        """The views of a resumed run go on from the events in its folder."""
        self._kinds = Counter(event["kind"] for event in earlier)
        for view in self._views:
            with self.shield(f"Sending an event to {view.name}"):
                view.recall([*map(self._for_views, earlier)])

    def _for_views(self, record: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in record.items() if key != "documents" or self.shares_excerpts}

    def _reason_to_go_elsewhere(self) -> tuple[str, str] | None:
        """The name of a subfolder and why it is needed, if writing here could destroy something."""
        try:
            is_taken = self.destination.fetch_records().holds_foreign_files()
        except Exception as error:  # each of fsspec's back ends has errors of its own
            return time.strftime(
                "guardtrain-%Y%m%d-%H%M%S"
            ), f"The earlier records could not be read ({error!r})"
        return ("guardtrain", "The log directory has other files with our names") if is_taken else None

    @property
    def folder(self) -> RunFolder:
        return self.destination.folder

    def notice(self, message: str) -> None:
        if message not in self._said and self._writes:
            self._said.add(message)
            warnings.warn(f"guardtrain: {message}", stacklevel=2)

    def log(self, metrics: Mapping[str, float], is_rare: bool = False) -> None:
        self._row.update(metrics)
        self._row_is_rare |= is_rare

    def event(self, event: Event) -> None:
        """All ranks call this with the same event."""
        self._counts["events"] += 1
        self._kinds[event.kind] += 1
        if isinstance(topic := event.details.get("topic"), str):
            self.topics.add(topic)
        if event.action in COUNTERS:
            self._counts[COUNTERS[event.action]] += 1
        self.health.was_ill |= event.action == "remedy"
        is_first_divergence = event.kind == "divergence" and self._first_divergence is None
        if is_first_divergence:
            self._first_divergence = event.step
        self._row_is_rare = True
        if not self._writes:
            return
        record = event.record()
        with self.shield(self._writing):
            self.folder.events.append(record)
            self.destination.publish(self.folder.events.path)
        with self.shield("Printing an event"):
            print_event(record)
        for view in self._views:
            with self.shield(f"Sending an event to {view.name}"):
                view.event(self._for_views(record), is_first_divergence)
        self._show({}, event.step)

    def finish_step(self, step: int) -> None:
        row, self._row = self._row, {}
        is_rare, self._row_is_rare = self._row_is_rare, False
        self.write_row(step, row)
        if row and (is_rare or (self._interval and (step + 1) % self._interval == 0)):
            self._show(row, step)

    def write_row(self, step: int, row: Mapping[str, Any]) -> None:
        if row and self._writes:
            with self.shield(self._writing):
                self.folder.metrics.append_numbers({"step": step, **row})
                self.destination.publish_records_when_due()

    def _show(self, row: dict[str, float], step: int) -> None:
        counts = {f"guards/{name}": count for name, count in self._counts.items()}
        counts["guards/hard_batches"] = self.hard_batches
        counts |= {f"guards/{name}": self._kinds[kind] for kind, name in _COUNTED_KINDS.items()}
        counts["guards/degraded"] = int(bool(self.health.ailments))
        counts["guards/remedies"] = len(self.health.remedies)
        for view in self._views:
            with self.shield(f"Logging to {view.name}"):
                view.metrics(row | counts, step)

    def finish(self, status: str, steps: int) -> None:
        views, self._views = self._views, ()
        if not self._writes:
            return
        for journal in (self.folder.events, self.folder.metrics):
            with self.shield(self._writing):
                journal.flush()
        with self.shield(self._writing):
            self._write_summary(status, steps)
        for view in views:
            with self.shield(f"Sending the outcome to {view.name}"):
                view.summarise(self.outcome)

    def _write_summary(self, status: str, steps: int) -> None:
        self.outcome |= {"status": status, "steps": steps, "world_size": shards.world_size()}
        self.outcome |= self._counts | {"first_divergence_step": self._first_divergence}
        self.outcome |= self._health(status)
        if self.probed:
            self.outcome["probed"] = self.probed
        if self.shield.failures:
            self.outcome["watch_failures"] = [f"{what}: {why}" for what, why in self.shield.failures.items()]
        self.folder.write_summary(self.outcome)
        self.destination.publish_records()

    def _health(self, status: str) -> dict[str, Any]:
        verdict = self.health.verdict(has_acted=any(self._counts[name] for name in COUNTERS.values()))
        return {
            "health": "degraded" if status == "halted" else verdict,
            "ailments": list(self.health.ailments.values()),
            "hard_batches": self.hard_batches,
            "remedies": list(self.health.remedies),
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "counts": dict(self._counts),
            "first_divergence_step": self._first_divergence,
            "health": self.health.state_dict(),
            "hard_batches": [self.hard_batches, self.logged_surprises],
            "probed": deepcopy(self.probed),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._counts, self._first_divergence = dict(state["counts"]), state["first_divergence_step"]
        self.hard_batches, self.logged_surprises = state.get("hard_batches", (0, 0))
        self.probed |= deepcopy(state.get("probed", {}))
        self.health.load_state_dict(state.get("health") or Health().state_dict())
