from layertap_engine.backends.accuracy import EXACT_LIMIT as EXACT_LIMIT  # MOVED  # noqa
from layertap_engine.backends.accuracy import FAST_LIMIT as FAST_LIMIT  # MOVED
