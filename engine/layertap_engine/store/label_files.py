"""Keep labels in a store's labels/: a Parquet file that is named after its checksum, and an entry that commits it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import count

import msgspec
import numpy as np
import pyarrow as pa

from layertap_engine.system.ahead import ahead
from layertap_engine.system.errors import InputError, LayertapError, first_line
from layertap_kernels.ragged import offsets_of
from .claim import claim
from .contents import Contents
from .folder import StoreFolder
from .labelled import WithLabels
from .layout import LABELS, entries, last_number
from .manifest import LabelEntry, to_text
from .table_file import TableFile, open_table
from .tables import write_batches


class LabelFile:
    def __init__(self, store: StoreFolder, entry: str) -> None:
        self._store = store
        self._remedy = f"Restore it, or delete {store.path / entry} and run `layertap label` again."
        with store.reading(entry, self._remedy):
            self._entry = msgspec.json.decode(store.storage.read(entry), type=LabelEntry)
            plans = [plan.checksum for plan in store.plans]
            if self._entry.follows not in plans:
                raise OSError("it is for other rows than the store has")
        self.name = f"{LABELS}/{self._entry.xxh3_128}.parquet"
        self.parts = store.parts_by_plan[plans.index(self._entry.follows)].stop
        self.columns = self._entry.columns

    @property
    def schema(self) -> pa.Schema:
        return self._file.schema

    def rows(self, columns: Sequence[str], parts: Sequence[int]) -> Iterator[pa.RecordBatch]:
        file = self._file
        starts, groups = offsets_of([part.rows for part in self._store.manifest.parts]), offsets_of(file.lengths)

        def read(part: int) -> pa.RecordBatch:
            start, stop = starts[part : part + 2]
            first = min(int(np.searchsorted(groups, start, "right")), len(file.lengths)) - 1
            numbers = range(first, max(first + 1, int(np.searchsorted(groups, stop))))
            with self._reading():
                batch = pa.concat_batches([file.batch(number, columns) for number in numbers])
            return batch[start - groups[first] : stop - groups[first]]

        return ahead(read, parts, self._store.requests)

    def is_intact(self) -> bool:
        return self._store.has_checksum(self.name, self._entry.xxh3_128)

    def require_intact(self) -> None:
        if not self.is_intact():
            raise InputError(f"{self._store.path / self.name} fails its checksum. {self._remedy}")

    @cached_property
    def _file(self) -> TableFile:
        with self._reading():
            file, rows = open_table(self._store.storage, self.name), self._store.manifest.parts[: self.parts]
            if sum(file.lengths) != sum(part.rows for part in rows) or tuple(file.schema.names) != self.columns:
                raise OSError("it is damaged")
        return file

    def _reading(self) -> AbstractContextManager[None]:
        return self._store.reading(self.name, self._remedy)


def with_stored_labels(store: StoreFolder, *, intact_only: bool = False) -> Contents:
    """Of two columns of one name, the later counts."""
    names = [name for name in entries(store.storage, LABELS) if name.endswith(".json")]
    files = list(ahead(lambda name: LabelFile(store, name), names, store.requests))
    contents: Contents = store
    for number, file in enumerate(files, 1):
        is_in_use = set(file.columns).difference(*(later.columns for later in files[number:]))
        if is_in_use and (not intact_only or file.is_intact()):
            contents = WithLabels(contents, file)
    return contents


def write_labels(store: StoreFolder, batches: Iterable[pa.RecordBatch], columns: Sequence[str]) -> None:
    """The batches hold a row for each of the store's. Of two writers at once, each gets an entry of its own."""
    storage = store.storage
    try:
        with claim(storage, shared=True), storage.draft(f"{LABELS}/labels.parquet") as draft:
            checksum = write_batches(draft, "parquet", batches)
            store.require_current()
            storage.put(f"{LABELS}/{checksum}.parquet", draft)
            entry = to_text(LabelEntry(checksum, tuple(columns), store.plans[-1].checksum))
            numbers = count(last_number(entries(storage, LABELS)) + 1)
            while not storage.create_text(f"{LABELS}/{next(numbers):08d}.json", entry):
                pass
    except OSError as error:
        raise LayertapError(f"Cannot write to {store.path}: {first_line(error)}. The store is as it was.") from error
