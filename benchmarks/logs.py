"""`guardtrain scan` beside OLMo-core's six-sigma rule on the logs of real runs, and its speed on long logs.

    python -m benchmarks.logs FOLDER

The name of each log in FOLDER says what the run was: `healthy_*`, `spiky_*` or `diverged_*`. Without a folder, only
the speed is measured.
"""

import argparse
import csv
import dataclasses
import json
import math
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import print_table
from guardtrain.records.journal import encode
from guardtrain.reports.log import Log, Stretch, read_log
from guardtrain.reports.log_steps import Curve
from guardtrain.reports.scan import scan

Alarm = tuple[str, int, int]
"""Its kind, its first step and its last."""
Rule = Callable[[Stretch], list[Alarm]]

CLIMB, CLIMB_STEPS = 5.0, (75, 400)


def labelled_spikes(loss: Curve) -> list[tuple[int, int]]:
    """From the 100th row on, a loss above 1.15 times the median of the 20 before. Those within 50 steps are one."""
    spikes: list[tuple[int, int]] = []
    for row in range(99, len(loss.values)):
        if loss.values[row] > 1.15 * np.median(loss.values[row - 20 : row]):
            step = int(loss.steps[row])
            spikes.append((spikes.pop()[0] if spikes and step - spikes[-1][1] <= 50 else step, step))
    return spikes


def ours(log: Stretch) -> list[Alarm]:
    return [
        (e["kind"], e.get("since", e["step"]), e["last_step"])
        for e in scan(Log(Path(), None, [log], [])).events
    ]


def six_sigma(log: Stretch) -> list[Alarm]:
    """The default rule of OLMo-core's `SkipStepOptimizer`, with adjacent rows joined as scan joins them.

    From the 64th value on, it flags a loss or a gradient norm that is more than six sample standard deviations above
    the mean of the 128 before it. Flagged values stay in that history.
    """
    flagged = {
        int(curve.steps[row])
        for curve in log.losses + log.norms
        for row in range(63, len(curve.values))
        if curve.values[row] - (past := curve.values[max(row - 128, 0) : row]).mean() > 6 * past.std(ddof=1)
    }
    edges = np.flatnonzero(np.diff(np.isin(log.losses[0].steps, list(flagged)), prepend=False, append=False))
    return [
        ("spike", log.losses[0].steps[start], log.losses[0].steps[end - 1])
        for start, end in edges.reshape(-1, 2)
    ]


