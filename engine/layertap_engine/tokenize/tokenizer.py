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
from layertap_kernels.ragged import offsets_of, owners, ranges
from .tokens import BETWEEN, FIRST, LEAD, SECOND, TRAIL, Tokens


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

    def __call__(self, texts: Sequence[str], pairs: Sequence[str] | None = None, *, special: bool) -> Tokens:
        template, paired = self._templates[pairs is not None], pairs is not None
        sides = {FIRST: texts} if pairs is None else {FIRST: texts, SECOND: pairs}
        encode = self._encode_by_word if self._ignores_context else self._encode
        encoded = {kind: encode(side) for kind, side in sides.items()}
        runs = np.tile([len(ids) * special for ids in template.ids], (len(texts), 1))
        for kind, (lengths, _, _) in encoded.items():
            runs[:, kind] = lengths
        records, kinds = np.divmod(owners(runs.ravel()), 5)
        ids, types, starts, ends = np.zeros((4, len(kinds)), np.int64)
        for kind, (_, text_ids, spans) in encoded.items():
            place = kinds == kind
            ids[place], types[place], (starts[place], ends[place]) = text_ids, template.types[kind][0], spans.T
        for kind, before in ((LEAD, None), (BETWEEN, texts), (TRAIL, texts if pairs is None else pairs)):
            if (place := kinds == kind).any():
                ids[place], types[place] = (
                    np.tile(table[kind], len(texts)) for table in (template.ids, template.types)
                )
                if before is not None:
                    starts[place] = ends[place] = np.fromiter(map(len, before), np.int64)[records[place]]
        segments = ((kinds >= SECOND) & paired).astype(np.int64)
        lead, trail = (len(template.ids[kind]) * special for kind in (LEAD, TRAIL))
        return Tokens(ids, types, starts, ends, segments, runs, lead, trail)

    @cached_property
    def _ignores_context(self) -> bool:
        """Whether what lies between two spaces always gets the same tokens. Only BERT's own kind is sure to."""
        inner = self._inner
        return (
            not self._feed
            and isinstance(inner.model, tokenizers.models.WordPiece)
            and isinstance(inner.normalizer, normalizers.BertNormalizer)
            and isinstance(inner.pre_tokenizer, tokenizers.pre_tokenizers.BertPreTokenizer)
            and all(token.special for token in inner.get_added_tokens_decoder().values())
        )

    def _encode_by_word(self, texts: Sequence[str]) -> tuple[Ints, Ints, Ints]:
        """`_encode`, but each distinct word is tokenized only once. That leaves a quarter of a block's words."""
        split = pc.split_pattern(pa.array(texts, pa.large_string()), " ")
        coded, counts = split.flatten().dictionary_encode(), np.asarray(split.value_lengths(), np.int64)
        words, distinct = np.asarray(coded.indices, np.int64), coded.dictionary.to_pylist()
        sizes = np.asarray(pc.utf8_length(coded.dictionary), np.int64) + 1  # with the space after each
        _, ids, spans = self._encode([" ".join(distinct)])
        bases = offsets_of(sizes)
        token_words = np.searchsorted(bases, spans[:, 0], "right") - 1
        lengths = np.bincount(token_words, minlength=len(distinct))
        tokens = ranges(offsets_of(lengths)[words], lengths[words])
        firsts, starts = offsets_of(counts), offsets_of(sizes[words])
        shifts = starts[:-1] - np.repeat(starts[firsts[:-1]], counts) - bases[words]
        return (
            np.diff(offsets_of(lengths[words])[firsts]),
            ids[tokens],
            spans[tokens] + np.repeat(shifts, lengths[words])[:, None],
        )

    def _encode(self, texts: Sequence[str], inner: Any = None) -> tuple[Ints, Ints, Ints]:
        """Each text's length, and the ids and spans of all."""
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
