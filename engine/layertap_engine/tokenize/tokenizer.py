"""Wrap a model's tokenizer, so that it turns a block's texts into flat arrays, and never pads or truncates.

[SEP] and [MASK] are control tokens. One that is spelt out in a text is called typed. It is tokenized as ordinary
text, unless the options say to feed it to the model as the real token.
"""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import tokenizers
from tokenizers import normalizers

from layertap_engine.config.options import Frame, Options
from layertap_engine.corpus.control_tokens import TypedTokens, begin_with
from layertap_engine.corpus.values import code_point_counts
from layertap_engine.system.errors import InputError
from layertap_kernels.arrays import Bools, Ints
from layertap_kernels.ragged import offsets_of, ranges
from .prompts import ChatTemplate, Splice
from .tokens import BETWEEN, FIRST, LEAD, RUNS, SECOND, TRAIL, Tokens
from .word_cache import Encoded, WordCache, merge_in_order, splits_at_spaces

MIN_BYTES_FOR_CACHE = 256
"""Less text than this is encoded sooner than its words are looked up in the cache."""


@dataclass(frozen=True)
class _Template:
    """What the tokenizer puts around a text or a pair: the ids and the token types of each of the five runs.

    The run of a text has no ids, and one type for all its tokens.
    """

    ids: list[list[int]]
    types: list[list[int]]


@dataclass(frozen=True)
class _Feeding:
    """How texts are fed. The defaults follow the tokenizer's files, and treat every typed control token as text."""

    typed: TypedTokens = field(default_factory=TypedTokens)
    chat_openings: tuple[str, ...] = ()
    """A text that begins with one of these gets no special tokens, since its chat template has written them."""
    start_id: int | None = None
    """The token that replaces whatever the tokenizer puts before a text."""
    frame: Frame | None = None
    joins_pairs: bool = False
    """Whether a pair is tokenized as one running text."""
    numbers_words: bool = False
    """Whether `Tokens.words` is filled in."""
    embedded: int | None = None
    """The size of the model's vocabulary, if it is known."""


