"""Read Parquet and Arrow files, and name the classes that the `datasets` library stores in them as numbers.

A row's number stands in for its line.
"""

import json
import os
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from layertap_engine.corpus.record import MAX_RECORD_BYTES, TOO_LARGE, Blank, Fault, Row, is_overpacked, size_of
from .source import Source

_ROWS_AT_ONCE = 256


def read_columnar(source: Source, *, parquet: bool) -> Iterator[Row]:
    with source.binary(seekable=True) as file:
        schema, batches = _open_parquet(file) if parquet else _open_arrow(file)
        yield from with_class_names(_rows(batches), schema, in_place=source.split is not None)


def _rows(batches: Iterator[pa.RecordBatch]) -> Iterator[Row]:
    number = 0
    for batch in batches:
        batch.validate(full=True)  # Otherwise Arrow would follow damaged offsets.
        schema = pa.schema(field.with_type(_in_microseconds(field.type)) for field in batch.schema)
        batch = batch if schema == batch.schema else batch.cast(schema, safe=False)
        is_large = batch.get_total_buffer_size() > MAX_RECORD_BYTES
        for first in range(0, len(batch), _ROWS_AT_ONCE):
            for row in batch.slice(first, _ROWS_AT_ONCE).to_pylist():
                number += 1
                if is_large and _size(row) > MAX_RECORD_BYTES:
                    yield Fault(number, TOO_LARGE)
                else:
                    yield Blank() if all(value is None for value in row.values()) else (number, row)


def _in_microseconds(kind: pa.DataType) -> pa.DataType:
    """Return the type with nanoseconds replaced by microseconds, which is the finest unit of Python's own times."""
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
    """Return about how many bytes a value holds."""
    if isinstance(value, dict | list | tuple):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return size_of(value)
    return len(value) if isinstance(value, bytes) else 1


def _open_parquet(file: Any) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    import pyarrow.parquet as pq

    parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    return parquet.schema_arrow, _parquet_batches(parquet, file.seek(0, os.SEEK_END))


def _parquet_batches(parquet: Any, file_bytes: int) -> Iterator[pa.RecordBatch]:
    """Yield the file's batches, checking each row group's size before it is unpacked.

    The sizes of its columns are not looked at, since Arrow aborts the process if those are damaged.
    """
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
        rows = max(1, min(_ROWS_AT_ONCE, MAX_RECORD_BYTES * group.num_rows // max(1, group.total_byte_size)))
        yield from parquet.iter_batches(rows, [number], use_threads=False)
        line += group.num_rows


def _open_arrow(file: Any) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Open an Arrow IPC file in the random-access format, or in the streaming format that `datasets` saves."""
    random_access = file.read(6) == b"ARROW1"
    file.seek(0)
    if random_access:
        reader = pa.ipc.open_file(file)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    stream = pa.ipc.open_stream(file)
    return stream.schema, iter(stream)


def with_class_names(rows: Iterator[Row], schema: pa.Schema | None, *, in_place: bool = False) -> Iterator[Row]:
    """Add the names of numbered classes to the rows. They replace the numbers if `in_place`.

    Otherwise a column such as `tags` gets a `tags_name` beside it.
    """
    classes = _classes_by_column(schema) if schema else {}
    for row in rows:
        if isinstance(row, tuple):
            for column, names in classes.items():
                if column in row[1] and (in_place or f"{column}_name" not in row[1]):
                    row[1][column if in_place else f"{column}_name"] = _name_classes(row[1][column], names)
        yield row


def _classes_by_column(schema: pa.Schema) -> dict[str, list[str]]:
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        found = {column: _class_names(feature) for column, feature in features.items()}
    except (TypeError, LookupError, ValueError, AttributeError, RecursionError):  # another program wrote it
        return {}
    return {column: names for column, names in found.items() if names}


def _class_names(feature: Any) -> list[str]:
    """Return the names of a `ClassLabel` feature, or of a list of those. Any other feature has none."""
    if isinstance(feature, list):
        return _class_names(feature[0])
    if feature.get("_type") == "ClassLabel":
        return list(map(str, feature["names"]))
    return _class_names(feature["feature"]) if "_type" in feature and "feature" in feature else []


def _name_classes(value: Any, names: list[str]) -> Any:
    """Replace class numbers by their names. -1 stands for no label."""
    if isinstance(value, list):
        return [_name_classes(one, names) for one in value]
    if isinstance(value, int) and value < len(names):
        return names[value] if value >= 0 else None
    return value
