"""Find a table's header, and name the cells under it. CSV, TSV and workbooks share this.

Every cell stays text, and an empty one is null. A row of units under the header and a last row of totals are passed
over, since neither holds data.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from layertap_engine.config.choices import find_name
from layertap_engine.corpus.record import Blank, Fault, Row
from layertap_engine.system.errors import InputError, log
from .columns import SKIP, TEXT_NAMES, Columns, no_such_column, repeated

HEADER_LINES = 50
"""How many lines are searched for the header."""
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none")
"""What a cell may hold in place of a number."""
_USUAL_NAME = re.compile(r"(?i)#? ?(w(ord)? ?_?[12]|score|sim|rating)")
"""Matches the usual column names in tables of word pairs and their ratings."""
_NOT_A_NAME = re.compile(r"[-+]?\d+([.,]\d+)?|.*\s.*\s.*[.!]|.{80,}", re.DOTALL)
"""Matches a cell that is data and not a column's name: a number, a sentence or a long text."""

Cells = tuple[int, list[str]] | Fault | Blank
"""A row's line number and cells, or else a fault or blank lines."""

NamedCells = Mapping[str, str | None]

_UNIT = re.compile(
    r"(?i)[(\[].{1,20}[)\]]|[-\u2013%#]|[mµn]?s|m?sec|min|h|k?hz|db|bits?|nats?|[cmk]?m|k?g|px|years?|count|n"
)
_UNIT_OF_TEXT = re.compile(r"(?i)[-\u2013]|text|string|units?")
_TOTAL = re.compile(r"(?i)((grand|sub) ?)?(totals?|sum|summe|gesamt|totale|totaal):?")
_MEAN = re.compile(r"(?i)(mean|average):?")
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class SplitLine:
    """A line, split into cells by one of the possible separators."""

    line: int
    cells: list[str]
    separator: str = ""
    """The separator, or "" in a workbook."""
    raw: str = ""

    @property
    def filled(self) -> int:
        """The number of cells that are not empty."""
        return sum(map(bool, self.cells))


TableHead = Sequence[Sequence[SplitLine]]
"""For each of a table's first lines that are not blank, every way to split it. The usual separator comes first."""


def find_header(head: TableHead, source: str, columns: Columns) -> SplitLine:
    """Return the first line that names the text's column, split by the separator that gives it the most cells."""
    if columns.by_shape:
        return _header_by_shape(head)
    wanted = columns.text_names
    most_cells_above = previous_line = 0
    lone = None  # A line that holds the column's name and nothing else.
    for splits, below in zip(head, [*head[1:], None], strict=True):
        naming = [
            split
            for split in splits
            if any(find_name(name, split.cells) for name in wanted) and _may_be_header(split, splits[0], below, lone)
        ]
        if naming:
            header = max(naming, key=lambda split: split.filled)
            is_set_apart = below is not None and previous_line + 1 < header.line == below[0].line - 1
            if header.filled > 1 and (
                columns.text or columns.group_by or most_cells_above < header.filled or is_set_apart
            ):
                return header
            if header.filled > 1:  # under a line as full as itself, this is more likely a row that mentions "text"
                break
            lone = lone or header  # a file of one column, unless this is a title and a fuller header follows
        elif lone:
            break
        most_cells_above = max(most_cells_above, *(split.filled for split in splits))
        previous_line = splits[0].line
    if not lone:
        raise _no_header(head, source, columns)
    return lone


def _header_by_shape(head: TableHead) -> SplitLine:
    """Return a line near the top that is as wide as the table and has a name above numbers.

    If there is none, a header of numbered columns is made up.
    """

    def table_in(rows: Sequence[SplitLine]) -> list[SplitLine]:
        filled = [row for row in rows if row.filled > 1 and not row.raw.startswith("sep=")]
        filled = [row for row in filled if not row.raw.startswith("#") or "\t" in row.raw]
        widths = [len(row.cells) for row in filled]
        width = max(reversed(widths), key=widths.count, default=0)
        return [row for row in filled if len(row.cells) == width]

    def fit(table: Sequence[SplitLine]) -> tuple[bool, bool, int]:
        is_table = 2 * len(table) > len(head) and len(table[0].cells) > 2
        return is_table, is_table and table[0].separator != " ", len(table)

    rows = max((table_in(way) for way in zip(*head, strict=True)), key=fit) or list(head[0][:1])
    # A title may be as wide as the table, so a line with the usual names comes first.
    at = next((at for at, row in enumerate(rows[:5]) if sum(map(bool, map(_USUAL_NAME.match, row.cells))) > 1), 0)
    for first, *below in (rows[at:], rows):
        for name, *cells in zip(first.cells, *(row.cells for row in below), strict=True):
            if 2 * sum(map(_is_number, cells)) > len(cells) and not _is_number(name) and name.lower() not in MISSING:
                return first
    return SplitLine(first.line - 1, [f"column_{place + 1}" for place in range(len(first.cells))], first.separator)


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?", cell))


