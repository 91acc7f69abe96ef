"""Read Parquet and Arrow files. A row's number stands in for its line."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import pyarrow as pa

from layertap_engine.corpus.record import MAX_RECORD_BYTES, TOO_LARGE, Fault
from .fields import Row
from .source import Source

_ROWS = 256


def read_columnar(source: Source, *, parquet: bool) -> Iterator[Row]:
    with source.binary() as file, ExitStack() as stack:
        if not isinstance(getattr(file, "raw", None), io.FileIO):  # compressed, and we must seek
            plain = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, plain)
            file = plain
        file.seek(0)
        number = 0
        for batch in _parquet_batches(file) if parquet else _arrow_batches(file):
            for first in range(0, len(batch), _ROWS):
                for row in batch.slice(first, _ROWS).to_pylist():
                    number += 1
                    yield None if all(value is None for value in row.values()) else (number, row)


def _parquet_batches(file: Any) -> Iterator[pa.RecordBatch]:
    import pyarrow.parquet as pq

    parquet, line = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False), 1
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        if group.num_rows and group.total_byte_size > 2 * MAX_RECORD_BYTES * group.num_rows:  # before it is unpacked
            raise Fault(line, TOO_LARGE)
        rows = max(1, min(_ROWS, MAX_RECORD_BYTES * group.num_rows // max(1, group.total_byte_size)))
        yield from parquet.iter_batches(rows, [number], use_threads=False)
        line += group.num_rows


def _arrow_batches(file: Any) -> Iterator[pa.RecordBatch]:
    """Either kind of IPC file. `datasets` saves the streaming kind."""
    random_access = file.read(6) == b"ARROW1"
    file.seek(0)
    if random_access:
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pa.ipc.open_stream(file)
