"""Sort windows by length and pack them into batches, without padding."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from layertap_kernels.arrays import Bools, Ints
from layertap_kernels.ragged import offsets_of, places, ranges
from layertap_kernels.sequences import first_copies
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
    targets: Ints | None = None
    """For scoring: each span is one token, and this is the id whose surprisal is wanted there."""

    def halves(self) -> Iterator[tuple["PackedBatch", Bools]]:
        """Each half of the inputs, and which spans are its own."""
        for first, last in pairwise((0, len(self.offsets) // 2, len(self.offsets) - 1)):
            offsets = self.offsets[first : last + 1]
            tokens, spans = slice(offsets[0], offsets[-1]), (offsets[0] <= self.starts) & (self.starts < offsets[-1])
            places = (bounds - offsets[0] for bounds in (offsets, self.starts[spans], self.stops[spans]))
            batch = PackedBatch(self.ids[tokens], self.positions[tokens], self.segments[tokens], *places)
            yield batch if self.targets is None else replace(batch, targets=self.targets[spans]), spans


@dataclass(frozen=True)
class Spans:
    """Stretches of tokens to take from some windows, by their positions there."""

    windows: Ints
    starts: Ints
    stops: Ints
    hidden: tuple[Ints, Ints] | None = None
    """For each: the positions, from and up to, that are masked while it is taken."""
    targets: Ints | None = None


@dataclass(frozen=True)
class Copies:
    """A batch that is not yet written out. The masked copies of a chunk's windows would not fit in memory at once."""

    tokens: Tokens
    windows: Windows
    members: Ints
    """Each input's window."""
    lengths: Ints
    hidden: tuple[Ints, Ints, int]
    """For each input, the positions that are masked; and the id that they get."""
    counts: Ints
    """Of each input's spans."""
    starts: Ints
    stops: Ints
    targets: Ints | None

    def batch(self) -> PackedBatch:
        sources, positions, offsets = inputs_of(self.tokens, self.windows, self.members, self.lengths)
        ids, (firsts, stops, mask_id) = self.tokens.ids[sources], self.hidden
        ids[ranges(offsets[:-1] + firsts, stops - firsts)] = mask_id
        shifts = np.repeat(offsets[:-1], self.counts)
        return PackedBatch(
            ids, positions, self.tokens.types[sources], offsets, self.starts + shifts, self.stops + shifts, self.targets
        )


def hiding(spans: Spans, firsts: Ints, stops: Ints, tokens: Tokens, windows: Windows) -> Spans:
    """With these positions masked, as far as they lie within the window's text or the span."""
    records = windows.records[spans.windows]
    lowest = np.minimum(spans.starts, tokens.leads[records])
    highest = np.maximum(spans.stops, windows.lengths[spans.windows] - tokens.trails[records])
    return replace(spans, hidden=(np.maximum(firsts, lowest), np.minimum(stops, highest)))


def pack_spans(
    tokens: Tokens,
    windows: Windows,
    spans: Spans,
    budget: int,
    least: int | None,
    mask_id: int,
    *,
    causal: bool = False,
) -> Iterator[tuple[Copies, Ints, int]]:
    """Each batch, which of the spans it has, and how many tokens it accounts for. The longest inputs come first.

    Equal inputs run once. A `causal` one ends with its last span.
    """
    is_needed = np.bincount(spans.windows) > 0
    needed, span_windows = np.flatnonzero(is_needed), (np.cumsum(is_needed) - 1)[spans.windows]
    sources, _, offsets = inputs_of(tokens, windows, needed)
    originals = first_copies(tokens.ids[sources] + (tokens.types[sources] << 32), offsets)  # a repeat runs once
    accounted = np.bincount(originals, windows.owned[needed + 1] - windows.owned[needed])

    hidden_firsts, hidden_stops = spans.hidden or np.zeros((2, len(span_windows)), np.int64)
    radix = 1 + int(hidden_stops.max(initial=0))
    keys = (originals[span_windows] * radix + hidden_firsts) * radix + hidden_stops
    by_input = np.argsort(keys, kind="stable")
    bounds = np.append(np.flatnonzero(np.diff(keys[by_input], prepend=-1)), len(keys))
    leaders, counts = by_input[bounds[:-1]], np.diff(bounds)
    members = originals[span_windows[leaders]]
    lengths = np.maximum.reduceat(spans.stops[by_input], bounds[:-1]) if causal else windows.lengths[needed[members]]
    for group in longest_first(np.arange(len(leaders)), lengths, budget, least):
        own, hidden = (
            by_input[ranges(bounds[group], counts[group])],
            (hidden_firsts[leaders[group]], hidden_stops[leaders[group]], mask_id),
        )
        taken = spans.starts[own], spans.stops[own], None if spans.targets is None else spans.targets[own]
        copies = Copies(tokens, windows, needed[members[group]], lengths[group], hidden, counts[group], *taken)
        yield copies, own, int(accounted[members[group]].sum())


def longest_first(inputs: Ints, lengths: Ints, budget: int, least: int | None = None) -> Iterator[Ints]:
    """The `inputs`, which have these `lengths`, in groups of up to `budget` tokens, and at the end of `least`."""
    queue = np.argsort(-lengths, kind="stable")
    while len(queue):
        size = min(budget, max(least or budget, lengths[queue].sum() // 2))
        # Counting every input as the longest also bounds the grid that attention pads them into.
        group, queue = np.split(queue, [max(1, size // lengths[queue[0]])])
        yield inputs[group]


def inputs_of(tokens: Tokens, windows: Windows, members: Ints, lengths: Ints | None = None) -> tuple[Ints, Ints, Ints]:
    """The tokens, positions and offsets of some windows, each wrapped in its record's special tokens.

    `lengths` cuts them short.
    """
    lengths = windows.lengths[members] if lengths is None else lengths
    offsets, records = offsets_of(lengths), windows.records[members]
    sources = ranges(windows.origins[members], lengths)
    leading, trails = np.minimum(lengths, tokens.leads[records]), tokens.trails[records]
    sources[ranges(offsets[:-1], leading)] = ranges(tokens.offsets[records], leading)
    trailing = np.maximum(lengths - windows.lengths[members] + trails, 0)
    sources[ranges(offsets[1:] - trailing, trailing)] = ranges(tokens.offsets[records + 1] - trails, trailing)
    return sources, places(lengths), offsets
