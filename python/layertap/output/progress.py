"""Show how far some work has come, on standard error."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

from rich.console import Console

from layertap_engine.pipeline.progress import Advance, Waits
from layertap_engine.system.errors import printable

_LOG_SECONDS = 30

Step = Callable[[float, str], None]
"""A callback that is told, from any thread, how much more is done and what to show beside the time left."""


@contextmanager
def progress(heading: str, total: float, *, quiet: bool) -> Iterator[Step]:
    """Show a live bar in a terminal or a notebook. Anywhere else, such as in a log file, print a line now and then."""
    console, lock = _console(quiet), threading.Lock()
    console.print(printable(heading))
    start = logged = time.monotonic()
    done = 0.0

    def step(amount: float, status: str) -> None:
        nonlocal done, logged
        with lock:
            done += amount
            now, status = time.monotonic(), printable(status)
            if done:
                seconds_left = (now - start) * max(total - done, 0) / done
                status += f", {timedelta(seconds=round(seconds_left))} left"
            if bar:
                bar.update(bar.task_ids[0], completed=done, description=status)
            elif now - logged >= _LOG_SECONDS:
                console.print(f"{done / (total or 1):.0%} done, {status}")
                logged = now

    live = not quiet and (console.is_interactive or console.is_jupyter)
    with _bar(console, total) if live else nullcontext() as bar:
        yield step


def _bar(console: Console, total: float) -> Any:
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False)
    bar.add_task("", total=total)
    return bar


@contextmanager
def extraction_progress(heading: str, rows: int, waits: Waits, *, quiet: bool) -> Iterator[Advance]:
    """Show the progress of `extract` with its speed, and at the end its time and its slowest stage."""
    start = time.monotonic()
    tokens = 0
    lock = threading.Lock()

    def speed() -> str:
        return f"{tokens / max(time.monotonic() - start, 1e-9):,.0f} tokens/s"

    def advance(new_rows: float, new_tokens: int) -> None:
        nonlocal tokens
        with lock:
            tokens += new_tokens
        step(new_rows, speed())

    with progress(heading, rows, quiet=quiet) as step:
        yield advance
    stage, share = waits.slowest_stage
    took = f"{time.monotonic() - start:.1f} s, at {speed()}"
    if (planning := waits.seconds.get("planning", 0)) >= 0.1:
        took += f", after {planning:.1f} s of planning"
    _console(quiet).print(f"Finished in {took}. Slowest stage: {stage} ({share:.0%} of the time).")


def _console(quiet: bool) -> Console:
    return Console(stderr=True, quiet=quiet, highlight=False, markup=False, emoji=False, soft_wrap=True)
