"""Read CSV and TSV as spreadsheets and scripts save them."""

import csv
from collections.abc import Iterator
from itertools import islice

from layertap_engine.corpus.record import MAX_RECORD_BYTES, Fault
from layertap_engine.system.errors import InputError
from .columns import Columns
from .quoting import quoted_cells, quotes_its_cells, raw_cells, spaced_cells
from .rows import Row
from .source import Source
from .tables import HEADER_LINES, Split, find_header, given_header, name_cells, warn_of_titles

_SEPARATORS = ",;\t|"
_FILLER = _SEPARATORS + '"'


def read_delimited(source: Source, usual_separator: str, columns: Columns) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_BYTES))  # so that our own limit comes first
    separators = sorted(_SEPARATORS + " " * columns.by_shape, key=lambda separator: separator != usual_separator)
    head = [[_split(*line, one) for one in separators] for line in source.head(_FILLER)[:HEADER_LINES]]
    if not head:
        return _refuse_unread(source, 1)
    if columns.names:
        header = given_header(head, source.name, columns)
    else:
        try:
            header = find_header(head, source.name, columns)
        except InputError:
            _refuse_unread(source, 2)  # the header may be the line that cannot be read
            raise
        warn_of_titles(head, header, source.name)
    first, separator, width = header.line + 1, header.separator, len(header.cells)
    # A TSV writer that quotes the header quotes everything.
    if separator == " ":
        rows = spaced_cells(source, first)
    elif separator == "\t" and '"' not in header.raw and not quotes_its_cells(source, first, width):
        rows = raw_cells(source, first, max(place for place, cell in enumerate(header.cells, 1) if cell))
    else:
        rows = quoted_cells(source, first, separator, spaced=f"{separator} " in header.raw)
    yield from name_cells(rows, header, source.name, columns)


def _split(number: int, line: str, separator: str) -> Split:
    if separator == " ":
        return Split(number, line.split(), separator, line)
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    if separator == "\t" and len(cells) <= line.count("\t"):  # a quote that is text would hide tabs
        cells = line.split("\t") if line.count('"') % 2 else cells
    return Split(number, [cell.strip() for cell in cells], separator, line)


def _refuse_unread(source: Source, count: int) -> None:
    for _, line in islice(source.filled_lines(_FILLER), count):
        if isinstance(line, Fault):
            raise line
