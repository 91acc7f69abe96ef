"""Show how far an extraction has come, on standard error."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from layertap_engine.pipeline.compute import Advance

_LOG_SECONDS = 30


@contextmanager
def progress_bar(heading: str, rows: int, *, quiet: bool) -> Iterator[Advance]:
    """A live bar in a terminal or notebook, and a line now and then in a log."""
    console = Console(stderr=True, quiet=quiet, highlight=False, markup=False, soft_wrap=True)
    console.print(heading)
    live = not quiet and (console.is_interactive or console.is_jupyter)
    columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}")
    lock = threading.Lock()
    start = logged = time.monotonic()
    rows_done, tokens_done = 0.0, 0

    def advance(new_rows: float, new_tokens: int) -> None:
        nonlocal rows_done, tokens_done, logged
        with lock:
            rows_done, tokens_done, now = rows_done + new_rows, tokens_done + new_tokens, time.monotonic()
            elapsed = max(now - start, 1e-9)
            left = timedelta(seconds=round(elapsed * max(rows - rows_done, 0) / rows_done))
            status = f"{tokens_done / elapsed:,.0f} tokens/s, {left} left"
            bar.update(task, completed=rows_done, description=status)
            if not live and now - logged >= _LOG_SECONDS:
                console.print(f"{rows_done / rows:.0%} done, {status}")
                logged = now

    bar = Progress(*columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False)
    task = bar.add_task("", total=rows)
    if live:
        bar.start()
    try:
        yield advance
    finally:
        if live:
            bar.stop()
    elapsed = max(time.monotonic() - start, 1e-9)
    console.print(f"Finished in {elapsed:.1f} s, at {tokens_done / elapsed:,.0f} tokens/s")
