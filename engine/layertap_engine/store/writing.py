"""The store's side of `extract`, in the order of its three steps.

1. Plan. `existing_store` checks that the folder may be written, and `claim` locks it. The pipeline then writes the
   manifest and records/.
2. Compute. Any number of workers take the missing parts. Each holds `lock_part` while it computes one.
3. Commit. `commit_part` publishes a part's files and then its marker in done/. A part exists once its marker does.
   When all the parts of an append exist, `commit_append` shows them to readers.

The locks are the operating system's, so they are released when their process dies. They are kept in `Storage.drafts`,
so for a remote store they apply to one machine only. Between machines, the first to create a file wins.
"""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash
from filelock import BaseFileLock, FileLock, Timeout

from layertap_engine.storage.storage import DRAFTS, Storage
from layertap_engine.system.errors import InputError, LayertapError, log
from layertap_engine.system.files import discard_lock, is_any_held, remove_drafts, try_lock
from .checks import PageSums
from .contents import Summary, moments_to_arrow
from .folder import StoreFolder
from .layout import (
    APPENDS,
    CHECKS,
    LABELS,
    MANIFEST,
    PART_FOLDERS,
    PLANNING,
    commit_name,
    has_parts,
    list_entries,
    part_files,
    plan_name,
    skipped_name,
)
from .manifest import FileInfo, Marker, to_json
from .state import DamagedManifest, StoreState, read_commit
from .tables import write_batches

_CLAIM_LOCK = "layertap.lock"
_SYSTEM_FILES = {".DS_Store", "Thumbs.db", "lost+found"}
"""A folder that holds only these counts as empty."""
_GIVEN_UP = "given up"
"""The text that an abandoned append has in its commit file, in place of its plan's checksum."""
_PUBLISH_ATTEMPTS = 4


# 1. Plan


def existing_store(storage: Storage, *, overwrite: bool = False) -> StoreFolder | None:
    """Return the store that is in the folder, or None if a new one may go there. Refuse any other folder."""
    path, root = storage.path, storage.absolute
    is_file = (root.exists() and not root.is_dir()) if isinstance(root, Path) else storage.exists("")
    if is_file:
        raise InputError(f"{path} is a file, and a store is a folder. Choose another -o.")
    if _is_planned(storage):
        try:
            return StoreFolder.open(storage, remedy="Choose another -o.")
        except DamagedManifest:
            if overwrite:
                return None
            raise
    if storage.exists(PLANNING):
        return None
    foreign = storage.sizes().keys() - _SYSTEM_FILES
    if all(name.startswith(f"{DRAFTS}/layertap.") for name in storage.sizes(DRAFTS)):
        foreign.discard(DRAFTS)
    if not foreign:
        return None
    if storage.exists(PLANNING) or storage.exists(MANIFEST):  # another shard has begun since the checks above
        return existing_store(storage)
    raise InputError(f"{path} is not a layertap store, and holds {min(foreign)}. Choose a new or empty folder for -o.")


@contextmanager
def claim(storage: Storage, *, shared: bool = False) -> Iterator[None]:
    """Hold the lock that lets one process at a time plan or replace a store. Call `existing_store` first.

    A `shared` claim waits for the lock, and lets the store's workers go on. Any other claim fails if the lock is held
    or a worker is alive. If the work fails before there is a manifest, the folder is left as it was found.
    """
    path, drafts = storage.path, storage.drafts
    new_folders = [folder for folder in (drafts, *drafts.parents) if not folder.exists()]
    lock = FileLock(drafts / _CLAIM_LOCK)
    busy = f"Another process is writing {path}. Wait for it, or choose another -o."
    try:
        for attempt in count():
            # This is repeated on each attempt, because the process that holds the lock may remove the folder.
            drafts.mkdir(parents=True, exist_ok=True)
            if storage.is_local and not _is_planned(storage):
                (drafts.parent / PLANNING).touch()
            with suppress(Timeout):
                lock.acquire(timeout=2 if shared else 0)
                break
            if not shared:
                raise InputError(busy)
            if attempt == 0:
                log.info("Waiting for the process that is planning or writing %s.", path)
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}. Choose another -o.") from error
    try:
        if not shared:
            if _has_workers(drafts):
                raise InputError(busy)
            remove_drafts(drafts)
        storage.check_writable()
        yield
    finally:
        if storage.is_local and not _is_planned(storage):
            delete_store(storage)
            storage.delete([PLANNING])
            discard_lock(lock)
            for folder in (*(drafts.parent / name for name in PART_FOLDERS), drafts, *new_folders):
                with suppress(OSError):  # it is not empty, or not there
                    folder.rmdir()
        else:
            if storage.is_local:
                storage.delete([PLANNING])
            lock.release()


