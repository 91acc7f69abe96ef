from layertap_engine.store.writing import worker_lock as working  # MOVED  # noqa
from layertap_engine.store.writing import lock_part as lock_part  # MOVED
from layertap_engine.system.files import discard_lock as discard  # MOVED  # noqa
