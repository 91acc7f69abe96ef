"""Show how far some work has come, on standard error."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from layertap_engine.pipeline.compute import Advance

_LOG_SECONDS = 30

Step = Callable[[float, str], None]
"""Called from any thread with how much more is done, and what to show beside the time left."""


@contextmanager
def progress(heading: str, total: float, *, quiet: bool) -> Iterator[Step]:
    """A live bar in a terminal or notebook, and a line now and then in a log."""
    console = _console(quiet)
    console.print(heading)
    live = not quiet and (console.is_interactive or console.is_jupyter)
    columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    lock = threading.Lock()
    start = logged = time.monotonic()
    done = 0.0

    def step(amount: float, status: str) -> None:
        nonlocal done, logged
        with lock:
            done, now = done + amount, time.monotonic()
            if done:
                status += f", {timedelta(seconds=round((now - start) * max(total - done, 0) / done))} left"
            bar.update(task, completed=done, description=status)
            if not live and now - logged >= _LOG_SECONDS:
                console.print(f"{done / (total or 1):.0%} done, {status}")
                logged = now

    bar = Progress(*columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False)
    task = bar.add_task("", total=total)
    if live:
        bar.start()
    try:
        yield step
    finally:
        if live:
            bar.stop()


@contextmanager
def extraction_progress(heading: str, rows: int, *, quiet: bool) -> Iterator[Advance]:
    start, tokens, lock = time.monotonic(), 0, threading.Lock()

    def speed() -> str:
        return f"{tokens / max(time.monotonic() - start, 1e-9):,.0f} tokens/s"

    def advance(new_rows: float, new_tokens: int) -> None:
        nonlocal tokens
        with lock:
            tokens += new_tokens
        step(new_rows, speed())

    with progress(heading, rows, quiet=quiet) as step:
        yield advance
    _console(quiet).print(f"Finished in {time.monotonic() - start:.1f} s, at {speed()}")


def _console(quiet: bool) -> Console:
    return Console(stderr=True, quiet=quiet, highlight=False, markup=False, emoji=False, soft_wrap=True)