def delete_store(storage: Storage) -> None:
    """Delete a claimed store's own files, and nothing else in its folder.

    The plans are deleted first, so that a worker on another machine cannot commit any more parts.
    """
    storage.create_text(PLANNING, "")
    storage.delete([MANIFEST])
    storage.delete([*list_entries(storage, APPENDS), *list_entries(storage, LABELS), skipped_name(0)])
    _delete_parts(storage, first=0)
    if not storage.is_local:
        storage.delete([PLANNING])


def abandon_append(store: StoreFolder) -> bool:
    """Delete a claimed store's pending append. Return False if another machine has committed it meanwhile.

    The plan is deleted after its parts, because parts that no plan lists would look like damage.
    """
    storage = store.storage
    number = len(store.plans)
    storage.create_text(commit_name(number), _GIVEN_UP)  # `commit_append` creates the same file, so only one succeeds
    if len(StoreFolder.open(storage).plans) != number:
        return False
    _delete_parts(storage, first=len(store.parts))
    storage.delete([skipped_name(number), commit_name(number)])
    storage.delete([plan_name(number)])
    _delete_parts(storage, first=len(store.parts))  # a worker on another machine may have added some meanwhile
    return True


def _delete_parts(storage: Storage, first: int) -> None:
    for folder in PART_FOLDERS:
        storage.delete(part_files(storage, folder, first))


def _is_planned(storage: Storage) -> bool:
    return storage.exists(MANIFEST) or has_parts(storage)


# 2. Compute


@contextmanager
def worker_lock(drafts: Path) -> Iterator[None]:
    """Show that a worker is alive, so that no other process can replace the store.

    Enter this while this process or its parent holds the claim. The claim can then be released.
    """
    drafts.mkdir(exist_ok=True)
    lock = FileLock(drafts / f"worker-{uuid.uuid4().hex[:12]}.lock", thread_local=False)
    lock.acquire()
    try:
        yield
    finally:
        discard_lock(lock)


def lock_part(drafts: Path, part: int) -> BaseFileLock | None:
    """Lock a part and delete any old drafts of it, or return None if another worker has it.

    Any thread may release the lock, with `discard_lock`.
    """
    lock = try_lock(drafts / f"part-{part:08d}.lock")
    if lock:
        remove_drafts(drafts, f"part-{part:08d}.")
    return lock


def _has_workers(drafts: Path) -> bool:
    """Return whether any worker is alive, and delete the locks of dead ones. The caller must hold the claim."""
    return is_any_held([*drafts.glob("worker-*.lock"), *drafts.glob("part-*.lock")])


# 3. Commit


