"""The figures of a run's report and of a scan, and the parts that every figure is made of.

A figure is the plain JSON that plotly.js takes. Long curves are thinned so that the page stays small. Each
bucket of steps keeps its extremes, because taking every nth point would drop the very spikes that the reader is
looking for.
"""

import html
import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from guardtrain.records.event import label
from guardtrain.records.journal import Record
from guardtrain.records.story import COLOURS, GREY
from guardtrain.reports.log_steps import Curve
from guardtrain.reports.run import Run, Series
from guardtrain.reports.scan import Scan

Figure = dict[str, Any]

PALETTE = ["#2563eb", "#d946ef", "#0f172a", "#38bdf8", "#7c3aed", "#f9a8d4", "#94a3b8", "#1e3a8a"]
"""For curves. It has none of the verdicts' colours."""
KIND_COLOURS = {"spike": "#d97706", "regression": "#dc2626", "nonfinite": "#0f172a", "stuck": "#7c3aed"}
"""For a scan, whose events are all only logged."""
_SYMBOLS = {
    "divergence": "diamond",
    "drift": "circle-open",
    "regression": "square",
    "setup": "star",
    "retried": "circle",
    "rolled back": "triangle-left",
    "remedied": "cross",
    "halted": "x",
}
_SMOOTH_POINTS = 150
DIVERGENCE = "Divergence from the reference, in units of rounding noise (the band counts as noise)"
_POINTS = 120_000
"""For all the lines of one figure together."""
_MAX_BUCKETS = 4000
_HEAT_COLUMNS = 800
_MAX_MARKS = 3000
_MAX_SHADES = 200


