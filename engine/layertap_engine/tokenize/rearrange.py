"""Rearrange the model's input for `--ablate order` and `--ablate context`.

Words are moved whole, and keep the tokens that they have in their sentence.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from layertap_engine.config.options import Options
from layertap_kernels.arrays import Bools, Ints
from layertap_kernels.ragged import covered, offsets_of, owners, places, ranges
from .tokenizer import Tokenizer
from .tokens import FIRST, LEAD, RUNS, Alignment, Tokens


def rearranged(
    block: pa.RecordBatch, tokens: Tokens, alignment: Alignment, tokenizer: Tokenizer, options: Options
) -> tuple[Tokens, Ints | None]:
    """Return the tokens that the model is given, and the index among them of each of the original `tokens`.

    The indices are None if every row's tokens are still in the same range.
    """
    if "context" in options.ablate:
        return _isolate_words(tokens, alignment, tokenizer([""], special=options.special != "none"))
    if "order" not in options.ablate:
        return tokens, None
    # The key includes the text, because sentences that are encoded one at a time all have the record number 0.
    keys = map(xxhash.xxh3_64_intdigest, map(str.encode, block["text"].to_pylist()), block["record"].to_pylist())
    fed, moved = _shuffle_words(tokens, alignment, np.fromiter(keys, np.uint64), options.seed)
    return fed, None if options.unit == "sentence" else moved


def _shuffle_words(tokens: Tokens, alignment: Alignment, keys: NDArray[np.uint64], seed: int) -> tuple[Tokens, Ints]:
    """Put each text's words in a random order, which depends only on the seed and on its record's key."""
    words = np.cumsum(_word_starts(tokens, alignment)) - 1
    words_in_record = words - np.repeat(np.append(words, 0)[tokens.offsets[:-1]], tokens.lengths)
    ranks = np.array([seed % 2**64], np.uint64)
    for numbers in (np.repeat(keys, tokens.lengths), words_in_record):
        ranks = _splitmix64(_splitmix64(ranks) + numbers.astype(np.uint64))
    ranks[tokens.special] = 0  # the sort is stable, so special tokens keep their order
    sources = np.lexsort((ranks, owners(tokens.runs.ravel())))
    fed = replace(tokens, ids=tokens.ids[sources], starts=tokens.starts[sources], ends=tokens.ends[sources])
    return fed, np.argsort(sources)


def _isolate_words(tokens: Tokens, alignment: Alignment, empty: Tokens) -> tuple[Tokens, Ints]:
    """Make each word an input of its own, between the special tokens that an `empty` text has.

    The empty text is added as the last input. The rows of special tokens take their vectors from it.
    """
    ordinary = np.flatnonzero(~tokens.special)
    words = np.cumsum(_word_starts(tokens, alignment)[ordinary]) - 1
    lengths = np.append(np.bincount(words), 0)
    runs = np.tile(empty.runs, (len(lengths), 1))
    runs[:, FIRST] = lengths
    offsets = offsets_of(runs.sum(axis=1))

    moved = np.where(tokens.kinds == LEAD, offsets[-2] + places(tokens.runs.ravel()), offsets[-1] - 1)
    moved[ordinary] = ranges(offsets[:-1] + empty.leads, lengths)
    ids = np.empty(runs.sum(), np.int64)
    ids[owners(runs.ravel()) % RUNS != FIRST] = np.tile(empty.ids, len(runs))
    ids[moved[ordinary]] = tokens.ids[ordinary]
    zeros = np.zeros_like(ids)
    return Tokens(ids, zeros, zeros, zeros, zeros, runs), moved


def _word_starts(tokens: Tokens, alignment: Alignment) -> Bools:
    """Mark the first token of each group that is moved as one.

    Words that share a token stay together. A token that is in no word, such as a space, goes with the next token.
    """
    count = len(tokens.ids)
    has_tokens = alignment.firsts < alignment.stops
    firsts, stops = alignment.firsts[has_tokens], alignment.stops[has_tokens]
    continues_group = covered(firsts + 1, stops, count)
    continues_group[1:] |= ~covered(firsts, stops, count)[:-1]
    return np.asarray(~continues_group | (places(tokens.runs.ravel()) == 0))


def _splitmix64(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hash each value with one step of the SplitMix64 generator."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))
