"""The one reader of stored vectors. Scans, shuffled batches, features and exports all get their vectors from it.

A part file holds its rows in chunks, which are Arrow record batches or Parquet row groups. The reader finds the chunks
that hold the wanted rows, and asks the store for a range of each. The store checks all that it returns for damage.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layertap_engine.store.contents import Contents, StoredChunk
from layertap_engine.system.cpus import map_ahead
from layertap_kernels.arrays import Ints
from layertap_kernels.ragged import offsets_of

MIN_READ_BYTES = 256 << 10
"""Reading this many bytes costs about as much as making one more request."""
_FEW_ROWS = 32
"""Up to this many rows are read and copied by themselves. For more, their whole chunk is mapped, checked and kept."""
_CHUNK_BYTES, _READ_AHEAD_BYTES = 48 << 20, 256 << 20
_SMALL_STORE_ROWS = 2000
_CACHE_BYTES = {"small": 64 << 20, "large": 1 << 30}
_CACHE_ENTRIES = {"small": 64, "large": 16_384}  # Linux allows a process 65,530 memory maps

Arrays = list[NDArray[Any]]
"""One array for each of a reader's columns, in the stored type. The arrays may be read-only."""


class StoredRows(NamedTuple):
    """Some rows of one chunk."""

    rows: Ints
    """The rows' numbers in the whole store, in ascending order."""
    arrays: Arrays
    indices: Ints
    """Where each row is in the arrays. Only a reader with a cache returns arrays that hold other rows too."""


class _Request(NamedTuple):
    """Some rows of one chunk that are to be read together."""

    chunk: StoredChunk
    chunk_start: int
    """The number that the chunk's first row has in the whole store."""
    rows: Ints


class VectorReader:
    """Reads some `columns` of a store: any of its vector columns, and `n_tokens`.

    A caller that reads each row once needs no `cache`. With one, the reader reads whole chunks and keeps the most
    recently used. A small cache suits a caller that moves through the store, and a large one suits random access.
    The reader has no lock, so threads and forked processes may share it.
    """

    def __init__(
        self, contents: Contents, columns: Sequence[str], cache: Literal["small", "large"] | None = None
    ) -> None:
        self._contents, self._columns, self._cache_size = contents, list(columns), cache
        manifest = contents.manifest
        self._part_starts = offsets_of([part.rows for part in manifest.parts])
        self._is_arrow = manifest.file_format == "arrow"
        self._is_mapped = self._is_arrow and contents.requests == 1
        self._values_read = max(1, sum(manifest.columns.get(name, 0) for name in columns))
        """How many values of each row this reader reads."""
        self._values_stored = sum(manifest.columns.values())
        self._cache: dict[StoredChunk, Arrays] = {}
        """The least recently used chunk comes first."""
        self._rows_requested: Counter[StoredChunk] = Counter()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": {}}

    def scan(self, parts: Sequence[int], rows_of: Callable[[int], Ints]) -> Iterator[StoredRows]:
        """Yield the rows `rows_of(part)` of each of the `parts`, one chunk at a time, in bounded memory."""
        threads = self._contents.requests
        # On a disk, a thread that checks the next chunk while this one is in use pays only for large reads.
        if 4 * self._values_read > self._values_stored and self._part_starts[-1] > _SMALL_STORE_ROWS:
            threads = max(threads, 2)
        return map_ahead(self._fetch, self._requests(parts, rows_of), min(threads, self._most_chunks_at_once))

    def read(self, rows: Ints) -> list[StoredRows]:
        """Read some `rows` of the whole store, which must be distinct and in ascending order."""
        bounds = np.searchsorted(rows, self._part_starts)
        parts = np.flatnonzero(np.diff(bounds)).tolist()
        requests = self._requests(parts, lambda part: rows[bounds[part] : bounds[part + 1]])
        threads = self._contents.requests
        if self._is_arrow and (not self._cache_size or (self._is_mapped and len(rows) <= _FEW_ROWS)):
            requests = (shorter for request in requests for shorter in self._split_at_gaps(request))
        else:  # whole chunks are read
            threads = min(threads, self._most_chunks_at_once)
        return list(map_ahead(self._fetch, requests, threads))

    @property
    def _most_chunks_at_once(self) -> int:
        """How many whole chunks may be read at a time, within the limit on memory."""
        return _READ_AHEAD_BYTES * self._values_stored // (_CHUNK_BYTES * self._values_read)

    def _requests(self, parts: Sequence[int], rows_of: Callable[[int], Ints]) -> Iterator[_Request]:
        """Yield a request for each chunk that holds some of the wanted rows."""
        if not parts:
            return
        for part, chunks in groupby(self._contents.chunks(parts), lambda chunk: chunk.part):
            rows, start = rows_of(part), int(self._part_starts[part])
            for chunk in chunks:
                if count := rows.searchsorted(start + chunk.rows):
                    yield _Request(chunk, start, rows[:count])
                rows, start = rows[count:], start + chunk.rows

    def _split_at_gaps(self, request: _Request) -> Iterator[_Request]:
        """Split a request wherever another request costs less than reading the unwanted rows in between."""
        width = self._contents.manifest.columns[self._columns[0]]
        gaps = 1 + np.flatnonzero(np.diff(request.rows) > min_read_rows(width))
        for start, stop in pairwise([0, *gaps, len(request.rows)]):
            yield request._replace(rows=request.rows[start:stop])

    def _fetch(self, request: _Request) -> StoredRows:
        """Read the rows of one request, from the cache or from the store."""
        chunk, chunk_start, rows = request
        indices = rows - chunk_start
        # The wanted rows are copied out where the arrays would otherwise keep much more than them in memory.
        if arrays := self._cached(chunk, len(rows)):
            should_copy = not self._is_mapped and 2 * len(rows) < chunk.rows
        else:
            arrays = self._contents.arrays(chunk, self._columns, slice(indices[0], indices[-1] + 1))
            indices -= indices[0]
            rows_held = len(arrays[0]) if self._is_arrow else chunk.rows  # Parquet decodes the whole chunk
            should_copy = len(rows) < rows_held or len(rows) <= _FEW_ROWS
        if should_copy:
            return StoredRows(rows, [array.take(indices, axis=0) for array in arrays], np.arange(len(rows)))
        return StoredRows(rows, arrays, indices)

    def _cached(self, chunk: StoredChunk, rows_wanted: int) -> Arrays | None:
        """Return a whole chunk from the cache, reading it if need be. Returns None if it is not worth caching."""
        if not self._cache_size:
            return None
        arrays = self._cache.pop(chunk, None)
        if arrays is None:
            self._rows_requested[chunk] += rows_wanted
            if self._is_mapped and self._rows_requested[chunk] <= _FEW_ROWS:
                return None
            arrays = self._contents.arrays(chunk, self._columns)
        self._cache[chunk] = arrays

        limit = _CACHE_ENTRIES[self._cache_size]
        if not (self._is_mapped and self._cache_size == "large"):  # the system itself frees the pages of a mapped file
            chunk_bytes = 4 * chunk.rows * (self._values_stored if self._is_mapped else self._values_read)
            limit = min(limit, max(2, _CACHE_BYTES[self._cache_size] // chunk_bytes))
        if len(self._cache) > limit:
            for stale in list(self._cache)[:-limit]:
                self._cache.pop(stale, None)
        return arrays


def min_read_rows(width: int) -> int:
    """Return how many float16 vectors of this `width` make a read that is worth a request."""
    return max(1, MIN_READ_BYTES // (2 * width))
