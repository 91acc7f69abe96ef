from layertap_engine.system.files import try_lock as try_lock  # MOVED  # noqa
from layertap_engine.system.files import discard_lock as discard  # MOVED  # noqa
from layertap_engine.system.files import is_any_held as is_any_held  # MOVED
