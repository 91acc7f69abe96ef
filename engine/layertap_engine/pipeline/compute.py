"""Compute parts in this process, with tokenizing, the model and writing all under way at once.

Several part threads each take one part at a time. A part thread has a helper that tokenizes one chunk ahead. It submits
each chunk's batches to the model threads, which all part threads share and which run one batch on each core. It then
takes the finished chunks in corpus order, writes them, and commits the part.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Executor, Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

import pyarrow as pa
from filelock import BaseFileLock

from layertap_engine.backends.choose import BACKENDS
from layertap_engine.corpus.block import BLOCK_CHARACTERS, joined
from layertap_engine.store.contents import Summary
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.writing import commit_part, lock_part
from layertap_engine.system.files import discard_lock
from .batching import Batcher, TokenizedChunk
from .chunk import Chunk, ChunkResult
from .extractor import Extractor
from .processes import can_start_processes
from .progress import Advance, Waits

BACKLOG = 3
"""How many batches are queued for each core, so that the model has work while a chunk is written."""
GPU_BLOCK_CHARACTERS = 16 * BLOCK_CHARACTERS
"""Blocks are joined up to this size for a GPU. Launching a batch costs the same whatever its size, and so does passing
the GIL between threads."""

Item = TypeVar("Item")
Tokenize = Callable[[pa.RecordBatch], Iterable[TokenizedChunk]]


def compute_parts(
    extractor: Extractor, store: StoreFolder, parts: Sequence[int], advance: Advance, threads: int | None = None
) -> Waits:
    """Compute and commit some parts of a store, skipping any that another worker has locked or finished.

    This reads only the store's `records/`, and never the corpus.
    """
    threads = threads or extractor.threads
    part_threads = max(1, min(extractor.parts_at_once, threads, len(parts)))
    extractor.load()
    model_threads = threads
    tokenize: Tokenize = extractor.batcher.chunks
    if extractor.choice.gpus:
        model_threads += 2  # they mostly wait: one for the batch that runs, the others for their copies or their turn
        if part_threads > 2 and can_start_processes():  # the GIL keeps one process from tokenizing on more cores
            tokenize = partial(extractor.batcher_processes.call, Batcher.chunks)

    waiting, stopping = deque(parts), threading.Event()
    with (
        ThreadPoolExecutor(model_threads, "layertap-model") as model_pool,
        ThreadPoolExecutor(part_threads, "layertap-part") as part_pool,
    ):
        stages = _Stages(extractor, model_pool, advance)
        try:
            work = partial(_work_through, waiting, store, tokenize, stages, stopping)
            running = [part_pool.submit(work) for _ in range(part_threads)]
            for future in wait(running, return_when=FIRST_EXCEPTION).done:
                future.result()
        finally:
            stopping.set()
            model_pool.shutdown(wait=False, cancel_futures=True)
    average = Waits()
    average.add(stages.waits.seconds, part_threads)
    return average


def compute_blocks(extractor: Extractor, blocks: Iterable[pa.RecordBatch]) -> tuple[list[pa.RecordBatch], Summary]:
    """Compute the rows of some blocks in memory. Returns them with their statistics.

    Threads are started only where work can overlap, since starting one takes as long as tokenizing a sentence.
    """
    chunks = _tokenize_parts([blocks], extractor, extractor.batcher.chunks)
    first, second = next(chunks), next(chunks, None)
    is_one_batch = first is not None and second is None and first.batch_count <= 1
    needs_threads = not is_one_batch or BACKENDS[extractor.backend.name].uses_torch
    model_pool = ThreadPoolExecutor(extractor.threads, "layertap-model") if needs_threads else _CallingThread()
    tables, summary = [], Summary.empty(extractor.columns)
    try:
        stages = _Stages(extractor, model_pool, lambda rows, tokens: None)
        results = stages.run(chain([first, second], chunks), read_ahead=second is not None)
        for table, chunk_summary in filter(None, results):
            tables.append(pa.concat_batches([table]) if extractor.choice.gpus else table)  # copy out of pinned memory
            summary.add(chunk_summary)
    finally:
        model_pool.shutdown(cancel_futures=True)
    return tables, summary


class _CallingThread(Executor):
    """An executor with no threads of its own. A task runs while it is being submitted."""

    def submit(self, task: Callable[..., Item], /, *args: Any, **kwargs: Any) -> Future[Item]:
        future = Future[Item]()
        try:
            future.set_result(task(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


def _tokenize_parts(
    parts: Iterable[Iterable[pa.RecordBatch]], extractor: Extractor, tokenize: Tokenize
) -> Iterator[TokenizedChunk | None]:
    """Given the blocks of each part, yield the part's chunks, and then None to mark its end."""
    for blocks in parts:
        for block in joined(blocks, GPU_BLOCK_CHARACTERS) if extractor.choice.gpus else blocks:
            yield from tokenize(block)
        yield None


