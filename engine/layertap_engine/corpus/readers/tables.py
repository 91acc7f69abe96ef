"""Find a table's header, and name the cells under it. Every cell stays text, and an empty one is null."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from layertap_engine.config.names import find_name
from layertap_engine.corpus.record import MAX_COLUMNS, Blank, Fault
from layertap_engine.system.errors import InputError, log
from .columns import SKIP, TEXT_NAMES, Columns, no_such_column, repeated
from .margins import without_margins
from .rows import Row

HEADER_LINES = 50
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none")
"""What a cell may hold in place of a number."""
_USUAL_NAME = re.compile(r"(?i)#? ?(w(ord)? ?_?[12]|score|sim|rating)")
_NOT_A_NAME = re.compile(r"[-+]?\d+([.,]\d+)?|.*\s.*\s.*[.!]|.{80,}", re.DOTALL)

Cells = tuple[int, list[str]] | Fault | Blank


@dataclass(frozen=True)
class Split:
    """One way to cut a line into cells."""

    line: int
    cells: list[str]
    separator: str = ""
    """A workbook has none."""
    raw: str = ""

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


Splits = Sequence[Sequence[Split]]
"""For each of the first lines that hold something, every way to cut it. The usual separator's comes first."""


def find_header(head: Splits, source: str, columns: Columns) -> Split:
    """The first line that names the text's column, split by the separator that gives it the most cells."""
    if columns.by_shape:
        return _header_by_shape(head)
    wanted = columns.text_names
    above, lone, previous = 0, None, 0
    for splits, below in zip(head, [*head[1:], None], strict=True):
        naming = [
            split
            for split in splits
            if any(find_name(name, split.cells) for name in wanted) and _may_head(split, splits[0], below, lone)
        ]
        if naming:
            header = max(naming, key=lambda split: split.filled)
            is_set_apart = below is not None and previous + 1 < header.line == below[0].line - 1
            if header.filled > 1 and (columns.text or columns.group_by or above < header.filled or is_set_apart):
                return header
            if header.filled > 1:  # under a line as full as itself, this is more likely a row that mentions "text"
                break
            lone = lone or header  # a file of one column, unless this is a title and a fuller header follows
        elif lone:
            break
        above, previous = max(above, *(split.filled for split in splits)), splits[0].line
    if not lone:
        raise _no_header(head, source, columns)
    return lone


def _header_by_shape(head: Splits) -> Split:
    """Of the widest lines, one near the top that has a name above numbers. Otherwise one is made up."""

    def table_in(rows: Sequence[Split]) -> list[Split]:
        filled = [row for row in rows if row.filled > 1 and not row.raw.startswith("sep=")]
        filled = [row for row in filled if not row.raw.startswith("#") or "\t" in row.raw]
        widths = [len(row.cells) for row in filled]
        width = max(reversed(widths), key=widths.count, default=0)
        return [row for row in filled if len(row.cells) == width]

    def fit(table: Sequence[Split]) -> tuple[bool, bool, int]:
        is_table = 2 * len(table) > len(head) and len(table[0].cells) > 2
        return is_table, is_table and table[0].separator != " ", len(table)

    rows = max((table_in(way) for way in zip(*head, strict=True)), key=fit) or list(head[0][:1])
    # A title may be as wide as the table, so a line with the usual names comes first.
    at = next((at for at, row in enumerate(rows[:5]) if sum(map(bool, map(_USUAL_NAME.match, row.cells))) > 1), 0)
    for first, *below in (rows[at:], rows):
        for name, *cells in zip(first.cells, *(row.cells for row in below), strict=True):
            if 2 * sum(map(_is_number, cells)) > len(cells) and not _is_number(name) and name.lower() not in MISSING:
                return first
    return Split(first.line - 1, [f"column_{place + 1}" for place in range(len(first.cells))], first.separator)


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?", cell))


def _may_head(split: Split, usual: Split, below: Sequence[Split] | None, lone: Split | None) -> bool:
    """A sentence such as "Words, they said, fail." has cells too. So a doubtful header needs a row that agrees."""
    if split.filled == 1 or not split.separator or (split is usual and not lone):
        return True
    if lone and usual.separator == "\t":
        return split is usual
    return (not lone) if below is None else split.separator in below[0].raw or '"' in below[0].raw


def _no_header(head: Splits, source: str, columns: Columns) -> InputError:
    """Shows the likeliest header: the first line that is more than a title."""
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
    """For --columns."""
    sizes = _sizes(rows)
    return ",".join(
        "text" if place == sizes.index(max(sizes)) else f"column_{place + 1}" for place in range(len(sizes))
    )


