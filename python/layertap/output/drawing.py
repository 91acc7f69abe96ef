"""Render a sheet's charts as a figure in a file, with matplotlib."""

import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from layertap_engine.storage.locations import Location
from layertap_engine.system.errors import require
from .axes import Axis, bands_of, path_of, value_limits
from .files import writing
from .sheet import Chart, Heatmap, LineChart, Scatter, Sheet
from .styles import Style, legend_of, styles_of

SUFFIXES = (".png", ".svg", ".pdf")
_SETTINGS = {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42}
"""Users' text is never read as a formula, and a PDF embeds TrueType fonts."""
_MARKERS = {"circle": "o", "square": "s", "diamond": "D", None: ""}

# Sizes are in inches, and those of fonts in points.
_PANEL_WIDTH, _PANEL_HEIGHT, _MIN_WIDTH = 4.7, 3.7, 6.5
_TICKS_WIDTH = 0.8
"""The part of a panel's width that lies left of its title."""
_PADDING = 0.1
_HEADING_FONT, _CAPTION_FONT, _TITLE_FONT, _SMALL_FONT = 13, 9.5, 10, 8.5
_BOLD = 1.15
"""How much wider bold text is."""
_LINE_SPACING = 1.25


def require_matplotlib() -> Any:
    """Import matplotlib, or raise an error that says how to install it.

    pyplot is never imported, so no window opens and the caller's figures are left alone.
    """
    require("matplotlib.figure", "This draws a figure", "plot")
    return require("matplotlib", "This draws a figure", "plot")


def draw(sheet: Sheet, path: Location) -> None:
    """Draw the sheet's charts side by side, and save them in the format that the path's suffix names."""
    matplotlib = require_matplotlib()
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = matplotlib.figure.Figure(layout="constrained")
        _fill(figure, sheet)
        with writing(path) as draft:
            figure.savefig(draft, format=path.suffix[1:].lower(), dpi=150)


def _fill(figure: Any, sheet: Sheet) -> None:
    """Draw the heading, a panel for each chart, and the legend. The figure grows to make room for their text."""
    charts, styles = sheet.charts, styles_of(sheet.charts)
    columns = 2 if len(charts) == 4 else min(3, len(charts))
    rows = math.ceil(len(charts) / columns)
    width = max(_MIN_WIDTH, _PANEL_WIDTH * columns)
    figure.set_figwidth(width)

    captions, notes = [sheet.caption], [chart.note for chart in charts]
    if len(notes) > 1 and len(set(notes)) == 1:  # A note that all the charts share is given once.
        captions, notes = [*captions, notes[0]], [""] * len(notes)
    text_height = heading_height = _add_heading(figure, sheet.title, captions)

    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(len(charts))]
    for first in range(0, len(charts), columns):
        row = slice(first, first + columns)
        text_height += _add_titles(panels[row], charts[row], notes[row], width / columns - _TICKS_WIDTH)
    for axes, chart, own_styles in zip(panels, charts, styles, strict=True):
        axes.spines[["top", "right"]].set_visible(False)
        match chart:
            case LineChart():
                _draw_lines(axes, chart, own_styles)
            case Heatmap():
                _draw_heatmap(axes, chart)
            case Scatter():
                _draw_scatter(axes, chart, own_styles)
    if with_series := [axes for axes, own_styles in zip(panels, styles, strict=True) if own_styles]:
        text_height += _add_legend(figure, with_series, legend_of(styles), width / columns)
    height = _PANEL_HEIGHT * rows + text_height
    figure.set_figheight(height)
    figure.get_layout_engine().set(rect=(0, 0, 1, 1 - heading_height / height), w_pad=_PADDING, h_pad=_PADDING)


def _add_heading(figure: Any, title: str, captions: Sequence[str]) -> float:
    """Write the title and the captions at the top of the figure. Returns the height that they take."""
    from matplotlib.transforms import offset_copy

    width, height = figure.get_figwidth() - 2 * _PADDING, _PADDING
    blocks = [(title, _HEADING_FONT, "bold"), *((caption, _CAPTION_FONT, "normal") for caption in captions if caption)]
    for text, font, weight in blocks:
        lines = _wrapped(text, width / _BOLD if weight == "bold" else width, font)
        corner = offset_copy(figure.transFigure, figure, x=_PADDING, y=-height)
        figure.text(0, 1, lines, transform=corner, va="top", fontsize=font, fontweight=weight)
        height += _height(lines, font)
    return height


def _add_titles(panels: Sequence[Any], charts: Sequence[Chart], notes: Sequence[str], width: float) -> float:
    """Write the titles and the notes above one row of panels. Returns the height that they take."""
    titles = [_wrapped(chart.title, width / _BOLD, _TITLE_FONT) for chart in charts]
    notes = [_wrapped(note, width, _SMALL_FONT) for note in notes]
    padding = 8 + 72 * max(_height(note, _SMALL_FONT) for note in notes)  # in points
    for axes, title, note in zip(panels, titles, notes, strict=True):
        axes.set_title(title, loc="left", pad=padding, fontsize=_TITLE_FONT, fontweight="bold", y=1)
        place = {"xy": (0, 1), "xycoords": "axes fraction", "xytext": (0, padding - 5), "textcoords": "offset points"}
        axes.annotate(note, **place, va="top", fontsize=_SMALL_FONT, color="#444c59")
    return padding / 72 + max(_height(title, _TITLE_FONT) for title in titles)


