"""The final loss of a group of seeds, and how it moves along a swept number."""

import math
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from guardtrain.records.journal import Record
from guardtrain.records.story import gravest
from guardtrain.reports.design import Design, is_number
from guardtrain.reports.run import Run
from guardtrain.reports.wording import tallied, with_error


@dataclass
class Group:
    """Runs that differ only in their seed.

    The mean is over those that reached their end with a finite loss, degraded ones too. That flatters a group that
    has lost seeds, so whatever shows the mean shows `troubles` beside it.
    """

    name: str
    values: Record | None
    runs: dict[str, Run]
    metric: str

    def _one_for_each_seed(self, labels: list[str]) -> list[str]:
        """A repeat of a seed says nothing of the spread between seeds. The longest is taken."""
        by_seed = {}
        for label in sorted(labels, key=lambda label: self.runs[label].steps):
            by_seed[_seed(self.runs[label])] = label
        return [label for label in labels if label in by_seed.values()]

    @cached_property
    def curves(self) -> list[Run]:
        trained = [label for label, run in self.runs.items() if "train/loss" in run.series]
        return [self.runs[label] for label in self._one_for_each_seed(trained)]

    @cached_property
    def losses(self) -> dict[str, float]:
        """The final loss of each run that counts in the mean."""
        ended = {
            label: loss for label, run in self.runs.items() if (loss := run.final(self.metric)) is not None
        }
        return {label: ended[label] for label in self._one_for_each_seed(list(ended))}

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.losses.values()) if self.losses else None

    @property
    def spread(self) -> float | None:
        """The standard deviation between seeds."""
        return statistics.stdev(self.losses.values()) if len(self.losses) > 1 else None

    def change_from(self, baseline: "Group") -> tuple[float | None, float | None]:
        """The change in the mean loss from `baseline`, and its standard error.

        Runs with the same seed share their weights and data. So where both groups have the same seeds, the
        error is that of the differences seed by seed.
        """
        if self.mean is None or baseline.mean is None:
            return None, None
        old, new = ({_seed(g.runs[run]): loss for run, loss in g.losses.items()} for g in (baseline, self))
        if self.spread is None or baseline.spread is None:
            error = None
        elif old.keys() == new.keys():
            error = statistics.stdev(new[seed] - old[seed] for seed in old) / math.sqrt(len(old))
        else:
            error = math.sqrt(baseline.spread**2 / len(old) + self.spread**2 / len(new))
        return self.mean - baseline.mean, error

    @cached_property
    def outcomes(self) -> dict[str, int]:
        return dict(Counter(run.outcome for run in self.runs.values()))

    @property
    def troubles(self) -> str:
        """The outcomes of the runs that did not end well."""
        return tallied(
            {k: n for k, n in self.outcomes.items() if k not in ("healthy", "recovered", "finished")}
        )

    @property
    def verdict(self) -> str:
        return gravest(self.outcomes)

    def spelled_outcomes(self) -> str:
        return tallied(self.outcomes)

    def spelled_loss(self) -> str:
        return "-" if self.mean is None else with_error(self.mean, self.spread)

    def record(self) -> Record:
        return {
            "name": self.name,
            "settings": self.values,
            "runs": list(self.runs),
            "seeds": len(self.losses),
            "mean": self.mean,
            "std": self.spread,
            "outcomes": self.outcomes,
        }


@dataclass(frozen=True)
class Trend:
    """The final loss against one swept number."""

    setting: str
    is_log: bool
    is_matched: bool
    """Whether the groups of a series differ in nothing else. If not, its points must not be joined."""
    series: dict[str, list[tuple[float, Group]]]
    """By the settings that a series shares, in the order of the number."""

    def title(self, metric_name: str) -> str:
        caveat = "" if self.is_matched else " (other settings differ between the points too)"
        return f"Final {metric_name} against {self.setting}{caveat}"

    def record(self) -> Record:
        series = [
            {"name": name, "points": [{"x": x, **group.record()} for x, group in points]}
            for name, points in self.series.items()
        ]
        return {"setting": self.setting, "log": self.is_log, "matched": self.is_matched, "series": series}


def trends(design: Design, groups: list[Group]) -> list[Trend]:
    """A trend for each swept setting that is a number."""
    recorded = [(group.values, group) for group in groups if group.values]
    numbers = {
        key: {values[key] for values, _ in recorded if is_number(values[key])} for key in design.factors
    }
    swept = [key for key, found in numbers.items() if len(found) > 1]

    def along(setting: str, ignoring: list[str]) -> dict[str, list[tuple[float, Group]]]:
        series = defaultdict(list)
        for values, group in recorded:
            if is_number(values[setting]):
                shared = design.describe({key: value for key, value in values.items() if key not in ignoring})
                series[shared].append((values[setting], group))
        return {name: sorted(points, key=lambda point: point[0]) for name, points in series.items()}

    if not any(group.losses for _, group in recorded):
        return []
    found = []
    for setting in swept:
        series = along(setting, [setting])
        is_matched = 2 * sum(len(points) > 1 for points in series.values()) >= len(series)
        is_log = _suits_log_axis(sorted(numbers[setting]))
        found.append(Trend(setting, is_log, is_matched, series if is_matched else along(setting, swept)))
    return found


def _suits_log_axis(values: list[float]) -> bool:
    """Whether they span a good factor, and a log axis spaces them no less evenly."""
    if values[0] <= 0 or values[-1] < 4 * values[0]:
        return False
    linear, log = (np.diff(axis).max() / np.ptp(axis) for axis in (np.array(values, float), np.log(values)))
    return bool(log <= linear)


def _seed(run: Run) -> str:
    return str(run.config.get("seed"))
