"""Identify a model by the contents of its files."""

import contextlib
import hashlib
import re
import time
from collections.abc import Iterable
from pathlib import Path

from layertap_engine.system.publish import publish_text
from layertap_kernels.cache import cache_root

_SETTLED_NANOSECONDS = 3 * 10**9  # a file this new could change again within one tick of a coarse clock


def fingerprint(files: Iterable[Path]) -> str:
    listing = "".join(f"{_sha256(file)}  {file.name}\n" for file in sorted(files))
    return hashlib.sha256(listing.encode()).hexdigest()


def _sha256(path: Path) -> str:
    """Hashing weights takes seconds, so the result is remembered for as long as the file is untouched."""
    status = path.stat()
    identity = (path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    memo = cache_root() / "hashes" / hashlib.sha256(repr(identity).encode()).hexdigest()
    with contextlib.suppress(OSError, UnicodeError):
        if re.fullmatch("[0-9a-f]{64}", remembered := memo.read_text()):
            return remembered
    settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NANOSECONDS
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if settled:
        with contextlib.suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            publish_text(memo, digest)
    return digest
