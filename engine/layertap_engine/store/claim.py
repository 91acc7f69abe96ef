"""Take a folder for writing, without harming anything that is not a store."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from layertap_engine.system.errors import InputError, check_utf8, log
from layertap_engine.system.publish import remove_drafts
from .folder import FOLDERS, MANIFEST, PLANNING, SKIPPED, DamagedManifest, StoreFolder, has_parts, part_files
from .locks import DRAFTS, discard, has_workers

_LOCK = "layertap.lock"
_CLUTTER = {".DS_Store", "Thumbs.db", "lost+found"}


def existing_store(path: Path, *, overwrite: bool = False) -> StoreFolder | None:
    """The store at `path`, or None if a new one may go there. Anything else is refused."""
    check_utf8("The store's path", path.absolute())
    if not path.exists():
        return None
    if not path.is_dir():
        raise InputError(f"{path} is a file, and a store is a folder. Choose another -o.")
    if (path / MANIFEST).exists() or has_parts(path):
        with suppress(*[DamagedManifest] * overwrite):
            return StoreFolder.open(path, remedy="Choose another -o.")
        return None
    if (path / PLANNING).exists():
        return None
    unused = _CLUTTER | ({DRAFTS} if (path / DRAFTS).is_dir() and not any((path / DRAFTS).iterdir()) else set())
    if others := sorted(entry.name for entry in path.iterdir() if entry.name not in unused):
        if (path / PLANNING).exists() or (path / MANIFEST).exists():  # another shard has moved on meanwhile
            return existing_store(path)
        raise InputError(f"{path} is not a layertap store, and holds {others[0]}. Choose a new or empty folder for -o.")
    return None


@contextmanager
def claim(path: Path, *, shared: bool = False) -> Iterator[None]:
    """Hold the writer's lock on a folder that `existing_store` has passed.

    A `shared` claim waits its turn, and leaves a planned store's workers be. Any other refuses to share.
    If the work fails before there is a manifest, the folder is left as it was found.
    """
    drafts = path / DRAFTS
    created = [folder for folder in (drafts, *drafts.parents) if not folder.exists()]
    lock, busy = FileLock(drafts / _LOCK), f"Another process is writing {path}. Wait for it, or choose another -o."
    try:
        for attempt in count():
            drafts.mkdir(parents=True, exist_ok=True)
            if not ((path / MANIFEST).exists() or has_parts(path)):
                (path / PLANNING).touch()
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
            if has_workers(path):
                raise InputError(busy)
            remove_drafts(drafts)
        yield
    finally:
        if not (planned := (path / MANIFEST).exists() or has_parts(path)):
            clear(path)
        (path / PLANNING).unlink(missing_ok=True)
        if planned:
            lock.release()
        else:
            discard(lock)
            for folder in (*(path / name for name in FOLDERS), drafts, *created):
                with suppress(OSError):
                    folder.rmdir()


def clear(path: Path) -> None:
    """Delete the claimed store's own files, and nothing else in its folder."""
    (path / PLANNING).touch()
    (path / MANIFEST).unlink(missing_ok=True)
    (path / SKIPPED).unlink(missing_ok=True)
    for file in list(part_files(path)):
        file.unlink()
