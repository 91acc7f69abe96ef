"""Read some columns of one record batch from an Arrow or Parquet file. Only their bytes are fetched and verified.

For Arrow, this module finds each column's bytes itself. pyarrow's `included_fields` also skips other columns, but it
cannot read a range of rows, it copies from a memory-mapped file, and it does not say which bytes it used.
docs/design/store.md has the measurements.
"""

import functools
import math
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from layertap_engine.storage.storage import Storage
from .checks import ByteRanges, Checks
from .tables import to_numbers

_ARROW_MAGIC_BYTES = 8
"""An Arrow file begins with its magic string. A series of messages follows: the schema, and then the record batches."""
_PREFIX_BYTES = 8
"""A message is a prefix, a header and a body. The last four bytes of the prefix hold the length of the header."""
_LIKELY_HEADER_BYTES = 4 << 10
"""This much is fetched together with a prefix, so that the header seldom needs a second request."""
_PARQUET_TAIL_BYTES = 8
"""A Parquet file ends with its footer, the footer's length and a magic string. This is the size of the last two."""
_MAX_GAP_BYTES = 4 << 10
"""Ranges that are closer together than this are fetched in one request."""
_FEW_ROW_GROUPS = 64


class TableFile(Protocol):
    """An Arrow or Parquet file. It is opened again for each read, so that a store never holds many files open."""

    schema: pa.Schema
    lengths: list[int]
    """The number of rows in each record batch or row group."""

    def batch(self, number: int, columns: Sequence[str]) -> pa.RecordBatch:
        """Return some columns of one batch. The result may keep the file memory-mapped for as long as it is in use."""

    def arrays(self, number: int, columns: Sequence[str], rows: slice) -> list[NDArray[Any]]:
        """Return some rows of one batch, for columns of numbers or vectors without nulls. See `Contents.arrays`."""


def open_table(storage: Storage, name: str, checks: Checks | None = None) -> TableFile:
    if name.endswith(".parquet"):
        return _ParquetFile(storage, name, checks)
    return _ArrowFile(storage, name, checks)


class _FileBuffer:
    """A whole file as one buffer. A local file is memory-mapped.

    For a remote file, the buffer begins as zeros that take no memory, and `fetch` fills in the ranges that are needed.
    """

    def __init__(self, file: pa.NativeFile, size: int | None) -> None:
        self._file = file
        self._sparse = None if isinstance(file, pa.MemoryMappedFile) else mmap.mmap(-1, size or file.size() or 1)
        self.buffer = file.read_buffer() if self._sparse is None else pa.py_buffer(self._sparse)

    def fetch_and_verify(self, ranges: ByteRanges, checks: Checks | None, parsed: ByteRanges) -> None:
        """Fetch and verify the `ranges`. Also verify the ranges that were `parsed` earlier, such as the schema."""
        pending = checks.pending([*ranges, *parsed]) if checks else []
        self.fetch([*ranges, *pending])
        if checks:
            checks.verify(self.buffer, pending)

    def fetch(self, ranges: ByteRanges) -> None:
        if self._sparse is None:
            return
        requests: list[list[int]] = []
        for start, stop in sorted((start, min(stop, len(self._sparse))) for start, stop in ranges if start < stop):
            if requests and start - requests[-1][1] < _MAX_GAP_BYTES:
                requests[-1][1] = max(requests[-1][1], stop)
            else:
                requests.append([start, stop])
        for start, stop in requests:
            if start > stop:
                raise OSError("it is cut short")
            data = self._file.read_at(stop - start, start)
            if len(data) != stop - start:
                raise OSError("it is cut short")
            self._sparse[start:stop] = data

    def fetch_header(self, start: int) -> int:
        """Fetch the header of the Arrow message that begins at `start`, and return where that header ends."""
        self.fetch([(start, start + _LIKELY_HEADER_BYTES)])
        header_start = start + _PREFIX_BYTES
        if header_start > len(self.buffer):
            raise OSError("it is cut short")
        header_stop = header_start + int.from_bytes(self.buffer[header_start - 4 : header_start], "little")
        if header_stop > len(self.buffer):
            raise OSError("it is garbled")
        self.fetch([(start + _LIKELY_HEADER_BYTES, header_stop)])
        return header_stop


