"""Work with Arrow record batches: write and read whole files, convert columns to arrays, and reconcile schemas."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from layertap_engine.config.choices import Format
from layertap_engine.corpus.values import common_type, convert, fits, may_round
from layertap_kernels.arrays import Stored
from .checks import ChecksumWriter, PageSums


def write_batches(
    path: Path, file_format: Format, batches: Iterable[pa.RecordBatch], page_sums: PageSums | None = None
) -> str:
    """Write an Arrow or Parquet file, and return its checksum. Its bytes are also passed to `page_sums`.

    In Parquet, each batch becomes a row group. There must be at least one batch, though it may be empty.
    """
    batches = iter(batches)
    first = next(batches)
    schema = first.schema
    batches = chain([first], batches)
    del first
    with path.open("wb") as file:
        sink = ChecksumWriter(file, page_sums)
        # Arrow makes many small writes, and each call into Python waits for the GIL. Large writes bypass the buffer.
        buffered = pa.BufferedOutputStream(pa.PythonFile(sink, "w"), 1 << 20)
        with buffered, _open_writer(buffered, file_format, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
    return sink.checksum()


def _open_writer(file: pa.NativeFile, file_format: Format, schema: pa.Schema) -> pa.ipc.RecordBatchFileWriter:
    if file_format == "arrow":
        return pa.ipc.new_file(file, schema)
    import pyarrow.parquet as pq

    # Dictionaries, statistics and compression triple the time that vectors take to write, and save under a tenth.
    flat = [field.name for field in schema if not pa.types.is_nested(field.type)]
    return pq.ParquetWriter(
        file, schema, compression="none", use_dictionary=flat, write_statistics=flat, write_batch_size=1 << 16
    )


def read_batches(file: bytes) -> list[pa.RecordBatch]:
    """Parse the bytes of a whole Arrow or Parquet file."""
    if not file.startswith(b"PAR1"):
        reader = pa.ipc.open_file(file)
        return list(map(reader.get_batch, range(reader.num_record_batches)))
    import pyarrow.parquet as pq

    parquet = pq.ParquetFile(pa.BufferReader(file))
    tables = (parquet.read_row_group(group).combine_chunks() for group in range(parquet.num_row_groups))
    return [batch for table in tables for batch in table.to_batches()]


def to_column(vectors: Stored) -> pa.Array:
    """Return a matrix as a `fixed_size_list` column, without copying it."""
    values = pa.Array.from_buffers(pa.from_numpy_dtype(vectors.dtype), vectors.size, [None, pa.py_buffer(vectors)])
    return pa.FixedSizeListArray.from_arrays(values, vectors.shape[1])


def to_matrix(column: pa.Array) -> Stored:
    """Return a `fixed_size_list` column as a read-only matrix, without copying it."""
    width = column.type.list_size
    return np.asarray(column.values.slice(column.offset * width, len(column) * width).to_numpy()).reshape(-1, width)


def to_numbers(column: pa.Array) -> NDArray[Any]:
    """Return a column of vectors as a matrix, or a column of numbers as a flat array."""
    return to_matrix(column) if pa.types.is_fixed_size_list(column.type) else np.asarray(column)


def cast_to_schema(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Convert a batch's columns to the schema's wider types, and fill the columns that it lacks with nulls."""
    if batch.schema == schema:
        return batch
    present = batch.schema.names
    columns = [
        convert(batch[field.name], field.type) if field.name in present else pa.nulls(len(batch), field.type)
        for field in schema
    ]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def merge_schemas(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Return a schema with the columns of all these, each in a type that all its other types convert to.

    Integers and floats merge into floats, which may round the integers. Use `avoid_rounding` to prevent that.
    """
    fields: dict[str, pa.Field] = {}
    for field in chain.from_iterable(schemas):
        first = fields.setdefault(field.name, field)
        fields[field.name] = first.with_type(common_type(first.type, field.type))
    return pa.schema(fields.values())


def avoid_rounding(
    schema: pa.Schema, sources: Sequence[tuple[pa.Schema, Callable[[list[str]], Iterable[pa.RecordBatch]]]]
) -> pa.Schema:
    """Change to text each column of a merged schema whose type would round a number, such as an id of 19 digits.

    A source is a table's own schema, and a function that reads some of its columns. Only columns at risk are read.
    """
    for source_schema, read in sources:
        at_risk = [
            field.name
            for field in source_schema
            if field.name in schema.names and may_round(field.type, schema.field(field.name).type)
        ]
        if not at_risk:
            continue
        for batch in read(at_risk):
            for name in at_risk:
                if not fits(batch[name], schema.field(name).type):
                    schema = schema.set(schema.get_field_index(name), pa.field(name, pa.string()))
    return schema


class RowReader:
    """Reads any number of rows at a time from a series of batches. There must be at least one, which may be empty."""

    def __init__(self, batches: Iterable[pa.RecordBatch]) -> None:
        self._batches = iter(batches)
        self._unread = next(self._batches)

    def take(self, length: int) -> pa.RecordBatch:
        """Return the next `length` rows. They are copied only if they come from several batches."""
        if len(self._unread) < length:
            batches = [self._unread] if len(self._unread) else []
            while sum(map(len, batches)) < length:
                batches.append(next(self._batches))
            self._unread = pa.concat_batches(batches) if len(batches) > 1 else batches[0]
        taken, self._unread = self._unread[:length], self._unread[length:]
        return taken