class Tokenizer:
    """Call this with texts to get their `Tokens`."""

    def __init__(
        self,
        inner: tokenizers.Tokenizer,
        roles: Mapping[str, str | None] | None = None,
        chat: ChatTemplate | None = None,
        feeding: _Feeding | None = None,
    ) -> None:
        """Wrap `inner`, and change its settings in place. `roles` maps "bos", "eos" and "mask" to their tokens."""
        inner.no_padding()
        inner.no_truncation()
        inner.encode_special_tokens = True  # this makes it treat typed control tokens as text
        if getattr(inner.model, "dropout", None):
            inner.model.dropout = None
        self._inner = inner
        self.chat = chat
        self._feeding = feeding or _Feeding()
        self.typed = self._feeding.typed
        self.roles = {
            role: token for role, token in (roles or {}).items() if token and inner.token_to_id(token) is not None
        }
        self._templates = {paired: _find_template(inner, paired, self._feeding) for paired in (False, True)}
        self._control = {
            number: token.content for number, token in inner.get_added_tokens_decoder().items() if token.special
        }
        unknown = getattr(inner.model, "unk_token", None) or "<unk>"  # a Unigram model does not name its own
        self.unknown_id: int | None = inner.token_to_id(unknown)
        self._copies: dict[tuple[str, ...], tokenizers.Tokenizer] = {}
        """Copies of `inner`, by the control tokens that each one feeds."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle through `__init__`, because the library's own pickle loses `encode_special_tokens`."""
        return type(self), (self._inner, self.roles, self.chat, self._feeding)

    def following(self, options: Options, embedded: int | None = None) -> "Tokenizer":
        """Return a tokenizer that feeds texts as the options say. `embedded` is the size of the model's vocabulary."""
        typed, chat_openings = self._typed_tokens(options, embedded)
        feeding = _Feeding(
            typed,
            chat_openings,
            start_id=None if options.start_token is None else self.token_id(options.start_token),
            frame=options.frame,
            joins_pairs=options.causal or bool(options.frame and options.frame.after),
            numbers_words=options.score == "pll-l2r",
            embedded=embedded,
        )
        return Tokenizer(self._inner, self.roles, self.chat, feeding)

    def _typed_tokens(self, options: Options, embedded: int | None) -> tuple[TypedTokens, tuple[str, ...]]:
        """Return the typed control tokens that are fed, and the openings of chats that have their own start token."""
        if options.control_tokens == "text":
            return TypedTokens(), ()
        is_auto = options.control_tokens == "auto"
        # Unless the user asked to feed them all, the tokens that the model has no embedding for stay text.
        limit = embedded if is_auto or options.recipe else None
        tokens = tuple(token for id_, token in self._control.items() if not limit or id_ < limit)
        anywhere = tuple(token for token in tokens if token == self.roles.get("mask")) if is_auto else tokens
        if not (self.chat and (is_auto or (options.causal and not options.recipe))):
            return TypedTokens(anywhere), ()
        openings = self.chat.openings([token.content for token in self._inner.get_added_tokens_decoder().values()])
        return TypedTokens(anywhere, tokens, (*openings, *self.chat.without_start(openings))), openings

    def lowercasing(self) -> "Tokenizer":
        """Return a copy that converts each text to lower case first."""
        inner = tokenizers.Tokenizer.from_str(self.to_json())
        inner.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [inner.normalizer])])
        return Tokenizer(inner, self.roles, self.chat, self._feeding)

    def token_id(self, token: str) -> int | None:
        number: int | None = self._inner.token_to_id(token)
        return number

    def id_of(self, role: str) -> int | None:
        """Return the id of the "bos", "eos" or "mask" token, or None if the tokenizer has none."""
        return self.token_id(self.roles[role]) if role in self.roles else None

    def is_control(self, token: str) -> bool:
        return token in self._control.values()

    @cached_property
    def typed_ids(self) -> Ints:
        """The ids of the control tokens that occur inside a text only if they were typed there."""
        typed = set(self.typed.all)
        return np.array([id_ for id_, token in self._control.items() if token in typed and id_ != self.unknown_id], int)

    def is_typed(self, ids: Ints) -> Bools:
        """Return whether each id is one of the `typed_ids`."""
        return self._typed_by_id.take(ids, mode="clip")

    @cached_property
    def _typed_by_id(self) -> Bools:
        """Whether each id is typed, up to the one after the last that is."""
        return np.bincount(self.typed_ids, minlength=self.typed_ids.max(initial=0) + 2) > 0

    @cached_property
    def spaced_ids(self) -> Ints:
        """The ids of the tokens that begin with a space, which byte-level BPE writes as Ġ and SentencePiece as ▁.

        Only the commoner of the two marks counts. In a SentencePiece vocabulary, Ġ is a letter of Maltese.
        """
        vocabulary = self._inner.get_vocab()
        initials = Counter(token[:1] for token in vocabulary)
        marks = max("▁Ġ", key=initials.__getitem__), " "
        return np.array(sorted(number for token, number in vocabulary.items() if token.startswith(marks)), np.int64)

    @property
    def largest_id(self) -> int:
        """The largest id that can be fed. This ignores unused control tokens, such as a pad token with no embedding."""
        used = {number for template in self._templates.values() for ids in template.ids for number in ids}
        unused = self._control.keys() - used - {self.unknown_id, *self.typed_ids.tolist()}
        return next(number for number in reversed(range(self._inner.get_vocab_size())) if number not in unused)

    @property
    def lead(self) -> list[str]:
        """The special tokens that come before a text."""
        return list(map(self._inner.id_to_token, self._templates[False].ids[LEAD]))

    def special_count(self, *, paired: bool) -> int:
        """Return how many special tokens are added to a text, or to a pair."""
        return sum(map(len, self._templates[paired and not self._feeding.joins_pairs].ids))

    def gets_special_tokens(self, texts: pa.Array) -> Bools:
        """Return whether special tokens are added to each record, given its first text. A chat already has them."""
        frame, openings = self._feeding.frame, self._feeding.chat_openings
        if frame and openings:
            texts = Splice.of(frame, texts, None).texts
        return ~begin_with(texts, openings)

    def to_json(self) -> str:
        return str(self._inner.to_str())

    def strings(self, ids: Ints) -> pa.Array:
        """Return each token as the vocabulary spells it."""
        distinct, places = np.unique(ids, return_inverse=True)
        return pa.array(list(map(self._inner.id_to_token, distinct.tolist())), pa.string()).take(places)

    def __call__(
        self, texts: Sequence[str] | pa.Array, pairs: Sequence[str] | pa.Array | None = None, *, special: bool
    ) -> Tokens:
        """Tokenize texts, or pairs if their second texts are given. `special` says whether to add special tokens."""
        first = _as_arrow(texts)
        second = None if pairs is None else _as_arrow(pairs)
        gets_special = self.gets_special_tokens(first) & special
        frame = self._feeding.frame
        if second is not None and self._feeding.joins_pairs:
            splice = Splice.of(frame or Frame(), first, second)
            return splice.separate(self._assemble(splice.texts, None, gets_special))
        if frame:
            splice = Splice.of(frame, first, None)
            return splice.separate(self._assemble(splice.texts, second, gets_special))
        return self._assemble(first, second, gets_special)

    def as_template(self, text: str) -> str:
        """Spell a chat template's own text for `encode_chats`, so that its control tokens are the real ones.

        Those that stay text in a message are replaced by their aliases, which tells them from the typed ones.
        """

        def spell(token: re.Match[str]) -> str:
            return token[0] if token[0] in self.typed.anywhere else _alias(self._inner.token_to_id(token[0]))

        return self._any_control.sub(spell, text) if self._control else text

    @cached_property
    def _any_control(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self._control.values(), key=len, reverse=True))))

    def encode_chats(self, texts: Sequence[str]) -> Encoded:
        """Encode conversations whose template's text has been through `as_template`. No special token is added."""
        lengths, ids, spans = self._encode(texts, self._copy_that_feeds(self.typed.anywhere))
        if self._feeding.embedded and (largest := int(ids.max(initial=0))) >= self._feeding.embedded:
            raise InputError(
                f"The chat template writes {self._inner.id_to_token(largest)}, and the model has no embedding for it. "
                "Use the tokenizer that the model was trained with."
            )
        return lengths, ids, spans

    def _assemble(self, first: pa.Array, second: pa.Array | None, gets_special: Bools) -> Tokens:
        """Encode each record's texts, and put the template's special tokens around them if it `gets_special`."""
        paired = second is not None
        template = self._templates[paired]
        texts = {FIRST: first, SECOND: second} if paired else {FIRST: first}
        encoded = {kind: self._encode_all(side) for kind, side in texts.items()}
        runs = gets_special[:, None] * np.array(list(map(len, template.ids)))
        for kind, (lengths, _, _) in encoded.items():
            runs[:, kind] = lengths
        bounds = offsets_of(runs.ravel())
        ids, types, starts, ends, segments, words = np.zeros((6, bounds[-1]), np.int64)
        for kind in range(RUNS):
            run_starts = bounds[kind:-1:RUNS]
            if kind in encoded:
                in_run = ranges(run_starts, runs[:, kind])
                _, ids[in_run], spans = encoded[kind]
                types[in_run] = template.types[kind][0]
                starts[in_run] = spans[:, 0]
                ends[in_run] = spans[:, 1]
                if self._feeding.numbers_words:
                    words[in_run] = spans[:, 2]
            elif template.ids[kind]:
                in_run = run_starts[gets_special, None] + np.arange(len(template.ids[kind]))  # (records, tokens)
                ids[in_run] = template.ids[kind]
                types[in_run] = template.types[kind]
                if kind != LEAD:  # these tokens get an empty span at the end of the text before them
                    sizes = code_point_counts(texts[SECOND if paired and kind == TRAIL else FIRST])
                    starts[in_run] = ends[in_run] = sizes[gets_special, None]
            else:
                continue
            if paired and kind >= SECOND:
                segments[in_run] = 1
        return Tokens(ids, types, starts, ends, segments, runs, words=words if self._feeding.numbers_words else None)

    def _encode_all(self, texts: pa.Array) -> Encoded:
        """Encode texts without special tokens. The few in which a control token is fed need a copy of the tokenizer."""
        has_typed = self.typed.found_in(texts)
        if not has_typed.any():
            return self._encode_plain(texts)
        typed_texts = texts.filter(has_typed).to_pylist()
        by_fed_tokens: dict[tuple[str, ...], list[int]] = {}
        for index, text in enumerate(typed_texts):
            by_fed_tokens.setdefault(self.typed.fed_in(text), []).append(index)
        groups = [(np.flatnonzero(~has_typed), self._encode_plain(texts.filter(~has_typed)))]
        for tokens, indices in by_fed_tokens.items():
            encoded = self._encode([typed_texts[index] for index in indices], self._copy_that_feeds(tokens))
            groups.append((np.flatnonzero(has_typed)[indices], encoded))
        return merge_in_order(groups)

    def _encode_plain(self, texts: pa.Array) -> Encoded:
        """Encode texts in which no control token is fed."""
        if texts.nbytes >= MIN_BYTES_FOR_CACHE and self._by_word:
            return self._by_word(texts)
        return self._encode(texts.to_pylist())

    @cached_property
    def _by_word(self) -> WordCache | None:
        """The cache of words, if it would give the same tokens as encoding whole texts does."""
        is_safe = not self._feeding.numbers_words and splits_at_spaces(self._inner)
        return WordCache(self._encode, self._inner.normalizer) if is_safe else None

    def _encode(self, texts: Sequence[str], inner: Any = None) -> Encoded:
        """Encode texts with the library's tokenizer, or with the given copy of it."""
        encodings = (inner or self._inner).encode_batch(texts, add_special_tokens=False)
        ids = list(chain.from_iterable(encoding.ids for encoding in encodings))
        if inner is None and self._has_unwanted_control(ids, texts):
            return self._encode(texts, self._copy_that_feeds(()))
        offsets = chain.from_iterable(encoding.offsets for encoding in encodings)
        spans = np.fromiter(chain.from_iterable(offsets), np.int64).reshape(-1, 2)
        if self._feeding.numbers_words:
            words = np.fromiter(chain.from_iterable(encoding.word_ids for encoding in encodings), np.int64)
            spans = np.column_stack([spans, words])
        return np.fromiter(map(len, encodings), np.int64), np.array(ids, np.int64), spans

    def _has_unwanted_control(self, ids: list[int], texts: Sequence[str]) -> bool:
        """Return whether a typed control token came out as the real one, despite `encode_special_tokens`.

        That happens where the vocabulary also has it as an ordinary token, as XLM-R's does. The unknown token occurs
        without being typed, so it counts only if some text spells it out.
        """
        return any(
            number != self.unknown_id or any(self._control[number] in text for text in texts)
            for number in self._control.keys() & ids
        )

    def _copy_that_feeds(self, tokens: tuple[str, ...]) -> Any:
        """Return a copy of the library's tokenizer that recognises these control tokens in a text, and no others."""
        if tokens not in self._copies:
            others = {number: token for number, token in self._control.items() if token not in tokens}
            self._copies[tokens] = self._copy_without(others)
        return self._copies[tokens]

    def _copy_without(self, control: Mapping[int, str]) -> Any:
        """Return a copy in which these control tokens are renamed to their aliases."""
        description = json.loads(self.to_json())
        model = description["model"]
        names = {token: _alias(number) for number, token in control.items()}
        if isinstance(model["vocab"], list):
            model["vocab"] = [[names.get(token, token), score] for token, score in model["vocab"]]
        else:
            model["vocab"] = {names.get(token, token): number for token, number in model["vocab"].items()}
        if model.get("unk_token"):
            model["unk_token"] = names.get(model["unk_token"], model["unk_token"])
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if not names.keys() & {*pair, "".join(pair)}]
        for added in description["added_tokens"]:
            added["content"] = names.get(added["content"], added["content"])
        return tokenizers.Tokenizer.from_str(json.dumps(description))


