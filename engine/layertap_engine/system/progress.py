"""Report the progress of a slow step that prepares a model. It goes to the log, so `--quiet` silences it."""

import threading
import time

from .errors import log

_SECONDS = 3


class SlowStep:
    """Logs its `heading` when work begins, and then the share done every few seconds. Any thread may advance it."""

    def __init__(self, heading: str, total: int) -> None:
        self._heading, self._total, self._done = heading, total, 0
        self._logged_at: float | None = None
        self._lock = threading.Lock()

    def advance(self, amount: int = 1) -> None:
        with self._lock:
            self._done += amount
            now = time.monotonic()
            if self._logged_at is None:
                log.info("%s. The result will be cached.", self._heading)
            elif now - self._logged_at >= _SECONDS and self._done < self._total:
                log.info("%s: %d%% done.", self._heading, 100 * self._done // self._total)
            else:
                return
            self._logged_at = now
