"""`layertap.cache`, which shows and prunes what layertap keeps between runs."""

from dataclasses import dataclass
from datetime import datetime

from rich import filesize

from layertap.flags.tools import CacheFlags
from layertap.output.results import Result
from layertap.output.sheet import Sheet, Table
from layertap_engine.backends import cache as model_cache
from layertap_engine.config.declare import takes
from layertap_engine.system.errors import InputError
from layertap_kernels.cache import cache_root


@dataclass(frozen=True)
class CacheEntry:
    model: str | None
    """This is None for what all models share, such as compiled kernels, and if an older release recorded no model."""
    kind: str
    bytes: int
    last_used: str
    """The local time of its last use, such as 2026-05-31T14:03."""
    usable: bool
    """This is False if another release of layertap made the entry."""


@dataclass(frozen=True)
class Cache(Result):
    path: str
    bytes: int
    limit: int
    """The most bytes that the cache may hold. LAYERTAP_CACHE_GB sets it."""
    entries: tuple[CacheEntry, ...]
    """The entries, with the most recently used first."""
    removed_bytes: int

    def sheet(self) -> Sheet:
        facts = {
            "folder": self.path,
            "size": f"{filesize.decimal(self.bytes)}, of at most {filesize.decimal(self.limit)}",
            "removed": filesize.decimal(self.removed_bytes) if self.removed_bytes else "",
        }
        rows = [
            [
                entry.model or "-",
                entry.kind,
                filesize.decimal(entry.bytes),
                entry.last_used.replace("T", " "),
                "" if entry.usable else "made by another release",
            ]
            for entry in self.entries
        ]
        table = Table(["model", "kind", "size", "last used", ""], rows, align="<<><")
        return Sheet("Cache", facts, [table] if rows else [])


@takes(CacheFlags)
def cache(flags: CacheFlags) -> Cache:
    """Return what the cache holds, after any pruning. Whatever is removed is made again when it is needed."""
    if flags.prune and flags.clear:
        raise InputError("--clear removes all that --prune would. Give one of the two.")
    limit = model_cache.limit_bytes()
    removed = model_cache.prune(0 if flags.clear else max(1, limit)) if flags.prune or flags.clear else []
    entries = tuple(
        CacheEntry(one.model, one.kind, one.bytes, f"{datetime.fromtimestamp(one.used):%Y-%m-%dT%H:%M}", one.is_current)
        for one in model_cache.list_entries()
    )
    size = sum(entry.bytes for entry in entries)
    return Cache(str(cache_root()), size, limit, entries, removed_bytes=sum(entry.bytes for entry in removed))
