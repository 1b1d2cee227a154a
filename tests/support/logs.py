"""Made-up loss curves, and the files that hold them."""

import csv
import math
import random


def healthy(rows=400, noise=0.02, seed=0):
    chance = random.Random(seed)
    return [2.5 + 4 * math.exp(-row / 40) + chance.gauss(0, noise) for row in range(rows)]


def climbing(values, start, rows, by=5.0):
    return [value + by * min(max((row - start) / rows, 0), 1) for row, value in enumerate(values)]


def write_csv(path, header, rows, **style):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **style).writerows([header, *rows])
    return path


def points(log):
    """Each curve's values by step. One that is not finite is a string, so that it equals itself."""
    return {
        curve.name + stretch.suffix: {
            step: value if math.isfinite(value) else str(value)
            for step, value in zip(curve.steps.tolist(), curve.values.tolist(), strict=True)
        }
        for stretch in log.stretches
        for curve in stretch.curves
    }
