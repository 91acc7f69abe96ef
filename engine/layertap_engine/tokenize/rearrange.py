"""The ablations of the input. Each gives the tokens that the model sees, and where every original token went.

Words move whole, and keep the tokens that they have in their sentence.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from layertap_kernels.arrays import Bools, Ints
from layertap_kernels.ragged import covered, offsets_of, owners, places, ranges
from .align import Alignment
from .tokens import FIRST, LEAD, Tokens


def shuffled(tokens: Tokens, alignment: Alignment, keys: NDArray[np.uint64], seed: int) -> tuple[Tokens, Ints]:
    """Each text's words in a random order, which depends only on the seed and on its record's key."""
    words = np.cumsum(_word_starts(tokens, alignment)) - 1
    in_record = words - np.repeat(np.append(words, 0)[tokens.offsets[:-1]], tokens.lengths)
    draws = np.array([seed % 2**64], np.uint64)
    for numbers in (np.repeat(keys, tokens.lengths), in_record):
        draws = _mix(_mix(draws) + numbers.astype(np.uint64))
    sources = np.lexsort((draws * ~tokens.special, owners(tokens.runs.ravel())))
    fed = replace(tokens, ids=tokens.ids[sources], starts=tokens.starts[sources], ends=tokens.ends[sources])
    return fed, np.argsort(sources)


def alone(tokens: Tokens, alignment: Alignment, empty: Tokens) -> tuple[Tokens, Ints]:
    """An input for each word, between the special tokens of the `empty` text. That text is the last input, and stands
    in for the special tokens themselves."""
    ordinary = np.flatnonzero(~tokens.special)
    lengths = np.append(np.bincount(np.cumsum(_word_starts(tokens, alignment)[ordinary]) - 1), 0)
    runs = np.tile(empty.runs, (len(lengths), 1))
    runs[:, FIRST] = lengths
    offsets, ids = offsets_of(runs.sum(axis=1)), np.empty(runs.sum(), np.int64)
    moved = np.where(tokens.kinds == LEAD, offsets[-2] + places(tokens.runs.ravel()), offsets[-1] - 1)
    moved[ordinary] = ranges(offsets[:-1] + empty.leads, lengths)
    ids[owners(runs.ravel()) % 5 != FIRST] = np.tile(empty.ids, len(runs))
    ids[moved[ordinary]] = tokens.ids[ordinary]
    zeros = np.zeros_like(ids)
    return Tokens(ids, zeros, zeros, zeros, zeros, runs), moved


def _word_starts(tokens: Tokens, alignment: Alignment) -> Bools:
    """Words that share a token stay together. A token that is in no word, such as a space, goes with the next."""
    count, filled = len(tokens.ids), alignment.firsts < alignment.stops
    firsts, stops = alignment.firsts[filled], alignment.stops[filled]
    continued = covered(firsts + 1, stops, count)
    continued[1:] |= ~covered(firsts, stops, count)[:-1]
    return np.asarray(~continued | (places(tokens.runs.ravel()) == 0))


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """A step of SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    return values ^ values >> np.uint64(31)
