"""Folders for what back ends derive from a model."""

import atexit
import functools
import hashlib
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock

import layertap_engine.models
from layertap_engine.models.network import Network
from layertap_engine.publish import checksum, publish_text, remove_drafts
from layertap_engine.taps import Tap
from layertap_kernels.cache import cache_root

log = logging.getLogger("layertap")


def source_key(*sources: Path) -> str:
    """Changes with the code that reads models and with `sources`, so that no upgrade meets a stale file."""
    digest = hashlib.sha256()
    for source in (*sorted(Path(layertap_engine.models.__file__).parent.glob("*.py")), *sources):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


def variant_key(network: Network, taps: Iterable[Tap]) -> str:
    """Tells apart the ways in which one model's weights are run."""
    return hashlib.sha256(repr((network.ablations, list(taps))).encode()).hexdigest()[:12]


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
    with FileLock(path.parent / "lock"):
        if not _is_intact(path):
            remove_drafts(path.parent)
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
