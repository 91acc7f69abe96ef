"""Which stage limits a run. The stages overlap, so it is the one that the others wait for longest."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

Stage = Literal["planning", "tokenizing", "the model", "writing"]


class Waits:
    def __init__(self) -> None:
        self.seconds, self._lock = defaultdict[Stage, float](float), threading.Lock()

    @contextmanager
    def on(self, stage: Stage) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.add({stage: time.perf_counter() - start})

    def add(self, seconds: Mapping[Stage, float], sharers: int = 1) -> None:
        """`sharers` have spent them side by side."""
        with self._lock:
            for stage, own in seconds.items():
                self.seconds[stage] += own / sharers

    @property
    def limit(self) -> tuple[Stage, float]:
        """With its share of the time."""
        stage: Stage = max(self.seconds, key=self.seconds.__getitem__, default="the model")
        return stage, self.seconds[stage] / (sum(self.seconds.values()) or 1)
