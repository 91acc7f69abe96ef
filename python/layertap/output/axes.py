"""Work out where a chart's ticks, lines and bands lie, so that a saved figure and the page agree."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Self

from .sheet import Line, LineChart

_MAX_LABELS = 13
_MAX_LONG_NUMBERS = 8
"""Numbers of three digits or more get fewer labels, so that they fit side by side."""
_MAX_LABEL_CHARACTERS = 30
_MARGIN = 0.1
"""The room above and below a line chart's values, as a share of their range."""
_NUMBER = re.compile(r"-?[0-9]{1,9}(\.[0-9]+)?")

Band = list[tuple[float, float, float]]
"""An unbroken stretch of a line's intervals: for each tick, its position and the lower and upper edge."""


@dataclass(frozen=True)
class Axis:
    positions: list[float]
    """Where each tick lies."""
    labels: list[tuple[float, str]]
    """As many labels as there is room for, each with its position."""
    limits: tuple[float, float]

    @classmethod
    def evenly_spaced(cls, ticks: Sequence[str]) -> Self:
        positions = [float(index) for index in range(len(ticks))]
        return cls(positions, _thinned(positions, ticks), (-0.5, max(len(ticks), 1) - 0.5))

    @classmethod
    def to_scale(cls, ticks: Sequence[str]) -> Self:
        """Put each tick at its value, if they are rising numbers such as layers. Otherwise, space them evenly."""
        values = [float(tick) for tick in ticks if _NUMBER.fullmatch(tick)]
        if len(ticks) < 2 or len(values) < len(ticks) or any(left >= right for left, right in pairwise(values)):
            return cls.evenly_spaced(ticks)
        first, last = values[0], values[-1]
        labels = _thinned(values, ticks) if all(map(float.is_integer, values)) else _round_labels(first, last)
        margin = 0.04 * (last - first)
        return cls(values, labels, (first - margin, last + margin))


def _thinned(positions: Sequence[float], ticks: Sequence[str]) -> list[tuple[float, str]]:
    """Label the ticks from the left, and leave out each that is too near to the label before it."""
    has_long_numbers = any(len(tick) > 2 and tick.isdigit() for tick in ticks)
    room = _MAX_LONG_NUMBERS if has_long_numbers else _MAX_LABELS
    labels: list[tuple[float, str]] = []
    for position, tick in zip(positions, ticks, strict=True):
        if not labels or (position - labels[-1][0]) * room >= positions[-1] - positions[0]:
            labels.append((position, tick[-_MAX_LABEL_CHARACTERS:]))
    return labels


def _round_labels(first: float, last: float) -> list[tuple[float, str]]:
    """Label a few round numbers in a range, such as 0, 0.25, 0.5, 0.75 and 1."""
    least_step = (last - first) / 4.5
    power = 10 ** math.floor(math.log10(least_step))
    step = next(factor * power for factor in (1, 2, 2.5, 5, 10) if factor * power >= least_step)
    multiples = range(math.ceil(first / step - 1e-9), math.floor(last / step + 1e-9) + 1)
    return [(multiple * step, f"{multiple * step:.10g}") for multiple in multiples]


def value_limits(chart: LineChart) -> tuple[float, float]:
    """Return the ends of the vertical axis. They leave a margin, so that no line lies on the chart's edge."""
    values = [value for line in chart.lines for value in line.values if value is not None]
    values += [edge for line in chart.lines for interval in line.intervals if interval for edge in interval]
    values += chart.levels.values()
    values = list(filter(math.isfinite, values))
    low, high = min(values, default=0), max(values, default=1)
    margin = _MARGIN * (high - low)
    if high - low <= max(1e-3 * abs(high), 1e-6):  # The lines are flat, and rounding error would fill the chart.
        margin = max(0.01 * abs(high), 0.01)
    return low - margin, high + margin


def path_of(line: Line, axis: Axis) -> list[tuple[float, float | None]]:
    """Return the points to join, as (position, value). The line breaks off where a value is None."""
    points = zip(axis.positions, line.values, strict=True)
    return [(position, value) for position, value in points if value is not None or not line.bridges_gaps]


def bands_of(line: Line, axis: Axis) -> list[Band]:
    """Return the bands around a line. There are several if it breaks off."""
    if not line.intervals:
        return []
    pairs = zip(axis.positions, line.intervals, strict=True)
    points = [(position, interval) for position, interval in pairs if interval or not line.bridges_gaps]
    stretches = (stretch for _, stretch in groupby(points, key=lambda point: point[1] is None))
    bands = ([(position, *interval) for position, interval in stretch if interval] for stretch in stretches)
    return [band for band in bands if band]
