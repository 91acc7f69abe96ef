"""Cut a scanned corpus into parts of equal load. Neither the schema nor the cuts are known before its end."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby, pairwise
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from layertap_engine.corpus.corpus import Corpus
from layertap_kernels.arrays import Doubles, Ints
from .scan import CorpusScan

Blocks = list[tuple[pa.RecordBatch, int]]
"""A part's, each with how many rows it has."""


class _Spooled(NamedTuple):
    start: int
    stop: int
    block_starts: list[int]


@contextmanager
def cut_into_parts(
    folder: Path, corpus: Corpus, scan: CorpusScan, loads_of: Callable[[pa.RecordBatch, Ints], Doubles]
) -> Iterator[Iterator[Blocks]]:
    """Reads the whole corpus into a temporary file in `folder`.

    Given some records and their rows, `loads_of` says what fraction of a part each fills.
    """
    with tempfile.TemporaryFile(dir=folder) as spool:
        total, index = 0.0, []
        for records, block_starts, rows, *_ in scan.read(corpus):
            loads, start = loads_of(records, rows), spool.tell()
            batch = records.append_column("", pa.array(rows)).append_column("", pa.array(loads))
            with pa.ipc.new_stream(spool, batch.schema) as stream:  # each has its own, since schemas may differ
                stream.write_batch(batch)
            index.append(_Spooled(start, spool.tell(), block_starts))
            total += loads.sum()
        spool.flush()
        cuts = _cut(spool, index, scan, total)
        yield ([(block, rows) for _, block, rows in own] for _, own in groupby(cuts, key=lambda cut: cut[0]))


def _cut(
    spool: IO[bytes], index: list[_Spooled], scan: CorpusScan, total: float
) -> Iterator[tuple[int, pa.RecordBatch, int]]:
    """Each block, after a key for the part that it goes to, and before its number of rows."""
    count, done = max(1, math.ceil(total - 1e-6)), 0.0
    for start, stop, block_starts in index:
        spool.seek(start)
        (batch,) = pa.ipc.open_stream(spool.read(stop - start))
        records, rows, loads = batch.select(range(batch.num_columns - 2)), *map(np.asarray, batch.columns[-2:])
        middles, records = done + np.cumsum(loads) - loads / 2, scan.schema.conform(records)
        done += loads.sum()
        keys = np.maximum.accumulate(np.minimum(middles * (count / (total or 1)), count - 1).astype(np.int64))
        for first, last in pairwise(sorted({*block_starts, *(1 + np.flatnonzero(np.diff(keys))).tolist(), len(keys)})):
            yield int(keys[first]), records[first:last], int(rows[first:last].sum())
