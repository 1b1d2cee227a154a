"""What the terminal shows of a finished run and of a comparison."""

from dataclasses import replace
from pathlib import Path

import rich
from rich import box
from rich.console import Console
from rich.table import Table

from guardtrain.errors import InputError
from guardtrain.records.console import plain, print_story, say
from guardtrain.records.folder import RunFolder
from guardtrain.records.journal import Record
from guardtrain.records.story import colour_of
from guardtrain.reports import tables
from guardtrain.reports.comparison import Comparison, compare
from guardtrain.reports.groups import Group, Trend
from guardtrain.reports.pages import write_comparison, write_report
from guardtrain.reports.run import Run
from guardtrain.trainer.defaults import stored_config

_MOST_PAIRS = 12
"""For each setting. The page and the JSON have all."""
_PLOT_WIDTH = 24


def show_outcome(folder: RunFolder) -> None:
    """Write a run's report, and print its main figures and then its story."""
    run = Run.load(folder.path)
    rows, story = run.facts(), run.story()
    try:
        rows["report"] = str(write_report(run))
    except OSError as error:
        rows["report"] = f"not written ({error.strerror})"
    say("")
    for name, value in (rows | {"run folder": str(folder.path)}).items():
        say(f"  {name:<17}{value}")
    for remedy in run.remedies:
        say(f"  {'remedy':<17}{remedy['remedy']}")
        if remedy["step"] is not None and remedy["permanent"] not in dict(story).get("next", ""):
            say(f"  {'':<17}to make it permanent: {remedy['permanent']}")
    say("")
    print_story(story)


def show_comparison(paths: list[Path], page: Path) -> Comparison:
    """Print the comparison of the runs under `paths`, and write it to `page`."""
    comparison = compare(paths, _with_defaults)
    _print(tables.runs_table(comparison))
    if groups := tables.groups_table(comparison):
        _print(groups)
    for trend in comparison.trends:
        _print(_plot(trend, comparison))
    for table in tables.effect_tables(comparison):
        more = len(table.rows) - _MOST_PAIRS
        _print(replace(table, rows=table.rows[:_MOST_PAIRS], note=f"The page has {more} more." * (more > 0)))
    if note := tables.effects_note(comparison):
        say(note, "dim")
    say("")
    for sentence in comparison.notes():
        say(sentence)
    say(f"Comparison: {write_comparison(comparison, page)}")
    for verdict, sentence, advice in comparison.troubles or [comparison.headline()]:
        say(sentence, f"bold {colour_of(verdict)}")
        if advice:
            say(f"  {advice}")
    return comparison


def _with_defaults(config: Record) -> Record:
    """Fill in the keys that an older release lacked, so that they do not count as differences between runs."""
    try:
        return stored_config(config).model_dump(mode="json")
    except InputError:  # an invalid job's
        return config


def _print(table: tables.Table) -> None:
    # In a log file, rows stay on one line.
    console = rich.get_console() if rich.get_console().is_terminal else Console(width=400)
    say(f"\n{table.title}", "bold")
    for index, columns in enumerate(_side_by_side(table, console.width)):
        drawn = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
        for name in columns:
            drawn.add_column(plain(name), overflow="fold")
        for row in table.rows:
            style = colour_of(row.verdict) if row.trouble else ""
            drawn.add_row(*(plain(row.cells.get(name, "")) for name in columns), style=style)
        console.print(*[""] * bool(index), drawn)
    if table.note:
        say(table.note, "dim")


def _side_by_side(table: tables.Table, width: int) -> list[list[str]]:
    """Split the columns into sets that each fit in `width`, since wrapping cells would break up the numbers.

    Every set begins with the columns that name a row.
    """
    cells = {name: [name, *(row.cells.get(name, "") for row in table.rows)] for name in table.columns}
    leading = [name for name in table.columns if name in table.naming]
    sets = [list(leading)]
    for name in (name for name in table.columns if name not in leading):
        needed = sum(max(map(len, cells[each])) + 2 for each in [*sets[-1], name]) - 2
        if needed > width and sets[-1] != leading:
            sets.append(list(leading))
        sets[-1].append(name)
    return sets


def _plot(trend: Trend, comparison: Comparison) -> tables.Table:
    """A row for each group, with an `o` at its mean on a line from its best seed to its worst."""
    losses = [x for points in trend.series.values() for _, group in points for x in group.losses.values()]
    low, high = min(losses, default=0.0), max(losses, default=0.0)

    def place(loss: float) -> int:
        return round((loss - low) / ((high - low) or 1) * (_PLOT_WIDTH - 1))

    def track(group: Group) -> str:
        if group.mean is None:
            return ""
        first, mean, last = map(place, (min(group.losses.values()), group.mean, max(group.losses.values())))
        return " " * first + "-" * (mean - first) + "o" + "-" * (last - mean)

    scale = f"|{low:<{_PLOT_WIDTH // 2 - 1}.4g}{high:>{_PLOT_WIDTH // 2 - 1}.4g}|"
    rows = [
        tables.Row(
            {
                "with": name if position == 0 else "",
                trend.setting: comparison.design.spell(trend.setting, x),
                "loss": group.spelled_loss(),
                scale: track(group),
                "did not end well": group.troubles,
            },
            group.troubles,
            group.verdict,
        )
        for name, points in trend.series.items()
        for position, (x, group) in enumerate(points)
    ]
    return tables.Table(trend.title(comparison.metric_name), rows, ["with", trend.setting])