class _ArrowFile:
    """An Arrow IPC file.

    Arrow builds a record batch from its header alone, as views into the file, and never looks at the values. So the
    addresses of those views show where each column is, before any of its bytes have been fetched.
    """

    def __init__(self, storage: Storage, name: str, checks: Checks | None) -> None:
        self._storage = storage
        self._name = name
        self._checks = checks
        self._size: int | None = None
        self.lengths: list[int] = []
        ranges = []
        with self._open() as file:
            self._size = len(file.buffer)
            start = file.fetch_header(_ARROW_MAGIC_BYTES)
            self._schema_range = 0, start
            self.schema = _parse_schema(file.buffer[_ARROW_MAGIC_BYTES:start].to_pybytes())
            reader = pa.BufferReader(file.buffer)
            reader.seek(start)
            while (header_stop := file.fetch_header(start)) > start + _PREFIX_BYTES:  # an empty header marks the end
                batch = pa.ipc.read_record_batch(pa.ipc.read_message(reader), self.schema)
                self.lengths.append(len(batch))
                ranges.append([*(_byte_range(column, file.buffer) for column in batch.columns), (start, header_stop)])
                start = reader.tell()
        self._ranges = np.array(ranges, np.int64)
        """(batches, columns + 1, 2): the byte range of each column of each batch, and last that of its header."""

    def batch(self, number: int, columns: Sequence[str]) -> pa.RecordBatch:
        ranges = self._ranges[number, [*map(self._column_index, columns), -1]].tolist()
        message_start = ranges[-1][0]
        with self._open() as file:
            file.fetch_and_verify(ranges, self._checks, [self._schema_range])
            message = pa.ipc.read_message(file.buffer[message_start:])
            return pa.ipc.read_record_batch(message, self.schema).select(columns)

    def arrays(self, number: int, columns: Sequence[str], rows: slice) -> list[NDArray[Any]]:
        first_row, stop_row, _ = rows.indices(self.lengths[number])
        headers = [self._schema_range, self._ranges[number, -1].tolist()]
        arrays, wanted = [], []
        with self._open() as file:
            for index in map(self._column_index, columns):
                dtype, shape = _dtype_and_row_shape(self.schema.field(index).type)
                row_bytes = dtype.itemsize * math.prod(shape)
                column_start = int(self._ranges[number, index, 0])
                start, stop = column_start + first_row * row_bytes, column_start + stop_row * row_bytes
                if stop > len(file.buffer):
                    raise OSError("it is cut short")
                wanted.append((start, stop))
                arrays.append(np.frombuffer(file.buffer[start:stop], dtype).reshape(-1, *shape))
            file.fetch_and_verify(wanted, self._checks, headers)  # the arrays are views of the bytes that this fills
        return arrays

    def _column_index(self, name: str) -> int:
        index = int(self.schema.get_field_index(name))
        if index < 0:
            raise OSError(f"it has no column {name}")
        return index

    @contextmanager
    def _open(self) -> Iterator[_FileBuffer]:
        with self._storage.open(self._name) as file:
            yield _FileBuffer(file, self._size)


class _ParquetFile:
    """A Parquet file. Its footer says where each column of each row group is."""

    def __init__(self, storage: Storage, name: str, checks: Checks | None) -> None:
        import pyarrow.parquet as pq

        self._storage = storage
        self._name = name
        self._checks = checks
        with storage.open(name) as file:
            parquet = pq.ParquetFile(file)
            self._size = file.size()
            self.schema = _parse_schema(parquet.schema_arrow.serialize().to_pybytes())
            self.lengths = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
        self._footer_range = self._size - parquet.metadata.serialized_size - _PARQUET_TAIL_BYTES, self._size
        # The parsed footer is kept in memory only if it would be slow to read again.
        is_quick_to_read = storage.is_local and len(self.lengths) < _FEW_ROW_GROUPS
        self._footer = None if is_quick_to_read else parquet.metadata

    def batch(self, number: int, columns: Sequence[str]) -> pa.RecordBatch:
        import pyarrow.parquet as pq

        with self._storage.open(self._name) as opened:
            file = _FileBuffer(opened, self._size)
            file.fetch_and_verify([], self._checks, [self._footer_range])  # Arrow may abort on a garbled footer
            parquet = pq.ParquetFile(pa.BufferReader(file.buffer), metadata=self._footer, pre_buffer=False)
            group = parquet.metadata.row_group(number)
            prefixes = tuple(f"{name}." for name in columns)  # a nested column is stored under paths such as NAME.list
            ranges = []
            for column in map(group.column, range(group.num_columns)):
                if f"{column.path_in_schema}.".startswith(prefixes):
                    start = column.dictionary_page_offset or column.data_page_offset
                    ranges.append((start, start + column.total_compressed_size))
            file.fetch_and_verify(ranges, self._checks, [])
            # A remote file's buffer belongs to Python. If Arrow's threads release it, they may hang when Python exits.
            table = parquet.read_row_group(number, list(dict.fromkeys(columns)), use_threads=self._storage.is_local)
        table = table.select(columns).combine_chunks()
        batches = table.to_batches()
        return batches[0] if batches else pa.RecordBatch.from_pylist([], table.schema)

    def arrays(self, number: int, columns: Sequence[str], rows: slice) -> list[NDArray[Any]]:
        return [to_numbers(column)[rows] for column in self.batch(number, columns).columns]


@functools.lru_cache(maxsize=64)
def _parse_schema(message: bytes) -> pa.Schema:
    """Parse a serialized schema. The result is cached, so that thousands of parts share one object."""
    schema = pa.ipc.read_schema(pa.py_buffer(message))
    _ = schema.names  # decode the names now, so that garbled ones fail here
    return schema


@functools.cache
def _dtype_and_row_shape(kind: pa.DataType) -> tuple[np.dtype[Any], tuple[int, ...]]:
    empty = to_numbers(pa.array([], kind))
    return empty.dtype, empty.shape[1:]


def _byte_range(column: pa.Array, file: pa.Buffer) -> tuple[int, int]:
    """Return where a column starts and stops in the file that it is a view of."""
    buffers = [buffer for buffer in column.buffers() if buffer is not None and buffer.size]
    if not buffers:
        return 0, 0
    return buffers[0].address - file.address, buffers[-1].address + buffers[-1].size - file.address
