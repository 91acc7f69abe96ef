"""Stream record batches to and from Arrow and Parquet files. The suffix decides which."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from layertap_engine.options import Format
from layertap_kernels.arrays import Stored


def write_batches(path: Path, file_format: Format, batches: Iterable[pa.RecordBatch]) -> None:
    """Each batch stays a batch, or becomes a row group. There must be at least one, though it may be empty."""
    batches = iter(batches)
    first = next(batches)
    stream, schema = chain([first], batches), first.schema
    del first
    with pa.OSFile(str(path), "wb") as file, _writer(file, file_format, schema) as writer:
        for batch in stream:
            writer.write_batch(batch)


def read_schema(path: Path) -> pa.Schema:
    if path.suffix == ".parquet":
        import pyarrow.parquet as pq

        return pq.read_schema(path)
    with pa.OSFile(str(path)) as file:
        return pa.ipc.open_file(file).schema


def read_batches(path: Path, columns: Sequence[str] | None = None, *, mapped: bool = False) -> Iterator[pa.RecordBatch]:
    """Reads no bytes of the other columns. A `mapped` Arrow file is not copied, and stays open while in use."""
    if path.suffix == ".parquet":
        import pyarrow.parquet as pq

        with pq.ParquetFile(path) as parquet:
            for group in range(parquet.num_row_groups):
                table = parquet.read_row_group(group, columns).combine_chunks()
                yield from table.to_batches() or [pa.RecordBatch.from_pylist([], table.schema)]
        return
    with pa.memory_map(str(path)) if mapped else pa.OSFile(str(path)) as file:
        names = pa.ipc.open_file(file).schema.names
        columns = names if columns is None else columns
        # A map is lazy already, and naming fields would make Arrow fetch them ahead.
        options = None if mapped else pa.ipc.IpcReadOptions(included_fields=[names.index(name) for name in columns])
        reader = pa.ipc.open_file(file, options=options)
        for number in range(reader.num_record_batches):
            yield reader.get_batch(number).select(columns)


def read_batch(path: Path, number: int, columns: Sequence[str]) -> pa.RecordBatch:
    """One of those that `read_batches` yields, mapped if it can be. It must not be empty."""
    if path.suffix == ".parquet":
        import pyarrow.parquet as pq

        with pq.ParquetFile(path) as parquet:
            return parquet.read_row_group(number, columns, use_threads=False).combine_chunks().to_batches()[0]
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_file(file).get_batch(number).select(columns)


def to_column(vectors: Stored) -> pa.Array:
    """A matrix as a `fixed_size_list` column, without a copy."""
    values = pa.Array.from_buffers(pa.from_numpy_dtype(vectors.dtype), vectors.size, [None, pa.py_buffer(vectors)])
    return pa.FixedSizeListArray.from_arrays(values, vectors.shape[1])


def to_matrix(column: pa.Array) -> Stored:
    """A `fixed_size_list` column as a read-only matrix, without a copy."""
    return np.asarray(column.flatten().to_numpy()).reshape(len(column), column.type.list_size)


def _writer(file: pa.NativeFile, file_format: Format, schema: pa.Schema) -> pa.ipc.RecordBatchFileWriter:
    if file_format == "arrow":
        return pa.ipc.new_file(file, schema)
    import pyarrow.parquet as pq

    # Dictionaries, statistics and compression triple the time that vectors take to write, and save under a tenth.
    flat = [field.name for field in schema if not pa.types.is_nested(field.type)]
    return pq.ParquetWriter(
        file, schema, compression="none", use_dictionary=flat, write_statistics=flat, write_batch_size=1 << 16
    )
