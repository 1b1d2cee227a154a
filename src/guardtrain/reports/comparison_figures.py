"""The figures of a comparison: the curves of all runs, and the final loss against each swept number."""

import numpy as np

from guardtrain.records.story import COLOURS, GREY, colour_of
from guardtrain.reports.comparison import Comparison
from guardtrain.reports.design import is_number
from guardtrain.reports.figures import (
    DIVERGENCE,
    PALETTE,
    Figure,
    aligned,
    escaped,
    line_trace,
    needs_log_axis,
    new_figure,
    noise_band,
    worst_divergence,
)
from guardtrain.reports.groups import Group, Trend
from guardtrain.reports.run import Run, Series

_DASHES = ["solid", "dot", "dash"]
_MAX_LEGEND = 24


def _stroke(index: int) -> tuple[str, str]:
    return PALETTE[index % len(PALETTE)], _DASHES[index // len(PALETTE) % len(_DASHES)]


def _strokes(comparison: Comparison) -> list[tuple[str, str]]:
    """Each group's, in every figure: a colour for each value of one setting and a dash for the rest, where there are
    enough of both. A number has an axis of its own, so the colours go to another setting if they can."""
    design, values = comparison.design, [group.values or {} for group in comparison.groups]
    for setting in sorted(design.factors, key=lambda key: all(is_number(v.get(key)) for v in values)):
        own = [design.describe({k: v for k, v in each.items() if k == setting}) for each in values]
        rest = [design.describe({k: v for k, v in each.items() if k != setting}) for each in values]
        colours = dict(zip(dict.fromkeys(own), PALETTE, strict=False))
        dashes = dict(zip(dict.fromkeys(rest), _DASHES, strict=False))
        if all(values) and colours.keys() == set(own) and dashes.keys() == set(rest):
            return [(colours[first], dashes[second]) for first, second in zip(own, rest, strict=True)]
    return [_stroke(index) for index in range(len(comparison.groups))]


def comparison_figures(comparison: Comparison) -> dict[str, Figure]:
    """The curves of all runs, by title. The seeds of one group share a colour."""
    figures, strokes = {}, _strokes(comparison)
    for title, key in (
        ("Training loss (a cross marks a failure)", "train/loss"),
        ("Validation loss", "val/loss"),
        (DIVERGENCE, "divergence"),
        ("Largest attention logit", "drift/attention_logit"),
        ("Gradient norm", "grad_norm/total"),
    ):
        traces = []
        found = {
            n: worst_divergence(r) if key == "divergence" else r.series.get(key)
            for n, r in comparison.runs.items()
        }
        curves = {name: series for name, series in found.items() if series}
        for index, (group, (colour, dash)) in enumerate(zip(comparison.groups, strokes, strict=True)):
            runs = {name: run for name, run in group.runs.items() if name in curves}
            for position, (name, run) in enumerate(runs.items()):
                style = {
                    "legendgroup": str(index),
                    "showlegend": position == 0,
                    "opacity": max(0.3, len(runs) ** -0.5),
                    "line": {"color": colour, "width": 1.5, "dash": dash},
                }
                hover: Figure = {"hovertext": escaped(f"run {name}: {group.name}"), "hoverinfo": "x+y+text"}
                traces.append(
                    line_trace(group.name, curves[name], colour, len(comparison.runs), **style, **hover)
                )
                if key == "train/loss" and (end := _last_point_before_failure(run)):
                    cross = {"symbol": "x", "size": 8, "color": COLOURS["degraded"]}
                    marker: Figure = {"mode": "markers", "marker": cross, "showlegend": False, "zorder": 1}
                    traces.append(line_trace(name, end, colour, **marker, **hover))
        if traces:
            is_log = "loss" not in key or needs_log_axis([each.values for each in curves.values()])
            shapes = [noise_band(comparison.runs[next(iter(curves))])] * (key == "divergence")
            layout = _legend(len(comparison.groups)) | {"shapes": shapes}
            figures[title] = new_figure(traces, {"type": "log"} if is_log else {}, 300, **layout)
    return aligned(figures, max(run.steps for run in comparison.runs.values()))


def _last_point_before_failure(run: Run) -> Series | None:
    """The last finite training loss of a run that failed, where its cross goes."""
    if not (failure := run.failure()):
        return None
    loss, failed_at = run.series["train/loss"], run.steps if failure[1] is None else failure[1]
    last = np.flatnonzero(np.isfinite(loss.values) & (loss.steps <= failed_at))[-1:]
    return Series(loss.steps[last], loss.values[last]) if len(last) else None


def _legend(entries: int) -> Figure:
    """Beside the plot, since the names of groups are long."""
    legend = {"x": 1.01, "y": 1, "font": {"size": 11}, "tracegroupgap": 0}
    return {"legend": legend, "showlegend": entries <= _MAX_LEGEND}


def trend_figures(comparison: Comparison) -> dict[str, Figure]:
    """The final loss against each swept number, by title."""
    colours = {
        id(group): colour for group, (colour, _) in zip(comparison.groups, _strokes(comparison), strict=True)
    }
    return {trend.title(comparison.metric_name): _trend_figure(trend, colours) for trend in comparison.trends}


def _trend_figure(trend: Trend, colours: dict[int, str]) -> Figure:
    """Means with their spread, and each seed as a faint dot. Crosses along the top mark runs that ended badly."""

    def hover(group: Group) -> str:
        return "<br>".join(map(escaped, (group.name, group.spelled_loss(), group.spelled_outcomes())))

    traces, lines = list[Figure](), list[str]()
    for index, (name, points) in enumerate(trend.series.items()):
        own = [colours[id(group)] for _, group in points]
        colour = own[0] if len(set(own)) == 1 else GREY
        dash = _DASHES[lines.count(colour) % len(_DASHES)]
        lines.append(colour)
        style = {"legendgroup": str(index), "hoverinfo": "text", "mode": "markers", "showlegend": False}
        seeds = [(x, run, loss) for x, group in points if group.spread for run, loss in group.losses.items()]
        troubled = [(x, group) for x, group in points if group.troubles]
        spreads = [group.spread for _, group in points]
        traces += [
            style
            | {
                "name": escaped(name),
                "x": [x for x, _ in points],
                "y": [group.mean for _, group in points],
                "error_y": {"array": spreads, "color": colour, "thickness": 1, "visible": any(spreads)},
                "mode": "lines+markers" if trend.is_matched else "markers",
                "line": {"color": colour, "width": 1.5, "dash": dash},
                "marker": {
                    "size": 8,
                    "color": own,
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
                "hovertext": [escaped(f"run {run}: {loss:.4g}") for _, run, loss in seeds],
            },
            style
            | {
                "x": [x for x, _ in troubled],
                "y": [index % 4] * len(troubled),
                "yaxis": "y2",
                "mode": "markers+text" if len(troubled) <= 6 else "markers",
                "text": [
                    escaped(f"{group.troubles} with {name}" if name else group.troubles)
                    for _, group in troubled
                ],
                "textposition": ["middle left" if x > points[0][0] else "middle right" for x, _ in troubled],
                "textfont": {"size": 11, "color": [colour_of(group.verdict) for _, group in troubled]},
                "marker": {
                    "symbol": "x",
                    "size": 8,
                    "color": [colour_of(group.verdict) for _, group in troubled],
                },
                "hovertext": [hover(group) for _, group in troubled],
            },
        ]
    groups = [group for points in trend.series.values() for _, group in points]
    losses = np.array([loss for group in groups for loss in group.losses.values()])
    y_axis: Figure = {"type": "log"} if needs_log_axis([losses]) else {}
    band = 0.06 * min(len(trend.series), 4) if any(group.troubles for group in groups) else 0.001
    y_axis["domain"] = [0, 1 - band]  # the crosses get a band of their own
    figure = new_figure([trace for trace in traces if trace["x"]], y_axis, 340, **_legend(len(trend.series)))
    values = sorted({x for points in trend.series.values() for x, _ in points})
    places = np.log(values) if trend.is_log else np.array(values)
    has_room = np.diff(places).min() > np.ptp(places) / 12
    ticks = {"tickvals": values, "ticktext": [f"{x:.4g}" for x in values]} if has_room else {}
    figure["layout"]["xaxis"] |= ticks | {
        "title": {"text": escaped(trend.setting), "standoff": 4},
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
