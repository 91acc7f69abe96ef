"""Coreference: which of some candidate spans a mention refers to."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn.metrics import precision_recall_fscore_support

from layertap_engine.system.errors import InputError, log
from layertap_engine.tokenize.tokenizer import Tokenizer
from layertap_engine.tokenize.tokens import FIRST, Tokens
from layertap_kernels.arrays import Bools, Floats, Ints
from .examples import BadExample, Fields, Layout
from .results import Scores, TaskName
from .task import IGNORED, Encoded, Head, Window, require_room

Span = tuple[int, int]

_OPEN, _CLOSE = "[ ", " ]"
_LIKELIEST = 1 / 3
"""The likeliest candidate is chosen from this probability on, and any other from a half."""
_SHAPE = (
    "Coreference needs GAP's columns, or text, mention, candidates and label. A span is its start and end in "
    "characters. The label counts the candidates from 0, is -1 for none, or lists 0 or 1 for each."
)


@dataclass(frozen=True)
class Mention:
    text: str
    span: Span
    candidates: tuple[Span, ...]
    truth: tuple[bool, ...]


def mentions_in(text: str | None, target: str | None) -> Layout[Mention]:
    return Layout("example", [text or "text"], _SHAPE, partial(_mention, text or "text", target or "label"))


def _mention(text_name: str, target: str, fields: Fields) -> Mention:
    text = fields.text(text_name)
    if fields.find("pronoun-offset") is not None:
        span, *spans = (_named_span(fields, text, name) for name in ("Pronoun", "A", "B"))
        truth = [fields.as_truth(fields.get(f"{name}-coref"), f"{name}-coref") for name in "AB"]
        return Mention(text, span, tuple(spans), tuple(truth))
    span, given = _span(fields, text, fields.get("mention")), fields.get("candidates")
    if not isinstance(given, list) or not given:
        raise BadExample(f"has the candidates {given!r:.40}, which is no list of spans. {_SHAPE}")
    if all(isinstance(one, dict) and target in one for one in given):
        truth = [fields.as_truth(one[target], target) for one in given]
    elif isinstance(label := fields.get(target), list):
        if len(truth := [fields.as_truth(one, target) for one in label]) != len(given):
            raise BadExample(f"has the {target} {label!r:.40}, and {len(given)} candidates. Give 0 or 1 for each.")
    else:
        if not -1 <= (right := fields.as_number(label, target)) < len(given):
            raise BadExample(f"has the {target} {right}, and {len(given)} candidates. Count them from 0.")
        truth = [number == right for number in range(len(given))]
    return Mention(text, span, tuple(_span(fields, text, one) for one in given), tuple(truth))


def _named_span(fields: Fields, text: str, name: str) -> Span:
    word, start = fields.text(name), fields.as_number(fields.get(f"{name}-offset"), f"{name}-offset")
    if start < 0 or not text.startswith(word, start):
        found = text[max(0, start) :][: len(word)]
        raise BadExample(
            f"has the {name} {word!r:.40}, and {found!r:.40} at its offset. Mend it, or use --on-error skip."
        )
    return start, start + len(word)


def _span(fields: Fields, text: str, given: Any) -> Span:
    ends = [given.get("start"), given.get("end")] if isinstance(given, dict) else given
    if isinstance(ends, list) and len(ends) == 2:
        start, end = (fields.as_number(one, "span") for one in ends)
        if 0 <= start < end <= len(text):
            return start, end
    raise BadExample(f"has the span {given!r:.40}, in a text of {len(text)} characters. {_SHAPE}")


class Coreference:
    """The mention is put in brackets, and repeated as a second text. Each candidate's tokens are tagged as it, or not.

    So a model without positions still knows which word is asked about, and which words the candidates are.
    """

    name: TaskName = "coreference"
    head: Head = "TokenClassification"
    metric = "f1"
    baseline: str | None = "the nearest candidate"

    def __init__(self, splits: Sequence[list[Mention]], tokenizer: Tokenizer, max_length: int) -> None:
        require_room(tokenizer, max_length, "a text and its mention")
        if not any(any(one.truth) for one in splits[0]):
            raise InputError(
                "No training mention refers to a candidate, so there is nothing to learn. Check the labels."
            )
        self.classes = ["other", "antecedent"]
        self._tokenizer, self._max_length = tokenizer, max_length
        self.splits = list(map(self._encode, splits))

    def _encode(self, mentions: list[Mention]) -> Encoded:
        windows, places = zip(*map(self._window, mentions), strict=True)
        if lost := sum(not len(tokens) for own in places for tokens in own):
            log.warning("%d candidates lie beyond --max-length from their mention, and are never chosen.", lost)
        truth = [right for one in mentions for right in one.truth]

        def score(logits: Sequence[Floats]) -> Scores:
            return _scores(truth, list(map(_chosen, logits, places)))

        return Encoded(len(mentions), list(windows), score, _scores(truth, list(map(_nearest, mentions))))

    def _window(self, mention: Mention) -> tuple[Window, list[Ints]]:
        """And the places of each candidate's tokens."""
        (start, end), text = mention.span, mention.text
        marked = text[:start] + _OPEN + text[start:end] + _CLOSE + text[end:]
        tokens = self._tokenizer([marked], [text[start:end]], special=True)

        def inside(first: int, last: int) -> Bools:
            first += len(_OPEN) * (first >= start) + len(_CLOSE) * (first >= end)
            last += len(_OPEN) * (last > start) + len(_CLOSE) * (last > end)
            return np.asarray((tokens.kinds == FIRST) & (tokens.ends > first) & (tokens.starts < last))

        spans = [inside(*span) for span in mention.candidates]
        kept = self._around(tokens, inside(start, end), np.any(spans, axis=0))
        places, labels = [np.flatnonzero(span[kept]) for span in spans], np.full(len(kept), IGNORED)
        for right, own in sorted(zip(mention.truth, places, strict=True), key=lambda pair: pair[0]):
            labels[own] = right
        return Window(tokens.ids[kept], tokens.types[kept], labels), places

    def _around(self, tokens: Tokens, mention: Bools, candidates: Bools) -> Ints:
        """The tokens that fit: those around all the spans, or if these lie too far apart, around the mention."""
        short, text = tokens.truncated(self._max_length), np.flatnonzero(tokens.kinds == FIRST)
        room, wanted = int(short.runs[0, FIRST]), np.flatnonzero((mention | candidates)[text])
        wanted = wanted if len(wanted) and np.ptp(wanted) < room else np.flatnonzero(mention[text])
        first = np.clip((wanted[0] + wanted[-1] + 1 - room) // 2, 0, len(text) - room) if len(wanted) else 0
        runs = (np.flatnonzero(tokens.kinds == kind) for kind in range(5))
        return np.concatenate([run[first * (kind == FIRST) :][: short.runs[0, kind]] for kind, run in enumerate(runs)])


def _chosen(logits: Floats, places: list[Ints]) -> Bools:
    chances = np.array([softmax(logits[own].mean(axis=0))[1] if len(own) else 0 for own in places])
    return np.asarray(chances > np.where(np.arange(len(places)) == chances.argmax(), _LIKELIEST, 0.5))


def _nearest(mention: Mention) -> Bools:
    gaps = [max(start - mention.span[1], mention.span[0] - end) for start, end in mention.candidates]
    return np.asarray(np.arange(len(gaps)) == np.argmin(gaps))


def _scores(truth: list[bool], chosen: list[Bools]) -> Scores:
    """Over all pairs of a mention and a candidate, as GAP's scorer counts them."""
    scores = precision_recall_fscore_support(truth, np.concatenate(chosen), average="binary", zero_division=0)
    return {"f1": float(scores[2]), "precision": float(scores[0]), "recall": float(scores[1])}
