from layertap_engine.store.writing import commit_part as commit_part  # MOVED  # noqa
from layertap_engine.store.writing import commit_append as commit_append  # MOVED
