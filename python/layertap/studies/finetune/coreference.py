"""Coreference as in GAP: the model decides which of some candidate spans a mention refers to."""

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
from .examples import BadExample, ExampleFormat, Fields
from .results import Scores, TaskName
from .task import IGNORED, EncodedSplit, HeadName, ModelInput, Splits, require_room_for_pair

CharacterSpan = tuple[int, int]
"""A start and an end in a text."""

_OPEN, _CLOSE = "[ ", " ]"
"""The brackets that are put around the mention."""
_LIKELIEST_THRESHOLD = 1 / 3
"""The likeliest candidate is chosen if its probability is above this."""
_OTHER_THRESHOLD = 0.5
"""Any other candidate is chosen if its probability is above this."""
_DESCRIPTION = (
    "Coreference needs GAP's columns, or text, mention, candidates and label. A span is its start and end in "
    "characters. The label counts the candidates from 0, is -1 for none, or lists 0 or 1 for each."
)


@dataclass(frozen=True)
class Mention:
    text: str
    span: CharacterSpan
    candidates: tuple[CharacterSpan, ...]
    labels: tuple[bool, ...]
    """For each candidate, whether the mention refers to it."""


def mention_format(text_column: str | None, target: str | None) -> ExampleFormat[Mention]:
    text_name = text_column or "text"
    return ExampleFormat("example", [text_name], _DESCRIPTION, partial(_parse_mention, text_name, target or "label"))


def _parse_mention(text_name: str, target: str, fields: Fields) -> Mention:
    text = fields.text(text_name)
    if fields.find("pronoun-offset") is not None:
        return _parse_gap_row(fields, text)
    span = _parse_span(fields, text, fields.require("mention"))
    candidates = fields.require("candidates")
    if not isinstance(candidates, list) or not candidates:
        raise BadExample(f"has the candidates {candidates!r:.40}, which is no list of spans. {_DESCRIPTION}")
    labels = _parse_labels(fields, target, candidates)
    return Mention(text, span, tuple(_parse_span(fields, text, candidate) for candidate in candidates), labels)


def _parse_gap_row(fields: Fields, text: str) -> Mention:
    def span_of(column: str) -> CharacterSpan:
        word = fields.text(column)
        start = fields.as_integer(fields.require(f"{column}-offset"), f"{column}-offset")
        if start < 0 or not text.startswith(word, start):
            found = text[max(0, start) :][: len(word)]
            raise BadExample(
                f"has the {column} {word!r:.40}, and {found!r:.40} at its offset. Mend it, or use --on-error skip."
            )
        return start, start + len(word)

    pronoun = span_of("Pronoun")
    candidates = (span_of("A"), span_of("B"))
    labels = tuple(fields.as_boolean(fields.require(column), column) for column in ("A-coref", "B-coref"))
    return Mention(text, pronoun, candidates, labels)


def _parse_labels(fields: Fields, target: str, candidates: list[Any]) -> tuple[bool, ...]:
    """Read the labels from the candidates' own objects, from a list, or from the number of the correct candidate."""
    count = len(candidates)
    if all(isinstance(candidate, dict) and target in candidate for candidate in candidates):
        return tuple(fields.as_boolean(candidate[target], target) for candidate in candidates)
    given = fields.require(target)
    if isinstance(given, list):
        labels = tuple(fields.as_boolean(label, target) for label in given)
        if len(labels) != count:
            raise BadExample(f"has the {target} {given!r:.40}, and {count} candidates. Give 0 or 1 for each.")
        return labels
    correct = fields.as_integer(given, target)
    if not -1 <= correct < count:
        raise BadExample(f"has the {target} {correct}, and {count} candidates. Count them from 0.")
    return tuple(number == correct for number in range(count))


def _parse_span(fields: Fields, text: str, given: Any) -> CharacterSpan:
    ends = [given.get("start"), given.get("end")] if isinstance(given, dict) else given
    if isinstance(ends, list) and len(ends) == 2:
        start, end = (fields.as_integer(value, "span") for value in ends)
        if 0 <= start < end <= len(text):
            return start, end
    raise BadExample(f"has the span {given!r:.40}, in a text of {len(text)} characters. {_DESCRIPTION}")


