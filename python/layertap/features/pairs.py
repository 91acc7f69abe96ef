"""Read `--pairs`: a table of `record`, `first` and `second`, with labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from layertap.views.view import View
from layertap_engine.config.choices import Inputs
from layertap_engine.config.names import find_name
from layertap_engine.corpus.side_table import SideTable
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Ints

_KEYS = ("record", "first", "second_record", "second")
_SHAPE = "Give record, first and second: a record, and the `index` of two of its rows, all from 0."


@dataclass(frozen=True, eq=False)
class Pairs:
    name: str
    """With the word for one of its rows, as in "pairs.csv, line"."""
    lines: Ints
    keys: Ints
    """(pairs, 4), as in `_KEYS`."""
    columns: pa.Table

    @classmethod
    def read(cls, pairs: Inputs) -> Self:
        """From a file, a table, or dictionaries."""
        table = SideTable.read(pairs, "The table of pairs", "record")
        if not len(table.lines):
            raise InputError(f"{table.name} lists no pair. {_SHAPE}")
        found = {key: find_name(key, table.columns.column_names) for key in _KEYS}
        cells = [table.columns[name].to_pylist() if name else [None] * len(table.lines) for name in found.values()]
        keys = [_keys_of(values, table, row) for row, values in enumerate(zip(*cells, strict=True))]
        others = table.columns.drop_columns(list(filter(None, found.values())))
        return cls(f"{table.name}, {table.row_word}", table.lines, np.array(keys, np.int64), others)

    @property
    def label_names(self) -> list[str]:
        return list(self.columns.column_names)

    def labels(self, target: str) -> pa.Array | None:
        name = find_name(target, self.label_names)
        return None if name is None else self.columns[name].combine_chunks()

    @property
    def splits(self) -> list[object]:
        """Those that its `split` column names."""
        return [] if (column := self.labels("split")) is None else list(column.unique().to_pylist())

    def of_split(self, split: str) -> "Pairs":
        """One file serves several stores if its `split` column says whose each pair is."""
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
        """(pairs, 2): the rows' numbers in the whole store."""
        records, indices = self.keys[:, ::2], self.keys[:, 1::2]
        rows = view.whole.find_rows(records, indices)
        if len(absent := np.argwhere(rows < 0)):
            place = tuple(absent[0])
            raise InputError(
                f"{self.name} {self.lines[place[0]]} names index {indices[place]} of record {records[place]}, and "
                f"{view.name} has no such row. Both count from 0: check them against the store's rows."
            )
        return rows


def _keys_of(cells: Sequence[Any], table: SideTable, row: int) -> list[int]:
    values = dict(zip(_KEYS, cells, strict=True))
    if values["second_record"] is None:
        values["second_record"] = values["record"]
    for key, value in values.items():
        if value is None:
            raise InputError(f'{table.place(row)} has no "{key}". {_SHAPE}')
        if not ((digits := str(value).strip().removesuffix(".0")).isdecimal() and len(digits) < 16):
            raise InputError(f'{table.place(row)} has {value!r:.40} for "{key}". {_SHAPE}')
        values[key] = int(digits)
    return list(values.values())
