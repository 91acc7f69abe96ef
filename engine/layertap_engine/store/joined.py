"""Several stores' contents as one. Each store's record numbers go on from those of the one before it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from layertap_engine.corpus.block import BlockSchema
from layertap_engine.corpus.corpus import Skipped
from layertap_kernels.arrays import Ints
from layertap_kernels.moments import Moments
from .contents import ALL_ROWS, Contents, Parts, Piece
from .manifest import merged
from .summary import Summary
from .tables import conformed, holding, widened


class Joined:
    """They must have the same vector columns. A column that some lack is null there."""

    path = None

    def __init__(self, stores: Sequence[Contents]) -> None:
        self._stores, manifests = stores, [one.manifest for one in stores]
        self.name = " + ".join(one.name for one in stores)
        self.requests = max(one.requests for one in stores)
        *self._first_parts, _ = accumulate((len(one.parts) for one in manifests), initial=0)
        *self._first_records, self.next_record = accumulate((one.next_record for one in stores), initial=0)
        # It counts as filtered, or as Parquet, if any of them does.
        reading = max(
            (one.reading for one in manifests), key=lambda one: bool(one.words or one.where or one.max_per_word)
        )
        file_format = max(one.file_format for one in manifests)
        self.manifest = msgspec.structs.replace(merged(manifests), reading=reading, file_format=file_format)

    @cached_property
    def schema(self) -> pa.Schema:
        return holding(widened(one.schema for one in self._stores), [(one.schema, one.rows) for one in self._stores])

    @cached_property
    def _block_schema(self) -> BlockSchema:
        schema, firsts = BlockSchema(), [next(store.records([0])) for store in self._stores]
        for first in firsts:
            schema.add(first)
        for first, store in zip(firsts, self._stores, strict=True):
            schema.add_source(first, store.records)
        return schema

    def rows(self, columns: Sequence[str], *, mapped: bool = False, parts: Parts = None) -> Iterator[pa.RecordBatch]:
        schema = pa.schema(map(self.schema.field, columns))
        for number, store, own in self._shares(parts):
            names = [name for name in columns if name in store.schema.names] or ["segment"]
            for batch in store.rows(names, mapped=mapped, parts=own):
                yield self._renumbered(conformed(batch, schema), number)

    def pieces(self, parts: Parts = None) -> Iterator[Piece]:
        for number, store, own in self._shares(parts):
            yield from (replace(piece, part=piece.part + self._first_parts[number]) for piece in store.pieces(own))

    def arrays(
        self, piece: Piece, columns: Sequence[str], rows: slice = ALL_ROWS, used: Ints | None = None
    ) -> list[NDArray[Any]]:
        number = int(np.searchsorted(self._first_parts, piece.part, "right")) - 1
        own = replace(piece, part=piece.part - self._first_parts[number])
        return self._stores[number].arrays(own, columns, rows, used)

    def records(self, parts: Parts = None) -> Iterator[pa.RecordBatch]:
        schema = self._block_schema
        for number, store, own in self._shares(parts):
            yield from (self._renumbered(schema.conform(block), number) for block in store.records(own))

    def moments(self) -> dict[str, Moments]:
        total = Summary.empty(self.manifest.columns)
        for store in self._stores:
            total.add(Summary(store.moments()))
        return total.moments

    def counts(self) -> Counter[str]:
        return sum((store.counts() for store in self._stores), Counter())

    def skipped(self) -> list[Skipped]:
        pairs = zip(self._stores, self._first_records, strict=True)
        return [
            msgspec.structs.replace(one, record=one.record + first) for store, first in pairs for one in store.skipped()
        ]

    def _shares(self, parts: Parts) -> Iterator[tuple[int, Contents, list[int]]]:
        """Each store that holds some of the parts, with its place, and its own numbers for them."""
        for number, (store, first) in enumerate(zip(self._stores, self._first_parts, strict=True)):
            span = range(first, first + len(store.manifest.parts))
            if own := [part - first for part in parts or span if part in span]:
                yield number, store, own

    def _renumbered(self, batch: pa.RecordBatch, number: int) -> pa.RecordBatch:
        if (place := batch.schema.get_field_index("record")) < 0:
            return batch
        return batch.set_column(place, batch.field(place), pc.add(batch["record"], self._first_records[number]))
