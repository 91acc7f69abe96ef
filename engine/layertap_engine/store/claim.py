"""Take a folder for writing, without harming anything that is not a store."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from layertap_engine.storage.protocol import DRAFTS, Storage
from layertap_engine.system.errors import InputError, log
from layertap_engine.system.locks import discard
from layertap_engine.system.publish import remove_drafts
from .folder import StoreFolder
from .layout import (
    APPENDS,
    GIVEN_UP,
    LABELS,
    MANIFEST,
    PART_FOLDERS,
    PLANNING,
    commit_name,
    entries,
    has_parts,
    part_files,
    plan_name,
    skipped_name,
)
from .locks import has_workers
from .plans import DamagedManifest

_LOCK = "layertap.lock"
_CLUTTER = {".DS_Store", "Thumbs.db", "lost+found"}


def existing_store(storage: Storage, *, overwrite: bool = False) -> StoreFolder | None:
    """The store that is there, or None if a new one may go there. Anything else is refused."""
    path, root = storage.path, storage.absolute
    if (root.exists() and not root.is_dir()) if isinstance(root, Path) else storage.exists(""):
        raise InputError(f"{path} is a file, and a store is a folder. Choose another -o.")
    if _is_planned(storage):
        with suppress(*[DamagedManifest] * overwrite):
            return StoreFolder.open(storage, remedy="Choose another -o.")
        return None
    if storage.exists(PLANNING):
        return None
    only_ours = all(name.startswith(f"{DRAFTS}/layertap.") for name in storage.sizes(DRAFTS))
    if others := sorted(storage.sizes().keys() - _CLUTTER - ({DRAFTS} if only_ours else set())):
        if storage.exists(PLANNING) or storage.exists(MANIFEST):  # another shard has moved on meanwhile
            return existing_store(storage)
        raise InputError(f"{path} is not a layertap store, and holds {others[0]}. Choose a new or empty folder for -o.")
    return None


@contextmanager
def claim(storage: Storage, *, shared: bool = False) -> Iterator[None]:
    """Hold the writer's lock on a folder that `existing_store` has passed. For a remote one, it binds this machine.

    A `shared` claim waits its turn, and leaves a planned store's workers be. Any other refuses to share.
    If the work fails before there is a manifest, the folder is left as it was found.
    """
    path, drafts = storage.path, storage.drafts
    created = [folder for folder in (drafts, *drafts.parents) if not folder.exists()]
    lock, busy = FileLock(drafts / _LOCK), f"Another process is writing {path}. Wait for it, or choose another -o."
    try:
        for attempt in count():
            drafts.mkdir(parents=True, exist_ok=True)
            if storage.is_local and not _is_planned(storage):
                (drafts.parent / PLANNING).touch()
            with suppress(Timeout):
                lock.acquire(timeout=2 if shared else 0)
                break
            if not shared:
                raise InputError(busy)
            if not attempt:
                log.info("Waiting for the process that is planning or writing %s.", path)
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}. Choose another -o.") from error
    try:
        if not shared:
            if has_workers(drafts):
                raise InputError(busy)
            remove_drafts(drafts)
        storage.check_writable()
        yield
    finally:
        if unused := storage.is_local and not _is_planned(storage):
            clear(storage)
        if storage.is_local:
            storage.delete([PLANNING])
        if unused:
            discard(lock)
            for folder in (*(drafts.parent / name for name in PART_FOLDERS), drafts, *created):
                with suppress(OSError):
                    folder.rmdir()
        else:
            lock.release()


def clear(storage: Storage) -> None:
    """Delete the claimed store's own files, and nothing else in its folder.

    The plans go first, so that a worker on another machine can commit no more.
    """
    storage.create_text(PLANNING, "")
    storage.delete([MANIFEST])
    storage.delete([*entries(storage, APPENDS), *entries(storage, LABELS), skipped_name(0)])
    _delete_parts(storage, 0)
    if not storage.is_local:
        storage.delete([PLANNING])


def abandon_append(store: StoreFolder) -> bool:
    """Delete a claimed store's pending append. False if another machine has committed it meanwhile.

    Its plan must outlast its parts, or they would pass for damage.
    """
    storage, number = store.storage, len(store.plans)
    storage.create_text(commit_name(number), GIVEN_UP)  # this or the commit wins
    if len(StoreFolder.open(storage).plans) != number:
        return False
    _delete_parts(storage, len(store.parts))
    storage.delete([skipped_name(number), commit_name(number)])
    storage.delete([plan_name(number)])
    _delete_parts(storage, len(store.parts))  # what another machine's worker has added meanwhile
    return True


def _delete_parts(storage: Storage, first: int) -> None:
    for folder in PART_FOLDERS:
        storage.delete(part_files(storage, folder, first))


def _is_planned(storage: Storage) -> bool:
    return storage.exists(MANIFEST) or has_parts(storage)
