"""What this process may use of the machine."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def usable_threads() -> int:
    """The cores in this process's affinity mask, capped by its container's CPU quota."""
    import loky

    return int(loky.cpu_count())


@contextmanager
def limited_threads(count: int | None) -> Iterator[None]:
    """Hold Arrow and NumPy's linear algebra to `count` threads. They keep that number for the whole process."""
    if count is None:
        yield
        return
    import pyarrow
    from threadpoolctl import threadpool_limits

    usual = pyarrow.cpu_count()
    pyarrow.set_cpu_count(count)
    try:
        with threadpool_limits(count):
            yield
    finally:
        pyarrow.set_cpu_count(usual)


def processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """torch keeps its count for the whole process, so the caller's comes back afterwards."""
    import torch

    usual = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(usual)
