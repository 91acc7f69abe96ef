"""The cache of files that back ends derive from a model: packed weights, graphs and measured errors.

An entry is a folder. Each process that uses an entry holds a lock file of its own in that folder, and the lock dies
with the process. Entries without a held lock may be removed to keep the cache under its limit. One lock for the whole
cache is held briefly both to start using an entry and to remove one, so that the two never overlap.
"""

import atexit
import functools
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from filelock import FileLock

import layertap_engine
import layertap_kernels
from layertap_engine.models.model import Model
from layertap_engine.system.errors import InputError, log
from layertap_engine.system.files import checksum, discard_lock, is_any_held, publish_text
from layertap_kernels.cache import cache_root, source_key

Value = TypeVar("Value")

LIMIT_VARIABLE = "LAYERTAP_CACHE_GB"
DEFAULT_LIMIT_GB = 20

# Only what matches these patterns is ever removed. The group of a pattern is the key of the code that made the entry.
_MODEL_ENTRY = re.compile(r"(?:.+-)?[0-9a-f]{24}-([0-9a-f]{12})(?:-\w+)?")
_KERNEL_ENTRY = re.compile(r"([0-9a-f]{12})(?:-?[0-9a-f]{12})?")
_MODEL_KINDS = "native", "onnx", "onnx-score", "onnx-head", "onnx-cuda16", "onnx-cuda32", "reference"
_ENTRY_NAMES = dict.fromkeys(_MODEL_KINDS, _MODEL_ENTRY) | dict.fromkeys(["kernels", "tuning"], _KERNEL_ENTRY)
_SMALL_FILE_NAMES = dict.fromkeys(["hashes", "trials"], re.compile(r"[0-9a-f]{32}([0-9a-f]{32}|\.\d+)"))
"""These folders hold many small files, and each folder counts as one entry."""

_CACHE_LOCK = "layertap.lock"
_TRASH = "layertap.trash"
_MODEL_NAME_FILE = "model.txt"
_USER_LOCKS = "user-*.lock"
_DAY = 24 * 3600

_held: set[tuple[Path, int]] = set()
"""The entries that this process holds, each with the id of the object that uses it."""
_pruned_roots: set[Path] = set()


def entry_for(model: Model, kind: str) -> str:
    """Return the name of the entry for one `kind` of a model's files. It is not removed while `model` is alive.

    The name changes with the model and with layertap's own files, so that no upgrade meets a stale entry.
    """
    name = re.sub(r"[^A-Za-z0-9._-]+", "_", Path(model.card.name).name)[-60:].strip("._") or "model"
    entry = f"{kind}/{name}-{model.card.hash[:24]}-{release_key()}"
    _hold(entry, model)
    return entry


def release_key() -> str:
    """Return a digest of the engine's and the kernels' source."""
    return source_key(layertap_engine, layertap_kernels)


def key_of(*choices: object) -> str:
    """Return a short digest of the `choices`, to tell apart the files within one entry."""
    return hashlib.sha256(repr(choices).encode()).hexdigest()[:16]


def _hold(entry: str, model: Model) -> None:
    """Mark an entry as used, and lock it for as long as `model` is alive. In a read-only cache, do nothing."""
    limit_bytes()  # refuses a bad limit before any work is done
    root, process = cache_root(), os.getpid()
    folder = root / entry
    key = folder, id(model)
    if key in _held:
        return

    def release() -> None:
        _held.discard(key)
        if os.getpid() == process:  # a forked child shares the lock, and must leave it alone
            discard_lock(lock)

    with suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / _CACHE_LOCK):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _MODEL_NAME_FILE).write_text(model.card.name, encoding="utf-8")
            lock = FileLock(folder / _USER_LOCKS.replace("*", uuid.uuid4().hex[:12]), thread_local=False)
            lock.acquire()
        _held.add(key)
        weakref.finalize(model, release)


def cached_json(name: str, make: Callable[[], Any]) -> Any:
    """Return the cached value called `name`, and call `make` for it if the cache lacks it."""
    path = cached_file(f"{name}.json", lambda path: publish_text(path, json.dumps(make())))
    return json.loads(path.read_text())


def cached_as(kind: type[Value], name: str, make: Callable[[], Value]) -> Value:
    """Like `cached_json`, for a value of a type that msgspec can convert, such as a dataclass."""
    return msgspec.convert(cached_json(name, lambda: msgspec.to_builtins(make())), kind, str_keys=True)


def cached_file(name: str, write: Callable[[Path], None]) -> Path:
    """Return the path of the cached file `name`. It is written first if it is missing or fails its checksum.

    `write` must publish its file by renaming it. If several processes ask at once, one writes and the others wait.
    """
    root = cache_root()
    if _is_intact(path := root / name):
        return path
    try:
        _write_once(path, write)
    except OSError as error:
        return _write_once(_temporary_cache(root, error.strerror) / name, write)
    _prune_after_adding(path.stat().st_size)
    return path


