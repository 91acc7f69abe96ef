"""Where layertap keeps what it can rebuild."""

import functools
import hashlib
import os
from pathlib import Path
from types import ModuleType

import platformdirs


def cache_root() -> Path:
    """`LAYERTAP_CACHE`, else the user's cache folder. It may be missing or read-only."""
    return Path(os.environ.get("LAYERTAP_CACHE") or platformdirs.user_cache_dir("layertap")).expanduser()


@functools.cache
def source_key(*packages: ModuleType) -> str:
    """A digest of every file that the packages hold, at any depth, data too."""
    digest = hashlib.sha256()
    for package in packages:
        for folder, subfolders, names in os.walk(package.__path__[0]):
            subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
            for name in sorted(names):
                digest.update(Path(folder, name).read_bytes())
    return digest.hexdigest()[:12]
