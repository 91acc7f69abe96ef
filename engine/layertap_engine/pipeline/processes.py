"""The one interface for work in other processes, and its implementation for this machine. Ray's is in `cluster.py`.

Three kinds of worker run behind it: a `RawBlockReader` while a store is planned, a `Batcher` that tokenizes for a GPU,
and a `PartWorker` that computes parts on another GPU or another machine. On first use, one process also compiles.
"""

import mmap
import multiprocessing.util
import os
import pickle
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, CancelledError
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, Generic, Protocol, TypeVar

from layertap_engine.system.errors import LayertapError
from layertap_engine.system.files import remove_live_drafts

Worker = TypeVar("Worker", covariant=True)
Item = TypeVar("Item")

_IDLE_SECONDS = 30
_CLEAN_UP_SECONDS = 1
"""How long children are given to exit by themselves, before they are killed."""
_ALIGNMENT = 64
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


class Executor(Protocol[Worker]):
    """Some processes that each hold a copy of one worker object. They start when they are first needed."""

    def call(self, method: Callable[[Worker, Any], Iterable[Item]], argument: Any) -> Iterator[Item]:
        """Run `method(worker, argument)` in a free process, wait until it ends, and return the items that it yielded.

        Call this from several threads to keep several processes busy. A `LayertapError` or `OSError` of the method is
        raised here.
        """

    def close(self) -> None:
        """End the processes, even if they are busy. Calls that are under way raise `CancelledError`."""


class ProcessDied(LayertapError):
    """A process of a `ProcessPool` ended during a call."""


def can_start_processes() -> bool:
    """Python forbids children to a daemon process, such as a worker of `multiprocessing.Pool`."""
    return not multiprocessing.current_process().daemon


class ProcessPool(Generic[Worker]):
    """An `Executor` on this machine. It is built on loky, which does not import the user's script again in each child.

    Results come back through shared memory, where their arrays are mapped rather than copied. With a `scratch` folder
    they come through a temporary file there instead, so that they need not fit in memory.
    """

    def __init__(
        self, worker: Worker, count: int, *, scratch: Path | None = None, environment: Mapping[str, str] = _ONE_THREAD
    ) -> None:
        import loky

        self._scratch = scratch
        self._is_closed = False
        # The children exit when a message arrives in this pipe, or when our end closes, as it does if we are killed.
        self._child_end, self._parent_end = multiprocessing.Pipe()
        self._pool = loky.ProcessPoolExecutor(
            count,
            timeout=_IDLE_SECONDS,
            initializer=_set_up_child,
            initargs=(worker, self._child_end),
            env={**environment, "PYTHONSAFEPATH": "1"},  # or a user's random.py would replace Python's
        )

    def call(self, method: Callable[[Worker, Any], Iterable[Item]], argument: Any) -> Iterator[Item]:
        file, name = _file_for_results(self._scratch)
        try:
            future = self._pool.submit(_call_in_child, method, argument, name)
            return _read_results(file, future.result())
        except BaseException as error:
            file.close()
            if self._is_closed:
                raise CancelledError from error
            if isinstance(error, BrokenExecutor):
                raise ProcessDied(
                    "A process that reads or tokenizes has died, perhaps for lack of memory. Run again with fewer "
                    "--threads: finished parts are kept."
                ) from error
            raise

    def close(self) -> None:
        self._is_closed = True
        with self._parent_end, suppress(OSError):
            self._parent_end.send("exit")
            self._child_end.close()
            self._parent_end.poll(_CLEAN_UP_SECONDS)  # this returns as soon as no child has the other end open
        self._pool.shutdown(kill_workers=True)


_worker: Any = None
"""In a child process, its copy of the worker."""


def _set_up_child(worker: object, pipe: Connection) -> None:
    global _worker
    _worker = worker
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C, and closes the pool
    threading.Thread(target=_exit_when_told, args=[pipe], daemon=True).start()


def _exit_when_told(pipe: Connection) -> None:
    """Wait until the parent closes the pool or dies. Then clean up and exit, whatever the other threads are doing."""
    with suppress(OSError):
        pipe.poll(None)  # the message is left unread, so that every child sees it
    try:
        remove_live_drafts()
        # A GPU's process has a pool of its own. Free its semaphores as a normal exit would, or loky reports a leak.
        multiprocessing.util._run_finalizers(0)  # type: ignore[attr-defined]
    finally:
        os._exit(1)


_ByteRanges = list[tuple[int, int]]
"""Where one result lies in the file of results: the start and stop of its pickle, and then those of each array."""


def _file_for_results(folder: Path | None) -> tuple[IO[bytes], str]:
    """Return an empty file, and a name by which a child can open it.

    On Linux the file is in no directory, so nothing is left behind if we are killed.
    """
    if not hasattr(os, "memfd_create"):
        named = tempfile.NamedTemporaryFile(dir=folder)  # noqa: SIM115
        return named, named.name
    file: IO[bytes] = tempfile.TemporaryFile(dir=folder) if folder else os.fdopen(os.memfd_create("layertap"), "rb")  # noqa: SIM115
    return file, f"/proc/{os.getpid()}/fd/{file.fileno()}"


def _call_in_child(method: Callable[[Any, Any], Iterable[Any]], argument: Any, name: str) -> list[_ByteRanges]:
    """Write the method's results to the file `name`, and return where each of them lies."""

    def reopen(path: str, flags: int) -> int:
        return os.open(path, flags | getattr(os, "O_TEMPORARY", 0))  # Windows demands this for a temporary file

    index = []
    with open(name, "r+b", opener=reopen) as file:
        for item in method(_worker, argument):
            arrays: list[pickle.PickleBuffer] = []
            pickled = pickle.dumps(item, 5, buffer_callback=arrays.append)
            byte_ranges = []
            for data in (memoryview(pickled), *(array.raw() for array in arrays)):
                file.write(bytes(-file.tell() % _ALIGNMENT))
                start = file.tell()
                file.write(data)
                byte_ranges.append((start, file.tell()))
            index.append(byte_ranges)
    return index


def _read_results(file: IO[bytes], index: list[_ByteRanges]) -> Iterator[Any]:
    """Map the results one at a time, so that each one's memory is freed as soon as the caller drops it."""
    with file:
        for byte_ranges in index:
            first, end = byte_ranges[0][0], byte_ranges[-1][1]
            offset = first - first % mmap.ALLOCATIONGRANULARITY
            view = memoryview(mmap.mmap(file.fileno(), end - offset, offset=offset))
            pickled, *arrays = (view[start - offset : stop - offset] for start, stop in byte_ranges)
            yield pickle.loads(pickled, buffers=arrays)
