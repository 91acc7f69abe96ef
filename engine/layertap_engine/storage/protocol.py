from layertap_engine.storage.storage import DRAFTS as DRAFTS  # MOVED  # noqa
from layertap_engine.storage.storage import Storage as Storage  # MOVED
