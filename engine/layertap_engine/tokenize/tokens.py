"""Tokenize texts into flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import tokenizers

from layertap_engine.ragged import offsets_of, owners, places
from layertap_kernels.arrays import Bools, Ints


@dataclass(frozen=True)
class Tokens:
    """The tokens of several records, end to end. Each record has `lead` special tokens first and `trail` last."""

    ids: Ints
    starts: Ints
    """In the record's text, in code points. A special token has an empty span, at the start or end of the text."""
    ends: Ints
    offsets: Ints
    """Record r has the tokens from offsets[r] up to offsets[r + 1]."""
    lead: int
    trail: int

    @property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    @property
    def special(self) -> Bools:
        place, length = places(self.lengths), np.repeat(self.lengths, self.lengths)
        return (place < self.lead) | (place >= length - self.trail)

    def truncated(self, max_length: int) -> "Tokens":
        keep = self.special | (places(self.lengths) < max_length - self.trail)
        offsets = offsets_of(np.minimum(self.lengths, max_length))
        return replace(self, ids=self.ids[keep], starts=self.starts[keep], ends=self.ends[keep], offsets=offsets)


class Tokenizer:
    """A model's tokenizer, set never to pad, truncate, or obey a control token that is typed in the text."""

    def __init__(self, inner: tokenizers.Tokenizer) -> None:
        inner.no_padding()
        inner.no_truncation()
        inner.encode_special_tokens = True
        self._inner = inner
        special = inner.encode("a").special_tokens_mask
        self.lead: int = special.index(0)
        self.trail: int = special[::-1].index(0)
        unknown = getattr(inner.model, "unk_token", None)
        self.unknown_id: int | None = inner.token_to_id(unknown) if unknown else None

    def __len__(self) -> int:
        return int(self._inner.get_vocab_size())

    def to_json(self) -> str:
        return str(self._inner.to_str())

    def strings(self, ids: Ints) -> list[str]:
        return list(map(self._inner.id_to_token, ids.tolist()))

    def __call__(self, texts: Sequence[str], *, special: bool) -> Tokens:
        encodings = self._inner.encode_batch(texts, add_special_tokens=special)
        lengths = np.fromiter(map(len, encodings), np.int64)
        ids = np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int64)
        spans = chain.from_iterable(encoding.offsets for encoding in encodings)
        starts, ends = np.fromiter(chain.from_iterable(spans), np.int64).reshape(-1, 2).T
        lead, trail = (self.lead, self.trail) if special else (0, 0)
        record = owners(lengths)
        trailing = places(lengths) >= lengths[record] - trail
        starts[trailing] = ends[trailing] = np.fromiter(map(len, texts), np.int64)[record[trailing]]
        return Tokens(ids, starts, ends, offsets_of(lengths), lead, trail)
