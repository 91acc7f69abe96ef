"""Count the processor's cores, limit the threads that libraries use, and run work on threads.

`--help` loads this module, so libraries are imported inside the functions that need them.
"""

import platform
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def usable_threads() -> int:
    """Return the number of cores in this process's affinity mask, capped by its container's CPU quota."""
    import loky

    return int(loky.cpu_count())


@contextmanager
def limited_threads(count: int | None) -> Iterator[None]:
    """Limit Arrow and NumPy's linear algebra to `count` threads. The limit applies to the whole process."""
    if count is None:
        yield
        return
    import pyarrow
    from threadpoolctl import threadpool_limits

    previous = pyarrow.cpu_count()
    pyarrow.set_cpu_count(count)
    try:
        with threadpool_limits(count):
            yield
    finally:
        pyarrow.set_cpu_count(previous)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Set the number of torch's threads, and restore it afterwards, since it applies to the whole process."""
    import torch

    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def map_ahead(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """Yield `work(item)` for each item in order, while up to `threads` results are being computed.

    Memory stays bounded, which it would not with an executor's `map`: that takes all the items at once.
    """
    if threads <= 1:
        yield from map(work, items)
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    pool = ThreadPoolExecutor(threads, "layertap-ahead")
    running: deque[Future[Result]] = deque()
    waiting = iter(items)
    try:
        while True:
            try:
                running.append(pool.submit(work, next(waiting)))
            except Exception as error:  # as with `map`, the earlier items' results come before the error
                while running:
                    yield running.popleft().result()
                if isinstance(error, StopIteration):
                    return
                raise
            if len(running) == threads:
                yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
