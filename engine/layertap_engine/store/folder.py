"""Read a store's files. They are opened one at a time, because there may be 100,000."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from layertap_engine.corpus.block import BlockSchema
from layertap_engine.corpus.corpus import Skipped
from layertap_engine.system.ahead import ahead
from layertap_engine.system.errors import InputError, first_line
from layertap_kernels.moments import Moments
from .contents import ALL_ROWS, Parts, Piece
from .layout import skipped_name
from .planned import PlannedStore
from .summary import Summary, moments_from_arrow
from .table_file import TableFile, open_table
from .tables import conformed, read_batches

_AHEAD_BYTES, _PIECE_BYTES = 256 << 20, 48 << 20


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
        return self._rows_file(self.widest_part).schema

    @cached_property
    def next_record(self) -> int:
        if self.manifest.next_record is not None:
            return self.manifest.next_record
        last = max(int(np.max(block["record"], initial=0)) for block in self.blocks(self.parts[-1]))
        return 1 + max([last, *(one.record for one in self.skipped())])

    def rows(self, columns: Sequence[str], *, mapped: bool = False, parts: Parts = None) -> Iterator[pa.RecordBatch]:
        schema = pa.schema(map(self.schema.field, columns)) if len(self.plans) > 1 else None

        def read(piece: Piece) -> pa.RecordBatch:
            file = self._rows_file(piece.part)
            own = ["record", *(name for name in columns if name in file.schema.names and name != "record")]
            with self.reading(self.file("rows", piece.part)):
                batch = file.batch(piece.number, own if schema else columns)
            batch = conformed(batch, schema) if schema else batch
            return batch if mapped else pa.concat_batches([batch])  # a copy

        widths = self.manifest.columns
        piece_bytes = _PIECE_BYTES * sum(widths.get(name, 0) for name in columns) // sum(widths.values())
        return ahead(read, self.pieces(parts), min(self.requests, _AHEAD_BYTES // (1 + piece_bytes)))

    def pieces(self, parts: Parts = None) -> Iterator[Piece]:
        parts = parts or self.parts
        for part, file in zip(parts, ahead(self._rows_file, parts, min(len(parts), self.requests)), strict=True):
            yield from (Piece(part, number, length) for number, length in enumerate(file.lengths))

    def arrays(self, piece: Piece, columns: Sequence[str], rows: slice = ALL_ROWS) -> list[NDArray[Any]]:
        file = self._rows_file(piece.part)
        with self.reading(self.file("rows", piece.part)):
            return file.arrays(piece.number, columns, rows)

    def records(self, parts: Parts = None) -> Iterator[pa.RecordBatch]:
        parts, schema = parts or self.parts, BlockSchema()
        if len(self.plans) > 1:
            schema.add(self.blocks(self.widest_part)[0])
        for blocks in ahead(self.blocks, parts, min(len(parts), self.requests)):
            yield from map(schema.conform, blocks) if len(self.plans) > 1 else blocks

    def blocks(self, part: int) -> list[pa.RecordBatch]:
        """A part's records, as they were written."""
        return self._whole(self.file("records", part), self.manifest.parts[part].records)

    def moments(self) -> dict[str, Moments]:
        total = Summary.empty(self.manifest.columns)
        names = (self.file("stats", part) for part in self.parts)
        for batches in ahead(lambda name: self._whole(name, len(total.moments)), names, self.requests):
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
        except (OSError, EOFError, pa.ArrowException, json.JSONDecodeError, msgspec.DecodeError) as error:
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

    def _rows_file(self, part: int) -> TableFile:
        if part not in self._rows_files:
            with self.reading(name := self.file("rows", part)):
                _check_length(sum((file := open_table(self.storage, name)).lengths), self.manifest.parts[part].rows)
            self._rows_files[part] = file
        return self._rows_files[part]

    def _whole(self, name: str, length: int) -> list[pa.RecordBatch]:
        with self.reading(name):
            batches = read_batches(self.storage.read(name))
            _check_length(sum(map(len, batches)), length)
        return batches


def _check_length(found: int, planned: int) -> None:
    if found != planned:
        raise OSError(f"it should hold {planned} rows")
