"""Read a store's files, and verify what is read. Files are opened one at a time, because there may be 100,000."""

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
from layertap_engine.storage.storage import Storage
from layertap_engine.system.cpus import map_ahead
from layertap_engine.system.errors import InputError, first_line
from layertap_kernels.moments import Moments
from .checks import Checks
from .contents import ALL_ROWS, Parts, StoredChunk, Summary, moments_from_arrow
from .layout import CHECKS, skipped_name
from .state import Plan, StoreState
from .table_file import TableFile, open_table
from .tables import avoid_rounding, cast_to_schema, read_batches


class StoreFolder(StoreState):
    """The `Contents` of a store on a disk or in object storage.

    An append may add columns or widen their types. The parts of the last append therefore have the widest schema, and
    earlier parts are cast to it as they are read.
    """

    def __init__(self, storage: Storage, plans: Sequence[Plan], pending: Plan | None = None) -> None:
        super().__init__(storage, plans, pending)
        self._rows_files: dict[int, TableFile] = {}
        """The files are cached by part, because finding their columns costs more than reading a few hundred rows."""
        self._checks: dict[int, Checks] = {}
        self._verified_whole: set[int] = set()
        """The parts without page checksums whose whole file of rows has been verified."""

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def requests(self) -> int:
        return self.storage.requests

    @property
    def widest_part(self) -> int:
        """A part that has the widest schema: the first of the last plan that is not pending."""
        return self.parts_by_plan[-2 if self.plans[-1].is_pending else -1][0]

    @property
    def _parts_by_earlier_plan(self) -> list[range]:
        return [parts for parts in self.parts_by_plan if parts[0] < self.widest_part]

    @cached_property
    def schema(self) -> pa.Schema:
        file = self._rows_file(self.widest_part)
        with self.reading(self.file("rows", self.widest_part)):
            file.batch(0, [])  # reading no columns verifies the bytes of the schema
        if not _has_doubles(file.schema):
            return file.schema
        sources = [
            (self._rows_file(parts[0]).schema, partial(self._rows_as_written, parts=parts))
            for parts in self._parts_by_earlier_plan
        ]
        return avoid_rounding(file.schema, sources)

    @cached_property
    def _block_schema(self) -> BlockSchema:
        schema = BlockSchema()
        widest = self.blocks(self.widest_part)[0]
        schema.add(widest)
        if _has_doubles(widest.schema):
            for parts in self._parts_by_earlier_plan:
                schema.add_source(self.blocks(parts[0])[0], partial(self.blocks_of, parts))
        return schema

    @cached_property
    def next_record(self) -> int:
        if self.manifest.next_record is not None:
            return self.manifest.next_record
        # Format 1 does not record the number, so it is found from the last part and the skipped records.
        last = max(int(np.max(block["record"], initial=0)) for block in self.blocks(self.parts[-1]))
        return 1 + max([last, *(one.record for one in self.skipped())])

    def rows(self, columns: Sequence[str], *, mapped: bool = False, parts: Parts = None) -> Iterator[pa.RecordBatch]:
        if len(self.plans) == 1:
            return self._rows_as_written(columns, mapped=mapped, parts=parts)
        schema = pa.schema(map(self.schema.field, columns))
        # `record` is read too, because an early part may have none of the columns.
        batches = self._rows_as_written(list(dict.fromkeys(["record", *columns])), mapped=mapped, parts=parts)
        return (cast_to_schema(batch, schema) for batch in batches)

    def _rows_as_written(
        self, columns: Sequence[str], *, mapped: bool = False, parts: Parts = None
    ) -> Iterator[pa.RecordBatch]:
        """Yield the rows of each chunk in its own types, without the columns that later appends added."""

        def read(chunk: StoredChunk) -> pa.RecordBatch:
            file = self._rows_file(chunk.part)
            present = [name for name in columns if name in file.schema.names or len(self.plans) == 1]
            with self._reading_rows(chunk.part, present):
                batch = file.batch(chunk.number, present)
            return batch if mapped else pa.concat_batches([batch])  # this makes a copy

        return map_ahead(read, self.chunks(parts), self.requests)

    def chunks(self, parts: Parts = None) -> Iterator[StoredChunk]:
        parts = parts or self.parts
        files = map_ahead(self._rows_file, parts, min(len(parts), self.requests))
        for part, file in zip(parts, files, strict=True):
            for number, length in enumerate(file.lengths):
                yield StoredChunk(part, number, length)

    def arrays(self, chunk: StoredChunk, columns: Sequence[str], rows: slice = ALL_ROWS) -> list[NDArray[Any]]:
        file = self._rows_file(chunk.part)
        with self._reading_rows(chunk.part, columns):
            return file.arrays(chunk.number, columns, rows)

    def records(self, parts: Parts = None) -> Iterator[pa.RecordBatch]:
        blocks = self.blocks_of(parts or self.parts)
        yield from map(self._block_schema.conform, blocks) if len(self.plans) > 1 else blocks

    def blocks(self, part: int) -> list[pa.RecordBatch]:
        """Return the records of one part, in the schema in which they were written."""
        planned = self.manifest.parts[part]
        name = self.file("records", part)
        with self.reading(name):
            return self._read_whole(name, planned.records, planned.records_xxh3_128)

    def blocks_of(self, parts: Sequence[int]) -> Iterator[pa.RecordBatch]:
        """Yield the records of several parts, each in the schema in which it was written."""
        return chain.from_iterable(map_ahead(self.blocks, parts, min(len(parts), self.requests)))

    def moments(self) -> dict[str, Moments]:
        total = Summary.empty(self.manifest.columns)

        def read(part: int) -> list[pa.RecordBatch]:
            name = self.file("stats", part)
            with self.reading(name):
                return self._read_whole(name, len(total.moments), self._recorded_checksum("stats", part))

        for batches in map_ahead(read, self.parts, self.requests):
            total.add(Summary(moments_from_arrow(pa.concat_batches(batches))))
        return total.moments

    def counts(self) -> Counter[str]:
        """Add up the counts of the parts that are finished."""
        total: Counter[str] = Counter()
        finished = sorted(set(self.parts) - set(self.missing_parts()))
        for marker in map_ahead(self.read_marker, finished, self.requests):
            if marker:
                total.update(marker.counts)
        return total

    def skipped(self) -> list[Skipped]:
        skipped: list[Skipped] = []
        damaged = self.damaged_skips()
        for number, plan in enumerate(self.plans):
            if not plan.manifest.skipped:
                continue
            name = skipped_name(number)
            with self.reading(name):
                if number in damaged:
                    raise OSError("it is damaged")
                skipped += (msgspec.convert(json.loads(line), Skipped) for line in self.storage.read(name).splitlines())
        return skipped

    @contextmanager
    def reading(self, name: str, remedy: str = "Run the same `layertap extract` to repair it.") -> Iterator[None]:
        """Wrap every read of a file in this, to get an error that names the file and the remedy if the read fails.

        It also raises an error if the store was replaced during the read.
        """
        try:
            yield
        except (OSError, EOFError, UnicodeError, pa.ArrowException, json.JSONDecodeError, msgspec.DecodeError) as error:
            self.require_current()
            folder, _, file = name.partition("/")
            if folder in ("rows", "stats") and not self.storage.exists(f"done/{file.partition('.')[0]}.json"):
                self.require_complete()  # the part is unfinished, not damaged
            raise InputError(f"Cannot read {self.path / name}: {first_line(error)}. {remedy}") from error
        self.require_current()

    def _rows_file(self, part: int) -> TableFile:
        if part not in self._rows_files:
            checks = self._checks.setdefault(part, Checks(self.storage, self.file(CHECKS, part)))
            name = self.file("rows", part)
            with self.reading(name):
                file = open_table(self.storage, name, checks)
                _check_length(sum(file.lengths), self.manifest.parts[part].rows)
            self._rows_files[part] = file
        return self._rows_files[part]

    @contextmanager
    def _reading_rows(self, part: int, columns: Sequence[str]) -> Iterator[None]:
        """Wrap a read of a part's rows. A part without page checksums is verified whole before its vectors are read."""
        name = self.file("rows", part)
        with self.reading(name):
            is_unverified = not (part in self._verified_whole or self._checks[part].exist)
            if is_unverified and self.manifest.columns.keys() & columns:
                _check_checksum(self.storage.checksum(name), self._recorded_checksum("rows", part))
                self._verified_whole.add(part)
            yield

    def _recorded_checksum(self, folder: Literal["rows", "stats"], part: int) -> str:
        marker = self.read_marker(part)
        if not marker:
            raise OSError("its marker is damaged")
        return marker.files[folder].xxh3_128

    def _read_whole(self, name: str, length: int, checksum: str) -> list[pa.RecordBatch]:
        """Read a whole file, which must have this many rows and this checksum."""
        content = self.storage.read(name)
        _check_checksum(xxhash.xxh3_128_hexdigest(content), checksum)
        batches = read_batches(content)
        _check_length(sum(map(len, batches)), length)
        return batches


def _has_doubles(schema: pa.Schema) -> bool:
    """Return whether any column is or contains float64. Only a cast to that type can round an earlier part's values."""
    return any("double" in str(kind) for kind in schema.types)


def _check_checksum(found: str, recorded: str) -> None:
    if found != recorded:
        raise OSError("it is damaged, and fails its checksum")


def _check_length(found: int, planned: int) -> None:
    if found != planned:
        raise OSError(f"it should hold {planned} rows")
