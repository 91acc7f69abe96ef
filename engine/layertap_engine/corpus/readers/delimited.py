"""Read CSV and TSV as spreadsheets and scripts save them. Every cell stays text, and an empty one is null."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Self

from layertap_engine.config.names import find_name
from layertap_engine.corpus.record import MAX_COLUMNS, MAX_RECORD_BYTES, TOO_LARGE, Fault, size_of
from layertap_engine.system.errors import InputError, log
from .fields import TEXT_NAMES, Columns, Row, no_such_column
from .source import NumberedLines, Source

_HEADER_LINES = 50
_SEPARATORS = ",;\t|"
_QUOTED = re.compile(r'"(?:[^"]|"")*+"(?=\t|$)')

Cells = tuple[int, list[str]] | Fault


@dataclass(frozen=True)
class _Header:
    line: int
    raw: str
    separator: str
    cells: list[str]

    @classmethod
    def of(cls, line: int, raw: str, separator: str) -> Self:
        cells = next(csv.reader([raw], delimiter=separator, skipinitialspace=True), [])
        return cls(line, raw, separator, [cell.strip() for cell in cells])

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def read_delimited(source: Source, usual_separator: str, columns: Columns) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_BYTES))  # so that our own limit comes first
    if not (header := _find_header(source, usual_separator, columns)):
        return
    names = _names(header, source)
    texts = {find_name(name, names) for name in (columns.text or "", columns.pair or "", *TEXT_NAMES) if name}
    lines = source.lines()
    above = [line for _, line in islice(lines, header.line)][:-1]
    if titles := sum(bool(str(line).strip(' "' + _SEPARATORS)) for line in above):
        log.warning("%s: the header is on line %d. Passing over %d lines above it.", source.name, header.line, titles)
    # A TSV writer that quotes the header quotes everything. Most others leave a text's own quotes alone.
    by_line = header.separator == "\t" and '"' not in header.raw
    usual, warned = 0, False
    for row in _tab_separated(lines, len(names)) if by_line else _quoted(lines, header):
        if isinstance(row, Fault):
            yield row
            continue
        number, cells = row
        trimmed = [cell.strip() for cell in cells]
        if not any(trimmed) or (header.filled > 1 and trimmed in (header.cells, ["```"])):  # joined or pasted files
            yield None
        elif any(trimmed[len(names) :]) or len(cells) > (usual := usual or max(len(cells), len(header.cells))):
            yield Fault(
                number,
                f"has more cells than the header's {len(names)}. "
                f"Put quotes around a cell that holds {header.separator!r}, with no space before them.",
            )
        else:
            if len(cells) < len(names) and not warned:
                log.warning("%s, line %d has too few cells. The last are taken to be empty.", source.name, number)
                warned = True
            cells += [""] * (len(names) - len(cells))
            pairs = zip(names, cells, strict=False)
            yield number, {name: cell if name in texts else cell.strip() or None for name, cell in pairs}


def _find_header(source: Source, usual_separator: str, columns: Columns) -> _Header | None:
    """The first line that names the text's column, split by the separator that gives it the most cells."""
    wanted = [columns.text] if columns.text else TEXT_NAMES
    separators = sorted(_SEPARATORS, key=lambda separator: separator != usual_separator)
    widest = lone = None
    for number, line in islice((one for one in source.lines() if str(one[1]).strip(' "' + _SEPARATORS)), _HEADER_LINES):
        if isinstance(line, Fault):
            if lone:
                break
            raise line
        splits = [_Header.of(number, line, separator) for separator in separators]
        above = widest.filled if widest else 0
        widest = max(filter(None, [widest, *splits]), key=lambda header: header.filled)
        if naming := [header for header in splits if any(find_name(name, header.cells) for name in wanted)]:
            header = max(naming, key=lambda header: header.filled)
            if header.filled > 1 and (columns.text or above < header.filled):
                return header
            if header.filled > 1:  # under a line as full as itself, this is more likely a row that mentions "text"
                break
            lone = lone or header  # a file of one column, unless this is a title and a fuller header follows
        elif lone:
            break
    if widest and not lone:
        raise no_such_column(
            source.name, columns.text, filter(None, _first_full_line(source, widest).cells), columns.flag
        )
    return lone


def _first_full_line(source: Source, widest: _Header) -> _Header:
    """The likeliest header, to show in an error: the first line that is more than a title."""
    for number, line in islice(source.lines(), widest.line):
        if (header := _Header.of(number, str(line), widest.separator)).filled > 1:
            return header
    return widest


def _names(header: _Header, source: Source) -> list[str]:
    """A column without a name, such as pandas' index, gets one. Those after the last name get none."""
    if len(header.cells) > MAX_COLUMNS:
        raise InputError(f"{source.name} has over {MAX_COLUMNS:,} columns. Keep those that you need.")
    last = max(number for number, cell in enumerate(header.cells) if cell)
    names = [cell or f"column_{number + 1}" for number, cell in enumerate(header.cells[: last + 1])]
    for number, name in enumerate(names):
        if find_name(name, names[:number]):
            raise InputError(f'{source.name}, line {header.line} names the column "{name}" twice. Rename one.')
    return names


def _quoted(lines: NumberedLines, header: _Header) -> Iterator[Cells]:
    """By the rules of CSV, under which a quoted cell may span lines."""
    first = last = size = 0

    def feed() -> Iterator[str]:
        nonlocal first, last, size
        for number, line in lines:
            first, last = first or number, number
            if isinstance(line, Fault):
                raise line
            if (size := size + size_of(line)) > MAX_RECORD_BYTES:
                raise Fault(first, f"{TOO_LARGE} Or close a quote that it opens.")
            yield line + "\n"

    def start() -> Iterator[list[str]]:
        spaced = f"{header.separator} " in header.raw
        return csv.reader(feed(), delimiter=header.separator, skipinitialspace=spaced, strict=True)

    reader = start()
    while True:
        first = size = 0
        try:
            cells = next(reader)
        except StopIteration:
            return
        except (csv.Error, Fault) as error:
            quotes = 'has a quote that does not enclose its whole cell. Inside quotes, write " as "".'
            fault = error if isinstance(error, Fault) else Fault(first, quotes)
            if last > first or fault.opens_a_quote:
                raise fault from None  # there is no telling where the next row starts
            yield fault
            reader = start()
        else:
            yield first, cells


def _tab_separated(lines: NumberedLines, width: int) -> Iterator[Cells]:
    """One row on each line. Quotes are text, unless they enclose a cell that needed them: one with a tab or a quote."""
    opened = False
    for number, line in lines:
        if isinstance(line, Fault):
            yield line
            continue
        cells = line.split("\t") if '"' not in line else list(_unquote(line, tabs=line.count("\t") >= width))
        unpaired = line.count('"') % 2 == 1
        if len(cells) < width and (unpaired or (opened and line.strip())):
            raise Fault(number, "has too few cells beside an unpaired quote. Save cells that hold line breaks as CSV.")
        opened = unpaired or (opened and not line.strip())
        yield number, cells


def _unquote(line: str, *, tabs: bool) -> Iterator[str]:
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
