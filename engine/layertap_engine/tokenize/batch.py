"""Sort windows by length and pack them into batches, without padding. A batch is one call of the model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from layertap_kernels.arrays import Bools, Ints
from layertap_kernels.ragged import first_copies, group_bounds, lengths_of, offsets_of, places, ranges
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
    """Span s has the tokens from starts[s] up to stops[s]. Spans come in the order of their inputs."""
    targets: Ints | None = None
    """When scoring, each span is one token, and this is the id whose surprisal is wanted there."""

    @classmethod
    def of(cls, tokens: Tokens, first_position: int = 0) -> "PackedBatch":
        """Make each record one input, and each of its tokens from `first_position` on a span."""
        positions = places(tokens.lengths)
        spans = np.flatnonzero(positions >= first_position)
        return cls(tokens.ids, positions, tokens.types, tokens.offsets, spans, spans + 1)

    def inputs(self, chosen: Ints) -> tuple["PackedBatch", Bools]:
        """Return a batch of the `chosen` inputs, which are in ascending order, and a mask of the spans that it has."""
        lengths = np.diff(self.offsets)[chosen]
        tokens = ranges(self.offsets[chosen], lengths)
        new_token = np.full(len(self.ids), -1)
        new_token[tokens] = np.arange(len(tokens))
        spans = new_token[self.starts] >= 0
        starts = new_token[self.starts[spans]]
        batch = PackedBatch(
            self.ids[tokens],
            self.positions[tokens],
            self.segments[tokens],
            offsets_of(lengths),
            starts,
            starts + (self.stops - self.starts)[spans],
            None if self.targets is None else self.targets[spans],
        )
        return batch, spans

    def input_bounds(self) -> tuple[Ints, Ints]:
        """Return where each token's input starts, and where it ends."""
        lengths = np.diff(self.offsets)
        return np.repeat(self.offsets[:-1], lengths), np.repeat(self.offsets[1:], lengths)


@dataclass(frozen=True)
class Spans:
    """The ranges of tokens whose vectors or scores are wanted, each given by its window and its positions there."""

    windows: Ints
    starts: Ints
    stops: Ints
    masked: tuple[Ints, Ints] | None = None
    """For each span, the start and the stop of the positions that are masked while it is computed."""
    targets: Ints | None = None
    """When scoring, the id whose surprisal is wanted at each span."""


@dataclass(frozen=True)
class LazyBatch:
    """A batch whose arrays are built only when it is run. All the masked inputs of a chunk would not fit in memory."""

    tokens: Tokens
    windows: Windows
    input_windows: Ints
    """The window that each input is a copy of."""
    lengths: Ints
    mask_starts: Ints
    mask_stops: Ints
    """In each input, the positions from its mask start up to its mask stop are replaced by `mask_id`."""
    mask_id: int
    span_counts: Ints
    """The number of spans in each input."""
    starts: Ints
    stops: Ints
    """The spans, as positions in their inputs."""
    targets: Ints | None

    def batch(self) -> PackedBatch:
        sources, positions, offsets = inputs_of(self.tokens, self.windows, self.input_windows, self.lengths)
        ids = self.tokens.ids[sources]
        ids[ranges(offsets[:-1] + self.mask_starts, self.mask_stops - self.mask_starts)] = self.mask_id
        shifts = offsets[:-1].repeat(self.span_counts)
        return PackedBatch(
            ids, positions, self.tokens.types[sources], offsets, self.starts + shifts, self.stops + shifts, self.targets
        )


def with_masks(spans: Spans, firsts: Ints, stops: Ints, tokens: Tokens, windows: Windows) -> Spans:
    """Mask the positions from `firsts` up to `stops`, as far as they lie within the window's text or the span."""
    records = windows.records[spans.windows]
    lowest = np.minimum(spans.starts, tokens.leads[records])
    highest = np.maximum(spans.stops, windows.lengths[spans.windows] - tokens.trails[records])
    return replace(spans, masked=(np.maximum(firsts, lowest), np.minimum(stops, highest)))


