"""Read `--pairs`: a table of `record`, `first` and `second`, with labels."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from layertap.views.view import View
from layertap_engine.config.choices import Inputs
from layertap_engine.config.names import find_name
from layertap_engine.corpus.readers.columns import Columns
from layertap_engine.corpus.readers.detect import detect_format
from layertap_engine.corpus.readers.formats import COUNTED_IN_ROWS, read_rows
from layertap_engine.corpus.readers.objects import read_objects
from layertap_engine.corpus.readers.rows import Row
from layertap_engine.corpus.readers.source import Source
from layertap_engine.corpus.record import Fault
from layertap_engine.corpus.values import to_array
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
        name, rows = _open(pairs)
        lines, keys, others = [], [], []
        try:
            for row in rows:
                if isinstance(row, Fault):
                    raise row
                if isinstance(row, tuple):
                    fields = dict(row[1]) if isinstance(row[1], dict) else {}
                    keys.append(_pop_keys(fields, row[0]))
                    lines.append(row[0])
                    others.append(fields)
        except Fault as fault:
            raise InputError(f"{name} {fault.line} {fault.reason}") from None
        if not keys:
            raise InputError(f"{name.rpartition(',')[0]} lists no pair. {_SHAPE}")
        names = dict.fromkeys(name for fields in others for name in fields)
        columns = pa.table({name: to_array([fields.get(name) for fields in others]) for name in names})
        return cls(name, np.array(lines), np.array(keys, np.int64), columns)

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


def _open(pairs: Inputs) -> tuple[str, Iterator[Row]]:
    if not isinstance(pairs, str | os.PathLike):
        return "The table of pairs, item", read_objects(pairs)
    source, columns = Source.named(pairs), Columns("record", flag=None)
    file_format = detect_format(source, columns)
    word = "row" if file_format in COUNTED_IN_ROWS else "line"
    return f"{pairs}, {word}", read_rows(source, "tsv" if "conll" in file_format else file_format, columns)


def _pop_keys(fields: dict[str, Any], line: int) -> Iterable[int]:
    values = {key: fields.pop(find_name(key, fields) or "", None) for key in _KEYS}
    if values["second_record"] is None:
        values["second_record"] = values["record"]
    for key, value in values.items():
        if value is None:
            raise Fault(line, f'has no "{key}". {_SHAPE}')
        if not ((digits := str(value).strip().removesuffix(".0")).isdecimal() and len(digits) < 16):
            raise Fault(line, f'has {value!r:.40} for "{key}". {_SHAPE}')
        values[key] = int(digits)
    return list(values.values())
