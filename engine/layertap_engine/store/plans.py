"""Read a store's plans: its manifest, and one for each append."""

import os
from typing import NamedTuple

import msgspec

from layertap_engine.storage.protocol import Storage
from layertap_engine.system.ahead import ahead
from layertap_engine.system.errors import InputError, first_line
from .layout import APPENDS, FOLDERS, MANIFEST, commit_name, entries, has_parts, last_number, part_name, plan_name
from .manifest import CHECKSUM, FORMAT_VERSION, Manifest, checksum_of, from_text

_REBUILD = "Restore it, or run `layertap extract` again with --overwrite."


class DamagedManifest(InputError):
    """The folder is a store, so it may be overwritten."""


class Plan(NamedTuple):
    manifest: Manifest
    checksum: str
    stamp: object
    """Of its file, from before that was read."""
    is_pending: bool = False
    """Whether it is an append that has not been committed. Only the last can be."""


def read_plans(storage: Storage, remedy: str) -> list[Plan]:
    plans, path = [_read_plan(storage, 0, remedy)], storage.path
    listed = entries(storage, APPENDS)
    plans += ahead(
        lambda number: _read_plan(storage, number, remedy), range(1, last_number(listed) + 1), storage.requests
    )
    for number, plan in enumerate(plans[1:], 1):
        if plan.manifest.follows != plans[number - 1].checksum:
            raise DamagedManifest(f"{path / plan_name(number)} belongs to another store. {_REBUILD}")
    if len(plans) > 1 and read_commit(storage, len(plans) - 1) != plans[-1].checksum:
        plans[-1] = plans[-1]._replace(is_pending=True)
    count, file_format = sum(len(plan.manifest.parts) for plan in plans), plans[0].manifest.file_format
    if any(ahead(storage.exists, [part_name(name, count, file_format) for name in FOLDERS], storage.requests)):
        if entries(storage, APPENDS) != listed:  # an append has begun meanwhile
            return read_plans(storage, remedy)
        raise DamagedManifest(f"{path / MANIFEST} is damaged: the store has parts that it does not list. {_REBUILD}")
    return plans


def read_commit(storage: Storage, number: int) -> str | None:
    try:
        return storage.read(commit_name(number)).decode(errors="replace").strip()
    except FileNotFoundError:
        return None


def _read_plan(storage: Storage, number: int, remedy: str) -> Plan:
    path, name = storage.path, plan_name(number)
    try:
        stamp, fields = storage.stamp(name), from_text(storage.read(name))
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except (OSError, ValueError, RecursionError) as error:
        if isinstance(error, InputError):
            raise
        fields = None
    if not (isinstance(fields, dict) and {"format", "rows_hash"} <= fields.keys()):
        # Path.exists would raise for a name that is too long.
        if not (os.path.exists(storage.absolute) if storage.is_local else storage.sizes()):  # noqa: PTH110
            raise InputError(f"{path} does not exist. {remedy}")
        if number or has_parts(storage):
            raise DamagedManifest(f"{path} is damaged: its {name} is cut short, garbled or gone. {_REBUILD}")
        raise InputError(f"{path} is not a layertap store: it has no {MANIFEST} of ours. {remedy}")
    if isinstance(fields["format"], int) and fields["format"] > FORMAT_VERSION:
        raise InputError(
            f"{path} is in store format {fields['format']}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade layertap."
        )
    recorded, checksum = fields.pop(CHECKSUM, None), checksum_of(fields)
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