def example_text_column(rows: Sequence[Sequence[str]]) -> str | None:
    """For --text-column. None unless the first row has names only, above a column of numbers or sentences."""
    first, below, sizes = rows[0], [row for row in rows[1:] if len(row) == len(rows[0])], _sizes(rows)
    if len(below) < 2 or len(first) < len(sizes) or any(map(_NOT_A_NAME.fullmatch, first)):
        return None
    has_values = any(all(map(_NOT_A_NAME.fullmatch, column)) for column in zip(*below, strict=True))
    return first[sizes.index(max(sizes))] if has_values else None


def _sizes(rows: Sequence[Sequence[str]]) -> list[int]:
    """Of each column, mostly by its words. The largest is taken for the text."""
    widths = [len(row) for row in rows]
    width = max(set(widths), key=widths.count)
    return [
        sum(9 * len(row[place].split()) + len(row[place]) for row in rows if len(row) == width)
        for place in range(min(width, 30))
    ]


def given_header(head: Splits, source: str, columns: Columns) -> Split:
    """What stands in for a header under --columns. Its line is 0, unless the file has that very header."""
    width = len(columns.names)

    def fit(rows: Sequence[Split]) -> tuple[int, int]:
        return sum(len(row.cells) > 1 for row in rows), sum(len(row.cells) == width for row in rows)

    ways = list(zip(*head, strict=True))
    rows: Sequence[Split] = max(ways, key=fit) if width > 1 else ways[0]
    notes = (row.raw.startswith("sep=") or (row.raw.startswith("#") and len(row.cells) != width) for row in rows)
    first = next((row for row, is_a_note in zip(rows, notes, strict=True) if not is_a_note), rows[0])
    if width > 1 and not find_name(columns.text or "text", columns.names[:1]) and _are_spaced(rows):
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
    return Split(first.line - 1 if first is not rows[0] else 0, list(columns.names), first.separator)


def _are_spaced(rows: Sequence[Split]) -> bool:
    """As in `1 a long , dull film`, whose comma is the text's own."""

    def is_spaced(row: Split) -> bool:
        is_cut = len(row.cells) > 1 and (row.separator == "\t" or f"{row.separator} " not in row.raw)
        return bool(row.separator) and not is_cut and len(row.cells[0].split()) > 1 and '"' not in row.raw[:1]

    return sum(map(is_spaced, rows)) > 0.8 * len(rows)


def warn_of_titles(head: Splits, header: Split, source: str) -> None:
    if titles := sum(splits[0].line < header.line for splits in head):
        log.warning("%s: the header is on line %d. Passing over %d lines above it.", source, header.line, titles)


def name_cells(rows: Iterator[Cells], header: Split, source: str, columns: Columns) -> Iterator[Row]:
    return without_margins(_named(rows, header, source, columns), source)


def _named(rows: Iterator[Cells], header: Split, source: str, columns: Columns) -> Iterator[Row]:
    names = list(columns.names) or _names(header, source)
    texts = {find_name(name, names) for name in (columns.text or "", columns.pair or "", *TEXT_NAMES) if name}
    kept = [(place, name) for place, name in enumerate(names) if name != SKIP or not columns.names]
    usual, warned, needed = 0, False, max((place + 1 for place, _ in kept), default=0)
    for row in rows:
        if not isinstance(row, tuple):
            yield row
            continue
        number, cells = row
        trimmed = [cell.strip() for cell in cells]
        is_comment = columns.by_shape and cells[0].startswith("#")
        if (
            not any(trimmed) or is_comment or (header.filled > 1 and trimmed in (header.cells, ["```"]))
        ):  # joined or pasted files
            yield Blank()
        elif (
            any(trimmed[len(names) :])
            or len(cells) > (usual := usual or max(len(cells), len(header.cells)))
            or (len(cells) < needed and columns.names)
        ):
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


def _wrong_width(cells: int, names: int, header: Split, columns: Columns) -> str:
    if columns.names:
        return f"has {cells} cells, and --columns names {names}. Name each, with _ for one to skip, or mend the row."
    quote = f"Put quotes around a cell that holds {header.separator!r}, with no space before them."
    return f"has more cells than the header's {names}. {quote if header.separator else 'Give each column a name.'}"


def _names(header: Split, source: str) -> list[str]:
    """A column without a name, such as pandas' index, gets one. Those after the last name get none."""
    if len(header.cells) > MAX_COLUMNS:
        raise InputError(f"{source} has over {MAX_COLUMNS:,} columns. Keep those that you need.")
    last = max(number for number, cell in enumerate(header.cells) if cell)
    names = [cell or f"column_{number + 1}" for number, cell in enumerate(header.cells[: last + 1])]
    if twice := repeated(names):
        raise InputError(f'{source}, line {header.line} names the column "{twice}" twice. Rename one.')
    return names
