"""Locks that show that a process is alive. They are the operating system's, so they die with it."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout


def try_lock(file: Path) -> BaseFileLock | None:
    """None if another holds it. Any thread may `discard` the lock."""
    lock = FileLock(file, timeout=0, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        return None
    return lock


def discard(lock: BaseFileLock) -> None:
    with suppress(OSError):  # Windows cannot delete an open file, and filelock deletes it there
        Path(lock.lock_file).unlink()
    lock.release()


def is_any_held(files: Iterable[Path]) -> bool:
    """Clears away the locks of the dead."""
    alive = False
    for file in files:
        if lock := try_lock(file):
            discard(lock)
        else:
            alive = True
    return alive
