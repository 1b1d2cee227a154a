"""Healthy runs must be left alone.

`probe` and `guards` train the Llama, and count events.
`verdicts` counts the healthy runs of the two TE recipes. `hard` trains the suite of hard healthy runs on new seeds.
"""

import argparse
import contextlib
import io

import numpy as np

import guardtrain
from benchmarks.harness import SMALL, TINY, print_table, run
from guardtrain.trainer.run import quieten
from tests.healthy import RUNS

PROBED = {"bf16": 1e-2, "current": 3e-3, "delayed": 3e-3, "block": 3e-3}
"""Each precision, with a learning rate near the highest that it trains well at."""


def probe_row(data: list[str], precision: str, rate: float, seeds: int = 2, steps: int = 300) -> list[object]:
    fp8 = "null" if precision == "bf16" else precision
    settings = (*SMALL, *data, f"model.fp8={fp8}", f"optimizer.lr={rate}", f"trainer.max_steps={steps}")
    runs = [run(*settings, f"seed={seed}") for seed in range(seeds)]
    by_step = [
        np.max([s.values for key, s in r.series.items() if key.startswith("divergence/")], 0) for r in runs
    ]
    ratios = np.concatenate(by_step)
    if any(
        counts != {"checked": steps, "missed": 0} for r in runs for counts in r.summary["probed"].values()
    ):
        raise RuntimeError("Some probes did not finish, so their silence says nothing.")
    name = precision if fp8 == "null" else f"FP8 {precision}"
    return [
        name,
        rate,
        len(ratios),
        f"{np.median(ratios):.1f}",
        f"{ratios.max():.1f}",
        sum(event["kind"] == "divergence" for r in runs for event in r.events),
    ]


def guard_rows(data: list[str], seeds: int, steps: int) -> list[list[object]]:
    settings = (
        *TINY,
        *data,
        "recipe=native_llama",
        "data.seq_len=64",
        "trainer.strategy=single",
        f"trainer.max_steps={steps}",
    )
    clean = [run(*settings, f"seed={seed}") for seed in range(seeds)]
    rows: list[list[object]] = [
        [f"healthy, {seeds} seeds", seeds * steps, sum(len(r.events) for r in clean), "", ""]
    ]
    for seed in range(min(seeds, 5)):
        kinds = [
            "activation,where:blocks.1",
            "gradient,where:blocks.0,kind:scale",
            "activation,where:blocks.0.mlp,lasting:true",
            "weight,where:blocks.1.mlp",
        ]
        faults = ",".join(
            f"{{target:{kind},probability:0.0025,seed:{4 * seed + i}}}" for i, kind in enumerate(kinds)
        )
        faulty = run(*settings, f"seed={seed}", f"faults=[{faults}]")
        change = faulty.summary["val_loss"] / clean[seed].summary["val_loss"] - 1
        actions = "/".join(str(faulty.summary[name]) for name in ("retries", "skips", "rollbacks"))
        rows.append(
            [f"1% of steps faulted, seed {seed}", faulty.steps, len(faulty.events), actions, f"{change:+.2%}"]
        )
    return rows


def verdict_rows(data: list[str], seeds: int) -> list[list[object]]:
    rows: list[list[object]] = []
    for recipe in ("te_llama", "te_llama_fp8"):
        runs = [run(f"recipe={recipe}", *SMALL, *data, f"seed={seed}") for seed in range(seeds)]
        healthy = sum(each.health == "healthy" for each in runs)
        rows.append([recipe, seeds, runs[0].steps, healthy, sum(len(each.events) for each in runs)])
    return rows


def hard_rows(seeds: range) -> list[list[object]]:
    quieten()
    runs = [(each, seed, each.train(seed=seed)) for each in RUNS.values() for seed in seeds]
    with contextlib.redirect_stdout(io.StringIO()):
        columns = [
            [(each.train(guardtrain.default_guards(own()), seed=seed), twin) for each, seed, twin in runs]
            for own in (guardtrain.SpikeGuard, guardtrain.Remedies, lambda: guardtrain.SpikeGuard(skip=True))
        ]
    counts = {
        "Runs": lambda ours, twin: True,
        "Bit for bit untouched": lambda ours, twin: not ours.differences(twin),
        "With each step called once": lambda ours, twin: ours.calls == twin.calls,
        "Learn their task only without guards": lambda ours, twin: twin.learned and not ours.learned,
        "With more than 5 events": lambda ours, twin: len(ours.events) > 5,
        "With a `regression` event": lambda ours, twin: any(e["kind"] == "regression" for e in ours.events),
        "With a `setup` event": lambda ours, twin: any(e["kind"] == "setup" for e in ours.events),
        "Called suspect": lambda ours, twin: ours.summary["health"] == "suspect",
        "Called degraded": lambda ours, twin: ours.summary["health"] == "degraded",
    }
    return [
        [name, *(sum(holds(*pair) for pair in column) for column in columns)]
        for name, holds in counts.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["probe", "guards", "verdicts", "hard"])
    parser.add_argument("--data", help="a text file; by default the built-in text")
    options = parser.parse_args()
    data = [f"data.path='{options.data}'"] if options.data else []
    if options.what == "probe":
        header = ["Precision", "Learning rate", "Probed steps", "Median ratio", "Highest", "Divergences"]
        print_table(header, (probe_row(data, *row) for row in PROBED.items()))
    elif options.what == "verdicts":
        print_table(["Recipe", "Seeds", "Steps", "Healthy", "Events"], verdict_rows(data, 20))
    elif options.what == "hard":
        print_table(
            ["Of the runs", "Default guards", "With `Remedies()`", "With `SpikeGuard(skip=True)`"],
            hard_rows(range(80, 84)),
        )
    else:
        print_table(
            ["Runs", "Steps", "Events", "Retries/skips/rollbacks", "Validation loss against clean"],
            guard_rows(data, 20, 1000),
        )


if __name__ == "__main__":
    main()
