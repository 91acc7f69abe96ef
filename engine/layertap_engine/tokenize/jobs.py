"""Turn a chunk's rows into jobs for a back end."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from layertap_kernels.arrays import Bools, Ints
from layertap_kernels.ragged import owners, ranges
from .batch import Copies, PackedBatch, Spans, hiding, pack_spans
from .rows import Rows


@dataclass(frozen=True)
class Job:
    """A batch, and the bookkeeping that travels beside it."""

    inputs: PackedBatch | Copies
    rows: Ints
    """The row that each span belongs to. Where a row's two spans stay apart, twice that, and 1 more for the second."""
    whole: Bools
    """Whether the span is all of its row. A row that crosses into another window or text comes in pieces."""
    tokens: int
    """How many of the corpus's tokens the batch accounts for: overlap is not counted twice."""

    @property
    def batch(self) -> PackedBatch:
        return self.inputs if isinstance(self.inputs, PackedBatch) else self.inputs.batch()


def pack_jobs(
    rows: Rows, chosen: slice, budget: int, least: int | None = None, mask_id: int | None = None
) -> Iterator[Job]:
    """Jobs that compute the chosen rows, which they number from 0. With a `mask_id`, each has a copy of its input."""
    stretches = rows.stretches
    filled = rows.firsts[chosen] < rows.stops[chosen]
    firsts, stops, span_rows = rows.firsts[chosen][filled], rows.stops[chosen][filled], np.nonzero(filled)[0]

    # A piece is the part of one span that lies in one stretch.
    first_stretches = stretches.owner(firsts)
    n_pieces = stretches.owner(stops - 1) - first_stretches + 1
    piece_spans, piece_stretches = owners(n_pieces), ranges(first_stretches, n_pieces)
    whole = np.bincount(span_rows[piece_spans])[span_rows[piece_spans]] == 1
    piece_rows = (np.flatnonzero(filled) if rows.apart else span_rows)[piece_spans]
    origins = stretches.origins[piece_stretches]
    pieces = Spans(
        stretches.windows[piece_stretches],
        np.maximum(firsts[piece_spans], stretches.bounds[piece_stretches]) - origins,
        np.minimum(stops[piece_spans], stretches.bounds[piece_stretches + 1]) - origins,
    )
    if mask_id is not None:
        first, stop = (bounds[chosen][span_rows[piece_spans], 0] - origins for bounds in rows.extents)
        pieces = hiding(pieces, first, stop, rows.tokens, rows.windows)
    for copies, own, tokens in pack_spans(rows.tokens, rows.windows, pieces, budget, least, mask_id or 0):
        yield Job(copies if pieces.hidden else copies.batch(), piece_rows[own], whole[own], tokens)
