"""Read Parquet and Arrow files. A row's number stands in for its line."""

import os
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from layertap_engine.corpus.record import MAX_RECORD_BYTES, TOO_LARGE, Blank, Fault, is_overpacked, size_of
from .class_labels import with_class_names
from .rows import Row
from .source import Source

_ROWS = 256


def read_columnar(source: Source, *, parquet: bool) -> Iterator[Row]:
    with source.binary(seekable=True) as file:
        schema, batches = _open_parquet(file) if parquet else _open_arrow(file)
        yield from with_class_names(_rows(batches), schema, in_place=source.split is not None)


def _rows(batches: Iterator[pa.RecordBatch]) -> Iterator[Row]:
    number = 0
    for batch in batches:
        batch.validate(full=True)  # or damaged offsets would be followed
        schema = pa.schema(field.with_type(_in_microseconds(field.type)) for field in batch.schema)
        batch = batch if schema == batch.schema else batch.cast(schema, safe=False)
        is_large = batch.get_total_buffer_size() > MAX_RECORD_BYTES
        for first in range(0, len(batch), _ROWS):
            for row in batch.slice(first, _ROWS).to_pylist():
                number += 1
                if is_large and _size(row) > MAX_RECORD_BYTES:
                    yield Fault(number, TOO_LARGE)
                else:
                    yield Blank() if all(value is None for value in row.values()) else (number, row)


def _in_microseconds(kind: pa.DataType) -> pa.DataType:
    """Python's own times are no finer."""
    if pa.types.is_struct(kind):
        return pa.struct(field.with_type(_in_microseconds(field.type)) for field in kind)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        items = kind.value_field.with_type(_in_microseconds(kind.value_type))
        return pa.list_(items) if pa.types.is_list(kind) else pa.large_list(items)
    if getattr(kind, "unit", None) != "ns":
        return kind
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    return pa.duration("us") if pa.types.is_duration(kind) else pa.time64("us")


def _size(value: object) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return size_of(value) if isinstance(value, str) else len(value) if isinstance(value, bytes) else 1


def _open_parquet(file: Any) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    import pyarrow.parquet as pq

    parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    return parquet.schema_arrow, _parquet_batches(parquet, file.seek(0, os.SEEK_END))


def _parquet_batches(parquet: Any, file_bytes: int) -> Iterator[pa.RecordBatch]:
    """A row group's size is looked at before it is unpacked. Not its columns': Arrow aborts if theirs are damaged."""
    line = 1
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        if group.num_rows and group.total_byte_size > 2 * MAX_RECORD_BYTES * group.num_rows:
            raise Fault(line, TOO_LARGE)
        if is_overpacked(group.total_byte_size, file_bytes):
            raise Fault(
                line,
                f"begins a group that unpacks to {group.total_byte_size // 10**6} MB. Split any value of over "
                f"{MAX_RECORD_BYTES // 10**6} MB, and write smaller row groups.",
            )
        rows = max(1, min(_ROWS, MAX_RECORD_BYTES * group.num_rows // max(1, group.total_byte_size)))
        yield from parquet.iter_batches(rows, [number], use_threads=False)
        line += group.num_rows


def _open_arrow(file: Any) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Either kind of IPC file. `datasets` saves the streaming kind."""
    random_access = file.read(6) == b"ARROW1"
    file.seek(0)
    if random_access:
        reader = pa.ipc.open_file(file)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    stream = pa.ipc.open_stream(file)
    return stream.schema, iter(stream)
