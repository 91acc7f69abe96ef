"""From a block of records to chunks of rows and their batches. It needs no model, so other processes can do it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from layertap_engine.config.ablations import OF_THE_INPUT
from layertap_engine.config.options import Options
from layertap_engine.tokenize.jobs import Job, pack_jobs
from layertap_engine.tokenize.rows import lay_out_rows
from layertap_engine.tokenize.scoring import Scoring, pack_scoring
from layertap_engine.tokenize.tokenizer import Tokenizer
from .hosts import Hosts


@dataclass(frozen=True)
class Layout:
    """A chunk, before the model has run."""

    table: pa.RecordBatch
    counts: dict[str, int]
    jobs: list[Job]
    scoring: Scoring | None


@dataclass(frozen=True)
class Cutter:
    tokenizer: Tokenizer
    options: Options
    chunk_rows: int
    batch_tokens: int
    least_tokens: int

    def cut(self, block: pa.RecordBatch) -> Iterator[Layout]:
        """Chunks of bounded size, cut between records unless one alone is too large. There is always one."""
        rows = lay_out_rows(block, self.tokenizer, self.options)
        total, limit = len(rows.table), self.chunk_rows
        if total and set(self.options.ablate) & set(OF_THE_INPUT):  # a row may then wait in a piece for each word
            pieces = rows.stretches.owner(rows.stops - 1) - rows.stretches.owner(rows.firsts) + 1
            limit = max(1, limit // max(1, int(pieces[rows.firsts < rows.stops].sum()) // total))
        record_starts = np.append(np.flatnonzero(np.diff(rows.table["record"], prepend=-1)), total)
        start = 0
        while True:
            boundary = record_starts[np.searchsorted(record_starts, start + limit, "right") - 1]
            stop = int(boundary) if boundary > start else min(start + limit, total)
            chosen, sizes = slice(start, stop), (self.batch_tokens, self.least_tokens)
            jobs = pack_jobs(rows, chosen, *sizes, self.tokenizer.id_of("mask") if self.options.mask else None)
            scoring = pack_scoring(rows, chosen, self.tokenizer, self.options, *sizes) if self.options.score else None
            table = rows.table if stop - start == total else pa.concat_batches([rows.table[start:stop]])  # a copy
            yield Layout(table, {} if start else rows.counts, list(jobs), scoring)
            if (start := stop) == total:
                return


class CutterPool:
    """Cuts in other processes. In one, the GIL keeps it from going faster on more than a few cores."""

    def __init__(self, cutter: Cutter, processes: int) -> None:
        self._hosts = Hosts(cutter, processes)

    def cut(self, block: pa.RecordBatch) -> Iterator[Layout]:
        return self._hosts.call(Cutter.cut, block)
