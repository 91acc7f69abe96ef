"""The `Sheet`, in which a result describes once how it is to be shown.

A sheet is plain data, and every string in it is plain text. Four renderers turn it into output, and none of them
knows any particular result:

    renderer                  title  facts  tables  charts
    text.py (the terminal)           yes    yes
    notebook.py               yes    yes    yes
    drawing.py (a figure)     yes                   yes
    reporting/ (the page)     yes    yes    yes     yes
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from layertap_engine.config.layers import HasSiteAndLayer, place_name

PALETTE = ("#2a6fdb", "#e8710a", "#1a9c6b", "#c2378f", "#7d55c7", "#a88400", "#0e9bb5", "#d23c3c", "#6b7a2a", "#7a6a5f")


@dataclass(frozen=True)
class Line:
    """One line of a line chart, with a value for each tick."""

    name: str
    values: Sequence[float | None]
    intervals: Sequence[tuple[float, float]] = ()
    """The lower and upper edge of a band around the line, for each tick."""
    dashed: bool = False
    colour: int | None = None
    """An index into `PALETTE`. The default is the line's index in its chart."""
    bridges_gaps: bool = False


@dataclass(frozen=True)
class LineChart:
    title: str
    ticks: Sequence[str]
    lines: Sequence[Line]
    note: str = ""
    """An explanation, which only the page has room for."""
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
    ranges: Sequence[tuple[float, float]] | None = None
    """The ranges of the x and y axes, for charts that must share a scale."""
    colours: Sequence[int] | None = None
    """An index into `PALETTE` for each group. The default is the group's own index."""
    x_label: str = "first principal component"
    y_label: str = "second principal component"
    kind: Literal["scatter"] = "scatter"


Chart = LineChart | Heatmap | Scatter


@dataclass(frozen=True)
class Quote:
    """A table cell that holds a word in its context. The page shows all of the context, and the terminal a part."""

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
    facts: Mapping[str, str] = field(default_factory=dict)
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
