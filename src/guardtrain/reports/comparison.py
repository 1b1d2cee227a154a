"""Compares runs: which settings differ, which runs failed and why, and where their curves part."""

import csv
import io
import math
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from guardtrain.errors import InputError
from guardtrain.files import write_text
from guardtrain.records.folder import RunFolder
from guardtrain.records.journal import Record, write_document
from guardtrain.records.settings import settings_of
from guardtrain.reports.run import Run, shown

_SMOOTHING = 10
"""Curves are means over this many steps, and must stay apart for as many."""
_STANDARD_ERRORS = 4
_UNCALIBRATED_GAP = 0.02


@dataclass(frozen=True)
class Parting:
    baseline: str
    other: str
    step: int | None
    calibrated: bool
    shared_steps: int

    def sentence(self) -> str:
        curves = f"The loss curves of [{self.other}] and [{self.baseline}]"
        if self.step is None and self.shared_steps < 2 * _SMOOTHING:
            seeds = "" if self.calibrated else " With one seed, any verdict would be uncalibrated."
            return f"{curves} share {self.shared_steps} steps, which are too few to judge.{seeds}"
        what = (
            f"do not part in the {self.shared_steps:,} steps that all their runs share"
            if self.step is None
            else f"part at step {self.step}"
        )
        how = (
            "judged against the spread between seeds"
            if self.calibrated
            else f"by a fixed {_UNCALIBRATED_GAP:.0%} gap. This is uncalibrated: run several seeds of each"
        )
        return f"{curves} {what}, {how}."


@dataclass
class Comparison:
    runs: dict[str, Run]

    @cached_property
    def _flat(self) -> dict[str, Record]:
        return {label: settings_of(run.config) for label, run in self.runs.items()}

    @cached_property
    def settings(self) -> list[str]:
        """The keys whose values differ between runs."""
        keys = dict.fromkeys(key for flat in self._flat.values() for key in flat)
        return [key for key in keys if len({repr(flat.get(key)) for flat in self._flat.values()}) > 1]

    @cached_property
    def groups(self) -> dict[str, list[str]]:
        """The runs that differ only in their seed, by the settings that they share."""
        groups = defaultdict(list)
        for label, flat in self._flat.items():
            shared = [f"{key}={shown(flat.get(key))}" for key in self.settings if key != "seed"]
            groups[(" ".join(shared) or self.runs[label].name) if flat else label].append(label)
        return dict(groups)

    def rows(self) -> list[Record]:
        rows = []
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
                }
            )
        return rows

    def failures(self) -> list[str]:
        alike = defaultdict(list)
        for row in self.rows():
            if row["failure"]:
                alike[row["failure"]].append(row)
        sentences = []
        for failure, rows in alike.items():
            steps = sorted({row["failure_step"] for row in rows} - {None})
            when = (
                f" at step {steps[0]}"
                if len(steps) == 1
                else f" at steps {steps[0]} to {steps[-1]}"
                if steps
                else ""
            )
            key = "seed" if self.settings == ["seed"] else "run"
            which = f"{key}{'s' * (len(rows) > 1)} {', '.join(str(row[key]) for row in rows)}"
            if key == "run" and "seed" in self.settings:
                which += f" (seed{'s' * (len(rows) > 1)} {', '.join(str(row['seed']) for row in rows)})"
            sentences.append(f"{len(rows)} of {len(self.runs)} runs {failure}{when}: {which}.")
        return sentences or [f"None of the {len(self.runs)} runs failed."]

    @cached_property
    def curve_partings(self) -> list[Parting]:
        """Each group against the first. These are free-running curves, unlike the probe's step."""
        curves = {
            name: [self.runs[label] for label in labels if "train/loss" in self.runs[label].series]
            for name, labels in self.groups.items()
        }
        names = [name for name, runs in curves.items() if runs]
        return [Parting(names[0], name, *_parting_step(curves[names[0]], curves[name])) for name in names[1:]]

    def partings(self) -> list[str]:
        return [parting.sentence() for parting in self.curve_partings]

    def write_json(self, path: Path) -> None:
        partings = [vars(parting) for parting in self.curve_partings]
        write_document(
            path,
            {
                "settings": self.settings,
                "runs": self.rows(),
                "failures": self.failures(),
                "partings": partings,
            },
        )

    def write_csv(self, path: Path) -> None:
        rows, text = self.rows(), io.StringIO()
        csv.writer(text).writerows([map(_inert, row) for row in [rows[0], *(row.values() for row in rows)]])
        write_text(path, text.getvalue())


def compare(paths: list[Path]) -> Comparison:
    folders: list[Path] = []
    for path in paths:
        found = _runs_under(path)
        if not found:
            raise InputError(f"{path} holds no runs. Name run folders, or the folder of a sweep.")
        folders += [folder.resolve() for folder in found]
    home = Path(os.path.commonpath([folder.parent for folder in folders]))
    return Comparison({str(folder.relative_to(home)): Run.load(folder) for folder in folders})


def _runs_under(path: Path, depth: int = 3) -> list[Path]:
    if RunFolder(path).is_run():
        return [path]
    children = [child for child in path.iterdir() if child.is_dir()] if depth and path.is_dir() else []
    children.sort(key=lambda child: re.sub(r"\d+", lambda number: number[0].zfill(12), child.name))
    return [run for child in children for run in _runs_under(child, depth - 1)]


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return (
        f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
    )


def _parting_step(baseline: list[Run], other: list[Run]) -> tuple[int | None, bool, int]:
    series = [run.series["train/loss"] for run in (*baseline, *other)]
    steps = series[0].steps
    for each in series[1:]:
        steps = np.intersect1d(steps, each.steps)
    calibrated = min(len(baseline), len(other)) > 1
    if not len(steps):
        return None, calibrated, 0
    window = min(_SMOOTHING, len(steps))
    losses = np.stack([s.values[np.searchsorted(s.steps, steps)] for s in series])
    curves = np.stack([_trailing_mean(loss, window) for loss in losses])
    first, second = curves[: len(baseline)], curves[len(baseline) :]
    gap = np.abs(first.mean(0) - second.mean(0))
    if calibrated:
        # A few seeds estimate the spread badly at any one step, so it is pooled over the steps before.
        variance = first.var(0, ddof=1) / len(first) + second.var(0, ddof=1) / len(second)
        allowed = _STANDARD_ERRORS * np.sqrt(_trailing_mean(variance, 5 * window))
    else:
        allowed = _UNCALIBRATED_GAP * np.abs(first.mean(0))
    is_lost = np.isnan(losses[: len(baseline)]).any(0) != np.isnan(losses[len(baseline) :]).any(0)
    lasting = np.convolve((gap > allowed) | is_lost, np.ones(window), "valid") == window
    return (int(steps[lasting.argmax()]) if lasting.any() else None), calibrated, len(steps)


def _trailing_mean(values: np.ndarray, window: int) -> np.ndarray:
    """Of the finite values, and NaN where the window has none."""
    finite, kernel = np.isfinite(values), np.ones(window)
    sums, counts = (np.convolve(x, kernel)[: len(values)] for x in (np.where(finite, values, 0), finite))
    return np.divide(sums, counts, out=np.full(len(values), math.nan), where=counts > 0)
