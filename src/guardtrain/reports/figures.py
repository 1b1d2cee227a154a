"""Plotly figures as plain data. Long runs are thinned in a way that keeps every spike."""

import html
from collections import defaultdict
from typing import Any

import numpy as np

from guardtrain.records.event import label
from guardtrain.records.journal import Record
from guardtrain.reports.comparison import Comparison
from guardtrain.reports.groups import Group, Trend
from guardtrain.reports.log import Curve
from guardtrain.reports.run import Run, Series
from guardtrain.reports.scan import Scan

Figure = dict[str, Any]

PALETTE = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#ca8a04", "#db2777", "#0891b2", "#64748b"]
ACTION_COLOURS = {
    "retry": "#0891b2",
    "skip": "#d97706",
    "rollback": "#9333ea",
    "remedy": "#059669",
    "halt": "#dc2626",
    "log": "#475569",
}
KIND_COLOURS = {"spike": "#d97706", "regression": "#dc2626", "nonfinite": "#0f172a"}
"""For a scan, whose events are all only logged."""
_SYMBOLS = {
    "divergence": "diamond",
    "drift": "circle-open",
    "regression": "square",
    "setup": "star",
    "hard batch": "triangle-up-open",
}
"""These share the colour of everything that is only logged."""
_POINTS = 120_000
"""For all the lines of one figure together."""
_MAX_BUCKETS = 4000
_HEAT_COLUMNS = 800
_MAX_MARKS = 3000
_MAX_SHADES = 200
_DASHES = ["solid", "dot", "dash"]
_MAX_LEGEND = 24


