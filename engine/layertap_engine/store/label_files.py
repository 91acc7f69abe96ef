"""Keep labels in a store's labels/: a Parquet file that is named after its checksum, and an entry that commits it."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import count
from typing import cast

import msgspec
import numpy as np
import pyarrow as pa

from layertap_engine.config.names import find_name
from layertap_engine.system.ahead import ahead
from layertap_engine.system.errors import InputError, LayertapError, first_line
from layertap_engine.system.publish import remove_drafts
from layertap_kernels.ragged import offsets_of
from .claim import claim
from .contents import Contents
from .folder import StoreFolder
from .labelled import WithLabels, unwrapped
from .layout import LABELS, entries, last_number
from .manifest import LabelEntry, to_text
from .table_file import TableFile, open_table
from .tables import write_batches

_schemas: dict[str, pa.Schema] = {}


class LabelFile:
    def __init__(self, store: StoreFolder, entry: str) -> None:
        self._store, self._entry_name, self._entry = store, entry, _read_entry(store, entry)
        plans = [plan.checksum for plan in store.plans]
        if self._entry.follows not in plans:
            with store.reading(entry, _remedy(store, entry)):
                raise OSError("it is for other rows than the store has")
        self.name = f"{LABELS}/{self._entry.xxh3_128}.parquet"
        self.parts = store.parts_by_plan[plans.index(self._entry.follows)].stop
        self.columns = self._entry.columns

    @property
    def schema(self) -> pa.Schema:
        """A file is named after its checksum, so the schema of each name is looked up only once."""
        if self.name not in _schemas:
            _schemas[self.name] = self._file.schema
        return _schemas[self.name]

    def rows(self, columns: Sequence[str], parts: Sequence[int]) -> Iterator[pa.RecordBatch]:
        file = self._file
        if not self.is_intact:
            raise InputError(
                f"{self._store.path / self.name} fails its checksum. {_remedy(self._store, self._entry_name)}"
            )
        starts, groups = offsets_of([part.rows for part in self._store.manifest.parts]), offsets_of(file.lengths)

        def read(part: int) -> pa.RecordBatch:
            start, stop = starts[part : part + 2]
            first = min(int(np.searchsorted(groups, start, "right")), len(file.lengths)) - 1
            numbers = range(first, max(first + 1, int(np.searchsorted(groups, stop))))
            with self._reading():
                batch = pa.concat_batches([file.batch(number, columns) for number in numbers])
            return batch[start - groups[first] : stop - groups[first]]

        return ahead(read, parts, self._store.requests)

    @cached_property
    def is_intact(self) -> bool:
        return self._store.has_checksum(self.name, self._entry.xxh3_128)

    @cached_property
    def _file(self) -> TableFile:
        with self._reading():
            file, rows = open_table(self._store.storage, self.name), self._store.manifest.parts[: self.parts]
            if sum(file.lengths) != sum(part.rows for part in rows) or tuple(file.schema.names) != self.columns:
                raise OSError("it is damaged")
        return file

    def _reading(self) -> AbstractContextManager[None]:
        return self._store.reading(self.name, _remedy(self._store, self._entry_name))


def _remedy(store: StoreFolder, entry: str) -> str:
    return f"Restore it, or delete {store.path / entry} and run `layertap label` again."


def _read_entry(store: StoreFolder, name: str) -> LabelEntry:
    try:
        return msgspec.json.decode(store.storage.read(name), type=LabelEntry)
    except (OSError, msgspec.DecodeError):
        with store.reading(name, _remedy(store, name)):  # this is slow, and there may be hundreds of entries
            raise


def label_entries(store: StoreFolder) -> list[str]:
    return [name for name in entries(store.storage, LABELS) if name.endswith(".json")]


def with_stored_labels(store: StoreFolder, names: Sequence[str] | None = None) -> Contents:
    """With the labels that these entries commit, by default all. Of two columns of one name, the later counts."""
    names = label_entries(store) if names is None else names
    files = list(ahead(lambda name: LabelFile(store, name), names, store.requests))
    store.require_current()
    return WithLabels(store, *files) if files else store


def without_damaged_labels(contents: Contents, among: Collection[str]) -> Contents:
    """Leaves out the files that hold any of these columns and fail their checksum, so that they can be replaced."""
    inner, files = unwrapped(contents)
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
    """The batches hold a row for each of the store's. `seen` are the entries that the caller has taken into account.

    Of two writers at once, each gets an entry of its own. If they have a column in common, the later is refused.
    """
    storage = store.storage
    try:
        with claim(storage, shared=True):
            remove_drafts(storage.drafts, "labels.")
            with storage.draft(f"{LABELS}/labels.parquet") as draft:
                checksum = write_batches(draft, "parquet", batches)
                store.require_current()
                storage.put(f"{LABELS}/{checksum}.parquet", draft)
            entry = to_text(LabelEntry(checksum, tuple(columns), store.plans[-1].checksum))
            for name in (f"{LABELS}/{number:08d}.json" for number in count(last_number(list(seen)) + 1)):
                if storage.create_text(name, entry):
                    return
                rival = _read_entry(store, name)
                if not overwrite and (shared := [one for one in columns if find_name(one, rival.columns)]):
                    storage.delete([f"{LABELS}/{checksum}.parquet"] * (rival.xxh3_128 != checksum))
                    raise InputError(
                        f'Another run has meanwhile labelled {store.path} with "{shared[0]}". Give this column another '
                        "name, or replace that one with --overwrite."
                    )
    except OSError as error:
        raise LayertapError(f"Cannot write to {store.path}: {first_line(error)}. The store is as it was.") from error
