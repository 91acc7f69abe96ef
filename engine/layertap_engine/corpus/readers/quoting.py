"""Cut lines into cells: by the quoting rules of CSV, or with quotes as text, as most TSV files have them."""

import csv
import re
from collections.abc import Iterator

from layertap_engine.corpus.record import TOO_LARGE, Fault
from layertap_engine.system.errors import log
from .source import Source
from .tables import Cells

_QUOTED = re.compile(r'"(?:[^"]++|"")*+"(?=\t|\Z)')
_CELL = re.compile(rf"(?:^|\t)(?:({_QUOTED.pattern})|([^\t]*+))")
_BAD_QUOTE = 'has a quote that does not enclose its whole cell. Close it, and inside quotes write " as "".'


def quoted_cells(source: Source, first: int, separator: str, *, spaced: bool) -> Iterator[Cells]:
    """A quoted cell may span lines. If `spaced`, spaces after a separator are dropped."""
    for number, row in source.lines(first, _row(separator, spaced=spaced), separator):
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


def _row(separator: str, *, spaced: bool = False) -> re.Pattern[str]:
    cell = rf'(?:{" *+" * spaced}"(?:[^"]++|"")*+)?+[^{separator}\n]*+'
    return re.compile(rf"{cell}(?:[{separator}]{cell})*+")


def quotes_its_cells(source: Source, first: int, width: int) -> bool:
    """Whether a spreadsheet or a CSV library wrote this TSV file. The whole of it must bear that out.

    Such a writer quotes a cell with a tab, a line break or a quote, and Excel also one with a comma. Or it quotes all.
    """
    needed = commas = bare = needless = False
    all_quoted, doubtful = width > 1, None
    try:
        for number, row in source.lines(first, _row("\t"), "\t"):
            if isinstance(row, Fault) and row.reason == TOO_LARGE:
                break
            if not isinstance(row, str):
                continue
            if '"' not in row:
                bare, all_quoted = bare or "," in row, False
                continue
            if "\n" in row and width > 1 and all(line.count("\t") == width - 1 for line in row.split("\n") if line):
                doubtful = doubtful or number  # these may be whole rows, between two stray quotes
            for quoted, plain in _CELL.findall(row):
                if plain.startswith('"'):
                    return False
                inner, all_quoted = quoted[1:-1], all_quoted and bool(quoted)
                needs = any(mark in inner for mark in '\t\n"')
                needed, commas, bare = needed or needs, commas or "," in inner, bare or "," in plain or '"' in plain
                needless |= bool(inner) and not needs and "," not in inner
            if needless and not all_quoted:
                return False
    except Fault:  # a quote that never closes
        return False
    if doubtful and not all_quoted:
        log.warning(
            "%s, line %d: its quote is read as text. If it opens a cell of several lines, save the table as CSV.",
            *(source.name, doubtful),
        )
    return all_quoted or (not (needless or doubtful) and (needed or (commas and not bare)))


def raw_cells(source: Source, first: int, width: int) -> Iterator[Cells]:
    """One row on each line. Quotes are text, unless they enclose a cell that needed them: one with a tab or a quote."""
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


def spaced_cells(source: Source, first: int) -> Iterator[Cells]:
    return ((number, line.split()) if isinstance(line, str) else line for number, line in source.lines(first))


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
