"""Read a table that is no corpus, such as one of pairs or of labels: from a file, a data frame or dictionaries."""

import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.config.choices import Inputs
from layertap_engine.config.names import find_name
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Ints
from .numerals import DECIMAL, WHOLE, all_match, grouped, may_be_thousands, spoilt_as_float
from .readers.columns import Columns, no_such_column
from .readers.detect import detect_format
from .readers.formats import COUNTED_IN_ROWS, WITH_FIELDS, read_rows
from .readers.objects import read_objects
from .readers.rows import Row
from .readers.source import Source
from .readers.tables import MISSING
from .record import Fault
from .values import common_type, convert, fits, to_array

_ROWS = 1 << 16
_TEXTUAL = ("csv", "tsv", "xlsx")


@dataclass(frozen=True, eq=False)
class SideTable:
    name: str
    row_word: str
    """What it is counted in: lines, rows or items."""
    lines: Ints
    columns: pa.Table
    is_typed: bool
    """If not, every cell is text, whatever it stands for."""
    as_text: tuple[str, ...] = ()
    """The columns that are never read as numbers."""

    @classmethod
    def read(
        cls,
        given: Inputs,
        name: str,
        key: str | None,
        flag: str | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
    ) -> Self:
        """`name` is for one that is no file. A file's header is the line that names the `key`, which `flag` chooses.

        Without a key, the header is found by the table's shape, and may be missing.
        """
        if not isinstance(given, str | os.PathLike):
            return cls(name, "item", *_gather(read_objects(given), f"{name}, item"), is_typed=True)
        source, columns = Source.named(given, encoding, sheet), Columns(key, flag=flag, by_shape=key is None)
        file_format = detect_format(source, columns)
        word = "row" if file_format in COUNTED_IN_ROWS else "line"
        rows = read_rows(source, file_format := file_format if file_format in WITH_FIELDS else "tsv", columns)
        return cls(source.name, word, *_gather(rows, f"{source.name}, {word}"), file_format not in _TEXTUAL)

    def place(self, row: int) -> str:
        return f"{self.name}, {self.row_word} {self.lines[row]}"

    def with_text(self, names: Sequence[str]) -> Self:
        known = self.columns.column_names
        if missing := [name for name in names if not find_name(name, known)]:
            raise no_such_column(self.name, missing[0], known, "--as-text")
        return replace(self, as_text=tuple(find_name(name, known) or name for name in names))

    def values(self, name: str) -> pa.Array:
        """A column, as numbers if that is what its text is, and if that loses nothing. Codes such as 007 stay text."""
        column = self.columns[name].combine_chunks()
        if name in self.as_text:
            return convert(column, pa.string())
        if self.is_typed or column.type != pa.string():
            return column
        signed = pc.utf8_trim_whitespace(column)
        cells = pc.utf8_ltrim(signed, "+")
        cells = pc.if_else(pc.is_in(pc.utf8_lower(cells), pa.array(MISSING)), None, cells)
        if all_match(cells, WHOLE):
            is_dialled = pc.any(pc.match_substring_regex(signed, r"^\+\d{7}")).as_py()  # as a telephone number is
            return column if is_dialled else cells.cast(pa.int64())
        for mark in ".,":
            is_grouped = all_match(cells, grouped(mark))
            is_ambiguous = may_be_thousands(cells, mark) and not (mark == "." and is_grouped)
            if not is_ambiguous and all_match(cells, DECIMAL.replace(r"\.", f"[{mark}]")):
                if spoilt := spoilt_as_float(decimals := pc.replace_substring(cells, mark, "."), name):
                    place = self.place(pc.index(decimals, spoilt).as_py())
                    log.warning('%s has %s, which a number would not keep. So "%s" stays text.', place, spoilt, name)
                    return column
                if is_grouped:
                    log.warning("%s: the points in %s are read as decimal points, not as thousands.", self.name, name)
                if pc.count_distinct(numbers := decimals.cast(pa.float64())) != pc.count_distinct(decimals):
                    log.warning(
                        '%s spells some numbers in "%s" in two ways. If those are different codes, give --as-text.',
                        *(self.name, name),
                    )
                return numbers
        if all_match(cells, r"\d+"):  # codes, or ids that are too long for int64
            return column
        numeric = pc.match_substring_regex(cells, r"^-?(0[.,]|[1-9]|0$)[\d.,\s\x{a0}\x{202f}']*$")
        if (pc.mean(numeric.cast(pa.int8())).as_py() or 0) > 0.5:
            odd = pc.index(
                pc.match_substring_regex(cells, f"^({WHOLE})$" if pc.all(numeric).as_py() else f"^({DECIMAL})$"),
                False,
            ).as_py()
            log.warning(
                '%s has %r, so "%s" stays text. For numbers, use one decimal mark and no thousands separators.',
                *(self.place(odd), column[odd].as_py()[:40], name),
            )
        return column


def _gather(rows: Iterator[Row], place: str) -> tuple[Ints, pa.Table]:
    """Python's objects are large, so only some are held at a time."""
    lines, chunks = [np.empty(0, np.int64)], list[dict[str, pa.Array]]()
    try:
        filled = _filled(rows)
        while some := list(islice(filled, _ROWS)):
            names = dict.fromkeys(name for _, fields in some for name in fields)
            lines.append(np.array([line for line, _ in some]))
            chunks.append({name: to_array([fields.get(name) for _, fields in some]) for name in names})
    except Fault as fault:
        raise InputError(f"{place} {fault.line} {fault.reason}") from None
    columns = {}
    for name in dict.fromkeys(name for chunk in chunks for name in chunk):
        arrays = [chunk.get(name, pa.nulls(len(own))) for chunk, own in zip(chunks, lines[1:], strict=True)]
        kind = functools.reduce(common_type, (array.type for array in arrays))
        kind = kind if all(fits(array, kind) for array in arrays) else pa.string()
        columns[name] = pa.chunked_array([convert(array, kind) for array in arrays], kind)
    return np.concatenate(lines), pa.table(columns)


def _filled(rows: Iterator[Row]) -> Iterator[tuple[int, dict[str, Any]]]:
    for row in rows:
        if isinstance(row, Fault):
            raise row
        if isinstance(row, tuple):
            yield row[0], row[1] if isinstance(row[1], dict) else {}
