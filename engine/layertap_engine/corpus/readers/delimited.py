"""Read CSV and TSV as spreadsheets and scripts save them.

Lines are cut into cells by the quoting rules of CSV, or else with quotes as plain text, as most TSV files have them.
"""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice

from layertap_engine.corpus.record import MAX_RECORD_BYTES, TOO_LARGE, Fault, Row, size_of
from layertap_engine.system.errors import InputError, log
from .columns import Columns
from .source import NumberedLines, RawLines, Source
from .tables import HEADER_LINES, Cells, SplitLine, find_header, given_header, name_cells, warn_of_titles

_SEPARATORS = ",;\t|"
_FILLER = _SEPARATORS + '"'
"""A line that has only these characters is an empty row."""

_QUOTED = re.compile(r'"(?:[^"]++|"")*+"(?=\t|\Z)')
_CELL = re.compile(rf"(?:^|\t)(?:({_QUOTED.pattern})|([^\t]*+))")
_BAD_QUOTE = 'has a quote that does not enclose its whole cell. Close it, and inside quotes write " as "".'


def read_delimited(source: Source, usual_separator: str, columns: Columns) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_BYTES))  # so that our own limit comes first
    candidates = _SEPARATORS + " " if columns.by_shape else _SEPARATORS
    separators = sorted(candidates, key=lambda separator: separator != usual_separator)
    head = [[_split(*line, one) for one in separators] for line in source.head(_FILLER)[:HEADER_LINES]]
    if not head:
        return _refuse_bad_lines(source, 1)
    if columns.names:
        header = given_header(head, source.name, columns)
    else:
        try:
            header = find_header(head, source.name, columns)
        except InputError:
            _refuse_bad_lines(source, 2)  # the header may be the line that cannot be read
            raise
        warn_of_titles(head, header, source.name)
    first, separator, width = header.line + 1, header.separator, len(header.cells)
    # A TSV writer that quotes the header quotes everything.
    if separator == " ":
        rows = _spaced_cells(source, first)
    elif separator == "\t" and '"' not in header.raw and not _quotes_its_cells(source, first, width):
        rows = _raw_cells(source, first, max(place for place, cell in enumerate(header.cells, 1) if cell))
    else:
        rows = _quoted_cells(source, first, separator, spaced=f"{separator} " in header.raw)
    yield from name_cells(rows, header, source.name, columns)


def _split(number: int, line: str, separator: str) -> SplitLine:
    if separator == " ":
        return SplitLine(number, line.split(), separator, line)
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    if separator == "\t" and len(cells) <= line.count("\t"):  # a quote that is text would hide tabs
        cells = line.split("\t") if line.count('"') % 2 else cells
    return SplitLine(number, [cell.strip() for cell in cells], separator, line)


def _refuse_bad_lines(source: Source, count: int) -> None:
    """Raise the fault of any of the first `count` lines that cannot be read."""
    for _, line in islice(source.filled_lines(_FILLER), count):
        if isinstance(line, Fault):
            raise line


def _quoted_cells(source: Source, first: int, separator: str, *, spaced: bool) -> Iterator[Cells]:
    """Yield the rows from line `first` on, by the rules of CSV. If `spaced`, spaces after a separator are dropped."""
    for number, row in _quoted_rows(source, first, separator, spaced=spaced):
        if not isinstance(row, str):
            yield row
        elif not spaced and '"' not in row:
            yield number, row.split(separator)
        else:
            try:
                cells = next(csv.reader([row], delimiter=separator, skipinitialspace=spaced, strict=True))
            except csv.Error:
                if "\n" in row:  # there is no telling where the next row starts
                    raise Fault(number, _BAD_QUOTE) from None
                yield Fault(number, _BAD_QUOTE)
            else:
                yield number, cells


