"""Pack a chunk's rows into batches for a back end, and keep track of which row each result belongs to."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from layertap_kernels.arrays import Bools, Ints
from layertap_kernels.ragged import owners, ranges
from .batch import LazyBatch, PackedBatch, Spans, pack_spans, with_masks
from .rows import Rows
from .windows import WindowMap


@dataclass(frozen=True)
class RowBatch:
    """A batch, together with the rows that its spans belong to. The back end sees only the batch."""

    inputs: PackedBatch | LazyBatch
    rows: Ints
    """The row of each span. If a row's two spans are stored side by side, they are numbered 2 * row and 2 * row + 1."""
    whole: Bools
    """Whether each span is the whole of its row. A row that crosses into another window or text has several spans."""
    tokens: int
    """How many of the corpus's tokens the batch accounts for. Tokens in the overlap of two windows count once."""

    @property
    def batch(self) -> PackedBatch:
        """The batch for the back end. Copies for each row are written out only now, since they take much memory."""
        return self.inputs if isinstance(self.inputs, PackedBatch) else self.inputs.batch()


def pack_rows(
    rows: Rows, chosen: slice, budget: int, least: int | None = None, mask_id: int | None = None
) -> Iterator[RowBatch]:
    """Yield the batches that compute the `chosen` rows, which are numbered from 0.

    A batch holds up to `budget` tokens, and the last ones shrink towards `least`. With a `mask_id`, each row gets a
    copy of its input in which its own tokens are masked.
    """
    has_tokens = rows.firsts[chosen] < rows.stops[chosen]
    firsts = rows.firsts[chosen][has_tokens]
    stops = rows.stops[chosen][has_tokens]
    row_of_span = np.nonzero(has_tokens)[0]
    if rows.context is None:
        windows = rows.windows
        span_of_split, splits, origins = _split_by_runs(firsts, stops, rows.window_map)
    else:
        windows, window_of_row = rows.own_windows(rows.extents, chosen)
        span_of_split, origins = np.arange(len(firsts)), windows.origins[window_of_row[row_of_span]]
        splits = Spans(window_of_row[row_of_span], firsts - origins, stops - origins)

    row_of_split = row_of_span[span_of_split]
    whole = np.bincount(row_of_split)[row_of_split] == 1
    row_numbers = np.flatnonzero(has_tokens)[span_of_split] if rows.apart else row_of_split
    if mask_id is not None:
        first, stop = (bounds[chosen][row_of_split, 0] - origins for bounds in rows.extents)
        splits = with_masks(splits, first, stop, rows.tokens, windows)
    for copies, members, tokens in pack_spans(rows.tokens, windows, splits, budget, least, mask_id or 0):
        inputs = copies if splits.masked or rows.context is not None else copies.batch()
        yield RowBatch(inputs, row_numbers[members], whole[members], tokens)


def _split_by_runs(firsts: Ints, stops: Ints, runs: WindowMap) -> tuple[Ints, Spans, Ints]:
    """Split spans of tokens so that each split lies in one run, whose tokens stand side by side in one input.

    Returns the span that each split is a part of, the splits, and the origin from which each one's positions count.
    """
    first_runs = runs.owner(firsts)
    n_splits = runs.owner(stops - 1) - first_runs + 1
    span_of_split = owners(n_splits)
    run_of_split = ranges(first_runs, n_splits)
    origins = runs.origins[run_of_split]
    splits = Spans(
        runs.windows[run_of_split],
        np.maximum(firsts[span_of_split], runs.bounds[run_of_split]) - origins,
        np.minimum(stops[span_of_split], runs.bounds[run_of_split + 1]) - origins,
    )
    return span_of_split, splits, origins
