"""What a reader can ask of a store: the `Contents` protocol.

It is implemented here for a store in memory and for several stores joined into one. `folder` implements it for a store
on disk, and `labels` adds columns to any of these.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, Protocol, Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from layertap_engine.corpus.block import BlockSchema
from layertap_engine.corpus.corpus import Skipped
from layertap_engine.storage.locations import Location
from layertap_kernels.moments import Moments
from .manifest import Manifest, merge_manifests
from .tables import avoid_rounding, cast_to_schema, merge_schemas, to_numbers

Parts = Sequence[int] | None
"""The numbers of some parts, in ascending order. None stands for all of them."""
ALL_ROWS = slice(None)

_VECTOR_STATISTICS = ("mean", "deviations", "unit_sum", "unit_squares")
_STATS_SCHEMA = pa.schema(
    {"column": pa.string(), "count": pa.int64(), "norm_sum": pa.float64()}
    | dict.fromkeys(_VECTOR_STATISTICS, pa.list_(pa.float64()))
)
_empty_moments = cache(Moments.empty)
"""Adding to `Moments` makes new ones, so all summaries can start from the same."""


@dataclass(frozen=True)
class StoredChunk:
    """Identifies a chunk: rows that were computed and written together, and can be read without any others."""

    part: int
    number: int
    """The chunk's place in its part, from 0."""
    rows: int


@dataclass
class Summary:
    """The statistics and counts of some rows, gathered while they are computed.

    Floating-point sums depend on their order, so summaries are always added in corpus order.
    """

    moments: dict[str, Moments]
    """The statistics of each vector column."""
    counts: Counter[str] = field(default_factory=Counter)

    @classmethod
    def empty(cls, widths: Mapping[str, int]) -> Self:
        return cls({column: _empty_moments(width) for column, width in widths.items()})

    def add(self, other: "Summary") -> None:
        self.counts.update(other.counts)
        for column, moments in other.moments.items():
            self.moments[column] += moments


def moments_to_arrow(moments: dict[str, Moments]) -> pa.RecordBatch:
    """Return the table that a part has in stats/, with one row for each vector column."""
    return pa.RecordBatch.from_pylist([{"column": name, **vars(one)} for name, one in moments.items()], _STATS_SCHEMA)


def moments_from_arrow(table: pa.RecordBatch) -> dict[str, Moments]:
    return {
        table["column"][row].as_py(): Moments(
            table["count"][row].as_py(),
            table["norm_sum"][row].as_py(),
            *(np.array(table[name][row].values) for name in _VECTOR_STATISTICS),
        )
        for row in range(len(table))
    }


class Contents(Protocol):
    """The rows, records and statistics of a store, wherever they are kept."""

    @property
    def path(self) -> Location | None: ...

    @property
    def name(self) -> str:
        """What to call the store in messages."""

    @property
    def manifest(self) -> Manifest: ...

    @property
    def schema(self) -> pa.Schema:
        """The schema of the rows."""

    @property
    def next_record(self) -> int:
        """The number that a record after the last would have."""

    @property
    def requests(self) -> int:
        """The number of reads to have under way at once. It is more than 1 only for a remote store."""

    def rows(self, columns: Sequence[str], *, mapped: bool = False, parts: Parts = None) -> Iterator[pa.RecordBatch]:
        """Yield these columns of each chunk. `mapped` avoids a copy, and is for callers that do not keep the result."""

    def chunks(self, parts: Parts = None) -> Iterator[StoredChunk]:
        """Yield the chunks in corpus order. Each part has at least one, though it may be empty."""

    def arrays(self, chunk: StoredChunk, columns: Sequence[str], rows: slice = ALL_ROWS) -> list[NDArray[Any]]:
        """Return some rows of a chunk's vector columns or `n_tokens`, read-only, and mapped where possible."""

    def records(self, parts: Parts = None) -> Iterator[pa.RecordBatch]:
        """Yield the records in blocks, which all have the same schema."""

    def moments(self) -> dict[str, Moments]:
        """Return the statistics of each vector column, over the whole store."""

    def counts(self) -> Counter[str]:
        """Return how many records, rows, tokens and so on the store has."""

    def skipped(self) -> list[Skipped]:
        """Return the bad records that `--on-error skip` left out."""


@dataclass(frozen=True)
class MemoryContents:
    """A store that is held in memory. It has one part."""

    manifest: Manifest
    blocks: list[pa.RecordBatch]
    """The records."""
    batches: list[pa.RecordBatch]
    """The rows of each chunk."""
    summary: Summary
    path: None = None
    name: str = "The store"
    requests: int = 1

    @property
    def schema(self) -> pa.Schema:
        return self.batches[0].schema

    @property
    def next_record(self) -> int:
        return self.manifest.next_record or self.manifest.parts[0].records

    def rows(self, columns: Sequence[str], *, mapped: bool = False, parts: Parts = None) -> Iterator[pa.RecordBatch]:
        return (batch.select(columns) for batch in self.batches)

    def chunks(self, parts: Parts = None) -> Iterator[StoredChunk]:
        return (StoredChunk(0, number, len(batch)) for number, batch in enumerate(self.batches))

    def arrays(self, chunk: StoredChunk, columns: Sequence[str], rows: slice = ALL_ROWS) -> list[NDArray[Any]]:
        return [to_numbers(self.batches[chunk.number][name])[rows] for name in columns]

    def records(self, parts: Parts = None) -> Iterator[pa.RecordBatch]:
        return iter(self.blocks)

    def moments(self) -> dict[str, Moments]:
        return self.summary.moments

    def counts(self) -> Counter[str]:
        return self.summary.counts

    def skipped(self) -> list[Skipped]:
        return []


