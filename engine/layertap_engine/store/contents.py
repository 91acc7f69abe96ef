"""What a reader needs from a store, wherever it lives."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from layertap_engine.corpus.corpus import Skipped
from layertap_kernels.arrays import Stored
from layertap_kernels.moments import Moments
from .manifest import Manifest
from .summary import Summary
from .tables import to_matrix

Parts = Sequence[int] | None
"""Some, or all."""


@dataclass(frozen=True)
class Piece:
    """Rows that were written together, and can be read without any others."""

    part: int
    number: int
    rows: int


class Contents(Protocol):
    @property
    def path(self) -> Path | None: ...

    @property
    def manifest(self) -> Manifest: ...

    def columns(self) -> list[str]:
        """The names of the rows' columns."""

    def rows(self, columns: Sequence[str], *, mapped: bool = False, parts: Parts = None) -> Iterator[pa.RecordBatch]:
        """In corpus order. `mapped` spares a copy, for batches that the caller will not keep."""

    def pieces(self) -> list[Piece]:
        """In corpus order."""

    def matrices(self, piece: Piece, columns: Sequence[str]) -> list[Stored]:
        """Some vector columns, read-only, and mapped where they can be."""

    def records(self, parts: Parts = None) -> Iterator[pa.RecordBatch]: ...

    def moments(self) -> dict[str, Moments]: ...

    def counts(self) -> Counter[str]: ...

    def skipped(self) -> list[Skipped]: ...


@dataclass(frozen=True)
class MemoryContents:
    manifest: Manifest
    blocks: list[pa.RecordBatch]
    batches: list[pa.RecordBatch]
    summary: Summary
    path: None = None

    def columns(self) -> list[str]:
        return list(self.batches[0].schema.names)

    def rows(self, columns: Sequence[str], *, mapped: bool = False, parts: Parts = None) -> Iterator[pa.RecordBatch]:
        return (batch.select(columns) for batch in self.batches)

    def pieces(self) -> list[Piece]:
        return [Piece(0, number, len(batch)) for number, batch in enumerate(self.batches)]

    def matrices(self, piece: Piece, columns: Sequence[str]) -> list[Stored]:
        return [to_matrix(self.batches[piece.number][name]) for name in columns]

    def records(self, parts: Parts = None) -> Iterator[pa.RecordBatch]:
        return iter(self.blocks)

    def moments(self) -> dict[str, Moments]:
        return self.summary.moments

    def counts(self) -> Counter[str]:
        return self.summary.counts

    def skipped(self) -> list[Skipped]:
        return []