def _add_legend(figure: Any, panels: Sequence[Any], entries: Sequence[Style], panel_width: float) -> float:
    """Add one legend for the panels: under the figure, or under the panel if there is only one. Returns its height."""
    from matplotlib.lines import Line2D
    from matplotlib.transforms import offset_copy

    width = figure.get_figwidth() if len(panels) > 1 else panel_width - _TICKS_WIDTH / 2
    handle_characters = 9
    labels = [_wrapped(entry.name[:200], width - 0.7, _SMALL_FONT) for entry in entries]
    longest = max(len(line) for label in labels for line in label.split("\n"))
    columns = max(1, _characters_in(width, _SMALL_FONT) // (longest + handle_characters))
    handles = [Line2D([], [], **_look(entry)) for entry in entries]
    look = {"ncols": columns, "frameon": False, "fontsize": _SMALL_FONT, "handlelength": 3}
    if len(panels) > 1:
        figure.legend(handles, labels, loc="outside lower center", **look)
    else:
        is_slanted = any(label.get_rotation() for label in panels[0].get_xticklabels())
        inches_below = 0.92 if is_slanted else 0.42  # enough to clear the tick labels
        below = offset_copy(panels[0].transAxes, figure, y=-inches_below)
        panels[0].legend(handles, labels, loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=below, **look)
    return 1.4 * _height("\n".join(labels), _SMALL_FONT) / min(columns, len(entries))


def _look(style: Style) -> dict[str, Any]:
    """Return matplotlib's keywords for a style."""
    dashes = "none" if style.dashes is None else (0, style.dashes) if style.dashes else "solid"
    size = (5 if style.dashes is None else 4) * (0.85 if style.marker == "diamond" else 1)
    return {"color": style.colour, "linestyle": dashes, "marker": _MARKERS[style.marker], "markersize": size}


def _draw_lines(axes: Any, chart: LineChart, styles: Sequence[Style]) -> None:
    axis = Axis.to_scale(chart.ticks)
    for line, style in zip(chart.lines, styles, strict=False):
        path = np.array(path_of(line, axis), float).reshape(-1, 2)
        axes.plot(*path.T, **_look(style), markevery=None if len(path) < 40 else [])
        for band in bands_of(line, axis):
            if len(band) > 1:
                axes.fill_between(*np.array(band).T, color=style.colour, alpha=0.2, lw=0)
            else:
                axes.vlines(*band[0], color=style.colour)
    for level, style in zip(chart.levels.values(), styles[len(chart.lines) :], strict=True):
        axes.axhline(level, **_look(style), linewidth=1.2)
    _label_axis(axes.xaxis, chart.x_label, axis)
    axes.set(xlim=axis.limits, ylim=value_limits(chart), ylabel=textwrap.fill(_printable(chart.y_label), 36))
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.grid(axis="y", alpha=0.25)


def _draw_heatmap(axes: Any, chart: Heatmap) -> None:
    low, high = chart.limits or (None, None)
    colours = "RdBu_r" if low and low < 0 else "viridis"
    image = axes.imshow(np.array(chart.values, float), colours, origin="lower", aspect="auto", vmin=low, vmax=high)
    axes.figure.colorbar(image, cax=axes.inset_axes((1.03, 0, 0.04, 1)))
    _label_axis(axes.xaxis, chart.x_label, Axis.evenly_spaced(chart.x_ticks))
    _label_axis(axes.yaxis, chart.y_label, Axis.evenly_spaced(chart.y_ticks))


def _draw_scatter(axes: Any, chart: Scatter, styles: Sequence[Style]) -> None:
    points, groups = np.array(chart.points), np.array(chart.groups)
    for group, style in enumerate(styles):
        look = _look(style)
        own = points[groups == group]
        axes.scatter(*own.T, s=look["markersize"] ** 2, color=style.colour, marker=look["marker"], alpha=0.85, lw=0)
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    if chart.ranges:
        axes.set(xlim=chart.ranges[0], ylim=chart.ranges[1])
    axes.set_aspect("equal", "box" if chart.ranges else "datalim")


def _label_axis(drawn: Any, title: str, axis: Axis) -> None:
    labels = [_printable(label) for _, label in axis.labels]
    drawn.set_ticks([position for position, _ in axis.labels], labels)
    drawn.set_label_text(textwrap.fill(_printable(title), 40))
    if drawn.axis_name == "x" and sum(map(len, labels)) > 36:
        drawn.set_tick_params(labelrotation=60)


def _characters_in(width: float, font: float) -> int:
    """Estimate how many characters fit into a line."""
    return int(width * 72 / (0.57 * font))


def _wrapped(text: str, width: float, font: float) -> str:
    return textwrap.fill(_printable(text), _characters_in(width, font), break_on_hyphens=False)


def _height(text: str, font: float) -> float:
    return len(text.splitlines()) * _LINE_SPACING * font / 72


def _printable(text: str) -> str:
    """Replace control characters by spaces, since an SVG file cannot hold them."""
    return "".join(character if character.isprintable() else " " for character in text)
