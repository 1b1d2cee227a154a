"""Scores the guards on a sweep of `incident_rare_token` with guards on and off.

guardtrain -m recipe=incident_rare_token 'seed=range(20)' guards=default,off output_dir=runs/rare
python -m benchmarks.rare_token runs/rare
"""

import statistics
import sys
from pathlib import Path

from benchmarks.harness import print_table
from guardtrain.numerics.norms import all_sound, indices_along, out_of_range
from guardtrain.reports.comparison import compare
from guardtrain.trainer.checkpoint_files import list_checkpoints
from guardtrain.trainer.checkpoint_io import read_weights
from guardtrain.trainer.run import quieten


def main() -> None:
    quieten()
    runs = compare([Path(sys.argv[1])]).runs.values()
    on, off = (
        {run.config["seed"]: run for run in runs if run.is_guarded == wanted} for wanted in (True, False)
    )
    final = {
        run.folder.path: read_weights(list(list_checkpoints(run.folder.checkpoints).values())[-1])
        for run in runs
    }
    # The truth comes from the unguarded run's final weights, not from any guard.
    rows = {
        seed: indices_along(out_of_range(final[run.folder.path]["embed.weight"]), 0)
        for seed, run in off.items()
    }
    failing = [seed for seed in off if rows[seed] or off[seed].failure()]
    first = {seed: on[seed].events[0] for seed in failing if on[seed].events}
    right = [
        s
        for s, e in first.items()
        if (e["phase"], e["where"]) == ("optimizer", "embed.weight") and set(e["rows"]) <= set(rows[s])
    ]
    leads = [lost - first[seed]["step"] for seed in first if (lost := off[seed].lost_at()) is not None]
    print_table(
        ["What", "Seeds"],
        [
            ["Run", len(off)],
            ["Fail without guards", len(failing)],
            ["Of those, with a NaN loss before the end", len(leads)],
            ["Of those that fail, named by parameter and row", len(right)],
            ["Of those that fail, halted", sum(on[seed].status == "halted" for seed in failing)],
            [
                "Of those that fail, left with healthy weights on disk",
                sum(all_sound(final[on[s].folder.path]) for s in failing),
            ],
            [
                "Healthy seeds with any event",
                sum(bool(on[seed].events) for seed in off if seed not in failing),
            ],
            [
                "Steps from the event to the NaN loss (least, median, most)",
                f"{min(leads)}, {statistics.median(leads):g}, {max(leads)}",
            ],
        ],
    )


if __name__ == "__main__":
    main()
