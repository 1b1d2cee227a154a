"""Self-contained HTML pages: they load nothing from the network."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
import yaml

from guardtrain.files import numbered, write_text
from guardtrain.records.event import Faults, documents_of, label, place_of
from guardtrain.records.journal import Record
from guardtrain.records.story import colour_of
from guardtrain.reports.comparison import Comparison
from guardtrain.reports.comparison_figures import comparison_figures, trend_figures
from guardtrain.reports.figures import KIND_COLOURS, colour_of_event, run_figures, scan_figures
from guardtrain.reports.run import Run
from guardtrain.reports.scan import Scan
from guardtrain.reports.tables import effect_tables, effects_note, groups_table, runs_table
from guardtrain.reports.wording import shown

_MAX_CARDS = 200


def _render(template: str, path: Path, **context: Any) -> Path:
    from plotly.offline import get_plotlyjs

    environment = jinja2.Environment(loader=jinja2.PackageLoader("guardtrain.reports"), autoescape=True)
    environment.filters |= {
        "shown": shown,
        "label": label,
        "colour": colour_of,
        "colour_of_event": colour_of_event,
        "documents_of": documents_of,
        "place_of": place_of,
    }
    write_text(path, environment.get_template(template).render(plotly=get_plotlyjs(), **context))
    return path


def free_page(path: Path) -> Path:
    """`path` for a page whose name the user did not choose, or the next name if that file is not a page of ours."""

    def is_free(each: Path) -> bool:
        if not each.is_file():
            return not each.exists()
        with each.open("rb") as file:
            return " · guardtrain</title>".encode() in file.read(2**14)

    return next(filter(is_free, numbered(path, path.suffix)))


def _rank_of_card(event: Record) -> int:
    """Hundreds of skips must not push the halt, or the rarer events, off the page."""
    return {"halt": 0, "remedy": 1}.get(event["action"], 2 if event["action"] == "log" else 3)


def write_report(run: Run) -> Path:
    kept = sorted(enumerate(run.events), key=lambda pair: _rank_of_card(pair[1]))[:_MAX_CARDS]
    faults, repeats = dict[object, list[Record]](), Faults()
    for _, event in sorted(kept, key=lambda pair: pair[0]):
        faults.setdefault(repeats.of(event), []).append(event)
    return _render(
        "report.html",
        free_page(run.folder.report),
        run=run,
        cards=list(faults.values()),
        shown_events=len(kept),
        story=run.story(),
        config=yaml.safe_dump(run.config, sort_keys=False, allow_unicode=True) if run.config else "",
        figures=run_figures(run),
    )


def write_scan(scan: Scan, path: Path) -> Path:
    cards = scan.gravest(_MAX_CARDS)
    return _render(
        "scan.html", path, scan=scan, cards=cards, colours=KIND_COLOURS, figures=scan_figures(scan)
    )


def write_comparison(comparison: Comparison, path: Path) -> Path:
    reports = {name: free_page(run.folder.report) for name, run in comparison.runs.items()}
    links = {
        name: "./" + quote(os.path.relpath(report, path.parent.resolve()))
        for name, report in reports.items()
        if report.exists()
    }
    trends = trend_figures(comparison)
    return _render(
        "comparison.html",
        path,
        comparison=comparison,
        headline=comparison.headline(),
        links=links,
        groups=groups_table(comparison),
        effects=effect_tables(comparison),
        effects_note=effects_note(comparison),
        runs=runs_table(comparison),
        figures=trends | comparison_figures(comparison),
        leading_figures=len(trends),
    )
