"""Cut records into windows, which are inputs that fit the model.

A record that fits is one window. A longer one gets full windows that overlap by half, the last ending with the
record. Every window has its own special tokens. Each token is owned by the window in which it is most central,
the earlier one on a tie, and takes its vector from there. For a causal model, the first window that has a token owns
it. The first window owns the record's leading special tokens, and the last its trailing ones.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from layertap_kernels.arrays import Ints
from layertap_kernels.ragged import count_up_to, owners, places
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
