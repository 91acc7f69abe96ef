"""Overlap reading, computing and writing.

One thread reads and tokenizes a chunk ahead. A pool runs one batch on each core. The caller's thread receives
finished chunks in corpus order, and writes them while the pool works through a bounded backlog.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import TypeVar

import pyarrow as pa

from layertap_engine.corpus.block import BLOCK_CHARACTERS, joined
from layertap_engine.store.summary import Summary
from .chunk import Chunk, Outcome
from .extractor import Extractor
from .layout import Cutter, CutterPool
from .waits import Waits

BACKLOG = 3
"""Batches that wait for each core while a chunk is written."""
GPU_BLOCK_CHARACTERS = 16 * BLOCK_CHARACTERS
"""Launching a batch costs the host the same whatever its size, and so does passing the GIL between lanes."""

Advance = Callable[[float, int], None]
"""Called from any thread with the rows and tokens done."""
ChunkResult = tuple[pa.RecordBatch, Summary]
Item = TypeVar("Item")


def compute(
    extractor: Extractor,
    cutter: Cutter | CutterPool,
    parts: Iterable[Iterable[pa.RecordBatch]],
    pool: Executor,
    advance: Advance,
    waits: Waits | None = None,
) -> Generator[ChunkResult | None, None, None]:
    """Turn each part's blocks into rows. Yields at least one result for each part, and None after it."""

    def prepare() -> Iterator[Chunk | None]:
        for blocks in parts:
            for block in joined(blocks, GPU_BLOCK_CHARACTERS) if extractor.choice.gpus else blocks:
                yield from (Chunk(extractor, layout) for layout in cutter.cut(block))
            yield None

    def submit(chunk: Chunk) -> list[Future[Outcome]]:
        tasks = chunk.tasks
        rows_a_token = len(chunk) / max(1, sum(tokens for _, tokens in tasks))

        def run(task: Callable[[], Outcome], tokens: int) -> Outcome:
            outcome = task()
            advance(tokens * rows_a_token, tokens)
            return outcome

        return [pool.submit(run, *task) for task in tasks]

    def collect() -> Iterator[ChunkResult | None]:
        chunk, futures = pending.popleft()
        with waited.on("the model"):
            result = None if chunk is None else chunk.finish([future.result() for future in futures])
        with waited.on("writing"):
            yield result

    def backlog() -> int:
        return sum(len(futures) or 1 for chunk, futures in islice(pending, 1, None) if chunk is not None)

    pending: deque[tuple[Chunk | None, list[Future[Outcome]]]] = deque()
    waited = waits or Waits()
    # A GPU's chunk is large, and one batch. Its other lanes keep it busy, if it has any.
    enough = math.ceil((2 if extractor.choice.gpus else BACKLOG * extractor.threads) / extractor.lanes)
    with closing(_read_ahead(prepare(), waited)) as chunks:
        for chunk in chunks:
            pending.append((chunk, [] if chunk is None else submit(chunk)))
            while backlog() >= enough:
                yield from collect()
    while pending:
        yield from collect()


def _read_ahead(items: Iterator[Item], waits: Waits) -> Generator[Item, None, None]:
    with ThreadPoolExecutor(1, "layertap-read") as reader:
        upcoming = reader.submit(list, islice(items, 1))
        while True:
            with waits.on("tokenizing"):
                if not (ready := upcoming.result()):
                    return
            upcoming = reader.submit(list, islice(items, 1))
            yield ready.pop()
