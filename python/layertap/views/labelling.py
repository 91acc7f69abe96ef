"""Make new columns of labels for a view, from a table or from arrays."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from layertap_engine.config.choices import Inputs, Names, as_list, column_names, find_name
from layertap_engine.corpus.block import column_name
from layertap_engine.corpus.side_table import SideTable
from layertap_engine.store.labels import LabelsInMemory, WithLabels, label_columns
from layertap_engine.system.errors import InputError, first_line, log
from .join import TableJoin, parse_on, row_numbers
from .view import View


class TableLabels:
    """The new columns that a table gives a view. Iterating yields a batch of them for each part of the whole store.

    The counts `rows` and `unused` are known only after iterating.
    """

    def __init__(self, view: View, table: SideTable, on: Names | None, *, fold: bool, overwrite: bool) -> None:
        if not len(table.lines):
            raise InputError(f"{table.name} has no rows. Give a table with a header, a key and some labels.")
        self._view, self._table = view, table
        earlier = label_columns(view.contents)
        self._join = join = TableJoin(view, table, parse_on(on), earlier, fold, overwrite)
        names = [_checked_name(view, name, earlier) for name in join.added]
        self.columns = pa.RecordBatch.from_arrays([_with_stored_type(table.values(name)) for name in join.added], names)
        self.keys = join.keys
        self.rows = 0
        """How many of the view's rows found a match."""
        self._used = np.zeros(len(table.lines), bool)

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        view, table = self._view, self._table
        for table_rows in self._join.table_rows():
            found = table_rows >= 0
            self.rows += int(np.count_nonzero(found))
            self._used[table_rows[found]] = True
            yield self.columns.take(pa.array(table_rows, mask=~found)) if self.columns.num_columns else self.columns
        if not self.rows:
            raise InputError(
                f"No row of {view.name} has the {', '.join(self.keys)} of any in {table.name}. Check --on and --match."
            )
        if self.unused:
            self._join.check_counts_from_zero(int(self._used.argmin()))
        if missed := len(view) - self.rows:
            log.warning("%s of the store's %s rows match nothing, and get null.", f"{missed:,}", f"{len(view):,}")
        if self.unused:
            first = table.place(int(self._used.argmin()))
            log.warning("%s of the table's rows match none of the store's. The first: %s.", f"{self.unused:,}", first)

    @property
    def unused(self) -> int:
        """How many of the table's rows matched none of the view's."""
        return int(np.count_nonzero(~self._used))


def read_labels(
    given: Inputs, on: Names | None, encoding: str | None = None, sheet: str | None = None, as_text: Names = ()
) -> SideTable:
    """Read a table of labels from a file, a data frame, a dictionary of columns, or a list of dictionaries."""
    if isinstance(given, str | os.PathLike) and str(given).lower().endswith((".npy", ".npz")):
        raise InputError(
            f"{given} is a NumPy file, which has no keys to join on. Load it in Python, and call "
            'layertap.label(store, {"row": range(len(array)), "NAME": array}, on="row").'
        )
    if isinstance(given, Mapping):
        columns = {str(name): _to_array(name, values) for name, values in given.items()}
        if len({*map(len, columns.values())}) > 1:
            raise InputError("The columns of labels differ in length. Give each a value for each key.")
        given = pa.table(columns)
    elif any(getattr(getattr(given, "index", None), "names", ())):  # in pandas, a named index holds keys
        given = given.reset_index()  # type: ignore[union-attr]
    key = next(iter(parse_on(on).values()), "record")
    texts = [name for names in as_list(as_text) for name in column_names(names)]
    return SideTable.read(given, "The table of labels", key, "--on", encoding, sheet).with_text(texts)


def with_table(view: View, labels: TableLabels) -> View:
    """Return the view with a table's `labels` added, in memory."""
    batches = list(labels)
    return view.over(WithLabels(view.contents, LabelsInMemory(batches))) if labels.columns.num_columns else view


def with_arrays(view: View, arrays: Mapping[str, Any]) -> View:
    """Return the view with some `arrays` added as columns, in memory. Each has a value for each of its rows."""
    earlier = label_columns(view.contents)
    columns = {_checked_name(view, name, earlier): _to_array(name, values) for name, values in arrays.items()}
    for name, column in columns.items():
        if len(column) != len(view):
            raise InputError(
                f"{name} has {len(column):,} values, and {view.name} has {len(view):,} rows. Give one for each."
            )
    batch = pa.RecordBatch.from_pydict(columns)
    batches = [batch.take(pa.array(rows, mask=rows < 0)) for rows in row_numbers(view)]
    return view.over(WithLabels(view.contents, LabelsInMemory(batches)))


def _checked_name(view: View, name: str, earlier: Sequence[str]) -> str:
    """Check that a new column may have this `name`. If it replaces `earlier` labels, return their spelling of it."""
    if replaced := find_name(name, earlier):
        return replaced
    if find_name(name, [*view.contents.schema.names, *view.record_columns]) or column_name(name) != name:
        raise InputError(f'"{name}" names one of the store\'s own columns. Give the labels another name.')
    return name


def _to_array(name: str, values: Any) -> pa.Array:
    """Convert a list, array or tensor into an Arrow array, in which NaN becomes null."""
    if isinstance(values, str | bytes | Mapping | set | int | float):
        raise InputError(f'The column "{name}" is given as one {type(values).__name__}. Give a list or an array.')
    try:
        values = values.detach().cpu().numpy() if hasattr(values, "detach") else values  # torch
        if isinstance(values, np.ndarray) and values.ndim == 2:  # each row becomes a list
            return pa.FixedSizeListArray.from_arrays(_to_array(name, values.ravel()), values.shape[1])
        array = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise InputError(f"{name} cannot be a column ({first_line(error)}). Give values of one plain type.") from error
    return _with_stored_type(array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array)


def _with_stored_type(array: pa.Array) -> pa.Array:
    """Convert an array to the type in which extraction would store it."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if array.type == pa.float16():
        return array.cast(pa.float32())
    return array.cast(pa.string()) if array.type in (pa.null(), pa.large_string(), pa.string_view()) else array
