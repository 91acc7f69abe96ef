"""Read some columns of one batch of an Arrow or Parquet file, and no bytes of the others. Those read are checked."""

import functools
import math
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from layertap_engine.storage.protocol import Storage
from layertap_kernels.arrays import Ints
from .checks import Checks, Ranges
from .tables import to_numbers

_MAGIC, _PREFIX = 8, 8
"""The bytes before a file's first message, and before each message's header."""
_GAP, _HEADER = 4 << 10, 4 << 10
"""Ranges that lie closer than the first are fetched as one. The second is a guess, which spares a request."""


class TableFile(Protocol):
    """It holds no open file."""

    schema: pa.Schema
    lengths: list[int]
    """Of its batches, or row groups."""

    def batch(self, number: int, columns: Sequence[str]) -> pa.RecordBatch:
        """It may keep the file mapped while it is in use."""

    def arrays(self, number: int, columns: Sequence[str], rows: slice, used: Ints | None) -> list[NDArray[Any]]:
        """Some rows of columns of numbers or vectors that have no nulls, read-only. See `Contents.arrays`."""


def open_table(storage: Storage, name: str, checks: Checks | None = None) -> TableFile:
    return (_ParquetFile if name.endswith(".parquet") else _ArrowFile)(storage, name, checks)


class _Image:
    """A file in memory. A local one is mapped. Of a remote one, only what was fetched takes room, and the rest is 0."""

    def __init__(self, file: pa.NativeFile, size: int | None) -> None:
        self._file = file
        self._sparse = None if isinstance(file, pa.MemoryMappedFile) else mmap.mmap(-1, size or file.size() or 1)
        self.buffer = file.read_buffer() if self._sparse is None else pa.py_buffer(self._sparse)

    def fetch_checked(self, ranges: Ranges, checks: Checks | None, parsed: Ranges) -> None:
        """`parsed` are bytes that were read earlier, and have only to be checked."""
        pending = checks.pending([*ranges, *parsed]) if checks else []
        self.fetch([*ranges, *pending])
        if checks:
            checks.verify(self.buffer, pending)

    def fetch(self, ranges: Ranges) -> None:
        if self._sparse is None:
            return
        joined: list[list[int]] = []
        for start, stop in sorted((start, min(stop, len(self._sparse))) for start, stop in ranges if start < stop):
            if joined and start - joined[-1][1] < _GAP:
                joined[-1][1] = max(joined[-1][1], stop)
            else:
                joined.append([start, stop])
        for start, stop in joined:
            if start > stop or len(data := self._file.read_at(stop - start, start)) != stop - start:
                raise OSError("it is cut short")
            self._sparse[start:stop] = data

    def fetch_header(self, start: int) -> int:
        """Of the message at `start`. Returns where it ends."""
        self.fetch([(start, start + _HEADER)])
        if start + _PREFIX > len(self.buffer):
            raise OSError("it is cut short")
        stop = start + _PREFIX + int.from_bytes(self.buffer[start + 4 : start + _PREFIX], "little")
        if stop > len(self.buffer):
            raise OSError("it is garbled")
        self.fetch([(start + _HEADER, stop)])
        return stop


