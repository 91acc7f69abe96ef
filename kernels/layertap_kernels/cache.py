"""Where layertap keeps what it can rebuild."""

import os
from pathlib import Path

import platformdirs


def cache_root() -> Path:
    """`LAYERTAP_CACHE`, else the user's cache folder. It may be missing or read-only."""
    return Path(os.environ.get("LAYERTAP_CACHE") or platformdirs.user_cache_dir("layertap")).expanduser()
