"""What every export writes: the vectors of some rows, and the other columns that describe those rows."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap.features.gather import Gatherer
from layertap.views.view import View
from layertap_engine.config.choices import DType
from layertap_engine.corpus.block import LISTS, beside_scores
from layertap_engine.system.errors import InputError, log
from layertap_kernels.arrays import Floats, Ints, Stored
from layertap_kernels.half import narrow

BLOCK_VALUES = 1 << 22


@dataclass(frozen=True, eq=False)
class Selected:
    """The rows and the vector columns that were selected for export."""

    view: View
    columns: Mapping[str, Gatherer]
    """The source of each vector column, by its name: `layer_8` and so on, or `vectors` for combined layers."""
    dtype: DType
    advance: Callable[[float], None]
    """Advances the progress bar by a number of rows."""

    @property
    def widths(self) -> dict[str, int]:
        return {name: gather.recipe.width(1) for name, gather in self.columns.items()}

    @property
    def block_rows(self) -> int:
        """How many rows to read and write at a time."""
        return max(1, BLOCK_VALUES // sum(self.widths.values()))

    def blocks(self, rows: Ints) -> Iterator[Ints]:
        return (rows[start : start + self.block_rows] for start in range(0, len(rows), self.block_rows))

    def read(self, column: str, rows: Ints) -> Floats:
        """Return the float32 vectors of some `rows` of the whole store."""
        values = self.columns[column].vectors(rows)
        values[~self.view.whole.valid[rows]] = 0  # rows without tokens stay zero under a transform
        self.advance(len(rows) / len(self.columns))
        return values

    def read_as_dtype(self, column: str, rows: Ints) -> Stored:
        """Return the same vectors as `read`, in the export's `dtype`."""
        values = self.read(column, rows)
        if self.dtype == "float32":
            return values
        out = np.empty(values.shape, self.dtype)
        if not narrow(values, out, np.arange(len(rows))):
            raise InputError(
                f"{column} reaches {np.abs(values).max():.3g}, and float16 ends at 65504. Use --dtype float32."
            )
        return out

    def by_record(self, rows: Ints) -> Iterator[tuple[int, Ints]]:
        """Group some sorted `rows` by record, and yield each record's number with its rows."""
        records, firsts = np.unique(self.view.whole.places[0][rows], return_index=True)
        return zip(records.tolist(), np.split(rows, firsts[1:]), strict=False)


class Labels:
    """The columns that an export writes beside the vectors: those of the rows, and those of their records.

    A record's column is repeated for each of its rows, unless it has a value of over `longest` characters. It gets the
    prefix `record_` if its name is taken by a column of the rows, or by one of the `vectors`.
    """

    def __init__(self, view: View, vectors: Collection[str], longest: int) -> None:
        self._view = view
        rows_are_records = view.options.unit == "sentence"
        unwanted = {*LISTS, "text"} if rows_are_records else {*LISTS, "text", "text_pair"}
        blocks = (
            one.select([name for name in one.schema.names if name not in unwanted]) for one in view.contents.records()
        )
        table = pa.Table.from_batches(blocks).combine_chunks()
        if view.options.score:
            table = table.rename_columns(beside_scores(table.column_names, lens=view.options.lens))
        self._record_numbers = np.asarray(table["record"])
        self._records: dict[str, pa.ChunkedArray] = {}
        taken = {*view.row_columns, *vectors}
        for name, column in zip(table.column_names[1:], table.columns[1:], strict=True):
            if name in ("source", "line") and column.null_count == len(column):
                continue
            if not rows_are_records and _longest(column) > longest:
                log.warning(
                    "Leaving out the records' column %s, whose values are too long to repeat for each row.", name
                )
                continue
            while name in taken:
                name = f"record_{name}"
            taken.add(name)
            self._records[name] = column
        self.names = [*view.row_columns, *self._records]

    def scan(self, names: Sequence[str], size: int = 1 << 14) -> Iterator[pa.RecordBatch]:
        """Yield the columns with these `names`, at most `size` rows at a time."""
        of_records = [name for name in names if name in self._records]
        of_rows = dict.fromkeys(["record", *(name for name in names if name not in self._records)])
        for chunk in self._view.scan(list(of_rows)):
            for start in range(0, len(chunk), size):
                batch = chunk[start : start + size]
                records = np.searchsorted(self._record_numbers, batch["record"])
                for name in of_records:
                    batch = batch.append_column(name, self._records[name].take(records).combine_chunks())
                yield batch.select(names)


def _longest(column: pa.ChunkedArray) -> int:
    """Return the length in characters of a column's longest value, or 0 if its values have a fixed size."""
    if pa.types.is_string(column.type):
        return int(pc.max(pc.utf8_length(column)).as_py() or 0)
    if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
        return max(len(str(value.as_py())) for value in column)
    return 0
