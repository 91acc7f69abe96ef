"""Sort windows by length and pack them into batches, without padding."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from layertap_kernels.arrays import Bools, Ints
from layertap_kernels.ragged import offsets_of, owners, places, ranges
from .rows import Rows
from .tokens import Tokens
from .windows import Windows


@dataclass(frozen=True)
class PackedBatch:
    """Several inputs to the model, end to end, and the spans of their tokens to pool."""

    ids: Ints
    positions: Ints
    segments: Ints
    offsets: Ints
    """Input i has the tokens from offsets[i] up to offsets[i + 1]."""
    starts: Ints
    stops: Ints
    """Spans come in the order of their inputs."""

    def halves(self) -> Iterator[tuple["PackedBatch", Bools]]:
        """Each half of the inputs, and which spans are its own."""
        for first, last in pairwise((0, len(self.offsets) // 2, len(self.offsets) - 1)):
            offsets = self.offsets[first : last + 1]
            tokens, spans = slice(offsets[0], offsets[-1]), (offsets[0] <= self.starts) & (self.starts < offsets[-1])
            places = (bounds - offsets[0] for bounds in (offsets, self.starts[spans], self.stops[spans]))
            yield PackedBatch(self.ids[tokens], self.positions[tokens], self.segments[tokens], *places), spans


@dataclass(frozen=True)
class Job:
    """A batch, and the bookkeeping that travels beside it."""

    batch: PackedBatch
    rows: Ints
    """The row that each span belongs to. Where a row's two spans stay apart, twice that, and 1 more for the second."""
    whole: Bools
    """Whether the span is all of its row. A row that crosses into another window or text comes in pieces."""
    tokens: int
    """How many of the corpus's tokens the batch accounts for: overlap is not counted twice."""


def pack_jobs(rows: Rows, chosen: slice, budget: int, least: int | None = None) -> Iterator[Job]:
    """Jobs that compute the chosen rows, which they number from 0. The longest inputs come first."""
    windows, stretches = rows.windows, rows.stretches
    filled = rows.firsts[chosen] < rows.stops[chosen]
    firsts, stops, span_rows = rows.firsts[chosen][filled], rows.stops[chosen][filled], np.nonzero(filled)[0]

    # A piece is the part of one span that lies in one stretch.
    first_stretches = stretches.owner(firsts)
    n_pieces = stretches.owner(stops - 1) - first_stretches + 1
    piece_spans, piece_stretches = owners(n_pieces), ranges(first_stretches, n_pieces)
    whole = np.bincount(span_rows[piece_spans])[span_rows[piece_spans]] == 1
    piece_rows = (np.flatnonzero(filled) if rows.apart else span_rows)[piece_spans]
    piece_windows, origins = stretches.windows[piece_stretches], stretches.origins[piece_stretches]
    piece_starts = np.maximum(firsts[piece_spans], stretches.bounds[piece_stretches]) - origins
    piece_stops = np.minimum(stops[piece_spans], stretches.bounds[piece_stretches + 1]) - origins

    needed, piece_inputs = np.unique(piece_windows, return_inverse=True)
    sources, _, offsets = inputs_of(rows.tokens, windows, needed)
    originals = _first_copies(rows.tokens.ids[sources] + (rows.tokens.types[sources] << 32), offsets)
    accounted = np.bincount(originals, windows.owned[needed + 1] - windows.owned[needed])
    piece_inputs = originals[piece_inputs]
    by_input, piece_counts = np.argsort(piece_inputs, kind="stable"), np.bincount(piece_inputs)
    first_pieces = offsets_of(piece_counts)

    distinct = np.unique(originals)
    for group in longest_first(distinct, windows.lengths[needed[distinct]], budget, least):
        sources, positions, offsets = inputs_of(rows.tokens, windows, needed[group])
        pieces = by_input[ranges(first_pieces[group], piece_counts[group])]
        shifts = np.repeat(offsets[:-1], piece_counts[group])
        starts, stops = piece_starts[pieces] + shifts, piece_stops[pieces] + shifts
        yield Job(
            PackedBatch(rows.tokens.ids[sources], positions, rows.tokens.types[sources], offsets, starts, stops),
            piece_rows[pieces],
            whole[pieces],
            int(accounted[group].sum()),
        )


def longest_first(inputs: Ints, lengths: Ints, budget: int, least: int | None = None) -> Iterator[Ints]:
    """The `inputs`, which have these `lengths`, in groups of up to `budget` tokens, and at the end of `least`."""
    queue = np.argsort(-lengths, kind="stable")
    while len(queue):
        size = min(budget, max(least or budget, lengths[queue].sum() // 2))
        # Counting every input as the longest also bounds the grid that attention pads them into.
        group, queue = np.split(queue, [max(1, size // lengths[queue[0]])])
        yield inputs[group]


def _first_copies(ids: Ints, offsets: Ints) -> Ints:
    """For each input, the first that has the same tokens. A repeated sentence runs once."""
    data, seen = ids.tobytes(), dict[bytes, int]()
    bounds = pairwise((offsets * ids.itemsize).tolist())
    return np.array(
        [seen.setdefault(data[start:stop], number) for number, (start, stop) in enumerate(bounds)], np.int64
    )


def inputs_of(tokens: Tokens, windows: Windows, members: Ints) -> tuple[Ints, Ints, Ints]:
    """The tokens, positions and offsets of some windows, each wrapped in its record's special tokens."""
    lengths = windows.lengths[members]
    positions, window = places(lengths), members[owners(lengths)]
    from_end = positions - windows.lengths[window]
    record = windows.records[window]
    sources = np.select(
        [positions < tokens.lead, from_end >= -tokens.trail],
        [tokens.offsets[record] + positions, tokens.offsets[record + 1] + from_end],
        windows.origins[window] + positions,
    )
    return sources, positions, offsets_of(lengths)
