"""Cut records into inputs that fit the model.

A record that fits is one window. A longer one gets full windows that overlap by half, the last ending with the
record. Every window has its own special tokens. Each token is owned by the window in which it is most central,
the earlier one on a tie, and takes its vector from there. For a causal model, the first window that has a token owns
it. The first window owns the record's leading special tokens, and the last its trailing ones.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from layertap_kernels.arrays import Ints
from layertap_kernels.ragged import owners, places
from layertap_kernels.sequences import count_up_to
from .tokens import Tokens


@dataclass(frozen=True)
class Windows:
    """One entry for each window, in corpus order. Tokens are named by their index in the `Tokens`."""

    records: Ints
    origins: Ints
    """Token t stands at position t - origin."""
    lengths: Ints
    """Special tokens included."""
    owned: Ints
    """Window w owns the tokens from owned[w] up to owned[w + 1]."""

    @classmethod
    def cut(cls, tokens: Tokens, max_length: int, *, earliest: bool = False) -> Self:
        """With `earliest`, a token is owned by the first window that has it, where it has the most before it."""
        rooms = max_length - tokens.leads - tokens.trails
        strides = np.maximum(1, rooms // 2)
        excess = np.maximum(tokens.lengths - max_length, 0)
        counts = 1 + -(-excess // strides)
        records, nth = owners(counts), places(counts)
        room, stride = rooms[records], strides[records]
        previous, shifts = (nth - 1) * stride, np.minimum(nth * stride, excess[records])
        # A window takes over where the one before it ends, or else halfway between their centres.
        takeover = tokens.leads[records] + (previous + room if earliest else (previous + shifts + room + 1) // 2)
        firsts = tokens.offsets[records]
        owned = np.append(firsts + np.where(nth == 0, 0, takeover), len(tokens.ids))
        return cls(records, firsts + shifts, np.minimum(tokens.lengths, max_length)[records], owned)

    def owner(self, token: Ints) -> Ints:
        return count_up_to(self.owned, token) - 1


@dataclass(frozen=True)
class Stretches:
    """Runs of a block's tokens that stand side by side in one input. Without an ablation, what each window owns."""

    bounds: Ints
    """Stretch s has the tokens from bounds[s] up to bounds[s + 1]."""
    windows: Ints
    origins: Ints
    """Token t stands at position t - origin."""

    @classmethod
    def of(cls, windows: Windows, moved: Ints | None = None) -> Self:
        """`moved` says which of the windows' tokens each of the block's has become."""
        if moved is None:
            return cls(windows.owned, np.arange(len(windows.origins)), windows.origins)
        owner = windows.owner(moved)
        firsts = np.flatnonzero((np.diff(moved, prepend=-2) != 1) | (np.diff(owner, prepend=-1) != 0))
        return cls(
            np.append(firsts, len(moved)), owner[firsts], windows.origins[owner[firsts]] + firsts - moved[firsts]
        )

    def owner(self, token: Ints) -> Ints:
        return count_up_to(self.bounds, token) - 1

    def position(self, token: Ints) -> Ints:
        """Each token's place in the input that its vector comes from."""
        return token - self.origins[self.owner(token)]