def thin(series: Series, buckets: int) -> Series:
    """Of each stretch, the lowest point, the highest, and the first that is not finite."""
    size = -(-len(series.values) // buckets)
    if size <= 2:
        return series
    rows = np.pad(series.values, (0, -len(series.values) % size), "edge").reshape(-1, size)
    lost = np.isnan(rows)
    picks = [np.where(lost, np.inf, rows).argmin(1), np.where(lost, -np.inf, rows).argmax(1)]
    picks.append(np.where(lost.any(1), lost.argmax(1), picks[0]))
    kept = np.unique(np.minimum(np.stack(picks) + np.arange(len(rows)) * size, len(series.values) - 1))
    return Series(series.steps[kept], series.values[kept])


def _text(label: str) -> str:
    """Plotly renders tags and links in its labels."""
    return html.escape(label, quote=False)


def _numbers(values: np.ndarray) -> list[float | None]:
    return [float(f"{value:.5g}") if np.isfinite(value) else None for value in values]


def _line(name: str, series: Series, colour: str, lines: int = 1, **style: Any) -> Figure:
    series = thin(series, max(50, min(_MAX_BUCKETS, _POINTS // (2 * lines))))
    return {
        "name": _text(name),
        "x": series.steps.tolist(),
        "y": _numbers(series.values),
        "mode": "lines" if len(series.steps) > 20 else "lines+markers",
        "line": {"color": colour, "width": 1.5},
    } | style


def _figure(traces: list[Figure], y_axis: Figure, height: int = 270, **layout: Any) -> Figure:
    axis = {"gridcolor": "#eef1f5", "zeroline": False, "automargin": True}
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
        return _text(f"step {event['step']}: {event['kind']}" + (f" in {where}" if where else ""))

    figure["data"].append(
        {
            "name": _text(name),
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
        kinds[label(event), event["action"]].append(event)
    for (name, action), events in kinds.items():
        _mark(figure, name, events, ACTION_COLOURS[action])
    figure["layout"]["shapes"] = [
        _shade(event["restored_step"], event["step"], ACTION_COLOURS["rollback"])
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


def run_figures(run: Run) -> dict[str, Figure]:
    figures, series = {}, run.series
    if "train/loss" in series:
        names = [
            "train/loss",
            *(
                key
                for key in series
                if "val" in key and "loss" in key and not key.startswith(("grad_norm/", "divergence/"))
            ),
        ]
        lines = [_line(name, series[name], PALETTE[i % len(PALETTE)]) for i, name in enumerate(names)]
        figures["Loss"] = _with_events(run, _figure(lines, {}))
    if "grad_norm/total" in series:
        line = _line("before clipping", series["grad_norm/total"], PALETTE[0])
        figures["Gradient norm"] = _with_events(run, _figure([line], {"type": "log"}, 220))
    if blocks := _by_block(run, "grad_norm/"):
        figures["Gradient norm by block (log10; a gap is not finite)"] = _heat_map(blocks)
    if blocks := _by_block(run, "divergence/"):
        thresholds = (event["threshold"] for event in run.events if "threshold" in event)
        limit = next(thresholds, run.config.get("guards", {}).get("probe", {}).get("threshold", 16.0))
        lines = [
            _line(name, s, PALETTE[i % len(PALETTE)], len(blocks))
            for i, (name, s) in enumerate(blocks.items())
        ]
        band = {"type": "rect", "xref": "paper", "x0": 0, "x1": 1, "y0": 0.1, "y1": limit, "layer": "below"}
        shapes = [band | {"fillcolor": "#059669", "opacity": 0.08, "line": {"width": 0}}]
        title = "Divergence from the reference, in units of rounding noise (the band counts as noise)"
        figures[title] = _figure(lines, {"type": "log"}, shapes=shapes, showlegend=len(blocks) <= 12)
    for key, title in (
        ("drift/attention_logit", "Largest attention logit"),
        ("drift/update_size", "Update size"),
        ("guards/lr_factor", "The remedy's factor on the learning rate"),
    ):
        if key in series:
            figures[title] = _figure([_line(key, series[key], PALETTE[3])], {"type": "log", "nticks": 4}, 180)
    last = max(run.steps, 1)
    for figure in figures.values():  # so that a step is at the same place in each
        figure["layout"]["xaxis"]["range"] = [-0.01 * last, 1.01 * last]
    return figures


def _heat_map(blocks: dict[str, Series]) -> Figure:
    steps = max((series.steps for series in blocks.values()), key=len)
    starts = steps[:: -(-len(steps) // _HEAT_COLUMNS)]
    rows = []
    for series in blocks.values():
        first = np.minimum(np.searchsorted(series.steps, starts), len(series.steps) - 1)
        rows.append(_numbers(np.log10(np.maximum(np.maximum.reduceat(series.values, first), 1e-12))))
    trace = {"type": "heatmap", "x": starts.tolist(), "y": [_text(name) for name in blocks], "z": rows}
    trace |= {"colorscale": "Viridis", "colorbar": {"thickness": 10, "outlinewidth": 0}}
    return _figure(
        [trace],
        {"autorange": "reversed", "type": "category"},
        min(90 + 18 * len(blocks), 700),
        showlegend=False,
    )


def scan_figures(scan: Scan) -> dict[str, Figure]:
    log, marked = scan.log, scan.gravest(_MAX_MARKS)
    groups = {"Loss": [log.loss, *log.val_losses], "Gradient norm": [log.grad_norm] if log.grad_norm else []}
    steps = np.concatenate([curve.steps for curve in log.curves])
    margin = max(0.01 * float(np.ptp(steps)), 0.5)
    figures = {}
    for title, curves in groups.items():
        if not curves:
            continue
        lines = [
            _line(curve.name, _series(curve), PALETTE[i % len(PALETTE)], len(curves))
            for i, curve in enumerate(curves)
        ]
        is_log = _needs_log_axis([curve.values for curve in curves])
        figure = figures[title] = _figure(lines, {"type": "log"} if is_log else {})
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


def _needs_log_axis(curves: list[np.ndarray]) -> bool:
    """Whether a peak would flatten the rest, and a log axis would hide no value."""
    values = np.concatenate([curve[np.isfinite(curve)] for curve in curves])
    return bool(len(values) and values.min() > 0 and values.max() / 20 > np.median(values))


def _stroke(index: int) -> tuple[str, str]:
    return PALETTE[index % len(PALETTE)], _DASHES[index // len(PALETTE) % len(_DASHES)]


def _strokes(comparison: Comparison) -> list[tuple[str, str]]:
    """A colour for each value of one setting and a dash for the rest, where there are enough of both."""
    design = comparison.design
    for setting in reversed(design.factors):
        values = [group.values or {} for group in comparison.groups]
        own = [design.describe({k: v for k, v in each.items() if k == setting}) for each in values]
        rest = [design.describe({k: v for k, v in each.items() if k != setting}) for each in values]
        colours = dict(zip(dict.fromkeys(own), PALETTE, strict=False))
        dashes = dict(zip(dict.fromkeys(rest), _DASHES, strict=False))
        if all(values) and colours.keys() == set(own) and dashes.keys() == set(rest):
            return [(colours[first], dashes[second]) for first, second in zip(own, rest, strict=True)]
    return [_stroke(index) for index in range(len(comparison.groups))]


def comparison_figures(comparison: Comparison) -> dict[str, Figure]:
    figures, strokes = {}, _strokes(comparison)
    for title, key in (
        ("Training loss (a cross marks a failure)", "train/loss"),
        ("Validation loss", "val/loss"),
        ("Gradient norm", "grad_norm/total"),
    ):
        traces = []
        for index, (group, (colour, dash)) in enumerate(zip(comparison.groups, strokes, strict=True)):
            runs = {name: run for name, run in group.runs.items() if key in run.series}
            for position, (name, run) in enumerate(runs.items()):
                style = {
                    "legendgroup": str(index),
                    "showlegend": position == 0,
                    "opacity": max(0.3, len(runs) ** -0.5),
                    "line": {"color": colour, "width": 1.5, "dash": dash},
                }
                hover: Figure = {"hovertext": _text(f"run {name}: {group.name}"), "hoverinfo": "x+y+text"}
                traces.append(
                    _line(group.name, run.series[key], colour, len(comparison.runs), **style, **hover)
                )
                failed_at = (run.failure() or (None, None))[1]
                before = run.series[key].steps <= (run.steps if failed_at is None else failed_at)
                finite = np.flatnonzero(np.isfinite(run.series[key].values) & before)
                if key == "train/loss" and run.failure() and len(finite):
                    end = Series(run.series[key].steps[finite[-1:]], run.series[key].values[finite[-1:]])
                    cross = {"symbol": "x", "size": 8, "color": ACTION_COLOURS["halt"]}
                    traces.append(
                        _line(
                            name,
                            end,
                            colour,
                            mode="markers",
                            marker=cross,
                            showlegend=False,
                            zorder=1,
                            **hover,
                        )
                    )
        if traces:
            curves = [run.series[key].values for run in comparison.runs.values() if key in run.series]
            axis = {"type": "log"} if key == "grad_norm/total" or _needs_log_axis(curves) else {}
            figures[title] = _figure(traces, axis, 340, **_legend(len(comparison.groups)))
    return figures


def _legend(entries: int) -> Figure:
    """Beside the plot, since the names of groups are long."""
    legend = {"x": 1.01, "y": 1, "font": {"size": 11}, "tracegroupgap": 0}
    return {"legend": legend, "showlegend": entries <= _MAX_LEGEND}


def trend_figures(comparison: Comparison) -> dict[str, Figure]:
    return {trend.title(comparison.metric_name): _trend_figure(trend) for trend in comparison.trends}


def _trend_figure(trend: Trend) -> Figure:
    """Means with their spread, and each seed as a faint dot. Crosses along the top mark runs that ended badly."""

    def hover(group: Group) -> str:
        return "<br>".join(map(_text, (group.name, group.spelled_loss(), group.spelled_outcomes())))

    traces: list[Figure] = []
    for index, (name, points) in enumerate(trend.series.items()):
        colour, dash = _stroke(index)
        style = {"legendgroup": str(index), "hoverinfo": "text", "mode": "markers", "showlegend": False}
        seeds = [(x, run, loss) for x, group in points if group.spread for run, loss in group.losses.items()]
        troubled = [(x, group) for x, group in points if group.troubles]
        spreads = [group.spread for _, group in points]
        traces += [
            style
            | {
                "name": _text(name),
                "x": [x for x, _ in points],
                "y": [group.mean for _, group in points],
                "error_y": {"array": spreads, "color": colour, "thickness": 1, "visible": any(spreads)},
                "mode": "lines+markers" if trend.is_matched else "markers",
                "line": {"color": colour, "width": 1.5, "dash": dash},
                "marker": {
                    "size": 8,
                    "color": colour,
                    "symbol": ["circle-open" if group.troubles else "circle" for _, group in points],
                },
                "hovertext": [hover(group) for _, group in points],
                "showlegend": bool(name),
            },
            style
            | {
                "x": [x for x, _, _ in seeds],
                "y": [loss for _, _, loss in seeds],
                "marker": {"size": 4, "color": colour, "opacity": 0.4},
                "hovertext": [_text(f"run {run}: {loss:.4g}") for _, run, loss in seeds],
            },
            style
            | {
                "x": [x for x, _ in troubled],
                "y": [index % 4] * len(troubled),
                "yaxis": "y2",
                "mode": "markers+text" if len(troubled) <= 6 else "markers",
                "text": [_text(group.troubles) for _, group in troubled],
                "textposition": ["middle left" if x > points[0][0] else "middle right" for x, _ in troubled],
                "textfont": {"size": 11, "color": colour},
                "marker": {"symbol": "x", "size": 8, "color": colour},
                "hovertext": [hover(group) for _, group in troubled],
            },
        ]
    groups = [group for points in trend.series.values() for _, group in points]
    losses = np.array([loss for group in groups for loss in group.losses.values()])
    y_axis: Figure = {"type": "log"} if _needs_log_axis([losses]) else {}
    band = 0.06 * min(len(trend.series), 4) if any(group.troubles for group in groups) else 0.001
    y_axis["domain"] = [0, 1 - band]  # the crosses get a band of their own
    figure = _figure([trace for trace in traces if trace["x"]], y_axis, 340, **_legend(len(trend.series)))
    values = sorted({x for points in trend.series.values() for x, _ in points})
    places = np.log(values) if trend.is_log else np.array(values)
    has_room = np.diff(places).min() > np.ptp(places) / 12
    ticks = {"tickvals": values, "ticktext": [f"{x:.4g}" for x in values]} if has_room else {}
    figure["layout"]["xaxis"] |= ticks | {
        "title": {"text": _text(trend.setting), "standoff": 4},
        "type": "log" if trend.is_log else "linear",
        "exponentformat": "e",
        "minorloglabels": "complete",
    }
    figure["layout"]["yaxis2"] = {
        "anchor": "x",
        "domain": [1 - band, 1],
        "range": [min(len(trend.series), 4) - 0.5, -0.5],
        "visible": False,
        "fixedrange": True,
    }
    return figure
