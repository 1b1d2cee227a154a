"""What the terminal shows of a finished run and of a comparison."""

from pathlib import Path

import rich
from rich import box
from rich.console import Console
from rich.table import Table

from guardtrain.records.console import plain, say
from guardtrain.records.folder import RunFolder
from guardtrain.reports.comparison import Comparison, compare
from guardtrain.reports.pages import write_comparison, write_report
from guardtrain.reports.run import Run, shown

_STYLES = {"finished": "green", "invalid": "red"} | dict.fromkeys(
    ["halted", "crashed", "degraded"], "bold red"
)


def show_outcome(folder: RunFolder) -> None:
    run = Run.load(folder.path)
    rows = run.facts()
    try:
        rows["report"] = str(write_report(run))
    except OSError as error:
        rows["report"] = f"not written ({error.strerror})"
    say("\n" + run.verdict(), "bold red" if run.failure() else _STYLES.get(run.status, "yellow"))
    for name, value in (rows | {"run folder": str(folder.path)}).items():
        say(f"  {name:<17}{value}")
    for remedy in run.remedies:
        say(f"  {'remedy':<17}{remedy['remedy']}")
        if remedy["step"] is not None:
            say(f"  {'':<17}to make it permanent: {remedy['permanent']}")


def show_comparison(paths: list[Path], page: Path | None) -> Comparison:
    comparison = compare(paths)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    columns = [
        "run",
        *comparison.settings,
        "status",
        "steps",
        "val_loss",
        "retries",
        "skips",
        "rollbacks",
        *(["remedies"] if any(run.remedies for run in comparison.runs.values()) else []),
        "first_divergence_step",
    ]
    for name in columns:
        table.add_column(plain({"first_divergence_step": "diverges"}.get(name, name)), overflow="fold")
    for row in comparison.rows():
        table.add_row(
            *(
                plain(shown(row[name]), _STYLES.get(row["status"], "") * (name == "status"))
                for name in columns
            )
        )
    # In a log file, rows stay on one line.
    (rich.get_console() if rich.get_console().is_terminal else Console(width=400)).print(table)
    for sentence in [*comparison.failures(), *comparison.partings()]:
        say(sentence)
    if page:
        say(f"Comparison: {write_comparison(comparison, page)}")
    return comparison