def _may_be_header(
    split: SplitLine, usual: SplitLine, below: Sequence[SplitLine] | None, lone: SplitLine | None
) -> bool:
    """Return whether a line that names the text's column may be the header.

    A sentence such as "Words, they said, fail." has cells too, so a doubtful header needs a row below that agrees.
    """
    if split.filled == 1 or not split.separator or (split is usual and not lone):
        return True
    if lone and usual.separator == "\t":
        return split is usual
    return (not lone) if below is None else split.separator in below[0].raw or '"' in below[0].raw


def _no_header(head: TableHead, source: str, columns: Columns) -> InputError:
    """Return the error for a missing header. It shows the likeliest one, the first line that is more than a title."""
    rows = max(zip(*head, strict=True), key=lambda rows: sum(row.filled > 1 for row in rows))
    first = next((row for row in rows if row.filled > 1), rows[0])
    error = no_such_column(source, columns.text, filter(None, first.cells), columns.flag)
    if columns.flag != Columns.flag:
        return error
    example = f"--columns {example_names([row.cells for row in rows])}"
    if any(map(_NOT_A_NAME.fullmatch, first.cells)) and not columns.text:
        return InputError(
            f"{source} seems to have no header. Name its columns, as in {example}. "
            f"If line {first.line} does name them, choose the text's with --text-column."
        )
    return InputError(f"{error} If line {first.line} is not a header, name the columns, as in {example}.")


def example_names(rows: Sequence[Sequence[str]]) -> str:
    """Suggest a value of --columns for these rows."""
    sizes = _column_sizes(rows)
    return ",".join(
        "text" if place == sizes.index(max(sizes)) else f"column_{place + 1}" for place in range(len(sizes))
    )


def example_text_column(rows: Sequence[Sequence[str]]) -> str | None:
    """Suggest a value of --text-column.

    Returns None unless the first row has only names, above some column of numbers or sentences.
    """
    first, below, sizes = rows[0], [row for row in rows[1:] if len(row) == len(rows[0])], _column_sizes(rows)
    if len(below) < 2 or len(first) < len(sizes) or any(map(_NOT_A_NAME.fullmatch, first)):
        return None
    has_values = any(all(map(_NOT_A_NAME.fullmatch, column)) for column in zip(*below, strict=True))
    return first[sizes.index(max(sizes))] if has_values else None


def _column_sizes(rows: Sequence[Sequence[str]]) -> list[int]:
    """Return a size for each column, mostly from its number of words. The largest column is taken to be the text."""
    widths = [len(row) for row in rows]
    width = max(set(widths), key=widths.count)
    return [
        sum(9 * len(row[place].split()) + len(row[place]) for row in rows if len(row) == width)
        for place in range(min(width, 30))
    ]


