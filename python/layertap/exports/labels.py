"""What an export says of each row: its own columns, and those of its record."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap.views.view import View
from layertap_engine.corpus.block import LISTS, beside_scores
from layertap_engine.system.errors import log


class Labels:
    """A record's column is repeated for each of its rows, unless it has a value of over `longest` characters.

    It gets the prefix `record_` if a column of the rows has its name, or one of the `vectors`.
    """

    def __init__(self, view: View, vectors: Collection[str], longest: int) -> None:
        self._view, per_record = view, view.options.unit == "sentence"
        unwanted = {*LISTS, "text", *([] if per_record else ["text_pair"])}
        blocks = (
            one.select([name for name in one.schema.names if name not in unwanted]) for one in view.contents.records()
        )
        table = pa.Table.from_batches(blocks).combine_chunks()
        table = table.rename_columns(beside_scores(table.column_names)) if view.options.score else table
        self._numbers, self._records = np.asarray(table["record"]), dict[str, pa.ChunkedArray]()
        taken = {*view.row_columns, *vectors}
        for name, column in zip(table.column_names[1:], table.columns[1:], strict=True):
            if name in ("source", "line") and column.null_count == len(column):
                continue
            if not per_record and _longest(column) > longest:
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
        """At most `size` rows at a time."""
        own = dict.fromkeys(["record", *(name for name in names if name not in self._records)])
        for whole in self._view.scan(list(own)):
            for batch in (whole[start : start + size] for start in range(0, len(whole), size)):
                places = np.searchsorted(self._numbers, batch["record"])
                for name in filter(self._records.__contains__, names):
                    batch = batch.append_column(name, self._records[name].take(places).combine_chunks())
                yield batch.select(names)


def _longest(column: pa.ChunkedArray) -> int:
    if pa.types.is_string(column.type):
        return int(pc.max(pc.utf8_length(column)).as_py() or 0)
    if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
        return max(len(str(value.as_py())) for value in column)
    return 0