def commit_part(
    store: StoreState,
    part: int,
    chunks: Iterable[tuple[pa.RecordBatch, Summary]],
    chunk_rows: int,
    hardware: dict[str, object],
) -> None:
    """Write a part's chunks to a draft as they arrive. Then publish its rows, statistics, checksums and marker.

    The chunk of one long input is written in pieces of `chunk_rows`, so that readers need no more memory for it.
    """
    storage, manifest = store.storage, store.manifest
    planned = manifest.parts[part]
    summary = Summary.empty(manifest.columns)

    def rows_of_chunks() -> Iterator[pa.RecordBatch]:
        written = 0
        for rows, chunk_summary in chunks:
            summary.add(chunk_summary)
            written += len(rows)
            yield from (rows[start : start + chunk_rows] for start in range(0, max(1, len(rows)), chunk_rows))
        if written != planned.rows:
            raise LayertapError(
                f"Part {part} of {store.path} was planned with {planned.rows} rows and has {written}. "
                "The tokenizer library may have changed: extract again with --overwrite."
            )

    names = {folder: store.file(folder, part) for folder in PART_FOLDERS}
    with (
        storage.draft(names["rows"]) as rows_draft,
        storage.draft(names["stats"]) as stats_draft,
        storage.draft(names[CHECKS]) as checks_draft,
    ):
        page_sums = PageSums()
        rows_checksum = write_batches(rows_draft, manifest.file_format, rows_of_chunks(), page_sums)
        checks = page_sums.digest()
        checks_draft.write_bytes(checks)
        stats_checksum = write_batches(stats_draft, "arrow", [moments_to_arrow(summary.moments)])
        if store.damaged_records([part]):
            store.require_current()
            raise LayertapError(f"{store.path / names['records']} has changed. Run the command again, to repair it.")
        files: dict[Any, FileInfo] = {
            "rows": FileInfo(rows_draft.stat().st_size, rows_checksum),
            CHECKS: FileInfo(len(checks), xxhash.xxh3_128_hexdigest(checks)),
            "stats": FileInfo(stats_draft.stat().st_size, stats_checksum),
            "records": FileInfo(storage.size(names["records"]) or 0, planned.records_xxh3_128),
        }
        drafts = {names["rows"]: rows_draft, names["stats"]: stats_draft, names[CHECKS]: checks_draft}
        _publish_part(store, part, drafts, to_json(Marker(dict(summary.counts), files, hardware)))


def _publish_part(store: StoreState, part: int, drafts: dict[str, Path], marker: str) -> None:
    """Publish a part's files, and then its marker.

    Another machine may be computing the same part, and its vectors may be rounded differently. If its marker comes
    first, we may have replaced one of its files. So we check the files against that marker, and try again if they fail.
    """
    storage = store.storage
    marker_name = store.file("done", part)
    if storage.exists(marker_name) and not store.marker(part):
        store.require_current()
        storage.delete([marker_name])
    for _ in range(_PUBLISH_ATTEMPTS):
        if all(_publish_file(store, part, name, draft) for name, draft in drafts.items()):
            store.require_current()
            if storage.create_text(marker_name, marker):
                return
        if storage.exists(marker_name) and not store.damaged_parts([part]):
            return
        store.require_current()
        storage.delete([marker_name])
    raise LayertapError(f"Another process keeps writing part {part} of {store.path}. Run each shard only once.")


def _publish_file(store: StoreState, part: int, name: str, draft: Path) -> bool:
    """Publish one of a part's files. Return False if another worker has committed the part meanwhile."""
    try:
        store.storage.create(name, draft)
    except FileExistsError:
        store.require_current()
        if store.marker(part):
            return False
        store.storage.put(name, draft)  # a file that has no marker was left by a killed worker
    return True


def commit_append(store: StoreState) -> bool:
    """Show a store's pending append to readers, if all its parts are finished. Return whether they are."""
    if store.missing_parts(store.parts_by_plan[-1]):
        return False
    store.require_current()
    storage = store.storage
    number = len(store.plans) - 1
    while not storage.create_text(commit_name(number), store.plans[-1].checksum):
        if read_commit(storage, number) == _GIVEN_UP:
            raise LayertapError(
                f"Another run has given up this append to {store.path}. Add --overwrite, to begin anew."
            )
        store.require_current()
        storage.delete([commit_name(number)])  # the file holds neither text, so it is damaged
    return True