def _alias(number: int) -> str:
    """Return another spelling for the control token with this id, which no text contains."""
    return f"\0<control token {number}>"


def _as_arrow(texts: Sequence[str] | pa.Array) -> pa.Array:
    return texts if isinstance(texts, pa.Array) else pa.array(texts, pa.string())


def _find_template(inner: tokenizers.Tokenizer, paired: bool, feeding: _Feeding) -> _Template:
    """Find what the tokenizer puts around a text or a pair, by encoding an example."""
    encoding = inner.encode("a", "b" if paired else None)
    template = _Template([[] for _ in range(RUNS)], [[] for _ in range(RUNS)])
    kind = LEAD
    for number, type_id, special in zip(encoding.ids, encoding.type_ids, encoding.special_tokens_mask, strict=True):
        in_text = kind in (FIRST, SECOND)
        if special:
            if in_text:
                kind = BETWEEN if paired and kind == FIRST else TRAIL
            template.ids[kind].append(number)
        elif not in_text:
            kind += 1
        template.types[kind].append(type_id)
    for kind in (FIRST, SECOND):  # if no token separates the texts, the second has the last token's type
        template.types[kind] = template.types[kind][:1] or encoding.type_ids[-1:]
    if feeding.frame and feeding.frame.bare:
        template = replace(template, ids=[[] for _ in range(RUNS)])
    if feeding.start_id is not None:
        template.ids[LEAD], template.types[LEAD] = [feeding.start_id], template.types[FIRST]
    return template
