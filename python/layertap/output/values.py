"""Turn a chart into a table of its values, for the page and the notebook."""

from .sheet import Chart, Heatmap, Line, LineChart, Scatter, Table, decimal, with_interval

_PLACES = 4


def values_table(chart: Chart) -> Table:
    match chart:
        case LineChart():
            return _lines_table(chart)
        case Heatmap():
            return _heatmap_table(chart)
        case Scatter():
            return _scatter_table(chart)


def _lines_table(chart: LineChart) -> Table:
    """Return a row for each tick, and a column for each line."""
    rows = [[tick, *(_line_cell(line, index) for line in chart.lines)] for index, tick in enumerate(chart.ticks)]
    notes = [f"{name}: {decimal(level, _PLACES)}" for name, level in chart.levels.items()]
    if any(any(line.intervals) for line in chart.lines):
        notes.append("The edges of a line's band are in square brackets.")
    return Table([chart.x_label, *(line.name for line in chart.lines)], rows, align="<>", notes=notes)


def _line_cell(line: Line, index: int) -> str:
    value = line.values[index]
    if value is None and line.bridges_gaps:  # No value is missing here: the tick belongs to another line.
        return ""
    interval = line.intervals[index] if line.intervals else None
    return with_interval(value, interval) if value is not None and interval else decimal(value, _PLACES)


def _heatmap_table(chart: Heatmap) -> Table:
    rows = [[tick, *map(decimal, row)] for tick, row in zip(chart.y_ticks, chart.values, strict=True)]
    return Table(["", *chart.x_ticks], rows, align="<>", notes=[f"Down: {chart.y_label}. Across: {chart.x_label}."])


def _scatter_table(chart: Scatter) -> Table:
    rows = [
        [chart.names[group], decimal(x, _PLACES), decimal(y, _PLACES)]
        for (x, y), group in zip(chart.points, chart.groups, strict=True)
    ]
    return Table(["group", chart.x_label, chart.y_label], rows, align="<>")
