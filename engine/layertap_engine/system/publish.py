"""Write a file so that readers see all of it or none of it, even after a power cut."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import xxhash

_STRETCH, _WRITE_BACK = 2 << 20, 4 << 20


@contextmanager
def drafting(path: Path, drafts: Path | None = None) -> Iterator[Path]:
    """Yield a draft's path to write to: in `drafts` if that is on the same file system, and otherwise beside `path`."""
    path.parent.mkdir(exist_ok=True)
    if drafts is None or drafts.stat().st_dev != path.parent.stat().st_dev:
        drafts = path.parent
    draft = drafts / f"{path.name}.{uuid.uuid4().hex[:12]}.tmp"
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def publish(draft: Path, path: Path) -> None:
    _sync(draft, os.O_RDWR)
    draft.replace(path)
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        _sync(path.parent, os.O_RDONLY)


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Yield a draft's path to write to. If all goes well, the draft becomes `path`."""
    with drafting(path) as draft:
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

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._digest, self._sent = file, xxhash.xxh3_128(), 0

    def write(self, data: bytes) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _STRETCH):
            self._digest.update(stretch := view[start : start + _STRETCH])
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
    for draft in folder.glob(f"{prefix}*.{'[0-9a-f]' * 12}.tmp"):
        draft.unlink(missing_ok=True)


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
