from layertap_engine.backends.cache import limit_bytes as limit_bytes  # MOVED  # noqa
from layertap_engine.backends.cache import list_entries as list_entries  # MOVED
from layertap_engine.backends.cache import prune as prune  # MOVED
