"""Choose how every line and group of dots in a sheet looks, so that one legend can serve all of its charts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count

from .sheet import Chart, Heatmap, LineChart, Scatter

PALETTE = ("#2a6fdb", "#e8710a", "#58cd91", "#6f0738", "#aca2fc", "#01616f", "#c988ac", "#454e0a", "#391a7d", "#8f6f53")
"""Any two differ by 20 or more in CIEDE2000, and by 14 or more with each of the three kinds of colour blindness."""
_MARKERS = ("circle", "square", "diamond")
"""They cycle along with the colours, so that thirty series all look different."""
_DASHED = (4, 2)
_LEVEL_COLOUR = "#5b6575"
_LEVEL_DASHES = ((1, 2), (7, 3), (6, 2, 1, 2))


@dataclass(frozen=True)
class Style:
    """The look of a line, a reference line or a group of dots. It is also their entry in the legend."""

    name: str
    colour: str
    marker: str | None
    """A reference line has none."""
    dashes: tuple[int, ...] | None
    """The lengths of the strokes and the gaps, in line widths. It is empty for a solid line, and None for dots."""


def style_of(name: str, colour: int, dashes: tuple[int, ...] | None = None) -> Style:
    """Return the style with this index into the palette. Without `dashes` it is that of a group of dots."""
    return Style(name, PALETTE[colour % len(PALETTE)], _MARKERS[colour % len(_MARKERS)], dashes)


def styles_of(charts: Sequence[Chart]) -> list[list[Style]]:
    """Return each chart's styles: those of its groups, or those of its lines and then of its reference lines.

    Unless a chart chooses the colours, a name has the same colour in all charts, and no other name has that colour.
    """
    series = [_series_of(chart) for chart in charts]
    everything = [one for own in series for one in own]
    chosen = [one for one in everything if one.colour is not None]
    colours = {one.name: one.colour for one in chosen if one.colour is not None}
    taken = {one.colour for one in chosen if not one.dashes}  # A dashed line may share its colour with a solid one.
    free = (colour for colour in count() if colour not in taken)
    for one in everything:
        if one.name not in colours:
            colours[one.name] = next(free)

    levels = [list(chart.levels) if isinstance(chart, LineChart) else [] for chart in charts]
    level_styles = {
        name: Style(name, _LEVEL_COLOUR, None, _LEVEL_DASHES[index % len(_LEVEL_DASHES)])
        for index, name in enumerate(dict.fromkeys(name for own in levels for name in own))
    }
    return [
        [style_of(one.name, colours[one.name] if one.colour is None else one.colour, one.dashes) for one in own_series]
        + [level_styles[name] for name in own_levels]
        for own_series, own_levels in zip(series, levels, strict=True)
    ]


def legend_of(styles: Iterable[Sequence[Style]]) -> list[Style]:
    """Return the entries of one legend for all the charts, with the reference lines last."""
    entries: dict[tuple[str, str], Style] = {}
    for own in styles:
        for style in own:
            entries.setdefault((style.name, style.colour), style)
    return sorted(entries.values(), key=lambda style: style.marker is None)


@dataclass(frozen=True)
class _Series:
    """A line or a group of dots, as its chart describes it."""

    name: str
    colour: int | None
    dashes: tuple[int, ...] | None


def _series_of(chart: Chart) -> list[_Series]:
    match chart:
        case LineChart():
            return [_Series(line.name, line.colour, _DASHED if line.dashed else ()) for line in chart.lines]
        case Scatter():
            colours = chart.colours or range(len(chart.names))
            return [_Series(name, colour, None) for name, colour in zip(chart.names, colours, strict=True)]
        case Heatmap():
            return []
