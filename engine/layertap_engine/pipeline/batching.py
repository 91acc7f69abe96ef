"""Tokenize a block, split its rows into chunks, and pack each chunk into batches.

None of this needs the model, so other processes can do it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from layertap_engine.config.ablations import INPUT_ABLATIONS
from layertap_engine.config.options import Options
from layertap_engine.tokenize.row_batches import RowBatch, pack_rows
from layertap_engine.tokenize.rows import Rows, lay_out_rows
from layertap_engine.tokenize.scoring import Scoring, pack_scoring
from layertap_engine.tokenize.tokenizer import Tokenizer
from layertap_kernels.ragged import group_bounds

_CONTEXT_TOKENS = 1 << 20
"""Under `--context`, the inputs of a chunk have about this many tokens at most."""


@dataclass(frozen=True)
class TokenizedChunk:
    """A chunk that is ready for the model."""

    table: pa.RecordBatch
    """Every column of its rows, except the vectors and the scores."""
    counts: dict[str, int]
    """The counts for the store's summary. A block's first chunk carries those of the whole block."""
    batches: list[RowBatch]
    scoring: Scoring | None

    @property
    def batch_count(self) -> int:
        """How many calls of the model the chunk needs, for its vectors and its scores."""
        return len(self.batches) + (len(self.scoring.batches) if self.scoring else 0)


@dataclass(frozen=True)
class Batcher:
    tokenizer: Tokenizer
    options: Options
    chunk_rows: int
    """The largest number of rows in a chunk, unless one input of the model has more."""
    most_rows: int
    """The largest number of rows in a chunk that holds one long input. Each chunk of an input must run all of it."""
    batch_tokens: int
    """The largest number of tokens in a batch."""
    least_tokens: int
    """The size to which a chunk's last batches shrink."""

    def chunks(self, block: pa.RecordBatch) -> Iterator[TokenizedChunk]:
        """Yield the block's chunks. There is always at least one, even if the block has no rows."""
        rows = lay_out_rows(block, self.tokenizer, self.options)
        mask_id = self.tokenizer.id_of("mask") if self.options.mask else None
        sizes = self.batch_tokens, self.least_tokens
        for chosen in self._split(rows):
            batches = list(pack_rows(rows, chosen, *sizes, mask_id))
            scoring = pack_scoring(rows, chosen, self.tokenizer, self.options, *sizes) if self.options.score else None
            table = rows.table
            if chosen.stop - chosen.start < len(table):
                table = pa.concat_batches([table[chosen]])  # a copy, since a slice would hold on to the whole block
            yield TokenizedChunk(table, rows.counts if chosen.start == 0 else {}, batches, scoring)

    def _split(self, rows: Rows) -> Iterator[slice]:
        """Yield the rows of each chunk. A chunk ends between two records, unless one record alone is too large.

        Such a record is cut between its windows, if it has several.
        """
        total, limit = len(rows.table), self.chunk_rows
        if rows.context is not None:  # each row has its own input, so a chunk may end anywhere
            limit = max(1, min(limit, _CONTEXT_TOKENS // (rows.context + 1)))
            yield from (slice(start, min(start + limit, total)) for start in range(0, max(1, total), limit))
            return
        if total and set(self.options.ablate) & set(INPUT_ABLATIONS):
            # These ablations move words apart, so a row may need a partial vector for each of its words.
            partials = rows.window_map.owner(rows.stops - 1) - rows.window_map.owner(rows.firsts) + 1
            partials_per_row = int(partials[rows.firsts < rows.stops].sum()) // total
            limit = max(1, limit // max(1, partials_per_row))
        record_starts = group_bounds(rows.table.column("record").to_numpy())
        start = 0
        while True:
            stop = int(record_starts[record_starts.searchsorted(start + limit, "right") - 1])
            if stop <= start < total:
                most = limit * self.most_rows // self.chunk_rows
                end = min(start + most, int(record_starts[record_starts.searchsorted(start, "right")]))
                stop = start + _rows_of_whole_windows(rows, slice(start, end), limit)
            yield slice(start, stop)
            if stop == total:
                return
            start = stop


def _rows_of_whole_windows(rows: Rows, chosen: slice, limit: int) -> int:
    """Return how many of the `chosen` rows to take: whole windows up to `limit` rows, and at least the first window."""
    runs = rows.window_map
    windows = runs.windows.take(runs.owner(rows.firsts[chosen][:, 0]), mode="clip")
    ends = np.append(np.flatnonzero(np.diff(windows)) + 1, len(windows))
    return int(ends[ends <= limit].max(initial=ends[0]))
