"""Run a study's jobs, such as one probe for each layer, on several threads under one progress bar."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from threadpoolctl import threadpool_limits

from layertap.flags.shared import WorkFlags
from layertap.output.progress import Step, progress
from layertap_engine.system.cpus import torch_threads, usable_threads
from layertap_engine.system.errors import require

Result = TypeVar("Result")
Tick = Callable[[float], None]
"""A job calls this often, with the work that it has done since the last call. It raises when the job should stop."""


class Workers:
    """Runs one single-threaded job on each core, so that results do not depend on the number of cores."""

    def __init__(self, threads: int, step: Step) -> None:
        self._threads = threads
        self._advance_progress = step
        self._free_cores = threading.Semaphore(threads)
        self._this_thread = threading.local()
        self._stopping = threading.Event()
        self._failures: list[BaseException] = []

    def ticker(self, status: str) -> Tick:
        """Return the function by which a job reports its progress. The progress bar shows `status` beside it."""

        def tick(amount: float) -> None:
            if self._stopping.is_set():
                raise CancelledError
            if amount:
                self._advance_progress(amount, status)

        return tick

    def run(self, jobs: Sequence[Callable[[], Result]]) -> list[Result]:
        """Run the jobs, and return their results in order. The first failure stops all the others, and is raised.

        A job may itself call `run`. It then gives up its core while it waits.
        """
        nested = getattr(self._this_thread, "is_in_job", False)
        if nested and len(jobs) == 1:
            return [jobs[0]()]
        if nested:
            self._free_cores.release()
        try:
            with ThreadPoolExecutor(self._threads, "layertap-job") as pool:
                try:
                    futures = [pool.submit(self._run_on_free_core, job) for job in jobs]
                    wait(futures)
                except BaseException:  # Ctrl-C
                    self._stopping.set()
                    raise
        finally:
            if nested:
                self._free_cores.acquire()
        if self._failures:
            raise self._failures[0]
        return [future.result() for future in futures]

    def _run_on_free_core(self, job: Callable[[], Result]) -> Result:
        with self._free_cores:
            self._this_thread.is_in_job = True
            try:
                if self._stopping.is_set():
                    raise CancelledError
                return job()
            except BaseException as error:
                self._failures.append(error)
                self._stopping.set()
                raise


@contextmanager
def workers(heading: str, total: int, flags: WorkFlags, *, torch: bool = False) -> Iterator[Workers]:
    """Yield `Workers` and show a progress bar, with BLAS limited to one thread. Pass `torch` to limit that too."""
    with ExitStack() as stack:
        if torch:
            require("torch", "This probe trains a network")
            stack.enter_context(torch_threads(1))
        stack.enter_context(threadpool_limits(1, "blas"))
        step = stack.enter_context(progress(heading, total, quiet=flags.quiet))
        yield Workers(flags.threads or usable_threads(), step)
