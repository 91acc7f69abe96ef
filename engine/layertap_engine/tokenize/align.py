"""Match words with tokens. A token belongs to every word whose characters it overlaps."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.corpus.block import word_counts, word_spans
from layertap_engine.ragged import offsets_of, owners
from layertap_engine.tokenize.tokens import Tokens
from layertap_kernels.arrays import Ints


@dataclass(frozen=True)
class Alignment:
    """Words and tokens are named by their index in the block."""

    firsts: Ints
    """Word w has the tokens from firsts[w] up to stops[w]: none, if the tokenizer dropped it."""
    stops: Ints
    words: Ints
    """The first word that each token belongs to, or -1."""

    @classmethod
    def of(cls, block: pa.RecordBatch, tokens: Tokens) -> Self:
        # Lay the texts end to end, a character apart, so that one search serves every record.
        bases = offsets_of(np.asarray(pc.utf8_length(block["text"]), np.int64) + 1)
        word_starts, word_ends = word_spans(block) + bases[owners(word_counts(block))]
        token_starts, token_ends = (tokens.starts, tokens.ends) + bases[owners(tokens.lengths)]
        firsts, stops = _overlaps(word_starts, word_ends, token_starts, token_ends)
        first_words, stop_words = _overlaps(token_starts, token_ends, word_starts, word_ends)
        return cls(firsts, stops, np.where(first_words < stop_words, first_words, -1))


def _overlaps(starts: Ints, ends: Ints, other_starts: Ints, other_ends: Ints) -> tuple[Ints, Ints]:
    """For each span, the range of the other spans that share a character with it."""
    # Normalising can reorder combining marks, so token offsets are not quite always sorted.
    firsts = np.searchsorted(np.maximum.accumulate(other_ends), starts, "right")
    stops = np.searchsorted(np.minimum.accumulate(other_starts[::-1])[::-1], ends, "left")
    return firsts, np.where(starts < ends, np.maximum(firsts, stops), firsts)
