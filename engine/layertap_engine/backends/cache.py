"""Folders for what back ends derive from a model."""

import atexit
import functools
import hashlib
import logging
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

import layertap_engine.models
from layertap_engine.publish import remove_drafts
from layertap_kernels.cache import cache_root

log = logging.getLogger("layertap")


def source_key(*sources: Path) -> str:
    """Changes with the code that reads models and with `sources`, so that no upgrade meets a stale file."""
    digest = hashlib.sha256()
    for source in (*sorted(Path(layertap_engine.models.__file__).parent.glob("*.py")), *sources):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


def cached_files(key: str, writers: dict[str, Callable[[Path], None]]) -> Path:
    """The folder `key` in the cache, after calling the writer of each file that it lacks.

    A writer must publish its file by rename. Where several processes ask at once, one writes and the others wait.
    """
    folder = cache_root() / key
    try:
        _fill(folder, writers)
    except OSError as error:
        log.warning("Cannot write to %s: %s. Set LAYERTAP_CACHE to start faster.", folder, error.strerror)
        _fill(folder := _scratch() / key, writers)
    return folder


def _fill(folder: Path, writers: dict[str, Callable[[Path], None]]) -> None:
    if all((folder / name).is_file() for name in writers):
        return
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        remove_drafts(folder)
        for name, write in writers.items():
            if not (folder / name).is_file():
                write(folder / name)


@functools.cache
def _scratch() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="layertap-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
