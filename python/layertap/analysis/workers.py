"""Run several probes or measurements at once."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from threadpoolctl import threadpool_limits

from layertap.flags.shared import WorkFlags
from layertap.output.progress import Step, progress
from layertap_engine.system.extras import require
from layertap_engine.system.hardware import torch_threads, usable_threads

Result = TypeVar("Result")


class Workers:
    """One single-threaded job on each core, so no figure depends on how many there are."""

    def __init__(self, threads: int, step: Step) -> None:
        self._threads, self._step = threads, step
        self._cores, self._local = threading.Semaphore(threads), threading.local()
        self._stopping, self._failures = threading.Event(), list[BaseException]()

    def ticker(self, status: str) -> Callable[[float], None]:
        """For a job to call often, with how much it has done. It raises when the job should stop."""

        def tick(amount: float) -> None:
            if self._stopping.is_set():
                raise CancelledError
            if amount:
                self._step(amount, status)

        return tick

    def run(self, jobs: Sequence[Callable[[], Result]]) -> list[Result]:
        """A job may call this in turn. It gives up its core while it waits."""
        nested = getattr(self._local, "working", False)
        if nested and len(jobs) == 1:
            return [jobs[0]()]
        if nested:
            self._cores.release()
        try:
            with ThreadPoolExecutor(self._threads, "layertap-job") as pool:
                try:
                    futures = [pool.submit(self._on_a_core, job) for job in jobs]
                    wait(futures)
                except BaseException:  # Ctrl-C
                    self._stopping.set()
                    raise
        finally:
            if nested:
                self._cores.acquire()
        if self._failures:
            raise self._failures[0]
        return [future.result() for future in futures]

    def _on_a_core(self, job: Callable[[], Result]) -> Result:
        with self._cores:
            self._local.working = True
            try:
                self.ticker("")(0)
                return job()
            except BaseException as error:
                self._failures.append(error)
                self._stopping.set()
                raise


@contextmanager
def workers(heading: str, total: int, flags: WorkFlags, *, torch: bool = False) -> Iterator[Workers]:
    with ExitStack() as stack:
        if torch:
            require("torch", "This probe trains a network")
            stack.enter_context(torch_threads(1))
        stack.enter_context(threadpool_limits(1, "blas"))
        yield Workers(
            flags.threads or usable_threads(), stack.enter_context(progress(heading, total, quiet=flags.quiet))
        )
