"""Work ahead of a consumer, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def ahead(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """`map`, with so many results under way at a time. An executor's own `map` would take all the items at once."""
    if threads <= 1:
        yield from map(work, items)
        return
    pool, running, waiting = ThreadPoolExecutor(threads, "layertap-ahead"), deque[Future[Result]](), iter(items)
    try:
        while True:
            try:
                running.append(pool.submit(work, next(waiting)))
            except Exception as error:  # it comes after the earlier items' results, as it would with `map`
                while running:
                    yield running.popleft().result()
                if isinstance(error, StopIteration):
                    return
                raise
            if len(running) == threads:
                yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
