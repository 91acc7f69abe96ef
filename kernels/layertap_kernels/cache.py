"""Where the cache is, and the key that ties its entries to layertap's source. Importing this does not load Numba."""

import functools
import hashlib
import os
from pathlib import Path
from types import ModuleType

import platformdirs


def cache_root() -> Path:
    """Return `LAYERTAP_CACHE`, or else the user's cache folder. It may be missing or read-only."""
    return Path(os.environ.get("LAYERTAP_CACHE") or platformdirs.user_cache_dir("layertap")).expanduser()


@functools.cache
def source_key(*packages: ModuleType) -> str:
    """Return a digest of every file in the packages, including subfolders and data files."""
    digest = hashlib.sha256()
    for package in packages:
        for folder, subfolders, names in os.walk(package.__path__[0]):
            subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
            for name in sorted(names):
                digest.update(Path(folder, name).read_bytes())
    return digest.hexdigest()[:12]
