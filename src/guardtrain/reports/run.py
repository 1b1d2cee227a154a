"""A run folder read into memory, and what it says in words."""

import math
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from guardtrain.errors import InputError
from guardtrain.records.folder import RunFolder, tally
from guardtrain.records.journal import Record
from guardtrain.records.secrets import redacted
from guardtrain.records.story import WORRYING, Story, story_of, verdict_of
from guardtrain.reports.wording import few, shown

_KERNELS = {"cuda": "NVIDIA's", "reference": "the reference (CPU)", "torch": "torch's"}


@dataclass(frozen=True)
class Series:
    """One metric over the steps."""

    steps: np.ndarray
    values: np.ndarray
    """NaN where the metric was not finite."""


@dataclass
class Run:
    """A run folder in memory. It may be of a finished, a running or a killed run."""

    folder: RunFolder
    summary: Record
    config: Record
    events: list[Record]
    series: dict[str, Series]

    @classmethod
    def load(cls, path: Path) -> Self:
        folder = RunFolder(path)
        if not folder.is_run():
            raise InputError(
                f"{path} is not a run folder: it has no events.jsonl, metrics.jsonl or summary.json."
            )
        columns: dict[str, tuple[array[int], array[float]]] = {}
        for row in folder.metrics:
            step = row["step"]
            for key, value in row.items():
                if key not in ("step", "format_version") and (
                    value is None or isinstance(value, float | int)
                ):
                    steps, values = columns.get(key) or columns.setdefault(key, (array("q"), array("d")))
                    steps.append(step)
                    values.append(math.nan if value is None else value)
        series = {
            key: Series(np.asarray(steps), np.asarray(values)) for key, (steps, values) in columns.items()
        }
        events, summary = list(folder.events), folder.read_summary()
        # A full disk may have kept events from their file.
        has_lost_events = "watch_failures" in summary and summary.get("events", 0) > len(events)
        counts = tally(events, summary)
        summary = counts | summary if has_lost_events else summary | counts
        return cls(folder, summary, redacted(folder.read_config()), events, series)

    @property
    def name(self) -> str:
        return str(self.summary.get("name") or self.folder.path.resolve().name)

    @property
    def status(self) -> str:
        halted = any(event["action"] == "halt" for event in self.events)
        return self.summary.get("status") or ("halted" if halted else "running")

    @property
    def is_degraded(self) -> bool:
        """Whether it went on to the end, with a model that had got worse."""
        return self.status == "finished" and self.summary.get("health") == "degraded"

    @property
    def health(self) -> str | None:
        """None if it was not measured, or the run did not live to report it."""
        verdict = verdict_of(self.summary | {"status": self.status})
        return None if verdict == self.status else verdict

    @property
    def outcome(self) -> str:
        """In a word: the health of a finished run, and the status of any other."""
        if self.status != "finished":
            return self.status
        is_lost = self.lost_at() is not None or math.isnan(self.last("val/loss") or 0.0)
        return "non-finite" if is_lost else self.health or "finished"

    @property
    def is_guarded(self) -> bool:
        return self.config.get("guards", {}).get("enabled", True)

    @property
    def steps(self) -> int:
        if self.status != "running" or "train/loss" not in self.series:
            return self.summary.get("steps", 0)
        return int(self.series["train/loss"].steps[-1]) + 1

    def of_kind(self, kind: str) -> list[Record]:
        return [event for event in self.events if event["kind"] == kind]

    def last(self, key: str) -> float | None:
        """A full disk may have cut the metrics short, and the trainer's summary then knows better."""
        if "watch_failures" in self.summary and (name := key.replace("/", "_")) in self.summary:
            return self.summary[name]
        return float(self.series[key].values[-1]) if key in self.series else None

    def final(self, key: str) -> float | None:
        """The last value, if the run reached its end and the value is finite."""
        value = self.last(key) if self.status == "finished" else None
        return value if value is not None and math.isfinite(value) else None

    def lost_at(self) -> int | None:
        """The first step whose loss was not finite, unless a guard left it out or found its gradients sound."""
        if "train/loss" not in self.series or self.summary.get("nonfinite_applied"):
            return None
        loss, handled = self.series["train/loss"], {e["step"] for e in self.events if e["action"] != "log"}
        return next(
            (step for step in loss.steps[np.isnan(loss.values)].tolist() if step not in handled), None
        )

    def failure(self) -> tuple[str, int | None] | None:
        """How the run failed and at which step, in words that other runs with the same fault share."""
        halt = next((event for event in reversed(self.events) if event["action"] == "halt"), None)
        if halt and self.status == "halted":  # and not resumed since
            where = f" in {halt['where']}" if halt["where"] else ""
            known = ", ".join(f"{key} {halt[key]}" for key in ("phase", "cause") if halt[key])
            return f"halted on {halt['kind']}{where} ({known})", halt["step"]
        if self.status in ("crashed", "invalid"):
            first_sentence = str(self.summary.get("error", "see its output")).partition(". ")[0].rstrip(".")
            return f"{self.status}: {first_sentence}", None
        if (step := self.lost_at()) is not None:
            return "trained on a non-finite loss", step
        if self.outcome == "non-finite":
            return "ended with a non-finite validation loss", None
        return self._doubt() if self.health == "degraded" else None

    def trouble(self) -> tuple[str, int | None] | None:
        """Its `failure`, or else why it is suspect."""
        return self.failure() or (self._doubt() if self.health in WORRYING else None)

    def _doubt(self) -> tuple[str, None]:
        topic = (self.summary.get("first_cause") or {}).get("topic", "regression")
        return f"{'ended' if self.status == 'finished' else 'stopped'} {self.health} ({topic})", None

    def story(self) -> Story:
        """The verdict, the first cause and what to try. An earlier release or an unguarded run has less to tell."""
        summary = self.summary | {"status": self.status, "steps": self.steps}
        is_lost, failure = self.outcome == "non-finite", self.failure()
        if failure and not summary.get("ailments") and (is_lost or self.status == "halted"):
            how, step = failure
            summary["ailments"] = [f"It {how}{'' if step is None else f' at step {step}'}"]
            if not self.is_guarded:
                summary["first_cause"] = {"advice": "Run it with the guards on, to see where that begins."}
        (verdict, headline), *rest = story_of(summary, self.name)
        verdict = self.outcome if is_lost and verdict not in WORRYING else verdict
        return [(verdict, headline if self.is_guarded else f"{headline} The guards were off."), *rest]

    @property
    def remedies(self) -> list[Record]:
        """Those in force when the summary was written."""
        return self.summary.get("remedies", [])

    def facts(self) -> dict[str, str]:
        """The run's main figures by name, as the console and the report list them."""
        summary, facts = self.summary, {}
        if "backend" in summary:
            facts["backend"] = f"{summary['backend']}, on {_KERNELS[summary['kernels']]} kernels"
            fp8 = f" + FP8 ({summary['fp8']})" if summary.get("fp8") else ""
            facts["set-up"] = (
                f"{summary['strategy']} {summary['precision']}{fp8}, {summary['world_size']} x {summary['device']}"
            )
        for name, key in (("train loss", "train/loss"), ("val loss", "val/loss")):
            if self.last(key) is not None:
                facts[name] = shown(self.last(key))
        if summary.get("tokens_per_second"):
            facts["tokens/s"] = f"{summary['tokens_per_second']:,.0f}"
        if steps := [event.get("since", event["step"]) for event in self.of_kind("regression")]:
            facts["regressions"] = f"began at step {few(steps)}"
        if topics := [event.get("topic") or event["where"] for event in self.of_kind("setup")]:
            facts["setup findings"] = few(topics)
        if summary.get("hard_batches"):
            facts["spikes"] = f"{summary['hard_batches']:,} applied"
        if summary.get("nonfinite_applied"):
            facts["NaN losses"] = f"{summary['nonfinite_applied']:,} applied, with sound gradients"
        was_probed = any(key.startswith("divergence/") for key in self.series)
        step = summary["first_divergence_step"]
        facts["divergence"] = f"step {step}" if step is not None else "none" if was_probed else "not probed"
        if probed := summary.get("probed"):
            facts["probed"] = _coverage(probed)
            if step is None and any(counts["missed"] or not counts["checked"] for counts in probed.values()):
                facts["divergence"] = "none where it was checked" if was_probed else "not probed"
        spared = [e["step"] for e in self.events if e.get("experiments", {}).get("reference") == "passed"]
        if step is None and spared:
            facts["divergence"] = f"step {spared[0]}, whose fault the reference does not have"
        if failures := summary.get("watch_failures"):
            facts["failed to watch"] = "; ".join(failures)
        return facts


def _coverage(probed: dict[str, dict[str, int]]) -> str:
    """Say in how many steps each module was probed. Modules with the same counts are named together."""
    groups: dict[tuple[int, int], list[str]] = {}
    for name, counts in probed.items():
        groups.setdefault((counts["checked"], counts["missed"]), []).append(name)
    return "; ".join(
        f"{', '.join(names) if len(names) <= 4 else f'{len(names)} modules'} in {checked:,} of {checked + missed:,} "
        "probed steps"
        for (checked, missed), names in groups.items()
    )
