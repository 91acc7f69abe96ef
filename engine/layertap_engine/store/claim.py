"""Take a folder for writing, without harming anything that is not a store."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from layertap_engine.errors import InputError
from layertap_engine.publish import remove_drafts
from layertap_engine.store.folder import FOLDERS, MANIFEST, SKIPPED, StoreFolder, part_files

DRAFTS = "tmp"
_LOCK = "layertap.lock"
_OWNER = "layertap.planning"  # vouches for a folder while it has no manifest
_CLUTTER = {".DS_Store", "Thumbs.db", "lost+found"}


def existing_store(path: Path) -> StoreFolder | None:
    """The store at `path`, or None if a new one may go there. Anything else is refused."""
    if not path.exists():
        return None
    if not path.is_dir():
        raise InputError(f"{path} is a file, and a store is a folder. Choose another -o.")
    if (path / MANIFEST).exists():
        return StoreFolder.open(path, remedy="Choose another -o.")
    if (path / DRAFTS / _OWNER).exists():
        return None
    unused = _CLUTTER | ({DRAFTS} if (path / DRAFTS).is_dir() and not any((path / DRAFTS).iterdir()) else set())
    if others := sorted(entry.name for entry in path.iterdir() if entry.name not in unused):
        raise InputError(f"{path} is not a layertap store, and holds {others[0]}. Choose a new or empty folder for -o.")
    return None


@contextmanager
def claim(path: Path) -> Iterator[None]:
    """Hold the writer's lock on a folder that `existing_store` has passed.

    If the work fails before there is a manifest, the folder is left as it was found.
    """
    drafts = path / DRAFTS
    created = [folder for folder in (drafts, *drafts.parents) if not folder.exists()]
    lock = FileLock(drafts / _LOCK, timeout=0)
    try:
        drafts.mkdir(parents=True, exist_ok=True)
        if not (path / MANIFEST).exists():
            (drafts / _OWNER).touch()
        lock.acquire()
    except Timeout as error:
        raise InputError(f"Another process is writing {path}. Wait for it, or choose another -o.") from error
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}. Choose another -o.") from error
    try:
        remove_drafts(drafts)
        yield
    finally:
        if not (planned := (path / MANIFEST).exists()):
            clear(path)
        (drafts / _OWNER).unlink(missing_ok=True)
        lock.release()
        if not planned:
            (drafts / _LOCK).unlink(missing_ok=True)
            for folder in (*(path / name for name in FOLDERS), drafts, *created):
                with suppress(OSError):
                    folder.rmdir()


def clear(path: Path) -> None:
    """Delete the claimed store's own files, and nothing else in its folder."""
    (path / DRAFTS / _OWNER).touch()
    (path / MANIFEST).unlink(missing_ok=True)
    (path / SKIPPED).unlink(missing_ok=True)
    for file in list(part_files(path)):
        file.unlink()
