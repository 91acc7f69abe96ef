"""Write record batches to Arrow and Parquet files, and turn their columns into arrays and back."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from layertap_engine.config.choices import Format
from layertap_engine.corpus.values import common_type, convert, fits, may_round
from layertap_engine.system.publish import SummingFile
from layertap_kernels.arrays import Stored
from .checks import BlockSums


def write_batches(
    path: Path, file_format: Format, batches: Iterable[pa.RecordBatch], sums: BlockSums | None = None
) -> str:
    """Each batch stays a batch, or becomes a row group. There must be at least one, though it may be empty.

    Returns the file's checksum. Those of its blocks go to `sums`.
    """
    batches = iter(batches)
    first = next(batches)
    stream, schema = chain([first], batches), first.schema
    del first
    with path.open("wb") as file:
        # Arrow gathers its many small writes, since each call into Python waits for the GIL. Large ones pass by.
        sink = SummingFile(file, sums.update if sums else None)
        gathered = pa.BufferedOutputStream(pa.PythonFile(sink, "w"), 1 << 20)
        with gathered, _writer(gathered, file_format, schema) as writer:
            for batch in stream:
                writer.write_batch(batch)
    return sink.checksum()


def read_batches(file: bytes) -> list[pa.RecordBatch]:
    """Of a whole Arrow or Parquet file."""
    if not file.startswith(b"PAR1"):
        reader = pa.ipc.open_file(file)
        return list(map(reader.get_batch, range(reader.num_record_batches)))
    import pyarrow.parquet as pq

    parquet = pq.ParquetFile(pa.BufferReader(file))
    tables = (parquet.read_row_group(group).combine_chunks() for group in range(parquet.num_row_groups))
    return [batch for table in tables for batch in table.to_batches()]


def to_column(vectors: Stored) -> pa.Array:
    """A matrix as a `fixed_size_list` column, without a copy."""
    values = pa.Array.from_buffers(pa.from_numpy_dtype(vectors.dtype), vectors.size, [None, pa.py_buffer(vectors)])
    return pa.FixedSizeListArray.from_arrays(values, vectors.shape[1])


def to_matrix(column: pa.Array) -> Stored:
    """A `fixed_size_list` column as a read-only matrix, without a copy."""
    return np.asarray(column.flatten().to_numpy()).reshape(len(column), column.type.list_size)


def to_numbers(column: pa.Array) -> NDArray[Any]:
    """The same for a column of either vectors or numbers."""
    return to_matrix(column) if pa.types.is_fixed_size_list(column.type) else np.asarray(column)


def conformed(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """With nulls for the columns that it lacks, and with types that have been widened since it was written."""
    if batch.schema == schema:
        return batch
    own = batch.schema.names
    columns = [
        convert(batch[one.name], one.type) if one.name in own else pa.nulls(len(batch), one.type) for one in schema
    ]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


class Rows:
    """Hands out the rows of some batches in other lengths. There must be at least one batch, though it may be empty."""

    def __init__(self, batches: Iterable[pa.RecordBatch]) -> None:
        self._batches = iter(batches)
        self._rest = next(self._batches)

    def take(self, length: int) -> pa.RecordBatch:
        taken = [self._rest] * bool(len(self._rest))
        while sum(map(len, taken)) < length:
            taken.append(next(self._batches))
        whole = pa.concat_batches(taken) if len(taken) > 1 else (taken or [self._rest])[0]
        self._rest = whole[length:]
        return whole[:length]


def widened(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """With every column that any has, in a type for all their values. See also `holding`."""
    fields: dict[str, pa.Field] = {}
    for field in chain.from_iterable(schemas):
        first = fields.setdefault(field.name, field)
        fields[field.name] = first.with_type(common_type(first.type, field.type))
    return pa.schema(fields.values())


def holding(
    schema: pa.Schema, sources: Sequence[tuple[pa.Schema, Callable[[list[str]], Iterable[pa.RecordBatch]]]]
) -> pa.Schema:
    """The widened `schema`, with text for each column whose type would round a number, such as an id of 19 digits.

    A source is a schema, and a function that reads some of its columns. Only those in doubt are read.
    """
    for own, read in sources:
        shared = (field for field in own if field.name in schema.names)
        if names := [field.name for field in shared if may_round(field.type, schema.field(field.name).type)]:
            for batch in read(names):
                for name in (name for name in names if not fits(batch[name], schema.field(name).type)):
                    schema = schema.set(schema.get_field_index(name), pa.field(name, pa.string()))
    return schema


def _writer(file: pa.NativeFile, file_format: Format, schema: pa.Schema) -> pa.ipc.RecordBatchFileWriter:
    if file_format == "arrow":
        return pa.ipc.new_file(file, schema)
    import pyarrow.parquet as pq

    # Dictionaries, statistics and compression triple the time that vectors take to write, and save under a tenth.
    flat = [field.name for field in schema if not pa.types.is_nested(field.type)]
    return pq.ParquetWriter(
        file, schema, compression="none", use_dictionary=flat, write_statistics=flat, write_batch_size=1 << 16
    )
