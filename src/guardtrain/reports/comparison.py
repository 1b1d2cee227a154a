"""Compares runs: what was varied, how each group of seeds did, and what each setting changed."""

import csv
import io
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from guardtrain.errors import InputError
from guardtrain.files import write_text
from guardtrain.records.folder import RunFolder
from guardtrain.records.journal import Record, write_document
from guardtrain.records.settings import settings_of
from guardtrain.records.story import counted, gravest
from guardtrain.reports.design import Design, Member
from guardtrain.reports.groups import Group, Trend, trends
from guardtrain.reports.origin import Origin
from guardtrain.reports.partings import Parting, parting_step
from guardtrain.reports.run import Run
from guardtrain.reports.wording import few, tallied


class Trouble(NamedTuple):
    verdict: str
    sentence: str
    advice: str = ""


@dataclass
class Comparison:
    """Runs by label, and what can be said of them together."""

    runs: dict[str, Run]
    complete: Callable[[Record], Record] = dict
    """Adds to a stored config the keys that have come since it was written."""

    @cached_property
    def _flat(self) -> dict[str, Record]:
        return {
            label: settings_of(self.complete(run.config)) if run.config else {}
            for label, run in self.runs.items()
        }

    @cached_property
    def design(self) -> Design:
        origins = {label: Origin.read(run.folder.path) for label, run in self.runs.items()}
        is_recorded = all(origins[label] for label, flat in self._flat.items() if flat)
        members = {}
        for label, run in self.runs.items():
            # Either all use the record or none, or `adamw` in one run would differ from `AdamW` in another.
            origin = (is_recorded and origins[label]) or Origin.inferred(run.folder.path, self._flat[label])
            members[label] = Member(run.name, self._flat[label], origin, run.status != "invalid")
        return Design(members)

    @property
    def settings(self) -> list[str]:
        """The keys whose values differ between runs."""
        return self.design.keys

    @cached_property
    def metric(self) -> str:
        """The final loss by which groups are compared."""
        return "val/loss" if any("val/loss" in run.series for run in self.runs.values()) else "train/loss"

    @property
    def metric_name(self) -> str:
        return "validation loss" if self.metric == "val/loss" else "training loss"

    @cached_property
    def groups(self) -> list[Group]:
        """The runs that differ only in their seed."""
        return [
            Group(cell.name, cell.values, {label: self.runs[label] for label in cell.runs}, self.metric)
            for cell in self.design.cells
        ]

    @cached_property
    def trends(self) -> list[Trend]:
        return trends(self.design, self.groups)

    def rows(self) -> list[Record]:
        """One record for each run, as the JSON and the CSV have them."""
        rows, group_of = [], {label: group.name for group in self.groups for label in group.runs}
        for label, run in self.runs.items():
            failure, step = run.failure() or (None, None)
            counts = {
                key: run.summary[key] for key in ("retries", "skips", "rollbacks", "first_divergence_step")
            }
            rows.append(
                {"run": label}
                | {key: self._flat[label].get(key) for key in self.settings}
                | {"status": "degraded" if run.is_degraded else run.status, "steps": run.steps}
                | {"train_loss": run.last("train/loss"), "val_loss": run.last("val/loss")}
                | counts
                | {
                    "tokens_per_second": run.summary.get("tokens_per_second"),
                    "failure": failure,
                    "failure_step": step,
                    "remedies": " ".join(remedy["name"] for remedy in run.remedies) or None,
                    "health": run.health,
                    "group": group_of[label],
                    "first_cause": (run.summary.get("first_cause") or {}).get("topic"),
                }
            )
        return rows

    @cached_property
    def troubles(self) -> list[Trouble]:
        """One for each way in which runs failed or are suspect."""
        alike: dict[str, dict[str, int | None]] = defaultdict(dict)
        for label, run in self.runs.items():
            if trouble := run.trouble():
                alike[trouble[0]][label] = trouble[1]
        found = []
        for how, began in alike.items():
            steps, many = sorted(step for step in began.values() if step is not None), "s" * (len(began) > 1)
            when = ""
            if steps:
                when = (
                    f" at step {steps[0]}"
                    if steps[0] == steps[-1]
                    else f" at steps {steps[0]} to {steps[-1]}"
                )
            seeds = f"seed{many} {', '.join(str(self._flat[label].get('seed')) for label in began)}"
            which = f"run{many} {', '.join(began)}" + f" ({seeds})" * ("seed" in self.settings)
            which = seeds if self.design.swept == ["seed"] else which
            sentence = f"{len(began)} of {len(self.runs)} runs {how}{when}: {which}."
            story = self.runs[next(iter(began))].story()
            found.append(Trouble(story[0][0], sentence, dict(story).get("next", "")))
        return found

    def headline(self) -> Trouble:
        troubles, total = self.troubles, counted(len(self.runs), "run", "runs")
        if len(troubles) == 1:
            return troubles[0]
        bad = [run for run in self.runs.values() if run.trouble()]
        outcomes = Counter(run.outcome for run in bad or self.runs.values())
        listed = tallied(outcomes)
        if not bad:
            return Trouble(gravest(outcomes), f"None of the {total} failed or is suspect: {listed}.")
        causes = few([cause["topic"] for run in bad if (cause := run.summary.get("first_cause"))])
        return Trouble(
            gravest(outcomes),
            f"{len(bad)} of {total} did not end well: {listed}{f' ({causes})' * bool(causes)}.",
        )

    @cached_property
    def pairs(self) -> list[tuple[Group, Group, Parting]]:
        """The groups that differ in one setting and have both trained, baseline first."""
        by_first_run = {next(iter(group.runs)): group for group in self.groups}
        found = []
        for pair in self.design.pairs():
            baseline, other = by_first_run[pair.baseline.runs[0]], by_first_run[pair.other.runs[0]]
            if not (baseline.curves and other.curves):
                continue
            curves, change = parting_step(baseline.curves, other.curves), other.change_from(baseline)
            found.append(
                (baseline, other, Parting(baseline.name, other.name, *curves, pair.setting, *change))
            )
        return found

    @property
    def curve_partings(self) -> list[Parting]:
        """Where the loss curves of each pair separate. Unlike the probe, this compares whole runs."""
        return [parting for _, _, parting in self.pairs]

    def best(self) -> Group | None:
        """The group with the lowest mean loss, of those whose runs all ended well."""
        sound = [group for group in self.groups if not group.troubles and group.mean is not None]
        return min(sound, key=lambda group: group.mean or 0.0, default=None) if len(self.groups) > 1 else None

    def notes(self) -> list[str]:
        """The best group, what the probe saw, and the groups that trained and are in no pair."""
        notes = []
        if best := self.best():
            among = (
                ", of the groups whose runs all ended well" if any(g.troubles for g in self.groups) else ""
            )
            notes.append(f"Lowest {self.metric_name}{among}: {best.spelled_loss()} with {best.name}.")
            reach = (best.mean or 0.0) + (best.spread or 0.0)
            near = [g.name for g in self.groups if g is not best and g.mean is not None and g.mean < reach]
            if near and best.spread:
                notes.append(f"Within that spread, or lower: {few(near, '; ')}.")
        if diverged := [label for label, run in self.runs.items() if run.of_kind("divergence")]:
            which = "runs" if len(diverged) > 1 else "run"
            notes.append(f"The probe saw a block leave its reference in {which} {few(diverged)}.")
        trained = [group for group in self.groups if group.curves]
        paired = {id(group) for *both, _ in self.pairs for group in both}
        alone = [group for group in trained if id(group) not in paired]
        if len(trained) > 1 and len(alone) == len(trained):
            notes.append(
                "No two groups that trained differ in exactly one setting, so no change is put down to any of "
                f"{', '.join(self.design.factors)}."
            )
        elif len(trained) > 1 and alone:
            names = few([group.name for group in alone], "; ")
            notes.append(f"Left out of the pairs, since no group that trained is one setting away: {names}.")
        return notes

    def write_json(self, path: Path) -> None:
        best = self.best()
        write_document(
            path,
            {
                "settings": self.settings,
                "swept": self.design.swept,
                "metric": self.metric,
                "runs": self.rows(),
                "failures": [each.sentence for each in self.troubles or [self.headline()]],
                "groups": [group.record() for group in self.groups],
                "best": best and best.name,
                "partings": [vars(parting) for parting in self.curve_partings],
                "plots": [trend.record() for trend in self.trends],
            },
        )

    def write_csv(self, path: Path) -> None:
        rows, text = self.rows(), io.StringIO()
        csv.writer(text).writerows([map(_inert, row) for row in [rows[0], *(row.values() for row in rows)]])
        write_text(path, text.getvalue())


def compare(paths: list[Path], complete: Callable[[Record], Record] = dict) -> Comparison:
    """Load the runs in or under `paths`. `complete` fills in the keys that an older config lacks."""
    folders: list[Path] = []
    for path in paths:
        found = runs_under(path)
        if not found:
            raise InputError(f"{path} holds no runs. Name run folders, or the folder of a sweep.")
        folders += [folder.resolve() for folder in found]
    home = Path(os.path.commonpath([folder.parent for folder in folders]))
    return Comparison({str(folder.relative_to(home)): Run.load(folder) for folder in folders}, complete)


def runs_under(path: Path, depth: int = 3) -> list[Path]:
    if (folder := RunFolder(path)).is_run():
        return [path, *(later for later in folder.later_runs() if RunFolder(later).is_run())]
    children = [child for child in path.iterdir() if child.is_dir()] if depth and path.is_dir() else []
    children.sort(key=lambda child: re.sub(r"\d+", lambda number: number[0].zfill(12), child.name))
    return [run for child in children for run in runs_under(child, depth - 1)]


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return (
        f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
    )
