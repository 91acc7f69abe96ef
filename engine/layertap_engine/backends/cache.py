"""Folders for what back ends derive from a model."""

import atexit
import functools
import hashlib
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

import layertap_engine
import layertap_kernels
from layertap_engine.models.model import Model
from layertap_engine.system.errors import log
from layertap_engine.system.publish import checksum, publish_text, remove_drafts
from layertap_kernels.cache import cache_root, source_key


def model_key(model: Model) -> str:
    """Changes with the model and with layertap's own files, so that no upgrade meets a stale entry."""
    return f"{model.card.hash[:24]}-{source_key(layertap_engine, layertap_kernels)}"


def key_of(*choices: object) -> str:
    """Tells apart the entries for one model."""
    return hashlib.sha256(repr(choices).encode()).hexdigest()[:16]


def cached_json(name: str, make: Callable[[], Any]) -> Any:
    return json.loads(cached_file(f"{name}.json", lambda path: publish_text(path, json.dumps(make()))).read_text())


def cached_file(name: str, write: Callable[[Path], None]) -> Path:
    """The cache's file `name`, written first if it is missing or no longer matches its checksum.

    `write` must publish its file by rename. Where several processes ask at once, one writes and the others wait.
    """
    root = cache_root()
    if _is_intact(root / name):
        return root / name
    try:
        return _fill(root / name, write)
    except OSError as error:
        return _fill(_scratch(root, error.strerror) / name, write)


def _fill(path: Path, write: Callable[[Path], None]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not _is_intact(path):
            remove_drafts(path.parent, f"{path.name}.")
            write(path)
            publish_text(Path(f"{path}.xxh3"), checksum(path))
    return path


def _is_intact(path: Path) -> bool:
    try:
        return Path(f"{path}.xxh3").read_bytes() == checksum(path).encode()
    except OSError:
        return False


@functools.cache
def _scratch(root: Path, reason: str | None) -> Path:
    log.warning("Cannot write to %s: %s. Every run will start slowly until you set LAYERTAP_CACHE.", root, reason)
    folder = Path(tempfile.mkdtemp(prefix="layertap-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
