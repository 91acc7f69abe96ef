"""Add columns of labels to a store without rewriting its rows.

Labels are held in memory, or kept in the store's labels/ folder. There, each run of `layertap label` writes a Parquet
file that is named after its checksum, and then commits it by creating a numbered JSON file, called an entry.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count, groupby
from typing import Any, Protocol, cast

import msgspec
import numpy as np
import pyarrow as pa

from layertap_engine.config.choices import find_name
from layertap_engine.system.cpus import map_ahead
from layertap_engine.system.errors import InputError, LayertapError, first_line
from layertap_engine.system.files import remove_drafts
from layertap_kernels.ragged import offsets_of
from .contents import Contents, Parts
from .folder import StoreFolder
from .layout import LABELS, last_number, list_entries
from .manifest import LabelEntry, to_json
from .table_file import TableFile, open_table
from .tables import RowReader, avoid_rounding, cast_to_schema, merge_schemas, write_batches
from .writing import claim

_schemas_by_file: dict[str, pa.Schema] = {}
"""A file is named after its checksum, so a name always has the same schema, and that needs to be read only once."""


class LabelSource(Protocol):
    """Columns of labels, with a row for each row of a store's first parts."""

    @property
    def columns(self) -> Sequence[str]: ...

    @property
    def schema(self) -> pa.Schema: ...

    @property
    def parts(self) -> int:
        """The number of parts that have these labels. Parts that were appended later do not."""

    def rows(self, columns: Sequence[str], parts: Sequence[int]) -> Iterator[pa.RecordBatch]:
        """Yield these columns for each of the parts."""


@dataclass(frozen=True)
class LabelsInMemory:
    batches: list[pa.RecordBatch]
    """The labels of each part."""

    @property
    def columns(self) -> Sequence[str]:
        return list(self.schema.names)

    @property
    def schema(self) -> pa.Schema:
        return self.batches[0].schema

    @property
    def parts(self) -> int:
        return len(self.batches)

    def rows(self, columns: Sequence[str], parts: Sequence[int]) -> Iterator[pa.RecordBatch]:
        return (self.batches[part].select(columns) for part in parts)


class LabelFile:
    """The labels that one entry in a store's labels/ folder commits."""

    def __init__(self, store: StoreFolder, entry_name: str) -> None:
        self._store = store
        self._entry = _read_entry(store, entry_name)
        self._remedy = _remedy(store, entry_name)
        plans = [plan.checksum for plan in store.plans]
        if self._entry.follows not in plans:
            with store.reading(entry_name, self._remedy):
                raise OSError("it is for other rows than the store has")
        self.name = _file_name(self._entry.xxh3_128)
        self.parts = store.parts_by_plan[plans.index(self._entry.follows)].stop
        self.columns = self._entry.columns

    @property
    def schema(self) -> pa.Schema:
        if self.name not in _schemas_by_file:
            _schemas_by_file[self.name] = self._file.schema
        return _schemas_by_file[self.name]

    def rows(self, columns: Sequence[str], parts: Sequence[int]) -> Iterator[pa.RecordBatch]:
        file = self._file
        if not self.is_intact:
            raise InputError(f"{self._store.path / self.name} fails its checksum. {self._remedy}")
        part_starts = offsets_of([part.rows for part in self._store.manifest.parts])
        group_starts = offsets_of(file.lengths)

        def read(part: int) -> pa.RecordBatch:
            """Read the row groups that overlap the part, or one if the part is empty, and cut out its rows."""
            start, stop = part_starts[part : part + 2]
            first = min(int(np.searchsorted(group_starts, start, "right")), len(file.lengths)) - 1
            end = max(first + 1, int(np.searchsorted(group_starts, stop)))
            with self._reading():
                batch = pa.concat_batches([file.batch(group, columns) for group in range(first, end)])
            return batch[start - group_starts[first] : stop - group_starts[first]]

        return map_ahead(read, parts, self._store.requests)

    @cached_property
    def is_intact(self) -> bool:
        return self._store.has_checksum(self.name, self._entry.xxh3_128)

    @cached_property
    def _file(self) -> TableFile:
        rows = sum(part.rows for part in self._store.manifest.parts[: self.parts])
        with self._reading():
            file = open_table(self._store.storage, self.name)
            if sum(file.lengths) != rows or tuple(file.schema.names) != self.columns:
                raise OSError("it is damaged")
        return file

    def _reading(self) -> AbstractContextManager[None]:
        return self._store.reading(self.name, self._remedy)


