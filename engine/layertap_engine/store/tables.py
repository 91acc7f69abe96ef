"""Stream record batches to and from Arrow and Parquet files. The suffix decides which."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from layertap_engine.config.choices import Format
from layertap_engine.system.publish import SummingFile
from layertap_kernels.arrays import Stored


def write_batches(path: Path, file_format: Format, batches: Iterable[pa.RecordBatch]) -> str:
    """Each batch stays a batch, or becomes a row group. There must be at least one, though it may be empty.

    Returns the file's checksum.
    """
    batches = iter(batches)
    first = next(batches)
    stream, schema = chain([first], batches), first.schema
    del first
    with path.open("wb") as file, _writer(sink := SummingFile(file), file_format, schema) as writer:
        for batch in stream:
            writer.write_batch(batch)
    return sink.checksum()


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
    # Arrow can also read chosen fields, but sets aside memory for all the others each time.
    with pa.memory_map(str(path)) as file:
        reader = pa.ipc.open_file(file)
        for number in range(reader.num_record_batches):
            batch = reader.get_batch(number) if columns is None else reader.get_batch(number).select(columns)
            yield batch if mapped else pa.concat_batches([batch])  # a copy


class MatrixReader:
    """Reads the vector columns of one of the batches that `read_batches` yields. It must not be empty.

    Parsing an Arrow file's metadata costs more than reading a few hundred rows, so the columns' places are remembered.
    """

    def __init__(self) -> None:
        self._places: dict[tuple[Path, int, str], tuple[int, tuple[int, ...], np.dtype[Any]]] = {}

    def read(self, path: Path, number: int, columns: Sequence[str]) -> list[Stored]:
        if path.suffix == ".parquet":
            import pyarrow.parquet as pq

            with pq.ParquetFile(path) as parquet:
                table = parquet.read_row_group(number, list(dict.fromkeys(columns)), use_threads=False)
            return [to_matrix(table[name].combine_chunks()) for name in columns]
        with pa.memory_map(str(path)) as file:
            whole = file.read_buffer()
        if unknown := [name for name in columns if (path, number, name) not in self._places]:
            batch = pa.ipc.open_file(whole).get_batch(number)
            for name in unknown:
                matrix = to_matrix(batch[name])
                self._places[path, number, name] = matrix.ctypes.data - whole.address, matrix.shape, matrix.dtype
        places = (self._places[path, number, name] for name in columns)
        return [np.frombuffer(whole, dtype, math.prod(shape), offset).reshape(shape) for offset, shape, dtype in places]


def to_column(vectors: Stored) -> pa.Array:
    """A matrix as a `fixed_size_list` column, without a copy."""
    values = pa.Array.from_buffers(pa.from_numpy_dtype(vectors.dtype), vectors.size, [None, pa.py_buffer(vectors)])
    return pa.FixedSizeListArray.from_arrays(values, vectors.shape[1])


def to_matrix(column: pa.Array) -> Stored:
    """A `fixed_size_list` column as a read-only matrix, without a copy."""
    return np.asarray(column.flatten().to_numpy()).reshape(len(column), column.type.list_size)


def _writer(file: SummingFile, file_format: Format, schema: pa.Schema) -> pa.ipc.RecordBatchFileWriter:
    if file_format == "arrow":
        return pa.ipc.new_file(file, schema)
    import pyarrow.parquet as pq

    # Dictionaries, statistics and compression triple the time that vectors take to write, and save under a tenth.
    flat = [field.name for field in schema if not pa.types.is_nested(field.type)]
    return pq.ParquetWriter(
        file, schema, compression="none", use_dictionary=flat, write_statistics=flat, write_batch_size=1 << 16
    )
