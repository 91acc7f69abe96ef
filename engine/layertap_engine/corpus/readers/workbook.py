"""Read one sheet of an Excel workbook. Its cells become text, as they would in CSV."""

import datetime
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from layertap_engine.config.choices import find_name
from layertap_engine.corpus.record import (
    MAX_RECORD_BYTES,
    TOO_LARGE,
    Blank,
    Fault,
    Row,
    check_value,
    is_overpacked,
    size_of,
)
from layertap_engine.system.errors import InputError, log
from .columns import Columns
from .source import Source
from .tables import HEADER_LINES, Cells, SplitLine, find_header, given_header, name_cells, warn_of_titles

_MAX_ROWS = 1 << 20
"""Excel's own limit on the rows of a sheet."""


def is_workbook(source: Source) -> bool:
    """Return whether a zip archive is an Excel workbook."""
    with source.binary(seekable=True) as file, zipfile.ZipFile(file) as archive:
        return "xl/workbook.xml" in archive.namelist()


def read_workbook(source: Source, columns: Columns) -> Iterator[Row]:
    with source.binary(seekable=True) as file:
        if any(is_overpacked(part.file_size, part.compress_size) for part in zipfile.ZipFile(file).infolist()):
            raise InputError(f"{source.name} unpacks to far more than its size. Save the sheet as CSV.")
        with _open_workbook(file, values=True) as book:
            sheet = _choose_sheet(book.worksheets, source)
            if not (head := [[split] for split in islice(_filled_rows(sheet), HEADER_LINES)]):
                return
            header = (given_header if columns.names else find_header)(head, source.name, columns)
            warn_of_titles(head, header, source.name)
            _warn_of_unsaved_formulas(file, sheet, header, source.name)
            yield from name_cells(_cells(sheet, header.line + 1, len(header.cells)), header, source.name, columns)


def _open_workbook(file: Any, *, values: bool) -> closing[Any]:
    """Open the workbook. A formula's cell gives its saved value if `values` is set, and otherwise the formula."""
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # openpyxl warns of styles and other things that are not read.
        return closing(openpyxl.load_workbook(file, read_only=True, data_only=values, keep_links=False))


def _warn_of_unsaved_formulas(file: Any, sheet: Any, header: SplitLine, source: str) -> None:
    """Warn of columns that are empty only because a script wrote their formulas without values."""

    def filled_columns(sheet: Any) -> set[int]:
        rows = islice(_cells(sheet, header.line + 1, 0), HEADER_LINES)
        return {place for row in rows if isinstance(row, tuple) for place, cell in enumerate(row[1]) if cell}

    if empty := set(range(len(header.cells))) - filled_columns(sheet):
        with _open_workbook(file, values=False) as book:
            for place in sorted(empty & filled_columns(book[sheet.title])):
                remedy = "Open the workbook in a spreadsheet program, and save it."
                log.warning('%s: "%s" has formulas with no values. %s', source, header.cells[place], remedy)


def _choose_sheet(sheets: list[Any], source: Source) -> Any:
    """Return the sheet that --sheet names, or else the only visible sheet that is filled."""
    by_name = {sheet.title: sheet for sheet in sheets}
    if source.sheet:
        if not (name := find_name(source.sheet, by_name)):
            raise InputError(f'{source.name} has no sheet "{source.sheet}". Give --sheet one of: {", ".join(by_name)}.')
        return by_name[name]
    used = [sheet for sheet in sheets if sheet.sheet_state == "visible" and next(_filled_rows(sheet), None)]
    if len(used) > 1:
        names = ", ".join(sheet.title for sheet in used)
        raise InputError(f"{source.name} has several sheets. Give --sheet one of: {names}.")
    return (used or sheets)[0]


def _filled_rows(sheet: Any) -> Iterator[SplitLine]:
    for row in _cells(sheet, 1, 0):
        if isinstance(row, tuple):
            yield SplitLine(row[0], [cell.strip() for cell in row[1]])


def _cells(sheet: Any, first: int, width: int) -> Iterator[Cells]:
    """Yield the rows from number `first` on, each padded to at least `width` cells."""
    sheet.reset_dimensions()  # Some writers understate the dimensions, and rows would be lost.
    for number, values in enumerate(sheet.iter_rows(min_row=first, values_only=True), first):
        if number > _MAX_ROWS:
            raise Fault(number, "is past Excel's last row. Save the sheet as CSV.")
        cells = list(map(_as_text, values))
        while cells and not cells[-1].strip():
            cells.pop()
        if not cells:
            yield Blank()
        elif size_of("".join(cells)) > MAX_RECORD_BYTES:
            yield Fault(number, TOO_LARGE)
        else:
            yield check_value(cells, number) or (number, cells + [""] * (width - len(cells)))


def _as_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value).replace("_x000D_", "")  # how Excel writes the CR of a CRLF
