"""Draw a sheet into a picture, with matplotlib."""

import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from layertap_engine.storage.locations import Location
from layertap_engine.system.extras import require
from .charts import PALETTE, Dots, Heatmap, Lines, Sheet
from .files import writing

SUFFIXES = (".png", ".svg", ".pdf")
_MOST_TICKS = 14


def figure_class() -> Any:
    """pyplot is never imported, so no window opens and the caller's figures are left alone."""
    return require("matplotlib.figure", "This draws a figure", "plot").Figure


def draw(sheet: Sheet, path: Location) -> None:
    count = len(sheet.charts)
    columns = 2 if count == 4 else min(3, count)
    rows, settings = math.ceil(count / columns), {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42}
    with require("matplotlib", "This draws a figure", "plot").rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = figure_class()(figsize=(max(6.5, 4.6 * columns), 0.6 + 4 * rows), layout="constrained")
        heading = [
            textwrap.fill(_printable(text), int(10 * figure.get_figwidth())) for text in (sheet.title, sheet.subtitle)
        ]
        figure.suptitle("\n".join(heading), fontsize=11)
        maps = [chart for chart in sheet.charts if isinstance(chart, Dots)]
        has_one_legend = count == len(maps) > 1 and all(chart.names == maps[0].names for chart in maps)
        for place, chart in enumerate(sheet.charts, 1):
            axes = figure.add_subplot(rows, columns, place)
            axes.set_title(_printable(chart.title), fontsize="medium", loc="left")
            axes.spines[["top", "right"]].set_visible(False)
            match chart:
                case Lines():
                    _draw_lines(axes, chart)
                case Heatmap():
                    _draw_heatmap(axes, chart)
                case Dots() if not has_one_legend:
                    _legend(axes, _draw_dots(axes, chart), chart.names)
                case Dots():
                    handles = _draw_dots(axes, chart)
        if has_one_legend:
            figure.legend(handles, _shown(maps[0].names), loc="outside right center", frameon=False)
        with writing(path) as draft:
            figure.savefig(draft, format=path.suffix[1:].lower(), dpi=150)


def _draw_lines(axes: Any, chart: Lines) -> None:
    handles = []
    for place, line in enumerate(chart.lines):
        colour = PALETTE[(place if line.colour is None else line.colour) % len(PALETTE)]
        style = "o--" if line.dashed else "o-"
        handles += axes.plot(
            np.array(line.values, float), style, color=colour, markersize=3.5 * (len(line.values) < 40)
        )
        if len(line.intervals) > 1:
            axes.fill_between(
                range(len(line.values)), *zip(*line.intervals, strict=True), color=colour, alpha=0.2, lw=0
            )
        elif line.intervals:
            axes.vlines(0, *line.intervals[0], color=colour)
    handles += [axes.axhline(level, color="grey", linestyle=":") for level in chart.levels.values()]
    _mark(axes.xaxis, chart.x_label, chart.ticks)
    axes.set_ylabel(textwrap.fill(_printable(chart.y_label), 36))
    axes.ticklabel_format(axis="y", useOffset=False)
    if np.ptp(limits := axes.get_ylim()) < 1e-3 * abs(limits[1]):  # or rounding error would fill the chart
        axes.set_ylim(sorted(limits[1] * np.array([0.99, 1.01])))
    axes.grid(axis="y", alpha=0.25)
    _legend(axes, handles, [*(line.name for line in chart.lines), *chart.levels])


def _draw_heatmap(axes: Any, chart: Heatmap) -> None:
    low, high = chart.limits or (None, None)
    colours = "RdBu_r" if low and low < 0 else "viridis"
    image = axes.imshow(np.array(chart.values, float), colours, origin="lower", aspect="auto", vmin=low, vmax=high)
    axes.figure.colorbar(image, ax=axes)
    _mark(axes.xaxis, chart.x_label, chart.x_ticks)
    _mark(axes.yaxis, chart.y_label, chart.y_ticks)


def _draw_dots(axes: Any, chart: Dots) -> list[Any]:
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


def _mark(axis: Any, label: str, ticks: Sequence[str]) -> None:
    places = range(0, len(ticks), math.ceil(len(ticks) / _MOST_TICKS) or 1)
    axis.set_ticks(places, [_printable(ticks[place])[-30:] for place in places])
    axis.set_label_text(label)
    if axis.axis_name == "x" and sum(len(ticks[place]) for place in places) > 40:
        axis.set_tick_params(labelrotation=60)


def _legend(axes: Any, handles: Sequence[Any], names: Sequence[str]) -> None:
    """Under the chart, where it covers nothing."""
    from matplotlib.transforms import offset_copy

    if handles:
        shown = _shown(names)
        drop = 0.92 if axes.get_xticklabels()[0].get_rotation() else 0.42  # in inches, past the axis's labels
        place = {"bbox_to_anchor": (0.5, 0), "bbox_transform": offset_copy(axes.transAxes, axes.figure, y=-drop)}
        columns = max(1, 52 // (max(map(len, shown)) + 7))
        axes.legend(handles, shown, loc="upper center", ncols=columns, frameon=False, fontsize="small", **place)


def _shown(names: Sequence[str]) -> list[str]:
    return [_printable(name)[:60] for name in names]


def _printable(text: str) -> str:
    """An SVG file cannot hold control characters."""
    return "".join(one if one.isprintable() or one == "\n" else " " for one in text)
