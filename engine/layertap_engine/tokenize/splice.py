"""Tokenize a record together with the text around it, since a token may reach across the join.

That text is a prompt, a chat template's, or for a causal model the other text of a pair.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layertap_engine.config.options import Frame
from layertap_kernels.arrays import Bools, Ints
from layertap_kernels.ragged import owners
from .tokens import FIRST, LEAD, SECOND, TRAIL, Tokens

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\x{3000}-\x{30ff}\x{ff00}-\x{ff65}]"
"""The scripts that put no space between words, and their punctuation."""
_NO_SPACE_BETWEEN = (
    (r"(^|\s)$", ""),
    ("", r"^($|\s)"),
    (f"{_UNSPACED}$", f"^{_UNSPACED}"),
    ("", r"^[.,;:!?%)\]}\x{201d}]+(\s|$)"),
    ("", r"(?i)^(['\x{2019}](s|d|m|ll|re|ve)|n['\x{2019}]t)\b"),
    (r"([(\[{]|(^|\s)[\x{201c}\x{2018}])$", ""),
    (r"\p{Sc}$", r"^\d"),
    (r"\pL-$", ""),
)
"""How the first text ends and the second begins, where a space is there already or a writer would put none."""


@dataclass(frozen=True)
class Splice:
    texts: pa.Array
    """What is tokenized. The other fields count code points, and have one entry or row for each record."""
    content: tuple[int, Ints]
    """Where the record's own text starts and stops."""
    origins: Ints
    """(records, 1 or 2): where each of the record's texts would start, had it not been trimmed."""
    lengths: Ints
    """Of those texts."""

    @classmethod
    def of(cls, frame: Frame, first: pa.Array, second: pa.Array | None) -> Self:
        """With a `second` text, the two become one running text."""
        sides = [first] if second is None else [first, second]
        lengths = np.column_stack([_lengths(side) for side in sides])
        body = first if second is None else pc.binary_join_element_wise(first, second, _gaps(first, second))
        origins = len(frame.before) + np.column_stack(
            [0 * lengths[:, 0], _lengths(body) - lengths[:, -1]][: len(sides)]
        )
        if frame.trims:
            origins -= (_lengths(body) - _lengths(pc.utf8_ltrim_whitespace(body)))[:, None]
            body = pc.utf8_trim_whitespace(body)
        texts = pc.binary_join_element_wise(frame.before, body, frame.after, "")
        ends = len(frame.before) + _lengths(body) + (not frame.after)  # with nothing after it, no token lies beyond
        return cls(texts, (len(frame.before), ends), origins, lengths)

    def divide(self, tokens: Tokens) -> Tokens:
        """From the tokens of the `texts`: those of each part in their own run, with offsets into their own text."""
        records, kinds, is_joined = owners(tokens.lengths), tokens.kinds.copy(), self.lengths.shape[1] == 2
        own, (start, stops) = kinds == FIRST, self.content
        if is_joined:  # a token that reaches into the second text is that text's
            first_ends = (self.origins + self.lengths)[records, 0]
            kinds[own & (tokens.ends > first_ends)] = SECOND
        kinds[own & (tokens.starts >= stops[records])] = TRAIL
        kinds[own & (tokens.ends <= start) & (start > 0)] = LEAD
        # Normalising can reorder offsets a little. So count the tokens of each kind, and deal them out in order.
        runs = np.bincount(5 * records + kinds, minlength=tokens.runs.size).reshape(-1, 5)
        kinds = owners(runs.ravel()) % 5
        segments = (kinds >= SECOND).astype(np.int64) if is_joined else tokens.segments
        is_spliced = (segments == 0) | is_joined
        side = segments * is_joined
        origins, lengths = self.origins[records, side], self.lengths[records, side]
        starts, ends = (
            np.where(is_spliced, np.clip(offsets - origins, 0, lengths), offsets)
            for offsets in (tokens.starts, tokens.ends)
        )
        is_closing = is_spliced & (kinds > FIRST) & (kinds % 2 == 0)
        starts[is_closing] = ends[is_closing] = lengths[is_closing]
        starts[kinds == LEAD] = ends[kinds == LEAD] = 0
        return replace(tokens, starts=starts, ends=ends, segments=segments, runs=runs, framing=own & (kinds % 2 == 0))


def _gaps(first: pa.Array, second: pa.Array) -> pa.Array:
    def matching(texts: pa.Array, pattern: str) -> Bools:
        return np.asarray(pc.match_substring_regex(texts, pattern))

    is_joined = np.any([matching(first, end) & matching(second, start) for end, start in _NO_SPACE_BETWEEN], axis=0)
    is_suspended = matching(first, "-$") & matching(second, r"^(and|or|to)\s")  # as in "pre- and post-war"
    return pc.if_else(is_joined & ~is_suspended, "", " ")


def _lengths(texts: pa.Array) -> Ints:
    return np.asarray(pc.utf8_length(texts), np.int64)
