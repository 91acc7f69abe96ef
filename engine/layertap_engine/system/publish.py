"""Write a file so that readers see all of it or none of it, even after a power cut."""

import glob
import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import xxhash
from filelock import FileLock

from .locks import discard, try_lock

_STRETCH, _WRITE_BACK = 2 << 20, 4 << 20
_DRAFT_SUFFIX = f".{'[0-9a-f]' * 12}.tmp"
_live: set[Path] = set()
"""This process's drafts."""


@contextmanager
def drafting(path: Path, drafts: Path | None = None) -> Iterator[Path]:
    """Yield a draft's path to write to: in `drafts` if that is on the same file system, and otherwise beside `path`."""
    path.parent.mkdir(exist_ok=True)
    if drafts is None or drafts.stat().st_dev != path.parent.stat().st_dev:
        drafts = path.parent
    draft = drafts / f"{path.name}.{uuid.uuid4().hex[:12]}.tmp"
    _live.add(draft)
    try:
        yield draft
    finally:
        _remove(draft)
        _live.discard(draft)


@contextmanager
def guarded_draft(path: Path) -> Iterator[Path]:
    """As `drafting`, for a folder that no lock keeps other writers out of. The draft may be a file or a folder.

    It has a lock of its own, which dies with its process. So what killed writers of `path` left is known, and removed.
    """
    with drafting(path) as draft:
        pattern = glob.escape(path.name) + _DRAFT_SUFFIX
        for old in {
            *path.parent.glob(pattern),
            *(lock.with_suffix("") for lock in path.parent.glob(f"{pattern}.lock")),
        }:
            with suppress(OSError):
                if abandoned := try_lock(Path(f"{old}.lock")):
                    discard(abandoned)
                    _remove(old)
        (lock := FileLock(f"{draft}.lock", thread_local=False)).acquire()
        try:
            yield draft
        finally:
            discard(lock)


def remove_live_drafts() -> None:
    """For a process that is about to end without unwinding."""
    for draft in _live.copy():
        with suppress(OSError):
            _remove(draft)
            Path(f"{draft}.lock").unlink()


def _remove(draft: Path) -> None:
    shutil.rmtree(draft) if draft.is_dir() else draft.unlink(missing_ok=True)


def publish(draft: Path, path: Path) -> None:
    _sync(draft, os.O_RDWR)
    draft.replace(path)
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        _sync(path.parent, os.O_RDONLY)


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Yield a draft's path to write to. If all goes well, the draft becomes `path`."""
    with guarded_draft(path) as draft:
        yield draft
        publish(draft, path)


def publish_text(path: Path, text: str) -> None:
    with publishing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def checksum(path: Path) -> str:
    """XXH3-128, which runs at the speed of memory."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


class SummingFile:
    """Takes a file's `checksum` as it is written, in stretches, so that each byte is fetched from memory once."""

    closed = False

    def __init__(self, file: BinaryIO, watch: Callable[[memoryview], None] | None = None) -> None:
        """`watch` is shown every stretch too."""
        self._file, self._watch, self._digest, self._sent = file, watch, xxhash.xxh3_128(), 0

    def write(self, data: bytes) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _STRETCH):
            self._digest.update(stretch := view[start : start + _STRETCH])
            if self._watch:
                self._watch(stretch)
            self._file.write(stretch)
        if (end := self._file.tell()) - self._sent >= _WRITE_BACK and hasattr(os, "posix_fadvise"):
            # This starts the disk on what is new, so the sync at the end has little left to wait for. Pages that are
            # still being written stay in the cache.
            os.posix_fadvise(self._file.fileno(), self._sent, end - self._sent, os.POSIX_FADV_DONTNEED)
            self._sent = end

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        """The file is its owner's to close."""

    def checksum(self) -> str:
        return self._digest.hexdigest()


def remove_drafts(folder: Path, prefix: str = "") -> None:
    """Delete what killed writers left behind. The caller must hold a lock that keeps out live ones."""
    for draft in folder.glob(f"{prefix}*{_DRAFT_SUFFIX}"):
        draft.unlink(missing_ok=True)


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
