"""Write files atomically, and lock them.

A file is first written under a temporary name, as a draft. It is then published: synced, and renamed to its real name.
So readers see all of it or none of it, even after a power cut.

The locks are the operating system's, which releases them when their process dies. So a lock that is held shows that its
owner is alive.
"""

import glob
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import xxhash
from filelock import BaseFileLock, FileLock, Timeout

_DRAFT_SUFFIX = f".{'[0-9a-f]' * 12}.tmp"
"""A glob that matches the end of every draft's name."""
_live_drafts: set[Path] = set()
"""The drafts that this process is writing."""


# Locks


def try_lock(file: Path) -> BaseFileLock | None:
    """Take a lock without waiting, or return None if it is held. Any thread may discard the lock."""
    lock = FileLock(file, timeout=0, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        return None
    return lock


def discard_lock(lock: BaseFileLock) -> None:
    """Delete a lock's file, and release the lock."""
    with suppress(OSError):  # Windows cannot delete an open file, and filelock deletes it there
        Path(lock.lock_file).unlink()
    lock.release()


def is_any_held(lock_files: Iterable[Path]) -> bool:
    """Return whether any of the locks is held, and delete those that dead processes left behind."""
    is_held = False
    for file in lock_files:
        if lock := try_lock(file):
            discard_lock(lock)
        else:
            is_held = True
    return is_held


# Drafts


@contextmanager
def drafting(path: Path, drafts: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path for a draft of `path`, and afterwards delete whatever is still there.

    The draft goes in the folder `drafts` if that is on the same file system, and otherwise beside `path`.
    """
    path.parent.mkdir(exist_ok=True)
    if drafts is None or drafts.stat().st_dev != path.parent.stat().st_dev:
        drafts = path.parent
    draft = drafts / f"{path.name}.{uuid.uuid4().hex[:12]}.tmp"
    _live_drafts.add(draft)
    try:
        yield draft
    finally:
        _remove(draft)
        _live_drafts.discard(draft)


@contextmanager
def locked_draft(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, for a draft of a file or a folder, and hold a lock on that draft.

    Use this where other processes may write to the same folder. A draft of `path` whose lock is free was left by a
    killed process, and is deleted.
    """
    with drafting(path) as draft:
        pattern = glob.escape(path.name) + _DRAFT_SUFFIX
        others = set(path.parent.glob(pattern))
        others.update(file.with_suffix("") for file in path.parent.glob(f"{pattern}.lock"))
        for other in others:
            with suppress(OSError):
                if abandoned := try_lock(Path(f"{other}.lock")):
                    discard_lock(abandoned)
                    _remove(other)
        lock = FileLock(f"{draft}.lock", thread_local=False)
        lock.acquire()
        try:
            yield draft
        finally:
            discard_lock(lock)


def remove_drafts(folder: Path, prefix: str = "") -> None:
    """Delete the drafts that killed writers left behind. The caller must hold a lock that keeps out live writers."""
    for draft in folder.glob(f"{prefix}*{_DRAFT_SUFFIX}"):
        draft.unlink(missing_ok=True)


def remove_live_drafts() -> None:
    """Delete this process's drafts. Call this before an exit that skips `finally` blocks."""
    for draft in _live_drafts.copy():
        with suppress(OSError):
            _remove(draft)
            Path(f"{draft}.lock").unlink()


def _remove(draft: Path) -> None:
    if draft.is_dir():
        shutil.rmtree(draft)
    else:
        draft.unlink(missing_ok=True)


# Publishing


def publish(draft: Path, path: Path) -> None:
    """Sync a draft to the disk, and rename it to `path`."""
    _sync(draft, os.O_RDWR)
    draft.replace(path)
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        _sync(path.parent, os.O_RDONLY)


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Yield a draft's path to write to. If no error is raised, the draft becomes `path`."""
    with locked_draft(path) as draft:
        yield draft
        publish(draft, path)


class WriteBack:
    """Has the system write a growing file to the disk as it goes, so that the final sync has little to wait for."""

    _STEP_BYTES = 4 << 20

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._start = 0

    def advance(self) -> None:
        """Start writing the bytes that have been added, once there are enough. This does not wait for the disk."""
        end = self._file.tell()
        if end - self._start >= self._STEP_BYTES and hasattr(os, "posix_fadvise"):
            # Despite its name, this advice does not drop the bytes from the cache, since they are still being written.
            os.posix_fadvise(self._file.fileno(), self._start, end - self._start, os.POSIX_FADV_DONTNEED)
            self._start = end


def publish_text(path: Path, text: str) -> None:
    with publishing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def checksum(path: Path) -> str:
    """Return the XXH3-128 hash of a file. That hash is about as fast as reading memory."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _sync(path: Path, mode: int) -> None:
    # Windows opens a file as text by default, and then deletes its last byte if that is 0x1A, the old end-of-file mark.
    descriptor = os.open(path, mode | getattr(os, "O_BINARY", 0))
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
