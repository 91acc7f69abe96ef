"""Render a sheet's charts as a figure in a file, with matplotlib."""

import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from layertap_engine.storage.locations import Location
from layertap_engine.system.errors import require
from .files import writing
from .sheet import PALETTE, Heatmap, LineChart, Scatter, Sheet

SUFFIXES = (".png", ".svg", ".pdf")
_MAX_TICKS = 14
_SETTINGS = {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42}
"""Users' text is never read as a formula, and a PDF embeds TrueType fonts."""


def require_matplotlib() -> Any:
    """Import matplotlib, or raise an error that says how to install it.

    pyplot is never imported, so no window opens and the caller's figures are left alone.
    """
    require("matplotlib.figure", "This draws a figure", "plot")
    return require("matplotlib", "This draws a figure", "plot")


def draw(sheet: Sheet, path: Location) -> None:
    """Draw the sheet's charts side by side, and save them in the format that the path's suffix names."""
    matplotlib = require_matplotlib()
    count = len(sheet.charts)
    columns = 2 if count == 4 else min(3, count)
    rows = math.ceil(count / columns)
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = matplotlib.figure.Figure(figsize=(max(6.5, 4.6 * columns), 0.6 + 4 * rows), layout="constrained")
        line_length = int(10 * figure.get_figwidth())
        heading = [textwrap.fill(_printable(text), line_length) for text in (sheet.title, sheet.caption)]
        figure.suptitle("\n".join(heading), fontsize=11)
        scatters = [chart for chart in sheet.charts if isinstance(chart, Scatter)]
        share_a_legend = count == len(scatters) > 1 and all(chart.names == scatters[0].names for chart in scatters)
        for number, chart in enumerate(sheet.charts, 1):
            axes = figure.add_subplot(rows, columns, number)
            axes.set_title(_printable(chart.title), fontsize="medium", loc="left")
            axes.spines[["top", "right"]].set_visible(False)
            match chart:
                case LineChart():
                    _draw_lines(axes, chart)
                case Heatmap():
                    _draw_heatmap(axes, chart)
                case Scatter():
                    handles = _draw_scatter(axes, chart)
                    if not share_a_legend:
                        _add_legend(axes, handles, chart.names)
        if share_a_legend:
            figure.legend(handles, _legend_labels(scatters[0].names), loc="outside right center", frameon=False)
        with writing(path) as draft:
            figure.savefig(draft, format=path.suffix[1:].lower(), dpi=150)


def _draw_lines(axes: Any, chart: LineChart) -> None:
    handles = []
    for index, line in enumerate(chart.lines):
        colour = PALETTE[(index if line.colour is None else line.colour) % len(PALETTE)]
        style = "o--" if line.dashed else "o-"
        marker_size = 3.5 if len(line.values) < 40 else 0
        handles += axes.plot(np.array(line.values, float), style, color=colour, markersize=marker_size)
        if len(line.intervals) > 1:
            lows, highs = zip(*line.intervals, strict=True)
            axes.fill_between(range(len(line.values)), lows, highs, color=colour, alpha=0.2, lw=0)
        elif line.intervals:
            axes.vlines(0, *line.intervals[0], color=colour)
    handles += [axes.axhline(level, color="grey", linestyle=":") for level in chart.levels.values()]
    _label_axis(axes.xaxis, chart.x_label, chart.ticks)
    axes.set_ylabel(textwrap.fill(_printable(chart.y_label), 36))
    axes.ticklabel_format(axis="y", useOffset=False)
    bottom, top = axes.get_ylim()
    if abs(top - bottom) < 1e-3 * abs(top):  # Widen the axis of a flat line, or rounding error would fill the chart.
        axes.set_ylim(sorted([0.99 * top, 1.01 * top]))
    axes.grid(axis="y", alpha=0.25)
    _add_legend(axes, handles, [*(line.name for line in chart.lines), *chart.levels])


def _draw_heatmap(axes: Any, chart: Heatmap) -> None:
    low, high = chart.limits or (None, None)
    colours = "RdBu_r" if low and low < 0 else "viridis"
    image = axes.imshow(np.array(chart.values, float), colours, origin="lower", aspect="auto", vmin=low, vmax=high)
    axes.figure.colorbar(image, ax=axes)
    _label_axis(axes.xaxis, chart.x_label, chart.x_ticks)
    _label_axis(axes.yaxis, chart.y_label, chart.y_ticks)


def _draw_scatter(axes: Any, chart: Scatter) -> list[Any]:
    """Draw the points, and return a handle for each group's entry in the legend."""
    points, groups = np.array(chart.points), np.array(chart.groups)
    handles = [
        axes.scatter(*points[groups == group].T, s=22, color=PALETTE[colour % len(PALETTE)], alpha=0.8, lw=0)
        for group, colour in enumerate(chart.colours or range(len(chart.names)))
    ]
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    if chart.ranges:
        axes.set(xlim=chart.ranges[0], ylim=chart.ranges[1])
    axes.set_aspect("equal", "box" if chart.ranges else "datalim")
    return handles


def _label_axis(axis: Any, label: str, ticks: Sequence[str]) -> None:
    """Set the axis's label, and as many of its ticks as there is room for."""
    positions = range(0, len(ticks), math.ceil(len(ticks) / _MAX_TICKS) or 1)
    axis.set_ticks(positions, [_printable(ticks[position])[-30:] for position in positions])
    axis.set_label_text(label)
    if axis.axis_name == "x" and sum(len(ticks[position]) for position in positions) > 40:
        axis.set_tick_params(labelrotation=60)


def _add_legend(axes: Any, handles: Sequence[Any], names: Sequence[str]) -> None:
    """Put a legend under the chart, where it covers nothing."""
    from matplotlib.transforms import offset_copy

    if not handles:
        return
    labels = _legend_labels(names)
    inches_below = 0.92 if axes.get_xticklabels()[0].get_rotation() else 0.42  # enough to clear the tick labels
    axes.legend(
        handles,
        labels,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=offset_copy(axes.transAxes, axes.figure, y=-inches_below),
        ncols=max(1, 52 // (max(map(len, labels)) + 7)),
        frameon=False,
        fontsize="small",
    )


def _legend_labels(names: Sequence[str]) -> list[str]:
    return [_printable(name)[:60] for name in names]


def _printable(text: str) -> str:
    """Replace control characters by spaces, since an SVG file cannot hold them."""
    return "".join(character if character.isprintable() or character == "\n" else " " for character in text)
