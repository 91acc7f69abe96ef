"""What a reader needs from a store, wherever it lives."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa
from numpy.typing import NDArray

from layertap_engine.corpus.corpus import Skipped
from layertap_engine.storage.locations import Location
from layertap_kernels.arrays import Ints
from layertap_kernels.moments import Moments
from .manifest import Manifest
from .summary import Summary
from .tables import to_numbers

Parts = Sequence[int] | None
"""Some, in order, or all."""
ALL_ROWS = slice(None)


@dataclass(frozen=True)
class Piece:
    """Rows that were written together, and can be read without any others."""

    part: int
    number: int
    rows: int


class Contents(Protocol):
    @property
    def path(self) -> Location | None: ...

    @property
    def name(self) -> str:
        """For messages."""

    @property
    def manifest(self) -> Manifest: ...

    @property
    def schema(self) -> pa.Schema:
        """Of the rows."""

    @property
    def next_record(self) -> int:
        """The number that a record after the last would have."""

    @property
    def requests(self) -> int:
        """How many reads to have under way at once. More than one says that it is remote."""

    def rows(self, columns: Sequence[str], *, mapped: bool = False, parts: Parts = None) -> Iterator[pa.RecordBatch]:
        """A batch for each piece. `mapped` spares a copy, for batches that the caller will not keep."""

    def pieces(self, parts: Parts = None) -> Iterator[Piece]:
        """In corpus order. Each part has at least one, though it may be empty."""

    def arrays(
        self, piece: Piece, columns: Sequence[str], rows: slice = ALL_ROWS, used: Ints | None = None
    ) -> list[NDArray[Any]]:
        """Some of the vector columns and `n_tokens`, read-only, and mapped where they can be.

        A caller that will look at only a few of these rows names them as `used`. The others may then go unchecked.
        """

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

    def pieces(self, parts: Parts = None) -> Iterator[Piece]:
        return (Piece(0, number, len(batch)) for number, batch in enumerate(self.batches))

    def arrays(
        self, piece: Piece, columns: Sequence[str], rows: slice = ALL_ROWS, used: Ints | None = None
    ) -> list[NDArray[Any]]:
        return [to_numbers(self.batches[piece.number][name])[rows] for name in columns]

    def records(self, parts: Parts = None) -> Iterator[pa.RecordBatch]:
        return iter(self.blocks)

    def moments(self) -> dict[str, Moments]:
        return self.summary.moments

    def counts(self) -> Counter[str]:
        return self.summary.counts

    def skipped(self) -> list[Skipped]:
        return []
