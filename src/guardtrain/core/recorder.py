"""Writes events and metrics to the run folder, and hands them on to the console and the other views."""

import sys
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from guardtrain.core.health import Health, OpenFinding, Verdict
from guardtrain.errors import console_is_published
from guardtrain.numerics import shards
from guardtrain.records.claim import claim
from guardtrain.records.console import EventPrinter, print_story, remark
from guardtrain.records.destination import Destination
from guardtrain.records.event import COUNTERS, Event, without_quotations
from guardtrain.records.folder import RunFolder
from guardtrain.records.secrets import map_leaves
from guardtrain.records.story import WORRYING, story_of
from guardtrain.records.views import View
from guardtrain.shield import Shield

_COUNTED_KINDS = {"regression": "regressions", "setup": "setup_findings"}
_STEPS_TO_SETTLE = 5
"""A new verdict is announced once it has lasted so long, since one wild loss can change it for a step."""


class Recorder:
    """It outlives a run, because its counts go into checkpoints and come back before the next run starts."""

    def __init__(self, is_guest: bool = False) -> None:
        self.is_guest = is_guest
        """Whether the program knows nothing of us, so that its output and its filters of warnings are its own."""
        self.outcome: dict[str, Any] = {}
        self.shield = Shield()
        self.shares_excerpts = False
        """Whether the views get what may quote the user's data: excerpts, and the text of exceptions."""
        self.conceal: Callable[[str], str] = str
        """Takes the secrets out of a text for the views."""
        self.has_folder = False
        """Whether the caller holds the folder for this run already, as the trainer does."""
        self.latest: dict[str, Any] = {}
        self.events: list[dict[str, Any]] = []
        """Each metric's last value, and the folder's events. A full disk may have kept some from the files."""
        self._run_id: str | None = ""
        self._counts: dict[str, Any] = dict.fromkeys([*COUNTERS.values(), "events"], 0)
        self.health = Health()
        self.applied: Counter[str] = Counter()
        self.logged: Counter[str] = Counter()
        """By kind: how many steps were applied in spite of a finding, and how many of those are events."""
        self.remedies: list[dict[str, Any]] = []
        """Those in force, for the summary. The guard that applies them is the one to save them."""
        self._first_divergence: int | None = None
        self._held: Event | None = None
        self._announced: Verdict | None = None
        self.last_fault: OpenFinding | None = None
        self.tells_story = True
        """Whether it prints how the run ended. A launcher does that itself."""
        self.probed: dict[str, dict[str, int]] = {}
        self._notices: list[str] = []
        self._writes = self._row_is_rare = False
        self._row: dict[str, float] = {}
        self._views: Sequence[View] = ()
        self._kinds: Counter[str] = Counter()

    def start(
        self, home: Destination, step: int, views: Sequence[View], every_n_steps: int, is_first_rank: bool
    ) -> None:
        """The records go to `home` or into it. The views get one row in `every_n_steps`, and the rare ones."""
        self._writes, self._interval = is_first_rank, every_n_steps
        self._views, self._steps = views if self._writes else (), step
        for view in self._views:
            view.before_end(partial(self._leave, view))
        self._row, self._row_is_rare = {}, False
        self._printer, self._faults = EventPrinter(self.is_guest), dict[tuple[str, str | None], OpenFinding]()
        self.health.halt, self._announced, self._unannounced_for = {}, None, 0
        self.destination, self._world_size = home, shards.world_size()
        if self._writes and not self.has_folder:
            claimed = claim(home, self._run_id, resumes=step > 0)
            self.destination, self._run_id = claimed.destination, claimed.run_id
            if claimed.reason:
                self.notice(f"{claimed.reason}, so records go to {self.destination.address_of()}.")
        address, self._run_id = shards.gather((self.destination.address_of(), self._run_id))[0]
        self._writing = f"Writing to {address}"
        if not self._writes:
            self.destination = Destination(address, home.folder.is_published)
            return
        with self.shield(self._writing):
            self.folder.continue_from(step)
            self._write_summary("running", step)
            for row in self.folder.metrics:
                self.latest.update(row)
            self._recall(list(self.folder.events))

    def _recall(self, earlier: list[dict[str, Any]]) -> None:
        """The views of a resumed run go on from the events in its folder."""
        self.events, self._kinds = earlier, Counter(event["kind"] for event in earlier)
        for view in self._views:
            with self.shield(f"Sending an event to {view.name}"):
                view.recall([*map(self._for_views, earlier)])

    def _for_views(self, record: dict[str, Any]) -> dict[str, Any]:
        shared = record if self.shares_excerpts else without_quotations(record)
        return shared | {"message": self.conceal(shared["message"])}

    def summary_for_views(self, summary: dict[str, Any]) -> dict[str, Any]:
        outcome = summary | self._watch_failures(with_text=self.shares_excerpts)
        return map_leaves(lambda _, value: self.conceal(value) if isinstance(value, str) else value, outcome)

    def _watch_failures(self, with_text: bool) -> dict[str, list[str]]:
        failures = self.shield.failures(with_text)
        return {"watch_failures": failures} if failures else {}

    @property
    def actions(self) -> int:
        return sum(self._counts[name] for name in COUNTERS.values())

    @property
    def folder(self) -> RunFolder:
        return self.destination.folder

    def name_for_checkpoint(self, step: int, suffix: str) -> str:
        """For a halt's checkpoint, under `checkpoints/`. It is no earlier one's. All ranks call this together."""
        wanted = self.folder.checkpoints / f"halted-step={step}{suffix}"
        return shards.gather(self.destination.unused(wanted).name if self._writes else "")[0]

    def notice(self, message: str) -> None:
        """Say once what the guards cannot do in this run. The summary keeps it."""
        if message not in self._notices and self._writes:
            self._notices.append(message)
            if self.is_guest:
                remark(message)
            else:
                warnings.warn(f"guardtrain: {message}", stacklevel=2)

    def log(self, metrics: Mapping[str, float], is_rare: bool = False) -> None:
        self._row.update(metrics)
        self._row_is_rare |= is_rare

    def event(self, event: Event) -> None:
        """All ranks call this with the same event."""
        self.release()
        self._counts["events"] += 1
        self._kinds[event.kind] += 1
        if event.action in COUNTERS:
            self._counts[COUNTERS[event.action]] += 1
        if event.action != "log":
            self._note_fault(event)
        is_first_divergence = event.kind == "divergence" and self._first_divergence is None
        if is_first_divergence:
            self._first_divergence = event.step
        self._row_is_rare = True
        if not self._writes:
            return
        record = event.record()
        self.events.append(record)
        with self.shield(self._writing):
            self.folder.events.append(without_quotations(record) if self.folder.is_published else record)
            self.destination.publish(self.folder.events.path)
        with self.shield("Printing an event"):
            self._printer.show(self._for_views(record) if console_is_published() else record)
        for view in self._views:
            with self.shield(f"Sending an event to {view.name}"):
                view.event(self._for_views(record), is_first_divergence)
        self._show({}, event.step)

    def hold(self, event: Event) -> None:
        """Keep an event back until `release`, the next event or the end of the run."""
        self.release()
        self._held, self._row_is_rare = event, True

    def release(self, sentence: str = "", **details: Any) -> None:
        event, self._held = self._held, None
        if event:
            self.event(event.noting(sentence, **details))

    def _note_fault(self, event: Event) -> None:
        """A fault is told by its first event, and its advice is that of the event that ends it."""
        health, advice = self.health, str(event.details.get("advice", ""))
        text = f"Step {event.step}: {event.message.partition('. ')[0].removesuffix('.')}"
        fault = self._faults.setdefault(
            (event.kind, event.where), OpenFinding(text, True, event.step, advice)
        )
        self.last_fault = fault
        if event.action == "halt":
            health.halt = {event.kind: replace(fault, advice=advice)}
            return
        if event.action == "remedy":
            health.first_fault = {event.kind: replace(fault, advice=advice)}
        health.has_acted, health.first_fault = True, health.first_fault or {event.kind: fault}

    def _announce(self) -> None:
        """Tell the views of a run that has turned `suspect` or `degraded`."""
        self._announced = self.health.verdict
        for view in self._views if self._announced in WORRYING and not self.health.halt else ():
            with self.shield(f"Sending the verdict to {view.name}"):
                view.worry(self.summary_for_views(self.outcome))

    def finish_step(self, step: int) -> None:
        self._steps = step + 1
        is_news = self.health.verdict != self._announced and self._writes
        self._unannounced_for = self._unannounced_for + 1 if is_news else 0
        if self._unannounced_for == _STEPS_TO_SETTLE:
            if {self.health.verdict, self._announced} & {*WORRYING}:
                self._row_is_rare = True
                with self.shield(self._writing):
                    self._write_summary("running", step + 1)
            self._announce()
        row, self._row = self._row, {}
        is_rare, self._row_is_rare = self._row_is_rare, False
        self.write_row(step, row)
        if row and (is_rare or (self._interval and (step + 1) % self._interval == 0)):
            self._show(row, step)

    def write_row(self, step: int, row: Mapping[str, Any]) -> None:
        if row and self._writes:
            self.latest.update(row)
            with self.shield(self._writing):
                self.folder.metrics.append({"step": step, **row})
                self.destination.publish_new_metrics()

    def _show(self, row: dict[str, float], step: int) -> None:
        counts = {f"guards/{name}": count for name, count in self._counts.items()}
        counts["guards/hard_batches"] = self.applied["spike"]
        counts |= {f"guards/{name}": self._kinds[kind] for kind, name in _COUNTED_KINDS.items()}
        counts |= {f"guards/{verdict}": int(self.health.verdict == verdict) for verdict in WORRYING}
        counts["guards/remedies"] = len(self.remedies)
        for view in self._views:
            with self.shield(f"Logging to {view.name}"):
                view.metrics(row | counts, step)

    def finish(self, status: str, steps: int) -> None:
        self.release()
        if not self._writes:
            return
        for journal in (self.folder.events, self.folder.metrics):
            with self.shield(self._writing):
                journal.flush()
        with self.shield(self._writing):
            self._write_summary(status, steps)
        self.destination.unlock()
        if self.health.verdict != self._announced:
            self._announce()
        for view in self._views:
            self._send_outcome(view, self.outcome)
        if self.tells_story:
            with self.shield("Printing the verdict"):
                print_story(story_of(self.outcome, "The run"), is_guest=True)

    def _leave(self, view: View) -> None:
        """The user ends a view while the guards are still attached, so it gets the verdict as it stands."""
        if view in self._views:
            with self.shield(self._writing):
                self._write_summary("running", self._steps)
            self._send_outcome(view, self.outcome | {"status": "crashed" if sys.exception() else "finished"})

    def _send_outcome(self, view: View, outcome: dict[str, Any]) -> None:
        self._views = [each for each in self._views if each is not view]
        with self.shield(f"Sending the outcome to {view.name}"):
            view.summarise(self.summary_for_views(outcome))

    def _write_summary(self, status: str, steps: int) -> None:
        self.outcome |= {"status": status, "steps": steps, "world_size": self._world_size}
        self.outcome |= self._counts | {"first_divergence_step": self._first_divergence}
        self.outcome |= self.health.summary() | {"remedies": list(self.remedies)}
        self.outcome |= {
            "hard_batches": self.applied["spike"],
            "nonfinite_applied": self.applied["nonfinite"],
        }
        if self.probed:
            self.outcome["probed"] = self.probed
        if self._notices:
            self.outcome["notices"] = list(self._notices)
        if self._run_id:
            self.outcome["run_id"] = self._run_id
        self.outcome |= self._watch_failures(with_text=not self.folder.is_published)
        self.folder.write_summary(self.outcome)
        self.destination.publish_records()

    def state_dict(self) -> dict[str, Any]:
        return {
            "run_id": self._run_id,
            "counts": dict(self._counts),
            "first_divergence_step": self._first_divergence,
            "health": self.health.state_dict(),
            "applied": dict(self.applied),
            "logged": dict(self.logged),
            "probed": deepcopy(self.probed),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._counts, self._first_divergence = dict(state["counts"]), state["first_divergence_step"]
        self._run_id, self.probed = state["run_id"], deepcopy(state["probed"])
        self.applied, self.logged = Counter(state["applied"]), Counter(state["logged"])
        self.health.load_state_dict(state["health"])
