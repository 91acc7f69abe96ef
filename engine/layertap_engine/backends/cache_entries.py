"""List the cache's entries, and remove some of them without harming a job that is running.

An entry is a folder. Each process that uses it holds a lock of its own in there, which dies with the process. One more
lock, the gate, is held briefly both to add such a lock and to take an entry away.
"""

import os
import re
import shutil
import time
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

import layertap_engine
import layertap_kernels
from layertap_engine.system.errors import InputError
from layertap_engine.system.locks import discard, is_any_held
from layertap_kernels.cache import cache_root, source_key

LIMIT_VARIABLE, DEFAULT_LIMIT_GB = "LAYERTAP_CACHE_GB", 20
_OF_MODELS = re.compile(r"(?:.+-)?[0-9a-f]{24}-([0-9a-f]{12})(?:-\w+)?")
_OF_KERNELS = re.compile(r"([0-9a-f]{12})(?:-?[0-9a-f]{12})?")
_KINDS = dict.fromkeys(["native", "onnx", "onnx-score", "onnx-cuda16", "onnx-cuda32", "reference"], _OF_MODELS)
_KINDS |= dict.fromkeys(["kernels", "tuning"], _OF_KERNELS)
"""What their entries are called. The group is the key of the code that made one. Nothing else is ever removed."""
_LOOSE = dict.fromkeys(["hashes", "trials"], re.compile(r"[0-9a-f]{32}([0-9a-f]{32}|\.\d+)"))
"""These hold small files, and are one entry each."""
_GATE, _TRASH, _MODEL, _USERS = "layertap.lock", "layertap.trash", "model.txt", "user-*.lock"
_DAY = 24 * 3600

_held: set[tuple[Path, int]] = set()
_tidied: set[Path] = set()


@dataclass(frozen=True)
class Entry:
    path: Path
    kind: str
    model: str | None
    bytes: int
    used: float
    """When it last was, in seconds since 1970."""
    is_current: bool
    """Whether this release can use it."""


def release_key() -> str:
    return source_key(layertap_engine, layertap_kernels)


def limit_bytes() -> int:
    given = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_GB)
    if not re.fullmatch(r"\d{1,9}(\.\d+)?", given := given.strip()):
        raise InputError(f"{LIMIT_VARIABLE} cannot be {given!r:.40}. Set it to a number of gigabytes, such as 50.")
    return int(float(given) * 1e9)


def hold(name: str, user: object, model: str) -> None:
    """Mark an entry as used, and keep it for as long as the `user` lives. A read-only cache needs neither."""
    root, process, _ = cache_root(), os.getpid(), limit_bytes()  # a bad limit is refused before any work
    if (key := (folder := root / name, id(user))) in _held:
        return

    def release() -> None:
        _held.discard(key)
        if os.getpid() == process:  # a forked child shares the lock
            discard(lock)

    with suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / _GATE):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _MODEL).write_text(model, encoding="utf-8")
            (lock := FileLock(folder / _USERS.replace("*", uuid.uuid4().hex[:12]), thread_local=False)).acquire()
        _held.add(key)
        weakref.finalize(user, release)


def list_entries() -> list[Entry]:
    """The most recently used first."""
    return sorted(_entries(cache_root()), key=lambda entry: -entry.used)


def _entries(root: Path) -> Iterator[Entry]:
    for kind, pattern in _KINDS.items():
        current = release_key() if pattern is _OF_MODELS else source_key(layertap_kernels)
        for folder in (root / kind).glob("*"):
            if (found := pattern.fullmatch(folder.name)) and folder.is_dir() and not folder.is_symlink():
                model = None
                with suppress(OSError):
                    model = (folder / _MODEL).read_text(encoding="utf-8", errors="replace")
                yield Entry(folder, kind, model, *_measure([folder, *folder.glob("*")]), found[1] == current)
    for kind in _LOOSE:
        if files := _loose_files(root / kind):
            yield Entry(root / kind, kind, None, *_measure(files), is_current=True)


def _loose_files(folder: Path) -> list[Path]:
    return [file for file in folder.glob("*") if _LOOSE[folder.name].fullmatch(file.name)]


def _measure(paths: Iterable[Path]) -> tuple[int, float]:
    """The files' size, and the last change. Another process may remove any meanwhile."""
    size, used = 0, 0.0
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            size, used = size + status.st_size * path.is_file(), max(used, status.st_mtime)
    return size, used


def prune(limit: int, grace: float = 0) -> list[Entry]:
    """Remove the entries that this release cannot use, and then the least recently used, until `limit` bytes are left.

    Another release's entry stays if it was used in the last `grace` seconds, and there is room. Returns those removed.
    """
    entries, removed = sorted(list_entries(), key=lambda entry: (entry.is_current, entry.used)), []
    total = sum(entry.bytes for entry in entries)
    for entry in entries:
        is_stale = not entry.is_current and entry.used <= time.time() - grace
        is_worth_it = entry.model or not (entry.is_current and limit)  # the others are small, and every run needs them
        if (is_stale or (total > limit and is_worth_it)) and _remove(entry):
            removed.append(entry)
            total -= entry.bytes
    shutil.rmtree(cache_root() / _TRASH, ignore_errors=True)
    return removed


def tidy(added_bytes: int) -> None:
    """After a file has been added: prune once in each process, and again for each file that is large."""
    if (root := cache_root()) not in _tidied or 1000 * added_bytes > limit_bytes():
        _tidied.add(root)
        with suppress(OSError):
            prune(max(1, limit_bytes()), _DAY)


def _remove(entry: Entry) -> bool:
    """False if it is in use. A folder is first renamed, so that no job meets half of one."""
    root = cache_root()
    if entry.kind in _LOOSE:
        for file in _loose_files(entry.path):
            file.unlink(missing_ok=True)
        return True
    with suppress(FileNotFoundError, PermissionError), FileLock(root / _GATE):
        if not is_any_held([*entry.path.glob(_USERS), *entry.path.glob("*.*.lock")]):
            (root / _TRASH).mkdir(exist_ok=True)
            entry.path.rename(root / _TRASH / uuid.uuid4().hex)
            return True
    return False