def given_header(head: TableHead, source: str, columns: Columns) -> SplitLine:
    """Return what stands in for a header under --columns. Rows are read from the line after it.

    Its line is 0, unless the file has that very header or begins with comments.
    """
    width = len(columns.names)

    def fit(rows: Sequence[SplitLine]) -> tuple[int, int]:
        return sum(len(row.cells) > 1 for row in rows), sum(len(row.cells) == width for row in rows)

    ways = list(zip(*head, strict=True))
    rows: Sequence[SplitLine] = max(ways, key=fit) if width > 1 else ways[0]
    notes = (row.raw.startswith("sep=") or (row.raw.startswith("#") and len(row.cells) != width) for row in rows)
    first = next((row for row, is_a_note in zip(rows, notes, strict=True) if not is_a_note), rows[0])
    if width > 1 and not find_name(columns.text or "text", columns.names[:1]) and _are_separated_by_spaces(rows):
        raise InputError(f"{source} seems to have only spaces between its columns. Put a tab there instead.")
    if columns.are_named_in(first.cells):
        return first
    has_names = any(find_name(name, first.cells) for name in {*columns.names, *TEXT_NAMES} - {SKIP})
    has_names &= not any(map(_NOT_A_NAME.fullmatch, first.cells))
    if has_names or first.filled == 1 < rows[-1].filled or example_text_column([row.cells for row in rows]):
        raise InputError(
            f"{source}, line {first.line} looks like a header or a title, and under --columns it would be a record. "
            "Leave out --columns, and name the text with --text-column. Or delete that line, or put a header above it."
        )
    return SplitLine(first.line - 1 if first is not rows[0] else 0, list(columns.names), first.separator)


def _are_separated_by_spaces(rows: Sequence[SplitLine]) -> bool:
    """Return whether the columns seem to have only spaces between them, as in `1 a long , dull film`.

    The comma there belongs to the text.
    """

    def is_spaced(row: SplitLine) -> bool:
        is_cut = len(row.cells) > 1 and (row.separator == "\t" or f"{row.separator} " not in row.raw)
        return bool(row.separator) and not is_cut and len(row.cells[0].split()) > 1 and '"' not in row.raw[:1]

    return sum(map(is_spaced, rows)) > 0.8 * len(rows)


def warn_of_titles(head: TableHead, header: SplitLine, source: str) -> None:
    """Warn if lines above the header are passed over."""
    if titles := sum(splits[0].line < header.line for splits in head):
        log.warning("%s: the header is on line %d. Passing over %d lines above it.", source, header.line, titles)


def name_cells(rows: Iterator[Cells], header: SplitLine, source: str, columns: Columns) -> Iterator[Row]:
    """Yield each row of data as a dictionary from the columns' names to their cells."""
    return _without_units_and_totals(_named_rows(rows, header, source, columns), source)


def _named_rows(rows: Iterator[Cells], header: SplitLine, source: str, columns: Columns) -> Iterator[Row]:
    names = list(columns.names) or _header_names(header, source, columns.max_columns)
    texts = {find_name(name, names) for name in (columns.text or "", columns.pair or "", *TEXT_NAMES) if name}
    kept = [(place, name) for place, name in enumerate(names) if name != SKIP or not columns.names]
    needed = max((place + 1 for place, _ in kept), default=0)
    width = 0  # The header or the first row sets it, whichever is wider.
    warned = False
    for row in rows:
        if not isinstance(row, tuple):
            yield row
            continue
        number, cells = row
        trimmed = [cell.strip() for cell in cells]
        is_comment = columns.by_shape and cells[0].startswith("#")
        # Concatenated files repeat the header, and a pasted table may end with a code fence.
        is_leftover = header.filled > 1 and trimmed in (header.cells, ["```"])
        if not any(trimmed) or is_comment or is_leftover:
            yield Blank()
            continue
        has_unnamed_cells = any(trimmed[len(names) :])
        if not (width or has_unnamed_cells):
            width = max(len(cells), len(header.cells))
        if has_unnamed_cells or len(cells) > width or (len(cells) < needed and columns.names):
            yield Fault(number, _wrong_width(len(cells), len(names), header, columns))
        else:
            if len(cells) < needed and not warned:
                log.warning("%s, line %d has too few cells. The last are taken to be empty.", source, number)
                warned = True
            cells += [""] * (len(names) - len(cells))
            yield (
                number,
                {name: cells[place] if name in texts else cells[place].strip() or None for place, name in kept},
            )


def _wrong_width(cells: int, names: int, header: SplitLine, columns: Columns) -> str:
    if columns.names:
        return f"has {cells} cells, and --columns names {names}. Name each, with _ for one to skip, or mend the row."
    quote = f"Put quotes around a cell that holds {header.separator!r}, with no space before them."
    return f"has more cells than the header's {names}. {quote if header.separator else 'Give each column a name.'}"


