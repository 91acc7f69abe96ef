"""Read `--pairs`: a table of `record`, `first` and `second`, with labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from layertap.views.view import View
from layertap_engine.config.choices import Inputs, find_name
from layertap_engine.corpus.side_table import SideTable
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Ints

_KEYS = ("record", "first", "second_record", "second")
_REMEDY = "Give record, first and second: a record, and the `index` of two of its rows, all from 0."


@dataclass(frozen=True, eq=False)
class Pairs:
    """A list of pairs of rows, with their labels."""

    name: str
    """What error messages put before a line's number, as in "pairs.csv, line"."""
    lines: Ints
    keys: Ints
    """The values of `_KEYS` for each pair, with the shape (pairs, 4)."""
    columns: pa.Table
    """The table's other columns."""

    @classmethod
    def read(cls, pairs: Inputs) -> Self:
        """Read the pairs from a file, a table, or a list of dictionaries."""
        table = SideTable.read(pairs, "The table of pairs", "record")
        if not len(table.lines):
            raise InputError(f"{table.name} lists no pair. {_REMEDY}")
        found = {key: find_name(key, table.columns.column_names) for key in _KEYS}
        cells = [table.columns[name].to_pylist() if name else [None] * len(table.lines) for name in found.values()]
        keys = [_keys_of(values, table, row) for row, values in enumerate(zip(*cells, strict=True))]
        others = table.columns.drop_columns(list(filter(None, found.values())))
        return cls(f"{table.name}, {table.row_word}", table.lines, np.array(keys, np.int64), others)

    @property
    def label_names(self) -> list[str]:
        return list(self.columns.column_names)

    def labels(self, target: str) -> pa.Array | None:
        """Return the column `target`, or None if the table lacks it."""
        name = find_name(target, self.label_names)
        return None if name is None else self.columns[name].combine_chunks()

    @property
    def splits(self) -> list[object]:
        """The distinct values in the `split` column, if there is one."""
        return [] if (column := self.labels("split")) is None else list(column.unique().to_pylist())

    def of_split(self, split: str) -> "Pairs":
        """Return the pairs of one `split`. A `split` column lets one file serve the train, dev and test stores."""
        if (splits := self.labels("split")) is None:
            raise InputError(
                "There are several stores, and one list of pairs. Repeat --pairs for each store, in the order train, "
                "dev, test, or add a column named split."
            )
        names = np.array(splits.to_pylist(), object)
        if len(strays := np.flatnonzero(~np.isin(names, ["train", "dev", "test"]))):
            line, stray = self.lines[strays[0]], names[strays[0]]
            raise InputError(f"{self.name} {line} has the split {stray!r:.40}. Write train, dev or test.")
        chosen = names == split
        return Pairs(self.name, self.lines[chosen], self.keys[chosen], self.columns.filter(chosen))

    def locate(self, view: View) -> Ints:
        """Return the numbers, in the whole store, of each pair's two rows."""
        records, indices = self.keys[:, ::2], self.keys[:, 1::2]
        rows = view.whole.find_rows(records, indices)
        if len(absent := np.argwhere(rows < 0)):
            pair, side = absent[0]
            raise InputError(
                f"{self.name} {self.lines[pair]} names index {indices[pair, side]} of record {records[pair, side]}, "
                f"and {view.name} has no such row. Both count from 0: check them against the store's rows."
            )
        return rows


def _keys_of(cells: Sequence[Any], table: SideTable, row: int) -> list[int]:
    """Check one row's keys, and return them as integers. `second_record` defaults to `record`."""
    values = dict(zip(_KEYS, cells, strict=True))
    if values["second_record"] is None:
        values["second_record"] = values["record"]
    for key, value in values.items():
        if value is None:
            raise InputError(f'{table.place(row)} has no "{key}". {_REMEDY}')
        digits = str(value).strip().removesuffix(".0")
        if not digits.isdecimal() or len(digits) >= 16:
            raise InputError(f'{table.place(row)} has {value!r:.40} for "{key}". {_REMEDY}')
        values[key] = int(digits)
    return list(values.values())
