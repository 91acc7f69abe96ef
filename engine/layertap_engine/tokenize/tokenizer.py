"""A model's tokenizer, set never to pad or truncate. A control token that is typed in the text is only text."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tokenizers
from tokenizers import normalizers

from layertap_kernels.arrays import Ints
from layertap_kernels.ragged import offsets_of, ranges
from .tokens import BETWEEN, FIRST, LEAD, SECOND, TRAIL, Tokens
from .word_cache import Encoded, WordCache, parts_at_spaces


@dataclass(frozen=True)
class _Template:
    """The ids and the types of the five runs. A text's run has one type, and no ids."""

    ids: list[list[int]]
    types: list[list[int]]


class Tokenizer:
    def __init__(
        self, inner: tokenizers.Tokenizer, roles: Mapping[str, str | None] | None = None, feed: bool = False
    ) -> None:
        """Takes `inner` over. `roles` names its bos, eos and mask tokens. With `feed`, typed control tokens count."""
        inner.no_padding()
        inner.no_truncation()
        inner.encode_special_tokens = not feed
        if getattr(inner.model, "dropout", None):
            inner.model.dropout = None
        self._inner, self._feed = inner, feed
        self.roles = {
            role: token for role, token in (roles or {}).items() if token and inner.token_to_id(token) is not None
        }
        self._templates = {paired: _template(inner, paired) for paired in (False, True)}
        self._control = {
            number: token.content for number, token in inner.get_added_tokens_decoder().items() if token.special
        }
        unknown = getattr(inner.model, "unk_token", None) or "<unk>"  # a Unigram model does not say
        self.unknown_id: int | None = inner.token_to_id(unknown)

    def __reduce__(self) -> tuple[Any, ...]:
        """The library's own pickle forgets that control tokens are text."""
        return type(self), (self._inner, self.roles, self._feed)

    def variant(self, *, feed: bool, lowercase: bool) -> "Tokenizer":
        if not (feed or lowercase):
            return self
        inner = tokenizers.Tokenizer.from_str(self.to_json())
        if lowercase:
            inner.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [inner.normalizer])])
        return Tokenizer(inner, self.roles, feed)

    def id_of(self, role: str) -> int | None:
        return int(self._inner.token_to_id(self.roles[role])) if role in self.roles else None

    @property
    def start_id(self) -> int | None:
        """What a causal model reads before a text. Some have one token for both ends."""
        return self.id_of("bos" if "bos" in self.roles else "eos")

    @property
    def fed_tokens(self) -> list[str]:
        """The control tokens that can be typed."""
        return list(self._control.values()) if self._feed else []

    @cached_property
    def spaced_ids(self) -> Ints:
        """Of the tokens that begin with a space, as byte pairs and SentencePiece write it."""
        vocabulary = self._inner.get_vocab().items()
        return np.array(sorted(number for token, number in vocabulary if token.startswith(("Ġ", "▁", " "))), np.int64)

    @property
    def largest_id(self) -> int:
        """Of the tokens that can occur. A pad token that was added and never embedded does no harm."""
        used = {number for template in self._templates.values() for ids in template.ids for number in ids}
        unused = set() if self._feed else self._control.keys() - used - {self.unknown_id}
        return next(number for number in reversed(range(self._inner.get_vocab_size())) if number not in unused)

    @property
    def lead(self) -> int:
        """How many special tokens come before a text."""
        return len(self._templates[False].ids[LEAD])

    def special_count(self, *, paired: bool) -> int:
        return sum(map(len, self._templates[paired].ids))

    def to_json(self) -> str:
        return str(self._inner.to_str())

    def strings(self, ids: Ints) -> pa.Array:
        distinct, places = np.unique(ids, return_inverse=True)
        return pa.array(list(map(self._inner.id_to_token, distinct.tolist())), pa.string()).take(places)

    def __call__(
        self, texts: Sequence[str] | pa.Array, pairs: Sequence[str] | pa.Array | None = None, *, special: bool
    ) -> Tokens:
        template, paired = self._templates[pairs is not None], pairs is not None
        given = {FIRST: texts} if pairs is None else {FIRST: texts, SECOND: pairs}
        sides = {
            kind: side if isinstance(side, pa.Array) else pa.array(side, pa.string()) for kind, side in given.items()
        }
        encoded = {
            kind: self._by_word(side) if self._by_word else self._encode(side.to_pylist())
            for kind, side in sides.items()
        }
        runs = np.tile([len(ids) * special for ids in template.ids], (len(texts), 1))
        for kind, (lengths, _, _) in encoded.items():
            runs[:, kind] = lengths
        bounds = offsets_of(runs.ravel())
        ids, types, starts, ends, segments = np.zeros((5, bounds[-1]), np.int64)
        for kind in range(5):
            place = ranges(bounds[kind:-1:5], runs[:, kind])
            if kind in encoded:
                _, ids[place], spans = encoded[kind]
                types[place], starts[place], ends[place] = template.types[kind][0], spans[:, 0], spans[:, 1]
            elif len(place):
                ids[place], types[place] = (
                    np.tile(table[kind], len(texts)) for table in (template.ids, template.types)
                )
                if kind != LEAD:  # it stands at the end of the text before it
                    sizes = pc.utf8_length(sides[SECOND if paired and kind == TRAIL else FIRST])
                    starts[place] = ends[place] = np.repeat(sizes, len(template.ids[kind]))
            if paired and kind >= SECOND:
                segments[place] = 1
        lead, trail = (len(template.ids[kind]) * special for kind in (LEAD, TRAIL))
        return Tokens(ids, types, starts, ends, segments, runs, lead, trail)

    @cached_property
    def _by_word(self) -> WordCache | None:
        is_sound = not self._feed and parts_at_spaces(self._inner)
        return WordCache(self._encode, self._inner.normalizer) if is_sound else None

    def _encode(self, texts: Sequence[str], inner: Any = None) -> Encoded:
        encodings = (inner or self._inner).encode_batch(texts, add_special_tokens=False)
        ids = np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int64)
        if (
            inner is None
            and not self._feed
            and any(
                number != self.unknown_id or any(self._control[number] in text for text in texts)
                for number in np.intersect1d(ids, list(self._control)).tolist()
            )
        ):
            return self._encode(texts, self._defused)
        offsets = chain.from_iterable(encoding.offsets for encoding in encodings)
        spans = np.fromiter(chain.from_iterable(offsets), np.int64).reshape(-1, 2)
        return np.fromiter(map(len, encodings), np.int64), ids, spans

    @cached_property
    def _defused(self) -> Any:
        """A copy in which no control token can be typed. XLM-R's vocabulary also holds them as ordinary pieces."""
        description = json.loads(self.to_json())
        model = description["model"]
        names = {token: f"\0 {number}" for number, token in self._control.items()}
        if isinstance(model["vocab"], list):
            model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
        else:
            model["vocab"] = {names.get(piece, piece): number for piece, number in model["vocab"].items()}
        if model.get("unk_token"):
            model["unk_token"] = names.get(model["unk_token"], model["unk_token"])
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if not names.keys() & {*pair, "".join(pair)}]
        for token in description["added_tokens"]:
            token["content"] = names.get(token["content"], token["content"])
        return tokenizers.Tokenizer.from_str(json.dumps(description))


def _template(inner: tokenizers.Tokenizer, paired: bool) -> _Template:
    """Read off what the tokenizer puts around a text, or around a pair."""
    encoding = inner.encode("a", "b" if paired else None)
    template, kind = _Template([[] for _ in range(5)], [[] for _ in range(5)]), LEAD
    for number, type_id, special in zip(encoding.ids, encoding.type_ids, encoding.special_tokens_mask, strict=True):
        if special:
            kind = kind if kind % 2 == 0 else BETWEEN if paired and kind == FIRST else TRAIL
            template.ids[kind].append(number)
        elif kind % 2 == 0:
            kind += 1
        template.types[kind].append(type_id)
    for kind in (FIRST, SECOND):  # with nothing between two texts, the last token's type is the second's
        template.types[kind] = template.types[kind][:1] or encoding.type_ids[-1:]
    return template