class _ArrowFile:
    """Arrow reads a batch without a look at its values, so the headers alone show where each column lies."""

    def __init__(self, storage: Storage, name: str, checks: Checks | None) -> None:
        self._storage, self._name, self._checks, self._size = storage, name, checks, None
        self.lengths, ranges = list[int](), []
        with self._image() as image:
            self._size, source = len(image.buffer), pa.BufferReader(image.buffer)
            self.schema = _schema_in(image.buffer[_MAGIC : (start := image.fetch_header(_MAGIC))].to_pybytes())
            self._start = source.seek(start)
            while (body := image.fetch_header(start)) > start + _PREFIX:  # an empty header ends the stream
                batch = pa.ipc.read_record_batch(pa.ipc.read_message(source), self.schema)
                self.lengths.append(len(batch))
                ranges.append([*(_extent(column, image.buffer) for column in batch.columns), (start, body)])
                start = source.tell()
        self._ranges = np.array(ranges, np.int64)
        """By batch: the bytes of each column, and last those of the header."""

    def batch(self, number: int, columns: Sequence[str]) -> pa.RecordBatch:
        ranges = self._ranges[number, [*map(self._place, columns), -1]].tolist()
        with self._image() as image:
            image.fetch_checked(ranges, self._checks, [(0, self._start)])
            message = pa.ipc.read_message(image.buffer[ranges[-1][0] :])
            return pa.ipc.read_record_batch(message, self.schema).select(columns)

    def arrays(self, number: int, columns: Sequence[str], rows: slice, used: Ints | None) -> list[NDArray[Any]]:
        first, stop, _ = rows.indices(self.lengths[number])
        arrays, headers = [], [(0, self._start), self._ranges[number, -1].tolist()]
        with self._image() as image:
            for place in map(self._place, columns):
                dtype, shape = _element(self.schema.field(place).type)
                row_bytes, start = dtype.itemsize * math.prod(shape), int(self._ranges[number, place, 0])
                start, stop_byte = start + first * row_bytes, start + stop * row_bytes
                if stop_byte > len(image.buffer):
                    raise OSError("it is cut short")
                wanted = [(start, stop_byte)]
                if used is not None and self._storage.is_local:
                    wanted = [(at, at + row_bytes) for at in (start + row_bytes * used).tolist()]
                image.fetch_checked(wanted, self._checks, headers)
                arrays.append(np.frombuffer(image.buffer[start:stop_byte], dtype).reshape(-1, *shape))
        return arrays

    def _place(self, name: str) -> int:
        if (place := int(self.schema.get_field_index(name))) < 0:
            raise OSError(f"it has no column {name}")
        return place

    @contextmanager
    def _image(self) -> Iterator[_Image]:
        with self._storage.open(self._name) as file:
            yield _Image(file, self._size)


class _ParquetFile:
    def __init__(self, storage: Storage, name: str, checks: Checks | None) -> None:
        import pyarrow.parquet as pq

        self._storage, self._name, self._checks = storage, name, checks
        with storage.open(name) as file:
            parquet, self._size = pq.ParquetFile(file), file.size()
            self.schema = _schema_in(parquet.schema_arrow.serialize().to_pybytes())
            self.lengths = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
        self._footer_range = self._size - parquet.metadata.serialized_size - _MAGIC, self._size
        is_cheap = storage.is_local and len(self.lengths) < 64
        self._footer = None if is_cheap else parquet.metadata

    def batch(self, number: int, columns: Sequence[str]) -> pa.RecordBatch:
        import pyarrow.parquet as pq

        with self._storage.open(self._name) as file:
            image = _Image(file, self._size)
            image.fetch_checked([], self._checks, [self._footer_range])  # Arrow may abort on a garbled one
            parquet = pq.ParquetFile(pa.BufferReader(image.buffer), metadata=self._footer, pre_buffer=False)
            group = parquet.metadata.row_group(number)
            chunks, prefixes = map(group.column, range(group.num_columns)), tuple(f"{name}." for name in columns)
            ranges = [
                (start := chunk.dictionary_page_offset or chunk.data_page_offset, start + chunk.total_compressed_size)
                for chunk in chunks
                if f"{chunk.path_in_schema}.".startswith(prefixes)
            ]
            image.fetch_checked(ranges, self._checks, [])
            # Arrow's own threads must not let go of Python's memory, or they may hang when it exits.
            table = parquet.read_row_group(number, list(dict.fromkeys(columns)), use_threads=self._storage.is_local)
        table = table.select(columns).combine_chunks()
        return (table.to_batches() or [pa.RecordBatch.from_pylist([], table.schema)])[0]

    def arrays(self, number: int, columns: Sequence[str], rows: slice, used: Ints | None) -> list[NDArray[Any]]:
        return [to_numbers(column)[rows] for column in self.batch(number, columns).columns]


@functools.lru_cache(maxsize=64)
def _schema_in(message: bytes) -> pa.Schema:
    """Thousands of parts share one."""
    schema = pa.ipc.read_schema(pa.py_buffer(message))
    _ = schema.names  # garbled ones must fail now
    return schema


@functools.cache
def _element(kind: pa.DataType) -> tuple[np.dtype[Any], tuple[int, ...]]:
    empty = to_numbers(pa.array([], kind))
    return empty.dtype, empty.shape[1:]


def _extent(column: pa.Array, whole: pa.Buffer) -> tuple[int, int]:
    if not (buffers := [one for one in column.buffers() if one is not None and one.size]):
        return 0, 0
    return buffers[0].address - whole.address, buffers[-1].address + buffers[-1].size - whole.address
