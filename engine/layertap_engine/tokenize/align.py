"""Match words with tokens. A token belongs to every word whose characters it overlaps."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from layertap_engine.corpus.block import laid_out, text_bounds, text_columns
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
        bounds = text_bounds(block)
        word_starts, word_ends, _ = laid_out(block, column, bounds)
        bases = bounds[:-1].reshape(len(block), len(text_columns(block)))
        token_starts, token_ends = (tokens.starts, tokens.ends) + bases[owners(tokens.lengths), tokens.segments]
        firsts, stops = _overlaps(word_starts, word_ends, token_starts, token_ends)
        first_words, stop_words = _overlaps(token_starts, token_ends, word_starts, word_ends)
        return cls(firsts, stops, np.where(first_words < stop_words, first_words, -1))

    def tokens_of(self, words: Bools) -> Bools:
        """Whether each token belongs to any of the marked words."""
        return covered(self.firsts[words], self.stops[words], len(self.words))

    def shared_out(self, tokens: Tokens) -> Self:
        """With each token of a text in exactly one word, so that the words' scores add up to the text's.

        A token that several words share goes to the first. One that is in no word, such as a space, goes to the next
        word, or at the end of a text to the last.
        """
        filled, bounds = np.flatnonzero(self.firsts < self.stops), offsets_of(tokens.runs.ravel())
        runs, firsts, stops = count_up_to(bounds, self.firsts[filled]) - 1, self.firsts.copy(), self.stops.copy()
        is_last = np.diff(runs, append=-1) != 0
        stops[filled] = np.where(is_last, bounds[runs + 1], np.maximum.accumulate(self.stops[filled]))
        firsts[filled] = np.maximum(np.append(0, stops[filled])[:-1], bounds[runs])
        return replace(self, firsts=firsts, stops=stops)

    def of_spans(self, block: pa.RecordBatch, tokens: Tokens) -> "Alignment":
        """The spans' tokens. Where a span starts or ends with a word, it has that word's, as they are here."""
        spans, bounds = self.of(block, tokens, "span_rows"), text_bounds(block)
        if not len(self.firsts):
            return spans
        (starts, ends, _), (word_starts, word_ends, _) = (
            laid_out(block, name, bounds) for name in ("span_rows", "words")
        )
        first, stop = _overlaps(starts, ends, word_starts, word_ends)
        has_words = (first < stop) & (spans.firsts < spans.stops)
        first, last = np.minimum(first, len(word_starts) - 1), stop - 1
        firsts = np.where(has_words & (starts <= word_starts[first]), self.firsts[first], spans.firsts)
        stops = np.where(has_words & (ends >= word_ends[last]), self.stops[last], spans.stops)
        return replace(spans, firsts=firsts, stops=np.maximum(firsts, stops))


def _overlaps(starts: Ints, ends: Ints, other_starts: Ints, other_ends: Ints) -> tuple[Ints, Ints]:
    """For each span, the range of the other spans that share a character with it."""
    # Normalising can reorder combining marks, so token offsets are not quite always sorted.
    firsts = count_up_to(np.maximum.accumulate(other_ends), starts)
    stops = count_up_to(np.minimum.accumulate(other_starts[::-1])[::-1], ends - 1)
    return firsts, np.where(starts < ends, np.maximum(firsts, stops), firsts)
