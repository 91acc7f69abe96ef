"""The tokens of many records, as flat arrays."""

from dataclasses import dataclass, replace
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
    framing: Bools | None = None
    """Whether each token is a prompt's or a chat template's. Those are in the runs of special ones, and get no row."""
    words: Ints | None = None
    """If asked for: the number of each token's word in its text, as the tokenizer divides that."""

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

    @property
    def leads(self) -> Ints:
        """How many tokens come before each record's text. Every window of the record repeats them."""
        return self.runs[:, LEAD]

    @property
    def trails(self) -> Ints:
        return self.runs[:, TRAIL]

    @property
    def wrapping(self) -> Bools:
        """The special tokens that `--special keep` gives a row."""
        return self.special if self.framing is None else self.special & ~self.framing

    def truncated(self, max_length: int, *, from_left: bool = False, running: bool = False) -> "Tokens":
        """A pair loses tokens from its longer text first, as in transformers, unless it is one `running` text."""
        runs, first, second = self.runs.copy(), self.runs[:, FIRST], self.runs[:, SECOND]
        room = max_length - (self.lengths - first - second)
        if running:
            runs[:, FIRST] = np.minimum(first, np.maximum(room - second, 0) if from_left else room)
        else:
            shorter = np.minimum(np.minimum(first, second), room // 2)
            runs[:, FIRST] = np.where(first > second, np.minimum(first, room - shorter), shorter)
        runs[:, SECOND] = np.minimum(second, room - runs[:, FIRST])
        skipped = np.zeros_like(runs)
        if from_left and self.framing is not None:  # sentence-transformers cuts the prompt off before the text
            prompts = np.bincount(owners(self.lengths)[self.framing & (self.kinds == LEAD)], minlength=len(runs))
            skipped[:, LEAD] = self.leads - prompts
            lost = np.minimum(prompts, first - runs[:, FIRST])
            runs[:, LEAD], runs[:, FIRST] = runs[:, LEAD] - lost, runs[:, FIRST] + lost
        cuts, sizes = (skipped if from_left else runs).ravel(), self.runs.ravel()
        after_cut = places(sizes) - np.repeat(cuts, sizes)
        keep = (after_cut < 0) | (after_cut >= np.repeat(sizes - runs.ravel(), sizes))
        by_token = ("ids", "types", "starts", "ends", "segments", "framing", "words")
        kept = {name: values[keep] for name in by_token if (values := getattr(self, name)) is not None}
        return replace(self, runs=runs, **kept)