class JoinedContents:
    """Several stores that are read as one. Each store's parts and records are numbered on from the store before it.

    The stores must have the same vector columns. Any other column is null in the stores that lack it.
    """

    path = None

    def __init__(self, stores: Sequence[Contents]) -> None:
        self._stores = stores
        self.name = " + ".join(store.name for store in stores)
        self.requests = max(store.requests for store in stores)
        manifests = [store.manifest for store in stores]
        *self._first_parts, _ = accumulate((len(one.parts) for one in manifests), initial=0)
        *self._first_records, self.next_record = accumulate((store.next_record for store in stores), initial=0)
        # The whole counts as filtered if any store is filtered, and as Parquet if any store is Parquet.
        readings = [one.reading for one in manifests]
        reading = next((one for one in readings if one.words or one.where or one.max_per_word), readings[0])
        file_format = "parquet" if any(one.file_format == "parquet" for one in manifests) else "arrow"
        self.manifest = msgspec.structs.replace(merge_manifests(manifests), reading=reading, file_format=file_format)

    @cached_property
    def schema(self) -> pa.Schema:
        merged = merge_schemas(store.schema for store in self._stores)
        return avoid_rounding(merged, [(store.schema, store.rows) for store in self._stores])

    @cached_property
    def _block_schema(self) -> BlockSchema:
        schema = BlockSchema()
        first_blocks = [next(store.records([0])) for store in self._stores]
        for block in first_blocks:
            schema.add(block)
        for block, store in zip(first_blocks, self._stores, strict=True):
            schema.add_source(block, store.records)
        return schema

    def rows(self, columns: Sequence[str], *, mapped: bool = False, parts: Parts = None) -> Iterator[pa.RecordBatch]:
        schema = pa.schema(map(self.schema.field, columns))
        for index, store, own_parts in self._split_by_store(parts):
            # If the store has none of the columns, its smallest one is read to learn how many rows there are.
            names = [name for name in columns if name in store.schema.names] or ["segment"]
            for batch in store.rows(names, mapped=mapped, parts=own_parts):
                yield self._renumber_records(cast_to_schema(batch, schema), index)

    def chunks(self, parts: Parts = None) -> Iterator[StoredChunk]:
        for index, store, own_parts in self._split_by_store(parts):
            for chunk in store.chunks(own_parts):
                yield replace(chunk, part=chunk.part + self._first_parts[index])

    def arrays(self, chunk: StoredChunk, columns: Sequence[str], rows: slice = ALL_ROWS) -> list[NDArray[Any]]:
        index = int(np.searchsorted(self._first_parts, chunk.part, "right")) - 1
        own_chunk = replace(chunk, part=chunk.part - self._first_parts[index])
        return self._stores[index].arrays(own_chunk, columns, rows)

    def records(self, parts: Parts = None) -> Iterator[pa.RecordBatch]:
        schema = self._block_schema
        for index, store, own_parts in self._split_by_store(parts):
            for block in store.records(own_parts):
                yield self._renumber_records(schema.conform(block), index)

    def moments(self) -> dict[str, Moments]:
        total = Summary.empty(self.manifest.columns)
        for store in self._stores:
            total.add(Summary(store.moments()))
        return total.moments

    def counts(self) -> Counter[str]:
        return sum((store.counts() for store in self._stores), Counter())

    def skipped(self) -> list[Skipped]:
        return [
            msgspec.structs.replace(one, record=one.record + first_record)
            for store, first_record in zip(self._stores, self._first_records, strict=True)
            for one in store.skipped()
        ]

    def _split_by_store(self, parts: Parts) -> Iterator[tuple[int, Contents, list[int]]]:
        """For each store that holds some of the parts, yield its index, the store, and its own numbers for them."""
        for index, (store, first) in enumerate(zip(self._stores, self._first_parts, strict=True)):
            held = range(first, first + len(store.manifest.parts))
            own_parts = [part - first for part in parts or held if part in held]
            if own_parts:
                yield index, store, own_parts

    def _renumber_records(self, batch: pa.RecordBatch, index: int) -> pa.RecordBatch:
        """Shift the column `record`, if there is one, from the numbers of the store `index` to those of the whole."""
        column = batch.schema.get_field_index("record")
        if column < 0:
            return batch
        return batch.set_column(column, batch.field(column), pc.add(batch["record"], self._first_records[index]))