@dataclass(frozen=True)
class _Stages:
    """The stages that turn tokenized chunks into finished ones. Several threads may `run` them at once."""

    extractor: Extractor
    model_pool: Executor
    advance: Advance
    waits: Waits = field(default_factory=Waits)
    _feeders: set[int] = field(default_factory=set)
    """The threads that are in `run`, and have chunks left to start."""

    def run(
        self, chunks: Iterator[TokenizedChunk | None], *, read_ahead: bool = True
    ) -> Generator[ChunkResult | None, None, None]:
        """Given the `chunks` that `_tokenize_parts` yields, yield each when it is finished, and None after each part.

        A part has at least one chunk. The next part is begun before this one ends, so that the model never waits.
        """
        extractor = self.extractor
        started: deque[Chunk | None] = deque()

        def batches_behind_the_oldest() -> int:
            """A chunk of one long input counts as up to a core's whole backlog, so that fewer are held in memory."""
            chunk_rows, later = extractor.batcher.chunk_rows, filter(None, islice(started, 1, None))
            return sum(max(1, chunk.batch_count, min(BACKLOG, chunk.rows // chunk_rows)) for chunk in later)

        unstarted = (Chunk(extractor, tokenized) if tokenized else None for tokenized in chunks)
        self._feeders.add(threading.get_ident())
        with closing(_read_ahead(unstarted, self.waits) if read_ahead else unstarted) as upcoming:
            for chunk in upcoming:
                if chunk:
                    chunk.start(self.model_pool, self.advance)
                started.append(chunk)
                while batches_behind_the_oldest() >= self._own_backlog():
                    yield from self._hand_over(started.popleft())
        self._feeders.remove(threading.get_ident())
        while started:
            yield from self._hand_over(started.popleft())

    def _own_backlog(self) -> int:
        """Return how many batches each thread keeps queued. With few parts left, fewer threads feed all the cores."""
        extractor = self.extractor
        if extractor.choice.gpus:  # a chunk is one large batch, and the other part threads help to keep the device busy
            return math.ceil(2 / extractor.parts_at_once)
        return math.ceil(BACKLOG * extractor.threads / len(self._feeders))

    def _hand_over(self, chunk: Chunk | None) -> Iterator[ChunkResult | None]:
        """Yield the chunk once it is finished. The time until the caller asks for more is counted as writing."""
        with self.waits.on("the model"):
            result = chunk.finish() if chunk else None
        with self.waits.on("writing"):
            yield result


def _work_through(
    waiting: deque[int], store: StoreFolder, tokenize: Tokenize, stages: _Stages, stopping: threading.Event
) -> None:
    """Do the work of one part thread: take parts from the shared queue, and compute and commit each."""
    locked: deque[tuple[int, BaseFileLock]] = deque()

    def take_parts() -> Iterator[Iterable[pa.RecordBatch]]:
        while not stopping.is_set():
            try:
                part = waiting.popleft()
            except IndexError:
                return
            if lock := lock_part(store.storage.drafts, part):
                if store.marker(part):
                    discard_lock(lock)
                else:
                    locked.append((part, lock))
                    yield store.blocks(part)

    def rest_of_part(result: ChunkResult | None) -> Iterator[ChunkResult]:
        while result:
            if stopping.is_set():
                raise CancelledError
            yield result
            result = next(results)

    try:
        with closing(stages.run(_tokenize_parts(take_parts(), stages.extractor, tokenize))) as results:
            # `map` keeps no reference to a part's first chunk, so its memory is freed once it has been written.
            for chunks in map(rest_of_part, results):
                part, lock = locked[0]
                commit_part(store, part, chunks, stages.extractor.batcher.chunk_rows, stages.extractor.hardware)
                locked.popleft()
                discard_lock(lock)
    finally:
        for _, lock in locked:
            discard_lock(lock)


def _read_ahead(items: Iterator[Item], waits: Waits) -> Generator[Item, None, None]:
    """Yield the items, while another thread makes the next one. Waiting for it is counted as tokenizing."""
    with ThreadPoolExecutor(1, "layertap-tokenize") as helper:
        upcoming = helper.submit(list, islice(items, 1))
        while True:
            with waits.on("tokenizing"):
                ready = upcoming.result()
            if not ready:
                return
            upcoming = helper.submit(list, islice(items, 1))
            yield ready.pop()
