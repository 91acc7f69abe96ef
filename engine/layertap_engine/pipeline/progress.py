"""What a run reports about itself: how far it has come, and which of its stages is the slowest."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Literal

Stage = Literal["planning", "tokenizing", "the model", "writing"]


class Waits:
    """How long a run has waited for each stage. The stages overlap, so the slowest is the one waited for longest."""

    def __init__(self) -> None:
        self.seconds = defaultdict[Stage, float](float)
        self._lock = threading.Lock()

    @contextmanager
    def on(self, stage: Stage) -> Iterator[None]:
        """Count the time inside the `with` block as a wait for `stage`."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.add({stage: time.perf_counter() - start})

    def add(self, seconds: Mapping[Stage, float], workers: int = 1) -> None:
        """Add the waits of one of several `workers`. They wait at the same time, so their waits are averaged."""
        with self._lock:
            for stage, waited in seconds.items():
                self.seconds[stage] += waited / workers

    @property
    def slowest_stage(self) -> tuple[Stage, float]:
        """The stage that was waited for longest, and its share of all the waiting."""
        stage: Stage = max(self.seconds, key=self.seconds.__getitem__, default="the model")
        return stage, self.seconds[stage] / (sum(self.seconds.values()) or 1)


Advance = Callable[[float, int], None]
"""A callback that is told, from any thread, how many more rows and tokens are done."""

ShowProgress = Callable[[str, int, Waits], AbstractContextManager[Advance]]
"""Opens a progress display. It is given a heading, the number of rows to compute, and the run's `Waits`."""
