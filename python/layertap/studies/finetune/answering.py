"""Span extraction: point at an answer's first and last token."""

from collections.abc import Iterator, Sequence

import numpy as np

from layertap_engine.system.errors import log
from layertap_engine.tokenize.tokenizer import Tokenizer
from layertap_engine.tokenize.tokens import FIRST, SECOND, TRAIL, Tokens
from layertap_kernels.arrays import Floats, Ints
from .results import Scores, TaskName
from .scores import answer_scores
from .squad import Question
from .task import Encoded, Head, Window, require_room

_QUESTION_TOKENS, _ANSWER_TOKENS = 64, 30


class Answering:
    """A long context runs in windows that overlap by half, each after the question.

    A window without the answer points at its first token. That also stands for "no answer", if training has any such.
    """

    name: TaskName = "answering"
    head: Head = "QuestionAnswering"
    metric = "f1"
    baseline: str | None = None

    def __init__(self, splits: Sequence[list[Question]], tokenizer: Tokenizer, max_length: int) -> None:
        require_room(tokenizer, max_length, "a question and its context")
        self.classes = ["start", "end"]
        self._tokenizer, self._max_length = tokenizer, max_length
        self._may_abstain = not all(question.answers for question in splits[0])
        if not self._may_abstain and (blank := sum(not question.answers for question in splits[2])):
            log.warning(
                "%d test questions have no answer. All in training have one, so they will count as wrong.", blank
            )
        self.splits = list(map(self._encode, splits))

    def _encode(self, questions: list[Question]) -> Encoded:
        windows: list[Window] = []
        candidates: list[list[tuple[int, int, Ints]]] = []  # each window, its first context token, and their offsets
        for question in questions:
            tokens, places = self._tokenizer([question.text], [question.context], special=True), []
            for sources in self._cut(tokens):
                inside = np.flatnonzero(tokens.kinds[sources] == SECOND)
                offsets = np.stack([tokens.starts, tokens.ends], axis=1)[sources[inside]]
                places += [(len(windows), int(inside[0]), offsets)] if len(inside) else []
                windows.append(Window(tokens.ids[sources], tokens.types[sources], _ends(question, tokens, sources)))
            candidates.append(places)

        def score(logits: Sequence[Floats]) -> Scores:
            each = [
                answer_scores(self._answer(question.context, places, logits), [text for _, text in question.answers])
                for question, places in zip(questions, candidates, strict=True)
            ]
            return dict(zip(("f1", "exact_match"), np.mean(each, axis=0).tolist(), strict=True))

        return Encoded(len(questions), windows, score)

    def _cut(self, tokens: Tokens) -> Iterator[Ints]:
        """The tokens of each window."""
        asked, context, trail = (np.flatnonzero(tokens.kinds == kind) for kind in (FIRST, SECOND, TRAIL))
        longest = min(_QUESTION_TOKENS, (self._max_length - int(tokens.special.sum())) // 2)
        head = np.setdiff1d(np.flatnonzero(tokens.kinds < SECOND), asked[longest:])
        room = self._max_length - len(head) - len(trail)
        last = max(0, len(context) - room)
        for start in [*range(0, last, max(1, room // 2)), last]:
            yield np.concatenate([head, context[start : start + room], trail])

    def _answer(self, context: str, candidates: Sequence[tuple[int, int, Ints]], logits: Sequence[Floats]) -> str:
        best, answer, abstention = -np.inf, "", np.inf
        for window, first, offsets in candidates:
            starts, ends = logits[window][first : first + len(offsets)].T
            lengths = np.arange(len(ends)) - np.arange(len(starts))[:, None]
            scores = np.where((lengths >= 0) & (lengths < _ANSWER_TOKENS), starts[:, None] + ends, -np.inf)
            start, end = np.unravel_index(scores.argmax(), scores.shape)
            if scores[start, end] > best:
                best, answer = scores[start, end], context[offsets[start, 0] : offsets[end, 1]]
            abstention = min(abstention, logits[window][0].sum())
        return "" if self._may_abstain and abstention > best else answer


def _ends(question: Question, tokens: Tokens, sources: Ints) -> Ints:
    """The places of the first answer's first and last token in a window, or zeros if it is not all there."""
    for start, text in question.answers[:1]:
        answer = np.flatnonzero((tokens.kinds == SECOND) & (tokens.ends > start) & (tokens.starts < start + len(text)))
        if len(answer) and np.isin(answer, sources).all():
            return np.searchsorted(sources, answer[[0, -1]])
    return np.zeros(2, np.int64)
