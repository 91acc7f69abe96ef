"""Keep in the cache what back ends derive from a model."""

import atexit
import functools
import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from layertap_engine.models.model import Model
from layertap_engine.system.errors import log
from layertap_engine.system.publish import checksum, publish_text
from layertap_kernels.cache import cache_root
from .cache_entries import hold, release_key, tidy


def entry_for(model: Model, kind: str) -> str:
    """The folder for one `kind` of a model's files. It is not removed while the `model` is in use.

    Its name changes with the model and with layertap's own files, so that no upgrade meets a stale entry.
    """
    name = re.sub(r"[^A-Za-z0-9._-]+", "_", Path(model.card.name).name)[-60:].strip("._") or "model"
    entry = f"{kind}/{name}-{model.card.hash[:24]}-{release_key()}"
    hold(entry, model, model.card.name)
    return entry


def key_of(*choices: object) -> str:
    """Tells apart the files for one model."""
    return hashlib.sha256(repr(choices).encode()).hexdigest()[:16]


def cached_json(name: str, make: Callable[[], Any]) -> Any:
    return json.loads(cached_file(f"{name}.json", lambda path: publish_text(path, json.dumps(make()))).read_text())


def cached_file(name: str, write: Callable[[Path], None]) -> Path:
    """The cache's file `name`, written first if it is missing or no longer matches its checksum.

    `write` must publish its file by rename. Where several processes ask at once, one writes and the others wait.
    """
    root = cache_root()
    if _is_intact(path := root / name):
        return path
    try:
        _fill(path, write)
    except OSError as error:
        return _fill(_scratch(root, error.strerror) / name, write)
    tidy(path.stat().st_size)
    return path


def _fill(path: Path, write: Callable[[Path], None]) -> Path:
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
def _scratch(root: Path, reason: str | None) -> Path:
    log.warning("Cannot write to %s: %s. Every run will start slowly until you set LAYERTAP_CACHE.", root, reason)
    folder = Path(tempfile.mkdtemp(prefix="layertap-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