def with_climb(log: Stretch, steps: int) -> tuple[Stretch, int]:
    """The loss rises from the middle of the log on, and stays up. Also returns the step at which it begins to."""
    start = int(log.losses[0].steps[len(log.losses[0].steps) // 2])
    values = log.losses[0].values + CLIMB * np.clip((log.losses[0].steps - start) / steps, 0, 1)
    return dataclasses.replace(log, losses=[dataclasses.replace(log.losses[0], values=values)]), start


def figures(
    rule: Rule, healthy: list[Stretch], spiky: list[Stretch], diverged: list[Stretch]
) -> dict[str, str]:
    found = labelled = others = 0
    for log in spiky:
        alarms, spikes = rule(log), labelled_spikes(log.losses[0])
        hits = np.array([[a <= last and first <= b for _, a, b in alarms] for first, last in spikes], bool)
        hits = hits.reshape(len(spikes), len(alarms))
        found, labelled = found + hits.any(1).sum(), labelled + len(spikes)
        others += (~hits.any(0)).sum()
    before = [rule(log) for log in healthy]
    false = sum(map(len, before))
    rows = sum(len(log.losses[0].steps) for log in healthy)
    steps = sum(int(np.ptp(log.losses[0].steps)) + 1 for log in healthy)
    verdicts = [sorted({kind for kind, _, _ in rule(log)}) or ["nothing"] for log in diverged]
    results = {
        "Labelled spikes found": f"{found} of {labelled}",
        "Other events in the spiky runs": str(others),
        f"Events in {steps:,} healthy steps ({rows:,} rows)": str(false),
        "The same, in 10,000 steps (rows)": f"{1e4 * false / steps:.2f} ({1e4 * false / rows:.2f})",
        "A diverged run is called": "; ".join(map(", ".join, verdicts)),
    }
    for length in CLIMB_STEPS:
        seen, listed = 0, []
        for log, known in zip(healthy, before, strict=True):
            climbing, start = with_climb(log, length)
            new = [alarm for alarm in rule(climbing) if alarm not in known and alarm[2] >= start]
            during = [alarm for alarm in new if alarm[1] <= start + length]
            seen, listed = seen + bool(during), [*listed, len(during)]
        results[f"A climb of {CLIMB:g} over {length} steps, seen"] = (
            f"{seen} of {len(healthy)} logs, as at most {max(listed)} event(s)"
        )
    return results


def write_long_log(path: Path, rows: int) -> None:
    """With a spike in each 10,000 rows. JSON Lines is as our trainer writes it, with ten numbers a row."""
    chance = random.Random(0)

    def records() -> Iterator[dict[str, float]]:
        for step in range(rows):
            loss = 77.777 if step % 10_000 == 5000 else 2 + 3 * math.exp(-step / 1e5) + chance.gauss(0, 0.05)
            yield {"step": step, "train/loss": loss, "train/lr": 1e-3, "grad_norm/total": 1 + chance.random()}

    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, list(next(records())))
            writer.writeheader()
            writer.writerows(records())
        elif path.suffix == ".jsonl":
            for record in records():
                file.write(encode(record | {f"grad_norm/blocks.{i}": chance.random() for i in range(6)}))
        elif path.suffix == ".log":
            for step, loss, rate, norm in map(dict.values, records()):
                file.write(
                    f"[rank0]: [10:00:{step % 60:02}] \x1b[32m iteration {step:8}/{rows:8} | consumed samples: "
                    f"{8 * step:12} | elapsed time per iteration (ms): {800 + norm:.1f} | learning rate: {rate:.3E} | "
                    f"lm loss: {loss:.6E} | loss scale: 1.0 | grad norm: {norm:.3f} | number of nan iterations: 0 |\n"
                )
        else:
            json.dump({"log_history": list(records())}, file, indent=2)


def speed(name: str, rows: int) -> list[object]:
    seconds = []
    with tempfile.TemporaryDirectory() as scratch:
        log, events, page = (Path(scratch) / each for each in (name, "events.json", "scan.html"))
        for count in (rows // 10, rows):
            write_long_log(log, count)
            start = time.perf_counter()
            command = [sys.executable, "-m", "guardtrain", "scan", log, "--json", events, "--html", page]
            subprocess.check_output(command)
            seconds.append(time.perf_counter() - start)
        found, text = len(json.loads(events.read_text())), page.read_text()
    return [
        name,
        f"{seconds[1] / seconds[0]:.1f} x ({seconds[1]:.0f} s)",
        f"{found} of {len(range(5000, rows, 10_000))}",
        f"{len(text) / 1e6:.1f} MB, {text.count('77.777')} peaks",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the long logs; 0 leaves them out")
    options = parser.parse_args()
    if options.folder:
        kinds = ("healthy", "spiky", "diverged")
        groups = [
            [read_log(path).stretches[0] for path in sorted(options.folder.glob(f"{kind}_*"))]
            for kind in kinds
        ]
        if not all(groups):
            parser.error(f"{options.folder} must hold logs named healthy_*, spiky_* and diverged_*.")
        scanned, flagged = figures(ours, *groups), figures(six_sigma, *groups)
        print_table(["What", "scan", "Six sigma"], [[name, scanned[name], flagged[name]] for name in scanned])
    if options.rows:
        header = ["Log", f"Time of {options.rows:,} rows over a tenth", "Spikes listed", "Page"]
        names = ("megatron.log", "metrics.csv", "metrics.jsonl", "trainer_state.json")
        print_table(header, (speed(name, options.rows) for name in names))


if __name__ == "__main__":
    main()