def _header_names(header: SplitLine, source: str, limit: int) -> list[str]:
    """Return the columns' names. An unnamed column, such as pandas' index, gets one if a named column follows it."""
    if len(header.cells) > limit:
        raise InputError(f"{source} has over {limit:,} columns. Keep those that you need.")
    last = max(number for number, cell in enumerate(header.cells) if cell)
    names = [cell or f"column_{number + 1}" for number, cell in enumerate(header.cells[: last + 1])]
    if twice := repeated(names):
        raise InputError(f'{source}, line {header.line} names the column "{twice}" twice. Rename one.')
    return names


def _without_units_and_totals(rows: Iterator[Row], source: str) -> Iterator[Row]:
    """Pass over a first row of units and a last row of totals.

    Each row is held back until the next one is read, since that shows whether it holds units, or is the last.
    """
    held: tuple[int, NamedCells] | None = None
    sums: _ColumnTotals | None = None
    blanks = 0
    for row in rows:
        if isinstance(row, Blank):
            blanks += row.lines
            continue
        if held and sums is None and isinstance(row, tuple) and _are_units(held[1], row[1]):
            log.warning("%s: passing over line %d, which holds units.", source, held[0])
        elif held:
            sums = sums or _ColumnTotals(held[1])
            sums.add(held[1])
            yield held
        if isinstance(row, tuple):
            held = row
        else:
            held = None
            yield row
    if held and sums and sums.are_totalled_in(held[1]):
        log.warning("%s: passing over line %d, which holds totals.", source, held[0])
    elif held:
        yield held
    if blanks:
        yield Blank(blanks)


def _are_units(cells: NamedCells, below: NamedCells) -> bool:
    """Return whether a row holds units.

    Those stand above numbers, and above a text there is nothing or a word for text.
    """
    filled, numeric = _filled_cells(cells), {name for name, cell in below.items() if _as_number(cell) is not None}
    fitting = ((_UNIT if name in numeric else _UNIT_OF_TEXT).fullmatch(cell) for name, cell in filled.items())
    return bool(numeric & filled.keys()) and len(numeric) < len(below) and all(fitting)


class _ColumnTotals:
    """Running totals of the columns whose first cell is a number."""

    def __init__(self, first: NamedCells) -> None:
        self._statistics = {
            name: (0.0, math.inf, -math.inf) for name, cell in first.items() if _as_number(cell) is not None
        }
        """Each column's sum, minimum and maximum."""
        self._texts = _filled_cells(first).keys() - self._statistics.keys()
        self._waiting, self._count = list[NamedCells](), 0

    def add(self, cells: NamedCells) -> None:
        self._waiting.append(cells)
        if len(self._waiting) == _ROWS_AT_ONCE:
            self._add_waiting()

    def _add_waiting(self) -> None:
        for name, (total, least, most) in self._statistics.items():
            column = [cells[name] or "" for cells in self._waiting]
            try:
                values = list(map(float, column))
            except ValueError:
                values = [value for cell in column if (value := _as_number(cell)) is not None]
            self._statistics[name] = total + sum(values), min([least, *values]), max([most, *values])
        self._count += len(self._waiting)
        self._waiting = []

    def are_totalled_in(self, cells: NamedCells) -> bool:
        """Return whether a row holds the columns' sums or means.

        Its numbers must bear that out, since "total" and "mean" are ordinary words too.
        """
        self._add_waiting()
        filled = _filled_cells(cells)
        numbers = {name: value for name, cell in filled.items() if (value := _as_number(cell)) is not None}
        word = " ".join(filled[name] for name in filled if name not in numbers)
        lacks_text = bool(self._texts - filled.keys())
        sums, means = [], []
        for name, value in numbers.items():
            total, least, most = self._statistics.get(name, (math.nan,) * 3)
            sums.append(math.isclose(value, total, rel_tol=1e-3) and not least <= total <= most)
            means.append(math.isclose(value, total / self._count, rel_tol=1e-3) and least < most)
        if _MEAN.fullmatch(word):
            return len(means) >= (1 if lacks_text else 2) and all(means)
        if _TOTAL.fullmatch(word):
            return any(sums)
        return not word and lacks_text and bool(sums) and all(sums)


def _filled_cells(cells: NamedCells) -> dict[str, str]:
    return {name: cell.strip() for name, cell in cells.items() if cell and cell.strip()}


def _as_number(cell: str | None) -> float | None:
    try:
        value = float((cell or "").replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None
