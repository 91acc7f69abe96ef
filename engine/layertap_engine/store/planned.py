"""Which of a store's planned files are there, and whole."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Self

import msgspec

from layertap_engine.storage.protocol import Storage
from layertap_engine.system.ahead import ahead
from layertap_engine.system.errors import InputError
from .layout import FOLDERS, part_name, plan_name, skipped_name
from .manifest import Marker, merged
from .plans import Plan, read_plans
from .table_file import open_table

_FEW_PARTS = 64
"""Listing a folder takes a request for each thousand files, so for fewer parts it is quicker to ask for each."""


class PlannedStore:
    """Finished or not."""

    def __init__(self, storage: Storage, plans: Sequence[Plan], pending: Plan | None = None) -> None:
        self.storage, self.path, self.plans = storage, storage.absolute, tuple(plans)
        self.pending = pending
        """An unfinished append that is left out of `plans`."""
        self.manifest = merged([plan.manifest for plan in plans])
        self.parts = range(len(self.manifest.parts))
        ends = accumulate((len(plan.manifest.parts) for plan in plans), initial=0)
        self.parts_by_plan = [range(*bounds) for bounds in pairwise(ends)]
        self._stamp = plans[-1].stamp

    @classmethod
    def open(cls, storage: Storage, remedy: str = "Give the folder that `layertap extract -o` wrote.") -> Self:
        """As readers see it: without an unfinished append."""
        plans = read_plans(storage, remedy)
        return cls(storage, plans[:-1], plans[-1]) if plans[-1].is_pending else cls(storage, plans)

    def with_pending(self) -> Self:
        """As those see it who are appending."""
        return type(self)(self.storage, [*self.plans, self.pending]) if self.pending else self

    def file(self, folder: str, part: int) -> str:
        return part_name(folder, part, self.manifest.file_format)

    def marker(self, part: int) -> Marker | None:
        """A part's marker, if the part is committed as it was planned, and its files are all there."""
        marker = self.read_marker(part)
        files = marker.files.items() if marker else ()
        return marker if all(self.storage.size(self.file(name, part)) == file.bytes for name, file in files) else None

    def read_marker(self, part: int) -> Marker | None:
        """The same, without a look at its files."""
        try:
            marker = msgspec.json.decode(self.storage.read(self.file("done", part)), type=Marker)
        except (FileNotFoundError, RecursionError, UnicodeError, msgspec.DecodeError):
            return None
        return marker if marker.files["records"].xxh3_128 == self.manifest.parts[part].records_xxh3_128 else None

    def missing_parts(self, among: Iterable[int] | None = None) -> list[int]:
        """In a large remote store, this goes by listings alone."""
        parts = list(self.parts if among is None else among)
        if self.storage.is_local or len(parts) <= _FEW_PARTS:
            markers = ahead(self.marker, parts, self.storage.requests)
            return [part for part, marker in zip(parts, markers, strict=True) if marker is None]
        listed = set[str]().union(*ahead(self.storage.sizes, FOLDERS, len(FOLDERS)))
        return [part for part in parts if not all(self.file(folder, part) in listed for folder in FOLDERS)]

    def damaged_parts(self, among: Iterable[int] | None = None) -> list[int]:
        """Those that have a marker, and whose files are gone, or do not match it or the plan. Reads every byte."""
        storage = self.storage

        def is_damaged(part: int) -> bool:
            if not storage.exists(self.file("done", part)):
                return False
            if not (marker := self.marker(part)):
                return True
            if not all(self.has_checksum(self.file(name, part), file.xxh3_128) for name, file in marker.files.items()):
                return True
            return sum(open_table(storage, self.file("rows", part)).lengths) != self.manifest.parts[part].rows

        parts = list(self.parts if among is None else among)
        verdicts = ahead(is_damaged, parts, min(4, storage.requests))
        return [part for part, damaged in zip(parts, verdicts, strict=True) if damaged]

    def damaged_records(self, parts: Sequence[int]) -> list[int]:
        """Those of `parts` whose records are not as they were planned."""

        def is_intact(part: int) -> bool:
            return self.has_checksum(self.file("records", part), self.manifest.parts[part].records_xxh3_128)

        verdicts = ahead(is_intact, parts, self.storage.requests)
        return [part for part, intact in zip(parts, verdicts, strict=True) if not intact]

    def damaged_skips(self) -> list[int]:
        """The plans whose list of skipped records is. Format 1 has only the count to go by."""

        def is_intact(number: int) -> bool:
            name, manifest = skipped_name(number), self.plans[number].manifest
            if manifest.skipped_xxh3_128:
                return self.has_checksum(name, manifest.skipped_xxh3_128)
            return self.storage.exists(name) and self.storage.read(name).count(b"\n") == manifest.skipped

        return [number for number, plan in enumerate(self.plans) if plan.manifest.skipped and not is_intact(number)]

    def require_complete(self) -> None:
        if missing := self.missing_parts():
            raise InputError(
                f"{self.path} is unfinished: {len(missing)} of its {len(self.parts)} parts are missing. "
                "Run the same `layertap extract` again to finish it, or wait for its other shards."
            )

    def require_current(self) -> None:
        """What was read or computed for this store must never be paired with one that has replaced it."""
        if (stamp := self.storage.stamp(plan_name(len(self.plans) - 1))) != self._stamp:
            now = read_plans(self.storage, "Open it again.")[: len(self.plans)] if stamp else []
            if [plan.checksum for plan in now] != [plan.checksum for plan in self.plans]:
                raise InputError(f"{self.path} has been replaced or removed since it was opened. Open it again.")
            self._stamp = stamp

    def has_checksum(self, name: str, checksum: str) -> bool:
        try:
            return self.storage.checksum(name) == checksum
        except (FileNotFoundError, IsADirectoryError):
            return False
