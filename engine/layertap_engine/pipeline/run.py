"""The two ways to run the pipeline: into a store's missing parts, or into memory."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Executor, ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial
from itertools import pairwise

import pyarrow as pa
from filelock import BaseFileLock

from layertap_engine.config.options import Reading
from layertap_engine.corpus.corpus import Corpus
from layertap_engine.store.commit import commit_part
from layertap_engine.store.contents import MemoryContents
from layertap_engine.store.folder import StoreFolder
from layertap_engine.store.locks import lock_part
from layertap_engine.store.manifest import Part
from layertap_engine.store.summary import Summary
from layertap_engine.system.locks import discard
from .compute import Advance, ChunkResult, compute
from .extractor import Extractor
from .hosts import may_have_hosts
from .layout import Cutter, CutterPool
from .scan import CorpusScan, local_readers
from .waits import Waits


def run_parts(
    extractor: Extractor, store: StoreFolder, parts: Sequence[int], advance: Advance, threads: int | None = None
) -> Waits:
    """Compute and commit some parts of a store, but for those that another worker has. Reads nothing but its records.

    Each lane takes a part at a time, and tokenizes and writes it. All lanes share the threads that run the model.
    """
    waiting, stopping = deque(parts), threading.Event()
    threads = threads or extractor.threads
    lanes = max(1, min(extractor.lanes, threads, len(parts)))
    extractor.load()
    apart = extractor.choice.gpus and lanes > 2 and may_have_hosts()
    cutter = extractor.cutter_pool if apart else extractor.cutter
    # Beside a GPU these mostly wait: one for the batch that runs, and the others for their copies or their turn.
    callers, waits, shares = threads + 2 * bool(extractor.choice.gpus), Waits(), Waits()
    with ThreadPoolExecutor(callers, "layertap-compute") as pool, ThreadPoolExecutor(lanes, "layertap-lane") as runner:
        try:
            running = [
                runner.submit(_lane, extractor, cutter, store, waiting, pool, advance, stopping, waits)
                for _ in range(lanes)
            ]
            for lane in wait(running, return_when=FIRST_EXCEPTION).done:
                lane.result()
        finally:
            stopping.set()
            pool.shutdown(wait=False, cancel_futures=True)
    shares.add(waits.seconds, lanes)
    return shares


def _lane(
    extractor: Extractor,
    cutter: Cutter | CutterPool,
    store: StoreFolder,
    waiting: deque[int],
    pool: Executor,
    advance: Advance,
    stopping: threading.Event,
    waits: Waits,
) -> None:
    held: deque[tuple[int, BaseFileLock]] = deque()

    def parts() -> Iterator[Iterable[pa.RecordBatch]]:
        while not stopping.is_set():
            try:
                part = waiting.popleft()
            except IndexError:
                return
            if lock := lock_part(store.storage.drafts, part):
                if store.marker(part):
                    discard(lock)
                else:
                    held.append((part, lock))
                    yield store.blocks(part)

    def until_none(result: ChunkResult | None) -> Iterator[ChunkResult]:
        while result:
            if stopping.is_set():
                raise CancelledError
            yield result
            result = next(results)

    try:
        with closing(compute(extractor, cutter, parts(), pool, advance, waits)) as results:
            while rows := next(map(until_none, results), None):
                commit_part(store, held[0][0], rows, extractor.hardware)
                discard(held.popleft()[1])
    finally:
        for _, lock in held:
            discard(lock)


def run_in_memory(extractor: Extractor, corpus: Corpus, reading: Reading) -> MemoryContents:
    scan = CorpusScan(
        extractor, extractor.request(reading), lambda _: None, partial(local_readers, threads=1, folder=None)
    )
    scanned = list(scan.read(corpus))
    blocks = [
        scan.schema.conform(one.records)[start:stop]
        for one in scanned
        for start, stop in pairwise([*one.block_starts, len(one.records)])
    ]
    part = Part(sum(map(len, blocks)), sum(int(one.rows.sum()) for one in scanned), records_xxh3_128="")
    batches, summary = [], Summary.empty(extractor.columns)
    pool = ThreadPoolExecutor(extractor.threads, "layertap-compute")
    try:
        results = compute(extractor, extractor.cutter, [blocks], pool, lambda rows, tokens: None)
        for rows, gathered in filter(None, results):
            batches.append(pa.concat_batches([rows]) if extractor.choice.gpus else rows)  # out of pinned memory
            summary.add(gathered)
    finally:
        pool.shutdown(cancel_futures=True)
    return MemoryContents(scan.manifest([part], corpus, part_rows=None), blocks, batches, summary)
