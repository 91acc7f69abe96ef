"""`layertap.cache`."""

from dataclasses import dataclass
from datetime import datetime

from layertap.flags.tools import CacheFlags
from layertap.output.notebook import Shown
from layertap_engine.backends import cache_entries
from layertap_engine.config.declare import takes
from layertap_engine.system.errors import InputError
from layertap_kernels.cache import cache_root


@dataclass(frozen=True)
class CacheEntry:
    model: str | None
    """None for what serves every model, such as compiled kernels, and for the entries of releases that named none."""
    kind: str
    bytes: int
    last_used: str
    """In local time, as in 2026-05-31T14:03."""
    usable: bool
    """False if another release of layertap made it."""


@dataclass(frozen=True)
class Cache(Shown):
    path: str
    bytes: int
    limit: int
    """In bytes. LAYERTAP_CACHE_GB sets it."""
    entries: tuple[CacheEntry, ...]
    """The most recently used first."""
    removed_bytes: int


@takes(CacheFlags)
def cache(flags: CacheFlags) -> Cache:
    """What the cache holds, after any pruning. Whatever is removed is made again when it is needed."""
    if flags.prune and flags.clear:
        raise InputError("--clear removes all that --prune would. Give one of the two.")
    limit = cache_entries.limit_bytes()
    removed = cache_entries.prune(0 if flags.clear else max(1, limit)) if flags.prune or flags.clear else []
    entries = tuple(
        CacheEntry(one.model, one.kind, one.bytes, f"{datetime.fromtimestamp(one.used):%Y-%m-%dT%H:%M}", one.is_current)
        for one in cache_entries.list_entries()
    )
    return Cache(
        str(cache_root()), sum(one.bytes for one in entries), limit, entries, sum(one.bytes for one in removed)
    )
