"""Cut records into windows, which are inputs that fit the model.

A record that fits is one window. A longer one gets full windows that overlap by half, the last ending with the
record. Every window has its own special tokens. Each token is owned by the window in which it is most central,
the earlier one on a tie, and takes its vector from there. For a causal model, the first window that has a token owns
it. The first window owns the record's leading special tokens, and the last its trailing ones.

Under `--context`, each row has a window of its own instead, which ends with the row.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from layertap_kernels.arrays import Ints
from layertap_kernels.ragged import count_up_to, offsets_of, owners, places
from .tokens import Tokens


@dataclass(frozen=True)
class Windows:
    """The windows of a block, in corpus order. Tokens are identified by their index in the `Tokens`."""

    records: Ints
    """The record that each window is cut from."""
    origins: Ints
    """In window w, token t is at position t - origins[w]."""
    lengths: Ints
    """The number of tokens in each window, including the special ones."""
    owned: Ints
    """Window w owns the tokens from owned[w] up to owned[w + 1]."""

    @classmethod
    def cut(cls, tokens: Tokens, max_length: int, *, earliest: bool = False) -> Self:
        """Cut the windows. With `earliest`, a token is owned by the first that has it, where it has most context."""
        rooms = max_length - tokens.leads - tokens.trails
        strides = np.maximum(1, rooms // 2)
        excess = np.maximum(tokens.lengths - max_length, 0)
        counts = 1 + (excess + strides - 1) // strides

        # From here on, each array has one entry for each window.
        records = owners(counts)
        numbers = places(counts)
        room, stride = rooms[records], strides[records]
        shifts = np.minimum(numbers * stride, excess[records])
        previous_shifts = (numbers - 1) * stride
        # A window owns the tokens from where the one before it ends, or else from halfway between their centres.
        handover = previous_shifts + room if earliest else (previous_shifts + shifts + room + 1) // 2
        first_owned = np.where(numbers == 0, 0, tokens.leads[records] + handover)
        record_starts = tokens.offsets[records]
        owned = np.concatenate([record_starts + first_owned, tokens.offsets[-1:]])
        return cls(records, record_starts + shifts, np.minimum(tokens.lengths, max_length)[records], owned)

    @classmethod
    def of_rows(cls, tokens: Tokens, firsts: Ints, stops: Ints, context: int) -> tuple[Self, Ints]:
        """Give each row a window of the special tokens, the `context` tokens before the row, and the row's own.

        Returns the windows, and the number of each row's, or -1 if the row has no tokens. The rows that see all that
        precedes them in a record share a window. Here `owned` only counts the tokens that each window is run for.
        """
        has_tokens = firsts < stops
        firsts, stops = firsts[has_tokens], stops[has_tokens]
        records = count_up_to(tokens.offsets, firsts) - 1
        origins = np.maximum(tokens.offsets[records], firsts - context - tokens.leads[records])
        ends = np.minimum(stops + tokens.trails[records], tokens.offsets[records + 1])
        origins, first_rows, windows = np.unique(origins, return_index=True, return_inverse=True)
        lengths, counts = np.zeros((2, len(origins)), np.int64)
        np.maximum.at(lengths, windows, ends - origins[windows])
        np.add.at(counts, windows, stops - firsts)
        window_of_row = np.full(len(has_tokens), -1)
        window_of_row[has_tokens] = windows
        return cls(records[first_rows], origins, lengths, offsets_of(counts)), window_of_row

    def owner(self, token: Ints) -> Ints:
        """Return the window that owns each token."""
        return count_up_to(self.owned, token) - 1


@dataclass(frozen=True)
class WindowMap:
    """Maps each of a block's tokens to the window and the position that its vector comes from.

    The map is a list of ranges of tokens that stay next to each other in one window. Unless an ablation has moved the
    tokens, those are just the ranges that the windows own.
    """

    bounds: Ints
    """Range r has the tokens from bounds[r] up to bounds[r + 1]."""
    windows: Ints
    """The window that each range is in."""
    origins: Ints
    """Token t of range r is at position t - origins[r]."""

    @classmethod
    def of(cls, windows: Windows, moved: Ints | None = None) -> Self:
        """Build the map. `moved` gives the index of each of the block's tokens among those that were cut."""
        if moved is None:
            return cls(windows.owned, np.arange(len(windows.origins)), windows.origins)
        token_windows = windows.owner(moved)
        starts = np.flatnonzero((np.diff(moved, prepend=-2) != 1) | (np.diff(token_windows, prepend=-1) != 0))
        origins = windows.origins[token_windows[starts]] + starts - moved[starts]
        return cls(np.append(starts, len(moved)), token_windows[starts], origins)

    def owner(self, token: Ints) -> Ints:
        """Return the range that each token is in."""
        return count_up_to(self.bounds, token) - 1

    def position(self, token: Ints) -> Ints:
        """Return each token's position in the window that its vector comes from."""
        return token - self.origins[self.owner(token)]
