"""The tokens of many records, as flat arrays."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from layertap_kernels.arrays import Bools, Ints
from layertap_kernels.ragged import offsets_of, owners, places

LEAD, FIRST, BETWEEN, SECOND, TRAIL = range(5)


@dataclass(frozen=True)
class Tokens:
    """A record has five runs of tokens: special ones, its text, special ones, its pair's text, and special ones."""

    ids: Ints
    types: Ints
    """What the model is told of each token's segment."""
    starts: Ints
    """In its own text, in code points. A special token has an empty span, at the start or end of a text."""
    ends: Ints
    segments: Ints
    runs: Ints
    """(records, 5): the length of each run."""
    lead: int
    trail: int

    @cached_property
    def lengths(self) -> Ints:
        return np.asarray(self.runs.sum(axis=1))

    @cached_property
    def offsets(self) -> Ints:
        """Record r has the tokens from offsets[r] up to offsets[r + 1]."""
        return offsets_of(self.lengths)

    @cached_property
    def kinds(self) -> Ints:
        """The run that each token is in."""
        return owners(self.runs.ravel()) % 5

    @property
    def special(self) -> Bools:
        return np.asarray(self.kinds % 2 == 0)

    def started(self, start_id: int) -> "Tokens":
        """With a special token before each record, where there was none."""
        firsts, runs = self.offsets[:-1], self.runs.copy()
        runs[:, LEAD] = 1
        others = (np.insert(values, firsts, 0) for values in (self.types, self.starts, self.ends, self.segments))
        types, starts, ends, segments = others
        return Tokens(np.insert(self.ids, firsts, start_id), types, starts, ends, segments, runs, 1, self.trail)

    def truncated(self, max_length: int) -> "Tokens":
        """A pair loses tokens from its longer text first, as in transformers."""
        runs, first, second = self.runs.copy(), self.runs[:, FIRST], self.runs[:, SECOND]
        room = max_length - (self.lengths - first - second)
        shorter = np.minimum(np.minimum(first, second), room // 2)
        runs[:, FIRST] = np.where(first > second, np.minimum(first, room - shorter), shorter)
        runs[:, SECOND] = np.minimum(second, room - runs[:, FIRST])
        keep = places(self.runs.ravel()) < np.repeat(runs.ravel(), self.runs.ravel())
        ids, types, starts, ends = self.ids[keep], self.types[keep], self.starts[keep], self.ends[keep]
        return Tokens(ids, types, starts, ends, self.segments[keep], runs, self.lead, self.trail)
