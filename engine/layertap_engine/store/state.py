"""Find out what state a store is in: what it is planned to hold, and which of its parts are finished and intact.

A plan lists parts before any of them is computed. A store has one plan in its manifest, and one more for each append.
"""

import os
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import msgspec

from layertap_engine.storage.storage import Storage
from layertap_engine.system.cpus import map_ahead
from layertap_engine.system.errors import InputError, first_line
from .layout import (
    APPENDS,
    MANIFEST,
    REQUIRED_FOLDERS,
    commit_name,
    has_parts,
    last_number,
    list_entries,
    part_name,
    plan_name,
    skipped_name,
)
from .manifest import CHECKSUM_KEY, FORMAT_VERSION, Manifest, Marker, checksum_of, from_json, merge_manifests
from .table_file import open_table

_FEW_PARTS = 64
"""Listing a folder takes a request for each thousand files. Up to this many parts, it is quicker to ask for each."""
_REBUILD = "Restore it, or run `layertap extract` again with --overwrite."


class DamagedManifest(InputError):
    """The folder is a store, but one of its plans cannot be used. Unlike any other folder, it may be overwritten."""


class Plan(NamedTuple):
    """The manifest of a store or of one append, as it was read from its file."""

    manifest: Manifest
    checksum: str
    stamp: object
    """The `Storage.stamp` of the file, taken before it was read."""
    is_pending: bool = False
    """Whether this is an append that has not been committed. Only the last plan can be pending."""


class StoreState:
    """A store's plans and the state of its parts. The store need not be finished."""

    def __init__(self, storage: Storage, plans: Sequence[Plan], pending: Plan | None = None) -> None:
        self.storage = storage
        self.path = storage.absolute
        self.plans = tuple(plans)
        self.pending = pending
        """The plan of an unfinished append, if one was left out of `plans`."""
        self.manifest = merge_manifests([plan.manifest for plan in plans])
        self.parts = range(len(self.manifest.parts))
        bounds = accumulate((len(plan.manifest.parts) for plan in plans), initial=0)
        self.parts_by_plan = [range(start, stop) for start, stop in pairwise(bounds)]
        self._stamp = plans[-1].stamp

    @classmethod
    def open(cls, storage: Storage, remedy: str = "Give the folder that `layertap extract -o` wrote.") -> Self:
        """Open the store as readers see it, without any unfinished append. `remedy` is shown if there is no store."""
        plans = read_plans(storage, remedy)
        return cls(storage, plans[:-1], plans[-1]) if plans[-1].is_pending else cls(storage, plans)

    def with_pending(self) -> Self:
        """Return the store as the writers of an append see it, with the parts of that unfinished append."""
        return type(self)(self.storage, [*self.plans, self.pending]) if self.pending else self

    def file(self, folder: str, part: int) -> str:
        """Return the name of a part's file in one of the store's folders."""
        return part_name(folder, part, self.manifest.file_format)

    def marker(self, part: int) -> Marker | None:
        """Return a part's marker if the part is finished, which needs all its files to have their recorded sizes."""
        marker = self.read_marker(part)
        if not marker:
            return None
        files = marker.files.items()
        is_finished = all(self.storage.size(self.file(folder, part)) == file.bytes for folder, file in files)
        return marker if is_finished else None

    def read_marker(self, part: int) -> Marker | None:
        """Return a part's marker without checking its files, or None if it is missing, garbled or for other records."""
        try:
            marker = msgspec.json.decode(self.storage.read(self.file("done", part)), type=Marker)
        except (FileNotFoundError, RecursionError, UnicodeError, msgspec.DecodeError):
            return None
        return marker if marker.files["records"].xxh3_128 == self.manifest.parts[part].records_xxh3_128 else None

    def missing_parts(self, among: Iterable[int] | None = None) -> list[int]:
        """Return the parts that are not finished. For a large remote store, only the names of files are checked."""
        parts = list(self.parts if among is None else among)
        if self.storage.is_local or len(parts) <= _FEW_PARTS:
            markers = map_ahead(self.marker, parts, self.storage.requests)
            return [part for part, marker in zip(parts, markers, strict=True) if marker is None]
        names: set[str] = set()
        for listing in map_ahead(self.storage.sizes, REQUIRED_FOLDERS, len(REQUIRED_FOLDERS)):
            names.update(listing)
        return [part for part in parts if not all(self.file(folder, part) in names for folder in REQUIRED_FOLDERS)]

    def damaged_parts(self, among: Iterable[int] | None = None) -> list[int]:
        """Return the parts that have a marker, but whose files do not match it or the plan. This reads every byte."""
        storage = self.storage

        def is_damaged(part: int) -> bool:
            if not storage.exists(self.file("done", part)):
                return False
            marker = self.marker(part)
            if not marker:
                return True
            for folder, file in marker.files.items():
                if not self.has_checksum(self.file(folder, part), file.xxh3_128):
                    return True
            return sum(open_table(storage, self.file("rows", part)).lengths) != self.manifest.parts[part].rows

        parts = list(self.parts if among is None else among)
        verdicts = map_ahead(is_damaged, parts, min(4, storage.requests))
        return [part for part, damaged in zip(parts, verdicts, strict=True) if damaged]

    def damaged_records(self, parts: Sequence[int]) -> list[int]:
        """Return the parts, among those given, whose file in records/ is missing or differs from the planned one."""

        def is_intact(part: int) -> bool:
            return self.has_checksum(self.file("records", part), self.manifest.parts[part].records_xxh3_128)

        verdicts = map_ahead(is_intact, parts, self.storage.requests)
        return [part for part, intact in zip(parts, verdicts, strict=True) if not intact]

    def damaged_skips(self) -> list[int]:
        """Return the numbers of the plans whose `skipped.jsonl` is damaged."""

        def is_intact(number: int) -> bool:
            name = skipped_name(number)
            manifest = self.plans[number].manifest
            if manifest.skipped_xxh3_128:
                return self.has_checksum(name, manifest.skipped_xxh3_128)
            # Format 1 records no checksum, so only the number of lines can be checked.
            return self.storage.exists(name) and self.storage.read(name).count(b"\n") == manifest.skipped

        return [number for number, plan in enumerate(self.plans) if plan.manifest.skipped and not is_intact(number)]

    def require_complete(self) -> None:
        if missing := self.missing_parts():
            raise InputError(
                f"{self.path} is unfinished: {len(missing)} of its {len(self.parts)} parts are missing. "
                "Run the same `layertap extract` again to finish it, or wait for its other shards."
            )

    def require_current(self) -> None:
        """Raise an error if the store has been replaced since it was opened, so that two stores are never mixed."""
        stamp = self.storage.stamp(plan_name(len(self.plans) - 1))
        if stamp == self._stamp:
            return
        current = read_plans(self.storage, "Open it again.")[: len(self.plans)] if stamp else []
        if [plan.checksum for plan in current] != [plan.checksum for plan in self.plans]:
            raise InputError(f"{self.path} has been replaced or removed since it was opened. Open it again.")
        self._stamp = stamp

    def has_checksum(self, name: str, checksum: str) -> bool:
        try:
            return self.storage.checksum(name) == checksum
        except (FileNotFoundError, IsADirectoryError):
            return False