def pack_spans(
    tokens: Tokens,
    windows: Windows,
    spans: Spans,
    budget: int,
    least: int | None,
    mask_id: int,
    *,
    causal: bool = False,
) -> Iterator[tuple[LazyBatch, Ints, int]]:
    """Pack the inputs that the spans need into batches, the longest first. See `longest_first` for their sizes.

    For each batch, this yields the batch, the indices of its spans, and the number of the corpus's tokens that it
    accounts for. Identical inputs are run only once. A `causal` input is cut off after its last span.
    """
    # Find the windows that have spans, and for each of those the first one with the same tokens.
    is_needed = np.bincount(spans.windows) > 0
    needed = is_needed.nonzero()[0]
    sources, _, offsets = inputs_of(tokens, windows, needed)
    originals = first_copies(tokens.ids[sources] + (tokens.types[sources] << 32), offsets)
    corpus_tokens = np.bincount(originals, windows.owned[needed + 1] - windows.owned[needed])
    span_originals = originals[(is_needed.cumsum() - 1)[spans.windows]]

    # Spans share an input if they have the same original window and the same mask.
    mask_starts, mask_stops = spans.masked or np.zeros((2, len(span_originals)), np.int64)
    radix = 1 + int(mask_stops.max(initial=0))
    keys = (span_originals * radix + mask_starts) * radix + mask_stops
    by_input = keys.argsort(kind="stable")
    bounds = group_bounds(keys[by_input])
    first_spans = by_input[bounds[:-1]]
    span_counts = lengths_of(bounds)
    input_originals = span_originals[first_spans]
    input_windows = needed[input_originals]
    lengths = np.maximum.reduceat(spans.stops[by_input], bounds[:-1]) if causal else windows.lengths[input_windows]

    for inputs in longest_first(np.arange(len(first_spans)), lengths, budget, least):
        batch_spans = by_input[ranges(bounds[inputs], span_counts[inputs])]
        batch = LazyBatch(
            tokens,
            windows,
            input_windows[inputs],
            lengths[inputs],
            mask_starts[first_spans[inputs]],
            mask_stops[first_spans[inputs]],
            mask_id,
            span_counts[inputs],
            spans.starts[batch_spans],
            spans.stops[batch_spans],
            None if spans.targets is None else spans.targets[batch_spans],
        )
        yield batch, batch_spans, int(corpus_tokens[input_originals[inputs]].sum())


def longest_first(inputs: Ints, lengths: Ints, budget: int, least: int | None = None) -> Iterator[Ints]:
    """Yield the `inputs`, which have these `lengths`, in groups of up to `budget` tokens, the longest inputs first.

    If `least` is given, the last groups shrink towards that size, so that the threads finish at about the same time.
    """
    queue = (-lengths).argsort(kind="stable")
    while len(queue):
        size = min(budget, max(least or budget, lengths[queue].sum() // 2))
        # Each input counts as long as the longest, which also bounds the grid that attention pads them into.
        count = max(1, size // lengths[queue[0]])
        yield inputs[queue[:count]]
        queue = queue[count:]


def inputs_of(tokens: Tokens, windows: Windows, members: Ints, lengths: Ints | None = None) -> tuple[Ints, Ints, Ints]:
    """Lay the windows `members` end to end, each between its record's special tokens, and cut them to `lengths`.

    Return each token's index in `tokens`, each token's position in its input, and the offsets of the inputs.
    """
    lengths = windows.lengths[members] if lengths is None else lengths
    offsets = offsets_of(lengths)
    records = windows.records[members]
    sources = ranges(windows.origins[members], lengths)
    leading = np.minimum(lengths, tokens.leads[records])
    sources[ranges(offsets[:-1], leading)] = ranges(tokens.offsets[records], leading)
    trails = tokens.trails[records]
    trailing = np.maximum(lengths - windows.lengths[members] + trails, 0)
    sources[ranges(offsets[1:] - trailing, trailing)] = ranges(tokens.offsets[records + 1] - trails, trailing)
    return sources, places(lengths), offsets
