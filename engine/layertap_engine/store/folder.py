"""Read a store's files. They are opened one at a time, because there may be 100,000."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from layertap_engine.corpus.block import BlockSchema
from layertap_engine.corpus.corpus import Skipped
from layertap_engine.system.ahead import ahead
from layertap_engine.system.errors import InputError, first_line
from layertap_kernels.arrays import Ints
from layertap_kernels.moments import Moments
from .checks import Checks
from .contents import ALL_ROWS, Parts, Piece
from .layout import CHECKS, skipped_name
from .planned import PlannedStore
from .summary import Summary, moments_from_arrow
from .table_file import TableFile, open_table
from .tables import conformed, holding, read_batches

_AHEAD_BYTES, _PIECE_BYTES = 256 << 20, 48 << 20
_FEW_ROWS = 2000


class StoreFolder(PlannedStore):
    """An append may add columns or widen their types. So its parts have them all, and earlier ones are made to fit."""

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def requests(self) -> int:
        return self.storage.requests

    @property
    def widest_part(self) -> int:
        return self.parts_by_plan[-2 if self.plans[-1].is_pending else -1][0]

    @cached_property
    def schema(self) -> pa.Schema:
        widest = (file := self._rows_file(self.widest_part)).schema
        with self.reading(self.file("rows", self.widest_part)):
            file.batch(0, [])  # that checks the bytes of its schema
        may_be_rounded = any("double" in str(field.type) for field in widest)
        earlier = [parts for parts in self.parts_by_plan if may_be_rounded and parts[0] < self.widest_part]
        return holding(
            widest, [(self._rows_file(own[0]).schema, partial(self._as_written, parts=own)) for own in earlier]
        )

    @cached_property
    def _block_schema(self) -> BlockSchema:
        (schema := BlockSchema()).add(widest := self.blocks(self.widest_part)[0])
        if "double" in str(widest.schema.types):
            for parts in (parts for parts in self.parts_by_plan if parts[0] < self.widest_part):
                schema.add_source(self.blocks(parts[0])[0], partial(self.blocks_of, parts))
        return schema

    @cached_property
    def next_record(self) -> int:
        if self.manifest.next_record is not None:
            return self.manifest.next_record
        last = max(int(np.max(block["record"], initial=0)) for block in self.blocks(self.parts[-1]))
        return 1 + max([last, *(one.record for one in self.skipped())])

    def rows(self, columns: Sequence[str], *, mapped: bool = False, parts: Parts = None) -> Iterator[pa.RecordBatch]:
        if len(self.plans) == 1:
            return self._as_written(columns, mapped=mapped, parts=parts)
        schema = pa.schema(map(self.schema.field, columns))
        batches = self._as_written(list(dict.fromkeys(["record", *columns])), mapped=mapped, parts=parts)
        return (conformed(batch, schema) for batch in batches)

    def _as_written(
        self, columns: Sequence[str], *, mapped: bool = False, parts: Parts = None
    ) -> Iterator[pa.RecordBatch]:
        """Without the columns that were added after a part was written."""

        def read(piece: Piece) -> pa.RecordBatch:
            file = self._rows_file(piece.part)
            own = [name for name in columns if name in file.schema.names or len(self.plans) == 1]
            with self._reading_rows(piece.part, own):
                batch = file.batch(piece.number, own)
            return batch if mapped else pa.concat_batches([batch])  # a copy

        widths = self.manifest.columns
        piece_bytes = _PIECE_BYTES * sum(widths.get(name, 0) for name in columns) // sum(widths.values())
        # On a disk, a thread that checks the next piece while this one is in use pays only for large pieces.
        at_once = max(self.requests, 2 if piece_bytes > _PIECE_BYTES // 4 and self.manifest.rows > _FEW_ROWS else 1)
        return ahead(read, self.pieces(parts), min(at_once, _AHEAD_BYTES // (1 + piece_bytes)))

    def pieces(self, parts: Parts = None) -> Iterator[Piece]:
        parts = parts or self.parts
        for part, file in zip(parts, ahead(self._rows_file, parts, min(len(parts), self.requests)), strict=True):
            yield from (Piece(part, number, length) for number, length in enumerate(file.lengths))

    def arrays(
        self, piece: Piece, columns: Sequence[str], rows: slice = ALL_ROWS, used: Ints | None = None
    ) -> list[NDArray[Any]]:
        file = self._rows_file(piece.part)
        with self._reading_rows(piece.part, columns):
            return file.arrays(piece.number, columns, rows, used)

    def records(self, parts: Parts = None) -> Iterator[pa.RecordBatch]:
        blocks = self.blocks_of(parts or self.parts)
        yield from map(self._block_schema.conform, blocks) if len(self.plans) > 1 else blocks

    def blocks_of(self, parts: Sequence[int]) -> Iterator[pa.RecordBatch]:
        return chain.from_iterable(ahead(self.blocks, parts, min(len(parts), self.requests)))

    def blocks(self, part: int) -> list[pa.RecordBatch]:
        """A part's records, as they were written."""
        planned = self.manifest.parts[part]
        with self.reading(name := self.file("records", part)):
            return self._whole(name, planned.records, planned.records_xxh3_128)

    def moments(self) -> dict[str, Moments]:
        total = Summary.empty(self.manifest.columns)

        def read(part: int) -> list[pa.RecordBatch]:
            with self.reading(name := self.file("stats", part)):
                return self._whole(name, len(total.moments), self._checksum_of("stats", part))

        for batches in ahead(read, self.parts, self.requests):
            total.add(Summary(moments_from_arrow(pa.concat_batches(batches))))
        return total.moments

    def counts(self) -> Counter[str]:
        """Over the parts that are finished."""
        total: Counter[str] = Counter()
        finished = sorted({*self.parts} - {*self.missing_parts()})
        for marker in filter(None, ahead(self.read_marker, finished, self.requests)):
            total.update(marker.counts)
        return total

    def skipped(self) -> list[Skipped]:
        found, damaged = list[Skipped](), self.damaged_skips()
        for number in (number for number, plan in enumerate(self.plans) if plan.manifest.skipped):
            with self.reading(name := skipped_name(number)):
                if number in damaged:
                    raise OSError("it is damaged")
                found += (msgspec.convert(json.loads(line), Skipped) for line in self.storage.read(name).splitlines())
        return found

    @contextmanager
    def reading(self, name: str, remedy: str = "Run the same `layertap extract` to repair it.") -> Iterator[None]:
        """What is read counts only if the store is still the same afterwards."""
        try:
            yield
        except (OSError, EOFError, UnicodeError, pa.ArrowException, json.JSONDecodeError, msgspec.DecodeError) as error:
            self.require_current()
            folder, _, file = name.partition("/")
            if folder in ("rows", "stats") and not self.storage.exists(f"done/{file.partition('.')[0]}.json"):
                self.require_complete()
            raise InputError(f"Cannot read {self.path / name}: {first_line(error)}. {remedy}") from error
        self.require_current()

    @cached_property
    def _rows_files(self) -> dict[int, TableFile]:
        """Finding a file's columns costs more than reading a few hundred rows."""
        return {}

    @cached_property
    def _checks(self) -> dict[int, Checks]:
        return {}

    @cached_property
    def _passed_whole(self) -> set[int]:
        return set()

    def _rows_file(self, part: int) -> TableFile:
        if part not in self._rows_files:
            checks = self._checks.setdefault(part, Checks(self.storage, self.file(CHECKS, part)))
            with self.reading(name := self.file("rows", part)):
                file = open_table(self.storage, name, checks)
                _check_length(sum(file.lengths), self.manifest.parts[part].rows)
            self._rows_files[part] = file
        return self._rows_files[part]

    @contextmanager
    def _reading_rows(self, part: int, columns: Sequence[str]) -> Iterator[None]:
        """A part without checksums of its blocks is checked whole, before its vectors are first read."""
        with self.reading(name := self.file("rows", part)):
            is_unchecked = not (part in self._passed_whole or self._checks[part].exist)
            if is_unchecked and self.manifest.columns.keys() & columns:
                _check_sum(self.storage.checksum(name), self._checksum_of("rows", part))
                self._passed_whole.add(part)
            yield

    def _checksum_of(self, folder: Literal["rows", "stats"], part: int) -> str:
        if not (marker := self.read_marker(part)):
            raise OSError("its marker is damaged")
        return marker.files[folder].xxh3_128

    def _whole(self, name: str, length: int, checksum: str) -> list[pa.RecordBatch]:
        _check_sum(xxhash.xxh3_128_hexdigest(content := self.storage.read(name)), checksum)
        _check_length(sum(map(len, batches := read_batches(content))), length)
        return batches


def _check_sum(found: str, recorded: str) -> None:
    if found != recorded:
        raise OSError("it is damaged, and fails its checksum")


def _check_length(found: int, planned: int) -> None:
    if found != planned:
        raise OSError(f"it should hold {planned} rows")
