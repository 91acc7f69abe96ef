"""A model's tokenizer, set never to pad or truncate. A typed control token is text, unless the options feed it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tokenizers
from tokenizers import normalizers

from layertap_engine.config.options import Frame, Options
from layertap_engine.corpus.typed import TypedTokens, begin_with
from layertap_kernels.arrays import Bools, Ints
from layertap_kernels.ragged import offsets_of, ranges
from .chat import ChatTemplate
from .splice import Splice
from .tokens import BETWEEN, FIRST, LEAD, SECOND, TRAIL, Tokens
from .word_cache import Encoded, WordCache, interleaved, parts_at_spaces


@dataclass(frozen=True)
class _Template:
    """The ids and the types of the five runs. A text's run has one type, and no ids."""

    ids: list[list[int]]
    types: list[list[int]]


@dataclass(frozen=True)
class _Feeding:
    """How texts are fed. By default, as the tokenizer's files say, and with every typed control token as text."""

    typed: TypedTokens = field(default_factory=TypedTokens)
    self_starting: tuple[str, ...] = ()
    """A text that begins with one of these gets no special tokens, since its chat template has written them."""
    start_id: int | None = None
    frame: Frame | None = None
    joins_pairs: bool = False
    numbers_words: bool = False


class Tokenizer:
    def __init__(
        self,
        inner: tokenizers.Tokenizer,
        roles: Mapping[str, str | None] | None = None,
        chat: ChatTemplate | None = None,
        feeding: _Feeding | None = None,
    ) -> None:
        """Takes `inner` over. `roles` names its bos, eos and mask tokens."""
        inner.no_padding()
        inner.no_truncation()
        inner.encode_special_tokens = True
        if getattr(inner.model, "dropout", None):
            inner.model.dropout = None
        self._inner, self.chat, self._feeding = inner, chat, feeding or _Feeding()
        self.typed = self._feeding.typed
        self.roles = {
            role: token for role, token in (roles or {}).items() if token and inner.token_to_id(token) is not None
        }
        self._templates = {paired: _template(inner, paired, self._feeding) for paired in (False, True)}
        self._control = {
            number: token.content for number, token in inner.get_added_tokens_decoder().items() if token.special
        }
        unknown = getattr(inner.model, "unk_token", None) or "<unk>"  # a Unigram model does not say
        self.unknown_id: int | None = inner.token_to_id(unknown)
        self._copies: dict[tuple[str, ...], tokenizers.Tokenizer] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """The library's own pickle forgets that control tokens are text."""
        return type(self), (self._inner, self.roles, self.chat, self._feeding)

    def following(self, options: Options, embedded: int | None = None) -> "Tokenizer":
        """One that feeds texts as the options say, to a model that has so many tokens `embedded`."""
        start_id = None if options.start_token is None else self.token_id(options.start_token)
        joins_pairs = options.causal or bool(options.frame and options.frame.after)
        feeding = _Feeding(
            *self._typed(options, embedded), start_id, options.frame, joins_pairs, options.score == "pll-l2r"
        )
        return Tokenizer(self._inner, self.roles, self.chat, feeding)

    def _typed(self, options: Options, embedded: int | None) -> tuple[TypedTokens, tuple[str, ...]]:
        """The control tokens that are fed, and the openings of the texts that bring their own start token."""
        if options.control_tokens == "text":
            return TypedTokens(), ()
        is_auto = options.control_tokens == "auto"
        limit = embedded if is_auto or options.recipe else None  # nobody asked for a token that the model lacks
        tokens = tuple(token for id_, token in self._control.items() if not limit or id_ < limit)
        anywhere = tuple(token for token in tokens if token == self.roles.get("mask")) if is_auto else tokens
        if not (self.chat and (is_auto or (options.causal and not options.recipe))):
            return TypedTokens(anywhere), ()
        openings = self.chat.openings([token.content for token in self._inner.get_added_tokens_decoder().values()])
        return TypedTokens(anywhere, tokens, (*openings, *self.chat.without_start(openings))), openings

    def lowercasing(self) -> "Tokenizer":
        inner = tokenizers.Tokenizer.from_str(self.to_json())
        inner.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [inner.normalizer])])
        return Tokenizer(inner, self.roles, self.chat, self._feeding)

    def token_id(self, token: str) -> int | None:
        number: int | None = self._inner.token_to_id(token)
        return number

    def id_of(self, role: str) -> int | None:
        return self.token_id(self.roles[role]) if role in self.roles else None

    def is_control(self, token: str) -> bool:
        return token in self._control.values()

    @cached_property
    def typed_ids(self) -> Ints:
        """Of the control tokens that a text can hold only by having them typed."""
        typed = set(self.typed.all)
        return np.array([id_ for id_, token in self._control.items() if token in typed and id_ != self.unknown_id], int)

    @cached_property
    def spaced_ids(self) -> Ints:
        """Of the tokens that begin with a space, as byte pairs and SentencePiece write it."""
        vocabulary = self._inner.get_vocab().items()
        return np.array(sorted(number for token, number in vocabulary if token.startswith(("Ġ", "▁", " "))), np.int64)

    @property
    def largest_id(self) -> int:
        """Of the tokens that can occur. A pad token that was added and never embedded does no harm."""
        used = {number for template in self._templates.values() for ids in template.ids for number in ids}
        unused = self._control.keys() - used - {self.unknown_id, *self.typed_ids.tolist()}
        return next(number for number in reversed(range(self._inner.get_vocab_size())) if number not in unused)

    @property
    def lead(self) -> list[str]:
        """The special tokens that come before a text."""
        return list(map(self._inner.id_to_token, self._templates[False].ids[LEAD]))

    def special_count(self, *, paired: bool) -> int:
        return sum(map(len, self._templates[paired and not self._feeding.joins_pairs].ids))

    def wraps(self, texts: pa.Array) -> Bools:
        """Whether the record that begins with each text gets the special tokens."""
        frame, openings = self._feeding.frame, self._feeding.self_starting
        return ~begin_with(Splice.of(frame, texts, None).texts if frame and openings else texts, openings)

    def to_json(self) -> str:
        return str(self._inner.to_str())

    def strings(self, ids: Ints) -> pa.Array:
        distinct, places = np.unique(ids, return_inverse=True)
        return pa.array(list(map(self._inner.id_to_token, distinct.tolist())), pa.string()).take(places)

    def __call__(
        self, texts: Sequence[str] | pa.Array, pairs: Sequence[str] | pa.Array | None = None, *, special: bool
    ) -> Tokens:
        first, second = (
            side if side is None or isinstance(side, pa.Array) else pa.array(side, pa.string())
            for side in (texts, pairs)
        )
        wrapped, frame = self.wraps(first) & special, self._feeding.frame
        is_joined = second is not None and self._feeding.joins_pairs
        if not (frame or is_joined):
            return self._assemble(first, second, wrapped)
        splice = Splice.of(frame or Frame(), first, second if is_joined else None)
        return splice.divide(self._assemble(splice.texts, None if is_joined else second, wrapped))

    def _assemble(self, first: pa.Array, second: pa.Array | None, wrapped: Bools) -> Tokens:
        """Each record's tokens, between the template's special ones if it is `wrapped`."""
        template = self._templates[paired := second is not None]
        sides = {FIRST: first, SECOND: second} if paired else {FIRST: first}
        encoded = {kind: self._encode_all(side) for kind, side in sides.items()}
        runs = np.outer(wrapped, list(map(len, template.ids)))
        for kind, (lengths, _, _) in encoded.items():
            runs[:, kind] = lengths
        bounds = offsets_of(runs.ravel())
        ids, types, starts, ends, segments, words = np.zeros((6, bounds[-1]), np.int64)
        for kind in range(5):
            place = ranges(bounds[kind:-1:5], runs[:, kind])
            if kind in encoded:
                _, ids[place], spans = encoded[kind]
                types[place], starts[place], ends[place] = template.types[kind][0], spans[:, 0], spans[:, 1]
                if self._feeding.numbers_words:
                    words[place] = spans[:, 2]
            elif len(place):
                ids[place], types[place] = (
                    np.tile(table[kind], wrapped.sum()) for table in (template.ids, template.types)
                )
                if kind != LEAD:  # it stands at the end of the text before it
                    sizes = pc.utf8_length(sides[SECOND if paired and kind == TRAIL else FIRST])
                    starts[place] = ends[place] = np.repeat(sizes, runs[:, kind])
            if paired and kind >= SECOND:
                segments[place] = 1
        return Tokens(ids, types, starts, ends, segments, runs, words=words if self._feeding.numbers_words else None)

    def _encode_all(self, texts: pa.Array) -> Encoded:
        """The few texts in which a control token is fed need a copy of the tokenizer."""
        if not (is_typed := self.typed.found_in(texts)).any():
            return self._encode_plain(texts)
        typed, by_tokens = texts.filter(is_typed).to_pylist(), dict[tuple[str, ...], list[int]]()
        for place, text in enumerate(typed):
            by_tokens.setdefault(self.typed.fed_in(text), []).append(place)
        parts = [(np.flatnonzero(~is_typed), self._encode_plain(texts.filter(~is_typed)))]
        for tokens, places in by_tokens.items():
            encoded = self._encode([typed[place] for place in places], self._feeding_only(tokens))
            parts.append((np.flatnonzero(is_typed)[places], encoded))
        return interleaved(parts)

    def _encode_plain(self, texts: pa.Array) -> Encoded:
        return self._by_word(texts) if self._by_word else self._encode(texts.to_pylist())

    @cached_property
    def _by_word(self) -> WordCache | None:
        is_sound = not self._feeding.numbers_words and parts_at_spaces(self._inner)
        return WordCache(self._encode, self._inner.normalizer) if is_sound else None

    def _encode(self, texts: Sequence[str], inner: Any = None) -> Encoded:
        """If words are numbered, a token's number follows its two offsets."""
        encodings = (inner or self._inner).encode_batch(texts, add_special_tokens=False)
        ids = np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int64)
        if inner is None and any(
            number != self.unknown_id or any(self._control[number] in text for text in texts)
            for number in np.intersect1d(ids, list(self._control)).tolist()
        ):
            return self._encode(texts, self._feeding_only(()))
        offsets = chain.from_iterable(encoding.offsets for encoding in encodings)
        spans = np.fromiter(chain.from_iterable(offsets), np.int64).reshape(-1, 2)
        if self._feeding.numbers_words:
            words = np.fromiter(chain.from_iterable(encoding.word_ids for encoding in encodings), np.int64)
            spans = np.column_stack([spans, words])
        return np.fromiter(map(len, encodings), np.int64), ids, spans

    def _feeding_only(self, tokens: tuple[str, ...]) -> Any:
        if tokens not in self._copies:
            self._copies[tokens] = self._without({id_: one for id_, one in self._control.items() if one not in tokens})
        return self._copies[tokens]

    def _without(self, control: Mapping[int, str]) -> Any:
        """A copy in which these control tokens cannot be typed. XLM-R's vocabulary also has them as ordinary pieces."""
        description = json.loads(self.to_json())
        model = description["model"]
        names = {token: f"\0 {number}" for number, token in control.items()}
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


def _template(inner: tokenizers.Tokenizer, paired: bool, feeding: _Feeding) -> _Template:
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
    if feeding.frame and feeding.frame.bare:
        template = replace(template, ids=[[] for _ in range(5)])
    if feeding.start_id is not None:
        template.ids[LEAD], template.types[LEAD] = [feeding.start_id], template.types[FIRST]
    return template
