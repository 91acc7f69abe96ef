"""The scores of tagged spans and of answers, as their tasks' own scripts give them."""

import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from layertap_engine.corpus.spans import spans_from_tags
from .results import Scores

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def span_scores(predicted: Sequence[str | None], truth: Sequence[str | None], lengths: Sequence[int]) -> Scores:
    """As conlleval: a span counts if its ends and its label are right. `lengths` cuts the tags into records."""

    def spans(tags: Sequence[str | None]) -> Iterator[tuple[int, int, object]]:
        for start, stop in pairwise(accumulate(lengths, initial=0)):
            words = [(0, at, at + 1) for at in range(start, stop)]
            yield from ((one.start, one.end, one.labels["label"]) for one in spans_from_tags(tags[start:stop], words))

    ours, theirs = set(spans(predicted)), set(spans(truth))
    right = len(ours & theirs)
    return {
        "f1": 2 * right / max(1, len(ours) + len(theirs)),
        "precision": right / max(1, len(ours)),
        "recall": right / max(1, len(theirs)),
    }


def answer_scores(predicted: str, truths: Sequence[str]) -> tuple[float, float]:
    """Word overlap (F1) and exact match, each with the best of the true answers."""
    ours, overlaps, matches = _words(predicted), [], []
    for theirs in [words for words in map(_words, truths) if words] or [[]]:
        shared = (Counter(ours) & Counter(theirs)).total()
        overlaps.append(2 * shared / (len(ours) + len(theirs)) if ours or theirs else 1.0)
        matches.append(float(ours == theirs))
    return max(overlaps), max(matches)


def _words(answer: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(_NO_PUNCTUATION)).split()
