"""What is to be drawn, free of any plotting library. Every string here is plain text."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from layertap_engine.config.taps import Placed, place_name

PALETTE = ("#2a6fdb", "#e8710a", "#1a9c6b", "#c2378f", "#7d55c7", "#a88400", "#0e9bb5", "#d23c3c", "#6b7a2a", "#7a6a5f")


@dataclass(frozen=True)
class Line:
    name: str
    values: Sequence[float | None]
    intervals: Sequence[tuple[float, float]] = ()
    dashed: bool = False
    colour: int | None = None
    """A place in `PALETTE`. By default the line's own place in its chart."""


@dataclass(frozen=True)
class Lines:
    title: str
    ticks: Sequence[str]
    lines: Sequence[Line]
    note: str = ""
    levels: Mapping[str, float] = field(default_factory=dict)
    """Horizontal lines to read the others against."""
    x_label: str = "layer"
    y_label: str = ""
    """By default the title, up to its first comma."""
    kind: Literal["lines"] = "lines"

    def __post_init__(self) -> None:
        object.__setattr__(self, "y_label", self.y_label or self.title.partition(",")[0])


@dataclass(frozen=True)
class Heatmap:
    title: str
    values: Sequence[Sequence[float | None]]
    """A row for each of `y_ticks`, from the bottom up."""
    x_label: str
    x_ticks: Sequence[str]
    y_label: str
    y_ticks: Sequence[str]
    note: str = ""
    limits: tuple[float, float] | None = None
    kind: Literal["heatmap"] = "heatmap"


@dataclass(frozen=True)
class Dots:
    title: str
    points: Sequence[tuple[float, float]]
    groups: Sequence[int]
    names: Sequence[str]
    note: str = ""
    ranges: Sequence[tuple[float, float]] | None = None
    """Of x and of y, where several charts must share a scale."""
    colours: Sequence[int] | None = None
    """Each name's place in the palette. By default its own."""
    x_label: str = "first principal component"
    y_label: str = "second principal component"
    kind: Literal["dots"] = "dots"


Chart = Lines | Heatmap | Dots


@dataclass(frozen=True)
class Table:
    title: str
    heads: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


@dataclass(frozen=True)
class Sheet:
    """One result's figure, or its section of the report. Only the report shows notes and tables."""

    title: str
    subtitle: str
    charts: Sequence[Chart]
    tables: Sequence[Table] = ()


def ticks_of(places: Iterable[Placed]) -> list[str]:
    return list(map(place_name, places))


def with_values(lines: Iterable[Line]) -> list[Line]:
    return [line for line in lines if any(value is not None for value in line.values)]


def cell(value: float | None) -> str:
    return "" if value is None else f"{value:z.3f}"
