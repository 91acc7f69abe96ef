"""Let many workers fill one store. Every lock is the operating system's, so it dies with its process.

One process at a time may plan or replace a store: see `claim`. A worker that does not hold that claim shows that it is
alive by a lock of its own, and every worker locks each part while it computes it. They lie among the
store's `drafts`, so those of a remote store bind one machine's processes only.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock

from layertap_engine.system.locks import discard, is_any_held, try_lock
from layertap_engine.system.publish import remove_drafts


@contextmanager
def working(drafts: Path) -> Iterator[None]:
    """Keep the store from being claimed. Enter this under a claim, whether one's own or a parent's."""
    drafts.mkdir(exist_ok=True)
    lock = FileLock(drafts / f"worker-{uuid.uuid4().hex[:12]}.lock", thread_local=False)
    lock.acquire()
    try:
        yield
    finally:
        discard(lock)


def has_workers(drafts: Path) -> bool:
    """Under the claim. Clears away the locks of the dead."""
    return is_any_held([*drafts.glob("worker-*.lock"), *drafts.glob("part-*.lock")])


def lock_part(drafts: Path, part: int) -> BaseFileLock | None:
    """None if another worker has the part. Any thread may `discard` the lock."""
    if lock := try_lock(drafts / f"part-{part:08d}.lock"):
        remove_drafts(drafts, f"part-{part:08d}.")
    return lock
