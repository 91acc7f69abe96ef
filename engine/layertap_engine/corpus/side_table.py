"""Read a table that is not a corpus, such as word pairs or labels, from a file, a data frame or dictionaries."""

import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.config.choices import Inputs, find_name
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Ints
from .cells import DECIMAL, WHOLE, all_match, changed_as_float, may_be_thousands, thousands_pattern
from .readers.columns import Columns, no_such_column
from .readers.detect import detect_format
from .readers.formats import COUNTED_IN_ROWS, WITH_FIELDS, read_rows
from .readers.objects import read_objects
from .readers.source import Source
from .readers.tables import MISSING
from .record import Fault, Row
from .values import common_type, convert, fits, to_array

_ROWS_AT_ONCE = 1 << 16
_MAX_COLUMNS = 20_000
"""A table of labels may be much wider than a corpus, since it can have a column for each voxel or electrode."""
_UNTYPED_FORMATS = ("csv", "tsv", "xlsx")


@dataclass(frozen=True, eq=False)
class SideTable:
    """A table that is held in memory, with each row's place in its file for messages."""

    name: str
    row_word: str
    """What a row is called in messages: "line", "row" or "item"."""
    lines: Ints
    columns: pa.Table
    is_typed: bool
    """Whether the format has types. If it has none, as in CSV, every cell is text."""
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
        """Read a table. `name` is what messages call it if it is not a file.

        A file's header is the line that names the column `key`, which the user chose with `flag`. Without a key, the
        header is found from the table's shape, and may be missing.
        """
        if not isinstance(given, str | os.PathLike):
            return cls(name, "item", *_to_table(read_objects(given), f"{name}, item"), is_typed=True)
        source = Source.named(given, encoding, sheet)
        columns = Columns(key, flag=flag, by_shape=key is None, max_columns=_MAX_COLUMNS)
        file_format = detect_format(source, columns)
        word = "row" if file_format in COUNTED_IN_ROWS else "line"
        if file_format not in WITH_FIELDS:
            file_format = "tsv"
        rows = read_rows(source, file_format, columns)
        return cls(source.name, word, *_to_table(rows, f"{source.name}, {word}"), file_format not in _UNTYPED_FORMATS)

    def place(self, row: int) -> str:
        """Return where a row came from, for a message."""
        return f"{self.name}, {self.row_word} {self.lines[row]}"

    def with_text(self, names: Sequence[str]) -> Self:
        """Return the table with these columns marked as text, as --as-text asks."""
        known = self.columns.column_names
        if missing := [name for name in names if not find_name(name, known)]:
            raise no_such_column(self.name, missing[0], known, "--as-text")
        return replace(self, as_text=tuple(find_name(name, known) or name for name in names))

    def values(self, name: str) -> pa.Array:
        """Return a column, as numbers if its text spells numbers and nothing is lost. Codes such as 007 stay text."""
        column = self.columns[name].combine_chunks()
        if name in self.as_text:
            return convert(column, pa.string())
        if self.is_typed or column.type != pa.string():
            return column
        signed = pc.utf8_trim_whitespace(column)
        cells = pc.utf8_ltrim(signed, "+")
        cells = pc.if_else(pc.is_in(pc.utf8_lower(cells), pa.array(MISSING)), None, cells)
        if all_match(cells, WHOLE):
            has_phone_numbers = pc.any(pc.match_substring_regex(signed, r"^\+\d{7}")).as_py()
            return column if has_phone_numbers else cells.cast(pa.int64())
        for mark in ".,":
            look_like_thousands = all_match(cells, thousands_pattern(mark))
            is_ambiguous = may_be_thousands(cells, mark) and not (mark == "." and look_like_thousands)
            if not is_ambiguous and all_match(cells, DECIMAL.replace(r"\.", f"[{mark}]")):
                numbers = self._as_floats(pc.replace_substring(cells, mark, "."), name, look_like_thousands)
                return column if numbers is None else numbers
        if not all_match(cells, r"\d+"):  # Digits alone are codes, or ids that are too long for int64.
            self._warn_if_mostly_numbers(column, cells, name)
        return column

    def _as_floats(self, decimals: pa.Array, name: str, look_like_thousands: bool) -> pa.Array | None:
        """Convert texts with decimal points to floats. Returns None, with a warning, if that would change a value."""
        if changed := changed_as_float(decimals, name):
            place = self.place(pc.index(decimals, changed).as_py())
            log.warning('%s has %s, which a number would not keep. So "%s" stays text.', place, changed, name)
            return None
        if look_like_thousands:
            log.warning("%s: the points in %s are read as decimal points, not as thousands.", self.name, name)
        numbers = decimals.cast(pa.float64())
        if pc.count_distinct(numbers) != pc.count_distinct(decimals):
            log.warning(
                '%s spells some numbers in "%s" in two ways. If those are different codes, give --as-text.',
                self.name,
                name,
            )
        return numbers

    def _warn_if_mostly_numbers(self, column: pa.Array, cells: pa.Array, name: str) -> None:
        """Name the first cell that keeps a column from being numbers, if most of its cells look like numbers."""
        numeric = pc.match_substring_regex(cells, r"^-?(0[.,]|[1-9]|0$)[\d.,\s\x{a0}\x{202f}']*$")
        if (pc.mean(numeric.cast(pa.int8())).as_py() or 0) > 0.5:
            expected = WHOLE if pc.all(numeric).as_py() else DECIMAL
            odd = pc.index(pc.match_substring_regex(cells, f"^({expected})$"), False).as_py()
            log.warning(
                '%s has %r, so "%s" stays text. For numbers, use one decimal mark and no thousands separators.',
                self.place(odd),
                column[odd].as_py()[:40],
                name,
            )


def _to_table(rows: Iterator[Row], place: str) -> tuple[Ints, pa.Table]:
    """Return the rows' line numbers, and their table. Python's objects are large, so only some are held at a time."""
    lines, chunks = [np.empty(0, np.int64)], list[dict[str, pa.Array]]()
    try:
        filled = _good_rows(rows)
        while some := list(islice(filled, _ROWS_AT_ONCE)):
            names = dict.fromkeys(name for _, fields in some for name in fields)
            lines.append(np.array([line for line, _ in some]))
            chunks.append({name: to_array([fields.get(name) for _, fields in some]) for name in names})
    except Fault as fault:
        raise InputError(f"{place} {fault.line} {fault.reason}") from None
    columns = {}
    for name in dict.fromkeys(name for chunk in chunks for name in chunk):
        arrays = [
            chunk.get(name, pa.nulls(len(chunk_lines))) for chunk, chunk_lines in zip(chunks, lines[1:], strict=True)
        ]
        kind = functools.reduce(common_type, (array.type for array in arrays))
        kind = kind if all(fits(array, kind) for array in arrays) else pa.string()
        columns[name] = pa.chunked_array([convert(array, kind) for array in arrays], kind)
    return np.concatenate(lines), pa.table(columns)


def _good_rows(rows: Iterator[Row]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row's line and fields. Blank rows are left out, and a fault is raised."""
    for row in rows:
        if isinstance(row, Fault):
            raise row
        if isinstance(row, tuple):
            yield row[0], row[1] if isinstance(row[1], dict) else {}
