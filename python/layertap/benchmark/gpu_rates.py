"""Measure what a GPU can do at best: its matrix product rate, and how fast it copies to the host."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

_SIDE, _COPY_BYTES = 8192, 256 << 20


class GpuRates:
    def __init__(self, gpu: int, *, half: bool) -> None:
        import torch

        self._wait = partial(torch.cuda.synchronize, gpu)
        self._x = torch.randn(_SIDE, _SIDE, device=f"cuda:{gpu}", dtype=torch.float16 if half else torch.float32)
        self._source = torch.empty(_COPY_BYTES, dtype=torch.uint8, device=f"cuda:{gpu}")
        self._target = torch.empty(_COPY_BYTES, dtype=torch.uint8, pin_memory=True)

    def rate(self, seconds: float) -> float:
        """Floating-point operations a second."""
        return 2 * _SIDE**3 * self._repeat(lambda: self._x @ self._x, seconds)

    def copy_rate(self, seconds: float) -> float:
        """Bytes a second, into pinned memory."""
        return _COPY_BYTES * self._repeat(lambda: self._target.copy_(self._source, non_blocking=True), seconds)

    def _repeat(self, call: Callable[[], Any], seconds: float) -> float:
        call()
        self._wait()
        start, calls = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            for _ in range(4):
                call()
            self._wait()
            calls += 4
        return calls / (time.perf_counter() - start)