class CoreferenceTask:
    """The model tags each candidate's tokens as the antecedent, or as something else.

    The mention is put in brackets, and repeated as the second text of a pair. So even a model without positions knows
    which word is asked about, and which words are the candidates.
    """

    name: TaskName = "coreference"
    head: HeadName = "TokenClassification"
    metric = "f1"
    baseline: str | None = "the nearest candidate"

    def __init__(self, splits: Splits[list[Mention]], tokenizer: Tokenizer, max_length: int) -> None:
        require_room_for_pair(tokenizer, max_length, "a text and its mention")
        if not any(any(mention.labels) for mention in splits.train):
            raise InputError(
                "No training mention refers to a candidate, so there is nothing to learn. Check the labels."
            )
        self.classes = ["other", "antecedent"]
        self._tokenizer = tokenizer
        self._max_length = max_length
        self.splits = splits.map(self._encode)

    def _encode(self, mentions: list[Mention]) -> EncodedSplit:
        inputs, positions_by_mention = zip(*map(self._encode_mention, mentions), strict=True)
        cut_off = sum(len(positions) == 0 for by_candidate in positions_by_mention for positions in by_candidate)
        if cut_off:
            log.warning("%d candidates lie beyond --max-length from their mention, and are never chosen.", cut_off)
        gold = [label for mention in mentions for label in mention.labels]

        def score(logits: Sequence[Floats]) -> Scores:
            return _pair_scores(gold, list(map(_choose_candidates, logits, positions_by_mention)))

        baseline = _pair_scores(gold, [_choose_nearest(mention) for mention in mentions])
        return EncodedSplit(len(mentions), list(inputs), score, baseline)

    def _encode_mention(self, mention: Mention) -> tuple[ModelInput, list[Ints]]:
        """Return the mention's input, and the positions of each candidate's tokens in it."""
        text = mention.text
        start, end = mention.span
        marked = text[:start] + _OPEN + text[start:end] + _CLOSE + text[end:]
        tokens = self._tokenizer([marked], [text[start:end]], special=True)

        def tokens_in(span: CharacterSpan) -> Bools:
            first, last = span
            # The span counts characters in the text as it was, so move its ends past the brackets before them.
            first += (len(_OPEN) if first >= start else 0) + (len(_CLOSE) if first >= end else 0)
            last += (len(_OPEN) if last > start else 0) + (len(_CLOSE) if last > end else 0)
            return np.asarray((tokens.kinds == FIRST) & (tokens.ends > first) & (tokens.starts < last))

        candidate_masks = [tokens_in(span) for span in mention.candidates]
        kept = self._tokens_that_fit(tokens, tokens_in(mention.span), np.any(candidate_masks, axis=0))
        positions = [np.flatnonzero(mask[kept]) for mask in candidate_masks]
        labels = np.full(len(kept), IGNORED)
        # Correct candidates are labelled last, so they win where two candidates overlap.
        for label, candidate in sorted(zip(mention.labels, positions, strict=True), key=lambda pair: pair[0]):
            labels[candidate] = label
        return ModelInput(tokens.ids[kept], tokens.types[kept], labels), positions

    def _tokens_that_fit(self, tokens: Tokens, in_mention: Bools, in_candidate: Bools) -> Ints:
        """Return the numbers of the tokens to keep within --max-length.

        The part of the text that is kept is centred on all the spans or, if they lie too far apart, on the mention.
        """
        run_lengths = tokens.truncated(self._max_length).runs[0]
        room = int(run_lengths[FIRST])
        text = np.flatnonzero(tokens.kinds == FIRST)
        needed = np.flatnonzero((in_mention | in_candidate)[text])
        if not len(needed) or np.ptp(needed) >= room:
            needed = np.flatnonzero(in_mention[text])
        skipped = np.clip((needed[0] + needed[-1] + 1 - room) // 2, 0, len(text) - room) if len(needed) else 0
        kept = []
        for kind, length in enumerate(run_lengths):
            first = skipped if kind == FIRST else 0
            kept.append(np.flatnonzero(tokens.kinds == kind)[first : first + length])
        return np.concatenate(kept)


def _choose_candidates(logits: Floats, positions: list[Ints]) -> Bools:
    """Return whether each candidate is chosen, by the mean of its tokens' logits."""
    probabilities = np.array([softmax(logits[tokens].mean(axis=0))[1] if len(tokens) else 0 for tokens in positions])
    thresholds = np.full(len(positions), _OTHER_THRESHOLD)
    thresholds[probabilities.argmax()] = _LIKELIEST_THRESHOLD
    return np.asarray(probabilities > thresholds)


def _choose_nearest(mention: Mention) -> Bools:
    """Return the baseline's choice: only the candidate that is the fewest characters from the mention."""
    mention_start, mention_end = mention.span
    gaps = [max(start - mention_end, mention_start - end) for start, end in mention.candidates]
    return np.asarray(np.arange(len(gaps)) == np.argmin(gaps))


def _pair_scores(gold: list[bool], chosen: list[Bools]) -> Scores:
    """Score every pair of a mention and a candidate, as GAP's scorer does."""
    precision, recall, f1, _ = precision_recall_fscore_support(
        gold, np.concatenate(chosen), average="binary", zero_division=0
    )
    return {"f1": float(f1), "precision": float(precision), "recall": float(recall)}
