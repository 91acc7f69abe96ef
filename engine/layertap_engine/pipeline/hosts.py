"""Other processes on this machine, for the work that the GIL would keep to one core."""

import mmap
import os
import pickle
import signal
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor
from multiprocessing import current_process
from pathlib import Path
from typing import IO, Any, Generic, TypeVar

from layertap_engine.system.errors import LayertapError

Worker = TypeVar("Worker")
Item = TypeVar("Item")
_Places = list[tuple[int, int]]
"""Where an item's pickle lies in a file, and then each of its arrays."""

_IDLE_SECONDS, _ALIGNMENT = 30, 64
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


def may_have_hosts() -> bool:
    return not current_process().daemon


class Hosts(Generic[Worker]):
    """Each has a copy of one `worker`. They start when first needed and end when idle, so none long outlives a kill."""

    def __init__(self, worker: Worker, count: int) -> None:
        import loky

        self._pool = loky.ProcessPoolExecutor(
            count, timeout=_IDLE_SECONDS, initializer=_adopt, initargs=(worker,), env=_ONE_THREAD
        )

    def call(
        self, method: Callable[[Worker, Any], Iterable[Item]], argument: Any, folder: Path | None = None
    ) -> Iterator[Item]:
        """Waits for all the items. They come through shared memory, or if they may be many through a file in `folder`.

        Their arrays are mapped, and not copied.
        """
        file, name = _scratch(folder)
        try:
            return _items(file, self._pool.submit(_serve, method, argument, name).result())
        except BaseException as error:
            file.close()
            if not isinstance(error, BrokenExecutor):
                raise
            raise LayertapError(
                "A process that reads or tokenizes has died, perhaps for lack of memory. Run again with fewer "
                "--threads: finished parts are kept."
            ) from error

    def close(self) -> None:
        self._pool.shutdown(kill_workers=True)


def _scratch(folder: Path | None) -> tuple[IO[bytes], str]:
    """A file, and a name by which a child can open it. On Linux it has no other, so a kill leaves nothing behind."""
    if not hasattr(os, "memfd_create"):
        named = tempfile.NamedTemporaryFile(dir=folder)  # noqa: SIM115
        return named, named.name
    file: IO[bytes] = tempfile.TemporaryFile(dir=folder) if folder else os.fdopen(os.memfd_create("layertap"), "rb")  # noqa: SIM115
    return file, f"/proc/{os.getpid()}/fd/{file.fileno()}"


def _items(file: IO[bytes], index: list[_Places]) -> Iterator[Any]:
    with file:
        for places in index:
            start = places[0][0] - places[0][0] % mmap.ALLOCATIONGRANULARITY
            view = memoryview(mmap.mmap(file.fileno(), places[-1][1] - start, offset=start))
            pickled, *arrays = (view[first - start : stop - start] for first, stop in places)
            yield pickle.loads(pickled, buffers=arrays)


_adopted: list[Any] = []


def _adopt(worker: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    _adopted.append(worker)


def _serve(method: Callable[[Any, Any], Iterable[Any]], argument: Any, name: str) -> list[_Places]:
    def reopen(path: str, flags: int) -> int:
        return os.open(path, flags | getattr(os, "O_TEMPORARY", 0))  # as Windows demands

    index = []
    with open(name, "r+b", opener=reopen) as file:
        for item in method(_adopted[0], argument):
            arrays, places = list[pickle.PickleBuffer](), _Places()
            pickled = pickle.dumps(item, 5, buffer_callback=arrays.append)
            for data in (memoryview(pickled), *(array.raw() for array in arrays)):
                file.write(bytes(-file.tell() % _ALIGNMENT))
                places.append((start := file.tell(), start + file.write(data)))
            index.append(places)
    return index
