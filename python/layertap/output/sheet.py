"""The `Sheet`, in which a result describes once how it is to be shown.

A sheet is plain data, and every string in it is plain text. Four renderers turn it into output, and none of them
knows any particular result:

    renderer                  title  facts  tables  charts
    text.py (the terminal)           yes    yes
    notebook.py               yes    yes    yes     as tables
    drawing.py (a figure)     yes                   yes
    reporting/ (the page)     yes    yes    yes     yes, and as tables

The renderers take a chart's looks from styles.py, its axes from axes.py, and its table from values.py.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Literal

from layertap_engine.config.layers import HasSiteAndLayer, place_name


@dataclass(frozen=True)
class Line:
    """One line of a line chart, with a value for each tick."""

    name: str
    values: Sequence[float | None]
    intervals: Sequence[tuple[float, float] | None] = ()
    """The lower and upper edge of a band around the line, for each tick. It is None where there is no value."""
    dashed: bool = False
    colour: int | None = None
    """An index into the palette. By default, each name in a sheet gets a colour of its own."""
    bridges_gaps: bool = False
    """Whether to join the line's points across the ticks where it has no value. By default it breaks off there."""


@dataclass(frozen=True)
class LineChart:
    title: str
    ticks: Sequence[str]
    """Rising numbers, such as "0.25" or "12", are drawn to scale. Any other ticks are spaced evenly."""
    lines: Sequence[Line]
    note: str = ""
    """A sentence or two that say what the chart shows, and what a high value means. Every chart needs them."""
    levels: Mapping[str, float] = field(default_factory=dict)
    """Horizontal reference lines, such as the accuracy of guessing, by name."""
    x_label: str = "layer"
    y_label: str = ""
    """The default is the title, up to its first comma."""
    kind: Literal["lines"] = "lines"
    """Tells the page's script which kind of chart this is."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "y_label", self.y_label or self.title.partition(",")[0])


@dataclass(frozen=True)
class Heatmap:
    title: str
    values: Sequence[Sequence[float | None]]
    """A row of values for each of `y_ticks`, from the bottom up."""
    x_label: str
    x_ticks: Sequence[str]
    y_label: str
    y_ticks: Sequence[str]
    note: str = ""
    """See `LineChart.note`."""
    limits: tuple[float, float] | None = None
    """The ends of the colour scale. The default is the range of the values."""
    kind: Literal["heatmap"] = "heatmap"


@dataclass(frozen=True)
class Scatter:
    """A scatter plot whose points are coloured by group."""

    title: str
    points: Sequence[tuple[float, float]]
    groups: Sequence[int]
    """The group of each point, as an index into `names`."""
    names: Sequence[str]
    note: str = ""
    """See `LineChart.note`."""
    ranges: Sequence[tuple[float, float]] | None = None
    """The ranges of the x and y axes, for charts that must share a scale."""
    colours: Sequence[int] | None = None
    """An index into the palette for each group. The default is the group's own index."""
    x_label: str = "first principal component"
    y_label: str = "second principal component"
    kind: Literal["scatter"] = "scatter"


Chart = LineChart | Heatmap | Scatter


@dataclass(frozen=True)
class Quote:
    """A cell or a fact that holds a word in its context. The page shows all of the context, and the terminal a part."""

    before: str
    text: str
    after: str


Cell = str | Quote


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    align: str = ">"
    """The alignment of each column: "<" for left, or ">" for right. The last one applies to all further columns."""
    title: str = ""
    notes: Sequence[str] = ()
    """Explanations and caveats, which are shown under the table."""

    def __post_init__(self) -> None:
        columns = len(self.headers)
        object.__setattr__(self, "align", self.align.ljust(columns, self.align[-1:] or ">")[:columns])

    @classmethod
    def from_dicts(cls, rows: Sequence[Mapping[str, Cell]], notes: Sequence[str] = ()) -> "Table":
        """Make a table with a column for every key that any row has. A row's other cells are left empty."""
        headers = list(dict.fromkeys(header for row in rows for header in row))
        return cls(headers, [[row.get(header, "") for header in headers] for row in rows], notes=notes)


@dataclass(frozen=True)
class Sheet:
    """Everything that is shown of one result."""

    title: str
    facts: Mapping[str, Cell] = field(default_factory=dict)
    """Single values by name, such as the model and the number of rows. Empty ones are left out."""
    tables: Sequence[Table] = ()
    charts: Sequence[Chart] = ()
    caption: str = ""
    """One line that stands in for the facts in a saved figure."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "facts", {name: value for name, value in self.facts.items() if value})


def layer_names(layers: Iterable[HasSiteAndLayer]) -> list[str]:
    """Return the name of each layer for an axis or a table, such as `3` or `neurons 3`."""
    return [place_name(layer) for layer in layers]


def short_names(*namings: Sequence[str]) -> list[str]:
    """Return names that tell some models or stores apart in a chart, without their folders if possible.

    Each of the `namings` has a name for every one of them. The first in which they all differ is used. If there is
    none, they are numbered.
    """
    shortened = [[PurePath(name).name or name for name in names] for names in namings]
    for names in (*shortened, namings[0]):
        if len(set(names)) == len(names):
            return list(names)
    return distinct(shortened[0])


def distinct(names: Sequence[str]) -> list[str]:
    """Number the names that occur more than once, as in `store (1)` and `store (2)`."""
    return [
        f"{name} ({names[: index + 1].count(name)})" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]


def without_empty(lines: Iterable[Line]) -> list[Line]:
    """Return the lines that have at least one value."""
    return [line for line in lines if any(value is not None for value in line.values)]


def decimal(value: float | None, places: int = 3) -> str:
    """Format a number for a table. A missing one is a dash, and zero never has a minus sign."""
    return "-" if value is None else f"{value:z.{places}f}"


def with_interval(value: float, interval: tuple[float, float]) -> str:
    """Format a number as `0.9286 [0.875, 1.000]`. The bounds are rounded outwards, so that they never meet."""
    low = math.floor(1000 * interval[0]) / 1000
    high = math.ceil(1000 * interval[1]) / 1000
    return f"{value:z.4f} [{low:z.3f}, {high:z.3f}]"