def thin(series: Series, buckets: int) -> Series:
    """Cut a series into `buckets`, and keep from each its lowest, highest and first non-finite point."""
    size = -(-len(series.values) // buckets)
    if size <= 2:
        return series
    rows = np.pad(series.values, (0, -len(series.values) % size), "edge").reshape(-1, size)
    lost = np.isnan(rows)
    picks = [np.where(lost, np.inf, rows).argmin(1), np.where(lost, -np.inf, rows).argmax(1)]
    picks.append(np.where(lost.any(1), lost.argmax(1), picks[0]))
    kept = np.unique(np.minimum(np.stack(picks) + np.arange(len(rows)) * size, len(series.values) - 1))
    return Series(series.steps[kept], series.values[kept])


def smoothed(series: Series) -> Series:
    """The median of each stretch of steps, which neither a spike nor a NaN moves."""
    size = max(len(series.values) // _SMOOTH_POINTS, 7)
    starts = range(0, len(series.values), size)
    stretches = [(series.steps[i : i + size], series.values[i : i + size]) for i in starts]
    points = [
        (np.median(steps), np.nanmedian(values)) for steps, values in stretches if np.isfinite(values).any()
    ]
    return Series(*np.array(points).reshape(-1, 2).T)


def colour_of_event(event: Record) -> str:
    """That of the verdict which such an event leads to."""
    if event["action"] != "log":
        return COLOURS["degraded" if event["action"] == "halt" else "recovered"]
    return GREY if event["kind"] == "spike" else COLOURS["suspect"]


def escaped(label: str) -> str:
    """Make a name safe to show, since Plotly renders the tags and links in a label."""
    return html.escape(label, quote=False)


def _numbers(values: np.ndarray) -> list[float | None]:
    return [float(f"{value:.5g}") if np.isfinite(value) else None for value in values]


def line_trace(name: str, series: Series, colour: str, lines: int = 1, **style: Any) -> Figure:
    """A thinned curve. `lines` is how many the figure has, since they share one budget of points."""
    series = thin(series, max(50, min(_MAX_BUCKETS, _POINTS // (2 * lines))))
    return {
        "name": escaped(name),
        "x": series.steps.tolist(),
        "y": _numbers(series.values),
        "mode": "lines" if len(series.steps) > 20 else "lines+markers",
        "line": {"color": colour, "width": 1.5},
    } | style


def with_smoothing(name: str, series: Series, colour: str) -> list[Figure]:
    """A faint curve with its smoothed one over it. A click on the legend hides either."""
    if len(series.values) < _SMOOTH_POINTS // 3:
        return [line_trace(name, series, colour)]
    smooth = line_trace(
        "smoothed", smoothed(series), colour, mode="lines", line={"color": colour, "width": 2}
    )
    return [line_trace(name, series, colour, opacity=0.35), smooth]


def _log_axis(traces: list[Figure]) -> Figure:
    """A few whole numbers as labels. Plotly's own choice is every digit, or a lone power of ten."""
    values = [y for trace in traces if "yaxis" not in trace for y in trace["y"] if y and y > 0]
    decades = math.log10(max(values, default=1) / min(values, default=1))
    if decades < 0.7:
        return {"type": "linear"}
    return {"dtick": "D2" if decades < 2 else math.ceil(decades / 7), "tickformat": ",~g"}


def new_figure(traces: list[Figure], y_axis: Figure, height: int = 270, **layout: Any) -> Figure:
    axis = {"gridcolor": "#eef1f5", "zeroline": False, "automargin": True}
    if y_axis.get("type") == "log":
        y_axis = y_axis | _log_axis(traces)
    return {
        "data": traces,
        "layout": {
            "height": height,
            "margin": {"l": 84, "r": 60, "t": 8, "b": 36},
            "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#334155"},
            "xaxis": axis | {"title": {"text": "step", "standoff": 4}},
            "yaxis": axis | {"exponentformat": "e", "minorloglabels": "complete"} | y_axis,
            "showlegend": True,
            "legend": {"orientation": "h", "y": 1, "yanchor": "bottom", "x": 1, "xanchor": "right"},
        }
        | layout,
    }


def _mark(figure: Figure, name: str, events: list[Record], colour: str) -> None:
    """Marks along the top, since the value at an event is often not finite."""

    def hover(event: Record) -> str:
        where = event["where"] or event.get("column")
        return escaped(f"step {event['step']}: {event['kind']}" + (f" in {where}" if where else ""))

    figure["data"].append(
        {
            "name": escaped(name),
            "x": [event["step"] for event in events],
            "y": [0.96] * len(events),
            "yaxis": "y2",
            "mode": "markers",
            "marker": {"symbol": _SYMBOLS.get(name, "triangle-down"), "size": 10, "color": colour},
            "hovertext": [hover(event) for event in events],
            "hoverinfo": "text",
        }
    )
    figure["layout"]["yaxis2"] = {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True}


def _shade(first: int, last: int, colour: str) -> Figure:
    box = {"type": "rect", "yref": "paper", "x0": first, "x1": last, "y0": 0, "y1": 1}
    return box | {"fillcolor": colour, "opacity": 0.1, "line": {"width": 0}}


def _with_events(run: Run, figure: Figure) -> Figure:
    kinds = defaultdict(list)
    for event in run.events[-_MAX_MARKS:]:
        kinds[label(event), colour_of_event(event)].append(event)
    for (name, colour), events in kinds.items():
        _mark(figure, name, events, colour)
    figure["layout"]["shapes"] = [
        _shade(event["restored_step"], event["step"], COLOURS["recovered"])
        for event in run.events[-_MAX_MARKS:]
        if event["restored_step"] is not None
    ]
    return figure


def _by_block(run: Run, prefix: str) -> dict[str, Series]:
    return {
        k.removeprefix(prefix): s
        for k, s in run.series.items()
        if k.startswith(prefix) and k != f"{prefix}total"
    }


def noise_band(run: Run) -> Figure:
    thresholds = (event["threshold"] for event in run.events if "threshold" in event)
    limit = next(thresholds, run.config.get("guards", {}).get("probe", {}).get("threshold", 16.0))
    band = {"type": "rect", "xref": "paper", "x0": 0, "x1": 1, "y0": 0.5, "y1": limit, "layer": "below"}
    return band | {"fillcolor": COLOURS["healthy"], "opacity": 0.08, "line": {"width": 0}}


def worst_divergence(run: Run) -> Series | None:
    """The largest ratio of any module, in each probed step."""
    if not (blocks := _by_block(run, "divergence/").values()):
        return None
    steps, places = np.unique(np.concatenate([each.steps for each in blocks]), return_inverse=True)
    worst = np.full(len(steps), np.nan)
    np.fmax.at(worst, places, np.concatenate([each.values for each in blocks]))
    return Series(steps, worst)


def run_figures(run: Run) -> dict[str, Figure]:
    """The figures of `report.html`, by title."""
    figures, series = {}, run.series
    if "train/loss" in series:
        names = [
            k
            for k in series
            if "val" in k and "loss" in k and not k.startswith(("grad_norm/", "divergence/", "fp8_"))
        ]
        lines = with_smoothing("train/loss", series["train/loss"], PALETTE[0])
        lines += [
            line_trace(name, series[name], PALETTE[i % len(PALETTE)]) for i, name in enumerate(names, 1)
        ]
        is_log = needs_log_axis([series[name].values for name in ("train/loss", *names)])
        figures["Loss"] = _with_events(run, new_figure(lines, {"type": "log"} if is_log else {}))
    if "grad_norm/total" in series:
        lines = with_smoothing("before clipping", series["grad_norm/total"], PALETTE[0])
        figures["Gradient norm"] = _with_events(run, new_figure(lines, {"type": "log"}, 220))
    if "train/lr" in series:
        line = line_trace("train/lr", series["train/lr"], PALETTE[0])
        figures["Learning rate"] = new_figure([line], {"rangemode": "tozero"}, 150, showlegend=False)
    if blocks := _by_block(run, "grad_norm/"):
        figures["Gradient norm by block (log10; a gap is not finite)"] = _heat_map(blocks)
    if blocks := _by_block(run, "divergence/"):
        lines, shapes = _block_lines(blocks), [noise_band(run)]
        figures[DIVERGENCE] = new_figure(lines, {"type": "log"}, shapes=shapes, showlegend=len(blocks) <= 12)
    for prefix, what in (("fp8_underflow/", "underflows"), ("fp8_saturation/", "saturates")):
        if blocks := _by_block(run, prefix):
            lines = _block_lines(blocks)
            title = f"Share of the gradient that {what} in FP8"
            figures[title] = new_figure(lines, {"rangemode": "tozero"}, 180, showlegend=len(blocks) <= 12)
    for key, title in (
        ("drift/attention_logit", "Largest attention logit"),
        ("drift/update_size", "Update size"),
        ("guards/lr_factor", "The remedy's factor on the learning rate"),
    ):
        if key in series:
            figures[title] = new_figure(
                [line_trace(key, series[key], PALETTE[0])], {"type": "log"}, 170, showlegend=False
            )
    return aligned(figures, run.steps)


def aligned(figures: dict[str, Figure], steps: int) -> dict[str, Figure]:
    """With one range of steps, so that a step is at the same place in each."""
    last = max(steps, 1)
    for figure in figures.values():
        figure["layout"]["xaxis"]["range"] = [-0.01 * last, 1.01 * last]
    return figures


def _block_lines(blocks: dict[str, Series]) -> list[dict[str, Any]]:
    return [
        line_trace(name, series, PALETTE[i % len(PALETTE)], len(blocks))
        for i, (name, series) in enumerate(blocks.items())
    ]


def _heat_map(blocks: dict[str, Series]) -> Figure:
    steps = max((series.steps for series in blocks.values()), key=len)
    starts = steps[:: -(-len(steps) // _HEAT_COLUMNS)]
    rows = []
    for series in blocks.values():
        first = np.minimum(np.searchsorted(series.steps, starts), len(series.steps) - 1)
        rows.append(_numbers(np.log10(np.maximum(np.maximum.reduceat(series.values, first), 1e-12))))
    trace = {"type": "heatmap", "x": starts.tolist(), "y": [escaped(name) for name in blocks], "z": rows}
    trace |= {"colorscale": "Viridis", "colorbar": {"thickness": 10, "outlinewidth": 0}}
    return new_figure(
        [trace],
        {"autorange": "reversed", "type": "category"},
        min(90 + 18 * len(blocks), 700),
        showlegend=False,
    )


def scan_figures(scan: Scan) -> dict[str, Figure]:
    """The figures of a scan's page, by title."""
    marked, groups = scan.gravest(_MAX_MARKS), {"Loss": list[Curve](), "Gradient norm": []}
    named = {name for event in marked for name in (event["column"], *event.get("also", [])[:3])}
    for each in scan.log.stretches:
        losses = [*each.losses, *(part for part in each.parts if part.name in named), *each.val_losses]
        for title, curves in zip(groups, (losses, each.norms), strict=True):
            groups[title] += [replace(curve, name=curve.name + each.suffix) for curve in curves]
    steps = np.concatenate([curve.steps for curve in groups["Loss"]])
    margin = max(0.01 * float(np.ptp(steps)), 0.5)
    figures = {}
    for title, curves in groups.items():
        if not curves:
            continue
        lines = [
            line_trace(curve.name, _series(curve), PALETTE[i % len(PALETTE)], len(curves))
            for i, curve in enumerate(curves)
        ]
        is_log = needs_log_axis([curve.values for curve in curves])
        figure = figures[title] = new_figure(lines, {"type": "log"} if is_log else {})
        for kind, colour in KIND_COLOURS.items():
            if events := [event for event in marked if event["kind"] == kind]:
                _mark(figure, kind, events, colour)
        figure["layout"]["xaxis"]["range"] = [float(steps.min()) - margin, float(steps.max()) + margin]
        figure["layout"]["shapes"] = [
            _shade(e["since" if "since" in e else "step"], e["last_step"], KIND_COLOURS[e["kind"]])
            for e in marked
            if e["kind"] != "spike"
        ][:_MAX_SHADES]
    return figures


def _series(curve: Curve) -> Series:
    return Series(curve.steps, np.where(np.isfinite(curve.values), curve.values, np.nan))


def needs_log_axis(curves: list[np.ndarray]) -> bool:
    """Whether a peak would flatten the rest, and a log axis would hide no value."""
    values = np.concatenate([curve[np.isfinite(curve)] for curve in curves])
    return bool(len(values) and values.min() > 0 and values.max() / 20 > np.median(values))