def read_plans(storage: Storage, remedy: str) -> list[Plan]:
    """Read all of a store's plans, and check that they follow each other and that no part lies past the last."""
    path = storage.path
    plans = [_read_plan(storage, 0, remedy)]
    append_files = list_entries(storage, APPENDS)
    appends = range(1, last_number(append_files) + 1)
    plans += map_ahead(lambda number: _read_plan(storage, number, remedy), appends, storage.requests)
    for number in appends:
        if plans[number].manifest.follows != plans[number - 1].checksum:
            raise DamagedManifest(f"{path / plan_name(number)} belongs to another store. {_REBUILD}")
    if appends and read_commit(storage, appends[-1]) != plans[-1].checksum:
        plans[-1] = plans[-1]._replace(is_pending=True)

    next_part = sum(len(plan.manifest.parts) for plan in plans)
    unplanned = [part_name(folder, next_part, plans[0].manifest.file_format) for folder in REQUIRED_FOLDERS]
    if any(map_ahead(storage.exists, unplanned, storage.requests)):
        if list_entries(storage, APPENDS) != append_files:  # an append has begun since the listing
            return read_plans(storage, remedy)
        raise DamagedManifest(f"{path / MANIFEST} is damaged: the store has parts that it does not list. {_REBUILD}")
    return plans


def read_commit(storage: Storage, number: int) -> str | None:
    """Return the text of the file that commits an append, or None if there is no such file."""
    try:
        return storage.read(commit_name(number)).decode(errors="replace").strip()
    except FileNotFoundError:
        return None


def _read_plan(storage: Storage, number: int, remedy: str) -> Plan:
    path = storage.path
    name = plan_name(number)
    try:
        stamp = storage.stamp(name)
        fields = from_json(storage.read(name))
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except InputError:
        raise
    except (OSError, ValueError, RecursionError):
        fields = None

    if not (isinstance(fields, dict) and {"format", "rows_hash"} <= fields.keys()):
        # Path.exists would raise for a name that is too long.
        exists = os.path.exists(storage.absolute) if storage.is_local else storage.sizes()  # noqa: PTH110
        if not exists:
            raise InputError(f"{path} does not exist. {remedy}")
        if number or has_parts(storage):
            raise DamagedManifest(f"{path} is damaged: its {name} is cut short, garbled or gone. {_REBUILD}")
        raise InputError(f"{path} is not a layertap store: it has no {MANIFEST} of ours. {remedy}")
    if isinstance(fields["format"], int) and fields["format"] > FORMAT_VERSION:
        raise InputError(
            f"{path} is in store format {fields['format']}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade layertap."
        )

    recorded = fields.pop(CHECKSUM_KEY, None)  # format 1 has none
    checksum = checksum_of(fields)
    try:
        manifest = msgspec.convert(fields, Manifest)
    except msgspec.ValidationError as error:
        raise DamagedManifest(
            f"{path / name} is damaged, or uses a feature that this release lacks ({first_line(error)}). "
            "Restore it, upgrade layertap, or extract again with --overwrite."
        ) from error
    if (recorded or manifest.format > 1) and recorded != checksum:
        raise DamagedManifest(f"{path / name} is damaged or edited: it fails its checksum. {_REBUILD}")
    return Plan(manifest, checksum, stamp)