class WithLabels:
    """The `Contents` of a store, with columns of labels added to its rows.

    Parts that were appended after a column was added have nulls in it, unless their input had a column of that name.
    """

    def __init__(self, contents: Contents, *sources: LabelSource) -> None:
        """`contents` may already have labels. If two columns have the same name, the later one is used."""
        self.inner, earlier = split_labels(contents)
        self._source_by_column: dict[str, LabelSource] = {}
        for source in (*earlier, *sources):
            for name in source.columns:
                self._source_by_column.pop(name, None)  # so that a replaced column moves to the end
                self._source_by_column[name] = source
        self.sources = list({id(source): source for source in self._source_by_column.values()}.values())

    def __getattr__(self, name: str) -> Any:
        """Take everything but the schema and the rows from the store itself."""
        if name == "inner":  # it is not yet set while the object is being unpickled
            raise AttributeError(name)
        return getattr(self.inner, name)

    @cached_property
    def schema(self) -> pa.Schema:
        sources = self._source_by_column
        part_count = len(self.inner.manifest.parts)
        stored = self.inner.schema
        # A mixed column comes from the labels in the first parts, and from an append's input in the later ones.
        mixed = [name for name, source in sources.items() if source.parts < part_count and name in stored.names]
        kept = pa.schema(field for field in stored if field.name in mixed or field.name not in sources)
        labels = pa.schema(source.schema.field(name) for name, source in sources.items())
        schema = merge_schemas([kept, labels])
        for name in mixed:
            source = sources[name]
            read_labels = partial(source.rows, parts=range(source.parts))
            read_appended = partial(self.inner.rows, parts=range(source.parts, part_count))
            schema = avoid_rounding(
                schema,
                [(pa.schema([labels.field(name)]), read_labels), (pa.schema([stored.field(name)]), read_appended)],
            )
        return schema

    def rows(self, columns: Sequence[str], *, mapped: bool = False, parts: Parts = None) -> Iterator[pa.RecordBatch]:
        sources = {name: self._source_by_column[name] for name in columns if name in self._source_by_column}
        if not sources:
            yield from self.inner.rows(columns, mapped=mapped, parts=parts)
            return
        schema = pa.schema(map(self.schema.field, columns))

        def labels_in(part: int) -> list[str]:
            return [name for name, source in sources.items() if part < source.parts]

        for labels, group in groupby(parts or range(len(self.inner.manifest.parts)), labels_in):
            group_parts = list(group)
            names_by_source: dict[int, list[str]] = {}
            for name in labels:
                names_by_source.setdefault(id(sources[name]), []).append(name)
            readers = [RowReader(sources[names[0]].rows(names, group_parts)) for names in names_by_source.values()]
            # If only labels are wanted, the store's smallest column is read to learn the length of each chunk.
            stored = [name for name in columns if name not in labels and name in self.inner.schema.names]
            for batch in self.inner.rows(stored or ["segment"], mapped=mapped, parts=group_parts):
                tables = [batch, *(reader.take(len(batch)) for reader in readers)]
                arrays = {name: table[name] for table in tables for name in table.schema.names}
                yield cast_to_schema(pa.RecordBatch.from_pydict(arrays), schema)


def split_labels(contents: Contents) -> tuple[Contents, list[LabelSource]]:
    """Return the contents without their labels, and the sources of the labels that are in use, the oldest first."""
    return (contents.inner, contents.sources) if isinstance(contents, WithLabels) else (contents, [])


def label_columns(contents: Contents) -> list[str]:
    """Return the names of the columns that were added after extraction. Only those may be replaced."""
    _, sources = split_labels(contents)
    return list(dict.fromkeys(name for source in sources for name in source.columns))


def label_entries(store: StoreFolder) -> list[str]:
    """Return the names of the store's entries, the oldest first."""
    return [name for name in list_entries(store.storage, LABELS) if name.endswith(".json")]


def with_stored_labels(store: StoreFolder, names: Sequence[str] | None = None) -> Contents:
    """Return the store with the labels that the named entries commit. By default, all its entries are used."""
    names = label_entries(store) if names is None else names
    files = list(map_ahead(lambda name: LabelFile(store, name), names, store.requests))
    store.require_current()
    return WithLabels(store, *files) if files else store


def without_damaged_labels(contents: Contents, among: Collection[str]) -> Contents:
    """Leave out each file of labels that has any of these columns and is damaged, so that they can be replaced."""
    inner, files = split_labels(contents)
    kept = [
        file
        for file in cast(list[LabelFile], files)
        if not any(find_name(name, file.columns) for name in among) or file.is_intact
    ]
    return WithLabels(inner, *kept) if kept else inner


def write_labels(
    store: StoreFolder,
    batches: Iterable[pa.RecordBatch],
    columns: Sequence[str],
    seen: Sequence[str],
    *,
    overwrite: bool,
) -> None:
    """Write and commit a file of labels. The batches must have a row for each row of the store.

    `seen` are the entries that the caller has already taken into account. If two processes write at once, each gets an
    entry of its own. If they have a column in common, the later one is refused, unless it may `overwrite`.
    """
    storage = store.storage
    try:
        with claim(storage, shared=True):
            remove_drafts(storage.drafts, "labels.")
            with storage.draft(f"{LABELS}/labels.parquet") as draft:
                checksum = write_batches(draft, "parquet", batches)
                store.require_current()
                storage.put(_file_name(checksum), draft)
            entry = to_json(LabelEntry(checksum, tuple(columns), store.plans[-1].checksum))
            for number in count(last_number(list(seen)) + 1):
                entry_name = f"{LABELS}/{number:08d}.json"
                if storage.create_text(entry_name, entry):
                    return
                other = _read_entry(store, entry_name)
                shared = [name for name in columns if find_name(name, other.columns)]
                if shared and not overwrite:
                    if other.xxh3_128 != checksum:
                        storage.delete([_file_name(checksum)])
                    raise InputError(
                        f'Another run has meanwhile labelled {store.path} with "{shared[0]}". Give this column another '
                        "name, or replace that one with --overwrite."
                    )
    except OSError as error:
        raise LayertapError(f"Cannot write to {store.path}: {first_line(error)}. The store is as it was.") from error


def _file_name(checksum: str) -> str:
    return f"{LABELS}/{checksum}.parquet"


def _remedy(store: StoreFolder, entry_name: str) -> str:
    return f"Restore it, or delete {store.path / entry_name} and run `layertap label` again."


def _read_entry(store: StoreFolder, name: str) -> LabelEntry:
    try:
        return msgspec.json.decode(store.storage.read(name), type=LabelEntry)
    except (OSError, msgspec.DecodeError):
        # `reading` is entered only after an error, because it is slow and there may be hundreds of entries.
        with store.reading(name, _remedy(store, name)):
            raise