def _write_once(path: Path, write: Callable[[Path], None]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not _is_intact(path):
            write(path)
            publish_text(Path(f"{path}.xxh3"), checksum(path))
    return path


def _is_intact(path: Path) -> bool:
    try:
        return Path(f"{path}.xxh3").read_bytes() == checksum(path).encode()
    except OSError:
        return False


@functools.cache
def _temporary_cache(root: Path, reason: str | None) -> Path:
    """Return a folder that stands in for an unwritable cache until this process ends."""
    log.warning("Cannot write to %s: %s. Every run will start slowly until you set LAYERTAP_CACHE.", root, reason)
    folder = Path(tempfile.mkdtemp(prefix="layertap-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@dataclass(frozen=True)
class Entry:
    """One entry, as `layertap cache` lists it."""

    path: Path
    kind: str
    model: str | None
    bytes: int
    used: float
    """When the entry was last used, in seconds since 1970."""
    is_current: bool
    """Whether this release can use the entry."""


def list_entries() -> list[Entry]:
    """Return the cache's entries, the most recently used first."""
    return sorted(_entries(cache_root()), key=lambda entry: -entry.used)


def _entries(root: Path) -> Iterator[Entry]:
    for kind, pattern in _ENTRY_NAMES.items():
        current_key = release_key() if pattern is _MODEL_ENTRY else source_key(layertap_kernels)
        for folder in (root / kind).glob("*"):
            match = pattern.fullmatch(folder.name)
            if match and folder.is_dir() and not folder.is_symlink():
                model = None
                with suppress(OSError):
                    model = (folder / _MODEL_NAME_FILE).read_text(encoding="utf-8", errors="replace")
                size, used = _size_and_last_use([folder, *folder.glob("*")])
                yield Entry(folder, kind, model, size, used, is_current=match[1] == current_key)
    for kind in _SMALL_FILE_NAMES:
        if files := _small_files(root / kind):
            yield Entry(root / kind, kind, None, *_size_and_last_use(files), is_current=True)


def _small_files(folder: Path) -> list[Path]:
    return [file for file in folder.glob("*") if _SMALL_FILE_NAMES[folder.name].fullmatch(file.name)]


def _size_and_last_use(paths: Iterable[Path]) -> tuple[int, float]:
    """Return the total size and the latest change of the paths, ignoring any that another process has removed."""
    size, used = 0, 0.0
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            size += status.st_size if path.is_file() else 0
            used = max(used, status.st_mtime)
    return size, used


def limit_bytes() -> int:
    """Return the size that the cache is kept under."""
    given = (os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_GB)).strip()
    if not re.fullmatch(r"\d{1,9}(\.\d+)?", given):
        raise InputError(f"{LIMIT_VARIABLE} cannot be {given!r:.40}. Set it to a number of gigabytes, such as 50.")
    return int(float(given) * 1e9)


def prune(limit: int, grace: float = 0) -> list[Entry]:
    """Remove other releases' entries, and then the least recently used ones, until at most `limit` bytes are left.

    Another release's entry stays if it was used in the last `grace` seconds, and there is room for it. A limit of 0
    clears the cache. Entries that are in use always stay. Returns the entries that were removed.
    """
    entries = sorted(list_entries(), key=lambda entry: (entry.is_current, entry.used))
    total = sum(entry.bytes for entry in entries)
    removed = []
    for entry in entries:
        is_stale = not entry.is_current and entry.used <= time.time() - grace
        # Entries that belong to no model, such as the compiled kernels, are small, and every run needs them.
        is_always_needed = entry.is_current and not entry.model
        makes_room = total > limit and (limit == 0 or not is_always_needed)
        if (is_stale or makes_room) and _remove(entry):
            removed.append(entry)
            total -= entry.bytes
    shutil.rmtree(cache_root() / _TRASH, ignore_errors=True)
    return removed


def _prune_after_adding(added_bytes: int) -> None:
    """Prune after the first file that this process adds, and after each that is over a thousandth of the limit."""
    root = cache_root()
    if root not in _pruned_roots or 1000 * added_bytes > limit_bytes():
        _pruned_roots.add(root)
        with suppress(OSError):
            prune(max(1, limit_bytes()), _DAY)


def _remove(entry: Entry) -> bool:
    """Remove an entry, or return False if it is in use.

    A folder is renamed into the trash, which `prune` then empties, so that no run ever sees half of an entry.
    """
    root = cache_root()
    if entry.kind in _SMALL_FILE_NAMES:
        for file in _small_files(entry.path):
            file.unlink(missing_ok=True)
        return True
    with suppress(FileNotFoundError, PermissionError), FileLock(root / _CACHE_LOCK):
        if not is_any_held([*entry.path.glob(_USER_LOCKS), *entry.path.glob("*.*.lock")]):
            (root / _TRASH).mkdir(exist_ok=True)
            entry.path.rename(root / _TRASH / uuid.uuid4().hex)
            return True
    return False
