from layertap_engine.backends.cache import (
    limit_bytes as limit_bytes,  # MOVED
    list_entries as list_entries,  # MOVED
    prune as prune,  # MOVED
)
