"""Match words with tokens. A token belongs to every word whose characters it overlaps."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from layertap_engine.corpus.block import text_lengths, word_counts, word_spans
from layertap_kernels.arrays import Bools, Ints
from layertap_kernels.ragged import covered, offsets_of, owners
from layertap_kernels.sequences import count_up_to
from .tokens import Tokens


@dataclass(frozen=True)
class Alignment:
    """Words and tokens are named by their index in the block."""

    firsts: Ints
    """Word w has the tokens from firsts[w] up to stops[w]: none, if the tokenizer dropped it."""
    stops: Ints
    words: Ints
    """The first word that each token belongs to, or -1."""

    @classmethod
    def of(cls, block: pa.RecordBatch, tokens: Tokens, column: str = "words") -> Self:
        """Of the "span_rows" column, only `firsts` and `stops` mean anything, since spans may nest."""
        # Lay the texts end to end, a character apart, so that one search serves every record.
        lengths = text_lengths(block)
        bases = offsets_of(lengths.ravel() + 1)[:-1].reshape(lengths.shape)
        starts, ends, segments = word_spans(block, column)
        word_starts, word_ends = (starts, ends) + bases[owners(word_counts(block, column)), segments]
        token_starts, token_ends = (tokens.starts, tokens.ends) + bases[owners(tokens.lengths), tokens.segments]
        firsts, stops = _overlaps(word_starts, word_ends, token_starts, token_ends)
        first_words, stop_words = _overlaps(token_starts, token_ends, word_starts, word_ends)
        return cls(firsts, stops, np.where(first_words < stop_words, first_words, -1))

    def tokens_of(self, words: Bools) -> Bools:
        """Whether each token belongs to any of the marked words."""
        return covered(self.firsts[words], self.stops[words], len(self.words))


def _overlaps(starts: Ints, ends: Ints, other_starts: Ints, other_ends: Ints) -> tuple[Ints, Ints]:
    """For each span, the range of the other spans that share a character with it."""
    # Normalising can reorder combining marks, so token offsets are not quite always sorted.
    firsts = count_up_to(np.maximum.accumulate(other_ends), starts)
    stops = count_up_to(np.minimum.accumulate(other_starts[::-1])[::-1], ends - 1)
    return firsts, np.where(starts < ends, np.maximum(firsts, stops), firsts)