def _quoted_rows(source: Source, first: int, separator: str, *, spaced: bool = False) -> NumberedLines:
    """Yield the text of each row from line `first` on. A row goes on for as long as a quoted cell is open."""
    opening = ' *+"' if spaced else '"'
    quoted = rf'{opening}(?:[^"]++|"")*+'
    ends_in_a_quoted_cell = re.compile(rf"(?:(?:{quoted})?+[^{separator}\n]*+[{separator}])*+{quoted}").fullmatch

    def join(lines: RawLines) -> RawLines:
        for number, line in lines:
            if '"' not in line:
                yield number, line
                continue
            row = io.StringIO()
            size = size_of(line)
            row.write(line)
            is_open = ends_in_a_quoted_cell(line)
            while is_open and size <= MAX_RECORD_BYTES and (following := next(lines, None)):
                _, line = following
                size += size_of(line)
                row.write(line)
                is_open = ends_in_a_quoted_cell('"' + line)
            if size - line.count("\n") > MAX_RECORD_BYTES or (is_open and size > MAX_RECORD_BYTES):
                raise Fault(number, f"{TOO_LARGE} Or close a quote that it opens.")
            yield number, row.getvalue()

    return source.lines(first, separator, join)


def _quotes_its_cells(source: Source, first: int, width: int) -> bool:
    """Return whether a spreadsheet or a CSV library wrote this TSV file. The whole file must bear that out.

    Such a writer quotes a cell that has a tab, a line break or a quote, and Excel also one that has a comma. Or else it
    quotes every cell.
    """
    has_needed_quotes = has_needless_quotes = False
    has_quoted_commas = has_unquoted_punctuation = False
    all_quoted = width > 1
    doubtful_line = None
    try:
        for number, row in _quoted_rows(source, first, "\t"):
            if isinstance(row, Fault) and row.reason == TOO_LARGE:
                break
            if not isinstance(row, str):
                continue
            if '"' not in row:
                has_unquoted_punctuation |= "," in row
                all_quoted = False
                continue
            if "\n" in row and width > 1 and all(line.count("\t") == width - 1 for line in row.split("\n") if line):
                doubtful_line = doubtful_line or number  # These may be whole rows, between two stray quotes.
            for quoted, plain in _CELL.findall(row):
                if plain.startswith('"'):
                    return False
                inner = quoted[1:-1]
                needs_quotes = any(mark in inner for mark in '\t\n"')
                all_quoted &= bool(quoted)
                has_needed_quotes |= needs_quotes
                has_needless_quotes |= bool(inner) and not needs_quotes and "," not in inner
                has_quoted_commas |= "," in inner
                has_unquoted_punctuation |= "," in plain or '"' in plain
            if has_needless_quotes and not all_quoted:
                return False
    except Fault:  # A quote never closes.
        return False
    if all_quoted:
        return True
    if doubtful_line:
        log.warning(
            "%s, line %d: its quote is read as text. If it opens a cell of several lines, save the table as CSV.",
            source.name,
            doubtful_line,
        )
    if has_needless_quotes or doubtful_line:
        return False
    return has_needed_quotes or (has_quoted_commas and not has_unquoted_punctuation)


def _raw_cells(source: Source, first: int, width: int) -> Iterator[Cells]:
    """Yield a row for each line of TSV. Quotes are text, unless they enclose a cell that has a tab or a quote."""
    opened = False
    for number, line in source.lines(first):
        if not isinstance(line, str):
            yield line
            continue
        cells = line.split("\t") if '"' not in line else list(_unquote(line, tabs=line.count("\t") >= width))
        unpaired = line.count('"') % 2 == 1
        if len(cells) < width and (unpaired or opened):
            raise Fault(number, "has too few cells beside an unpaired quote. Save cells that hold line breaks as CSV.")
        opened = unpaired
        yield number, cells


def _spaced_cells(source: Source, first: int) -> Iterator[Cells]:
    return ((number, line.split()) if isinstance(line, str) else line for number, line in source.lines(first))


def _unquote(line: str, *, tabs: bool) -> Iterator[str]:
    """Yield a line's cells. A quoted cell may hold tabs only if `tabs` says that the line has some to spare."""
    at = 0
    while at <= len(line):
        quoted = _QUOTED.match(line, at)
        if quoted and (tabs if "\t" in quoted[0] else '""' in quoted[0][1:-1]):
            cell, end = quoted[0][1:-1].replace('""', '"'), quoted.end()
        else:
            end = len(line) if (tab := line.find("\t", at)) < 0 else tab
            cell = line[at:end]
        yield cell
        at = end + 1
