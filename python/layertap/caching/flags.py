"""The flags of `cache`."""

from layertap_engine.config.declare import Flags, flag


class CacheFlags(Flags):
    prune: bool = flag(False, "Remove what this release cannot use, and the least recently used beyond the limit.")
    clear: bool = flag(False, "Remove everything that no running job is using.")
