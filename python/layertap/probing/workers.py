"""Where probes run, and how several run at once."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import TypeVar

from threadpoolctl import threadpool_limits

from layertap.progress import Step, progress
from layertap_engine.devices import parse_device
from layertap_engine.errors import InputError
from layertap_engine.extras import require
from layertap_engine.hardware import usable_threads
from layertap_engine.options import ProbeName, check_positive

Result = TypeVar("Result")

log = logging.getLogger("layertap")


def choose_device(device: str, probe: ProbeName) -> str:
    """As torch names it. A linear probe is too small to gain from a GPU, so it goes there only when sent."""
    gpus = () if device == "auto" and probe == "linear" else parse_device(device)
    if probe != "linear":
        require("torch", f"--probe {probe} trains a network")
    if not gpus or (device == "auto" and not find_spec("torch")):
        return "cpu"
    if require("torch", f"--device {device} trains on a GPU").cuda.is_available():
        return f"cuda:{gpus[0]}"
    if device != "auto":
        raise InputError(
            f"--device {device} needs a CUDA build of torch, and this one is not. Install one, or use cpu."
        )
    log.warning("There is a GPU, and this build of torch cannot use it. Training on the CPU.")
    return "cpu"


class Workers:
    """One single-threaded probe on each core, so no figure depends on how many there are."""

    def __init__(self, threads: int, step: Step) -> None:
        self._threads, self._step = threads, step
        self._stopping = threading.Event()

    def ticker(self, status: str) -> Callable[[float], None]:
        """For a job to call often, with how much it has done. It raises when the job should stop."""

        def tick(amount: float) -> None:
            if self._stopping.is_set():
                raise CancelledError
            if amount:
                self._step(amount, status)

        return tick

    def run(self, jobs: Sequence[Callable[[], Result]]) -> list[Result]:
        with ThreadPoolExecutor(self._threads, "layertap-probe") as pool:
            futures = [pool.submit(job) for job in jobs]
            try:
                for future in as_completed(futures):
                    future.result()
            except BaseException:
                self._stopping.set()
                pool.shutdown(cancel_futures=True)
                raise
        return [future.result() for future in futures]


@contextmanager
def workers(heading: str, total: int, threads: int | None, *, torch: bool, quiet: bool) -> Iterator[Workers]:
    check_positive("threads", threads)
    with ExitStack() as stack:
        if torch:
            module = require("torch", "This probe trains a network")
            stack.callback(module.set_num_threads, module.get_num_threads())
            module.set_num_threads(1)
        stack.enter_context(threadpool_limits(1, "blas"))
        yield Workers(threads or usable_threads(), stack.enter_context(progress(heading, total, quiet=quiet)))
