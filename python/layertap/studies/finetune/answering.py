"""Question answering as in SQuAD: the model points at an answer's first and last token in a context."""

import json
import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from layertap_engine.corpus.readers.source import Source
from layertap_engine.corpus.record import Fault, Row
from layertap_engine.system.errors import InputError, log
from layertap_engine.tokenize.tokenizer import Tokenizer
from layertap_engine.tokenize.tokens import FIRST, SECOND, TRAIL, Tokens
from layertap_kernels.arrays import Floats, Ints
from .examples import BadExample, ExampleFormat, Fields
from .results import Scores, TaskName
from .task import EncodedSplit, HeadName, ModelInput, Splits, require_room_for_pair

_MAX_QUESTION_TOKENS = 64
_MAX_ANSWER_TOKENS = 30
_REMOVE_PUNCTUATION = str.maketrans("", "", string.punctuation)


@dataclass(frozen=True)
class Question:
    text: str
    context: str
    answers: tuple[tuple[int, str], ...]
    """Each answer's start in the context, in characters, and its text. It is empty if the question has no answer."""


def _read_nested_squad(source: Source) -> list[Row] | None:
    """Return a row for each question in SQuAD's nested JSON, or None if the file is anything else.

    The corpus's JSON reader is not used. It would take the whole file for one record, and refuse it as too large.
    """
    if source.name.endswith((".parquet", ".arrow", ".xlsx")):
        return None
    head = source.read(1 << 16)
    if not (head.lstrip().startswith("{") and '"paragraphs"' in head):
        return None
    try:
        return [
            (0, question | {"context": paragraph.get("context")})  # its line is not known
            for article in json.loads(source.read())["data"]
            for paragraph in article["paragraphs"]
            for question in paragraph["qas"]
        ]
    except json.JSONDecodeError as error:
        raise Fault(error.lineno, f"is not valid JSON: {error.msg}. Check that the file is whole.") from None
    except (KeyError, TypeError, RecursionError) as error:
        raise InputError(
            f'{source.name} is not nested as SQuAD is. It needs "data", "paragraphs" and then "qas".'
        ) from error


def _parse_question(fields: Fields) -> Question:
    text = _text_or_blank(fields, "question")
    context = _text_or_blank(fields, "context")
    given = fields.require("answers")
    try:
        if isinstance(given, dict):  # the datasets library has two parallel lists
            pairs = list(zip(given["answer_start"], given["text"], strict=True))
        else:
            pairs = [(answer["answer_start"], answer["text"]) for answer in given]
        answers = tuple((int(start), answer) for start, answer in pairs if answer.strip())
    except (TypeError, KeyError, AttributeError, ValueError, OverflowError):
        raise BadExample(f"has the answers {given!r:.60}. Give each a text, and a number as answer_start.") from None
    for start, answer in answers:
        if start < 0 or not context.startswith(answer, start):
            found = context[max(0, start) :][: len(answer)]
            raise BadExample(
                f"has the answer {answer!r:.40}, and {found!r:.40} at its answer_start. "
                "Mend it, or use --on-error skip."
            )
    return Question(text.strip(), context, answers)


def _text_or_blank(fields: Fields, name: str) -> str:
    value = fields.values.get(name)
    return value if isinstance(value, str) and not value.strip() else fields.text(name)


SQUAD_FORMAT = ExampleFormat(
    noun="question",
    header_names=["question"],
    description=(
        "Without --target or --task, the corpus must be in SQuAD's format: its nested JSON, or rows of question, "
        "context and answers. To classify or to tag, name the labels' column with --target. For anything else, give "
        "--task."
    ),
    parse=_parse_question,
    read_nested=_read_nested_squad,
)


@dataclass(frozen=True, eq=False)
class _ContextWindow:
    """Where a part of a question's context lies among the model's inputs."""

    input_number: int
    first_token: int
    """The position in that input at which the context begins."""
    offsets: Ints
    """(context tokens, 2): each token's start and end in the context, in characters."""


class AnsweringTask:
    """The model reads the question and then the context. A long context runs in windows that overlap by half.

    A window that lacks the answer is trained to point at its first token. That also stands for "no answer", if some
    training questions have none.
    """

    name: TaskName = "answering"
    head: HeadName = "QuestionAnswering"
    metric = "f1"
    baseline: str | None = None

    def __init__(self, splits: Splits[list[Question]], tokenizer: Tokenizer, max_length: int) -> None:
        require_room_for_pair(tokenizer, max_length, "a question and its context")
        self.classes = ["start", "end"]
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._may_abstain = any(not question.answers for question in splits.train)
        unanswerable = sum(not question.answers for question in splits.test)
        if unanswerable and not self._may_abstain:
            message = "%d test questions have no answer. All in training have one, so they will count as wrong."
            log.warning(message, unanswerable)
        self.splits = splits.map(self._encode)

    def _encode(self, questions: list[Question]) -> EncodedSplit:
        inputs: list[ModelInput] = []
        windows_by_question = []
        for question in questions:
            tokens = self._tokenizer([question.text], [question.context], special=True)
            offsets = np.stack([tokens.starts, tokens.ends], axis=1)
            windows = []
            for kept in self._cut_into_windows(tokens):
                in_context = np.flatnonzero(tokens.kinds[kept] == SECOND)
                if len(in_context):
                    windows.append(_ContextWindow(len(inputs), int(in_context[0]), offsets[kept[in_context]]))
                labels = _answer_positions(question, tokens, kept)
                inputs.append(ModelInput(tokens.ids[kept], tokens.types[kept], labels))
            windows_by_question.append(windows)

        def score(logits: Sequence[Floats]) -> Scores:
            scores = []
            for question, windows in zip(questions, windows_by_question, strict=True):
                predicted = self._predict(question.context, windows, logits)
                scores.append(answer_scores(predicted, [text for _, text in question.answers]))
            f1, exact_match = np.mean(scores, axis=0).tolist()
            return {"f1": f1, "exact_match": exact_match}

        return EncodedSplit(len(questions), inputs, score)

    def _cut_into_windows(self, tokens: Tokens) -> Iterator[Ints]:
        """Yield the numbers of each window's tokens. Every window has the question and the special tokens."""
        question = np.flatnonzero(tokens.kinds == FIRST)
        question_room = min(_MAX_QUESTION_TOKENS, (self._max_length - int(tokens.special.sum())) // 2)
        before = np.setdiff1d(np.flatnonzero(tokens.kinds < SECOND), question[question_room:])
        context = np.flatnonzero(tokens.kinds == SECOND)
        after = np.flatnonzero(tokens.kinds == TRAIL)
        room = self._max_length - len(before) - len(after)
        last_start = max(0, len(context) - room)
        for start in [*range(0, last_start, max(1, room // 2)), last_start]:
            yield np.concatenate([before, context[start : start + room], after])

    def _predict(self, context: str, windows: Sequence[_ContextWindow], logits: Sequence[Floats]) -> str:
        """Return the span with the highest sum of start and end logits in any window, or "" for no answer."""
        answer, best_score = "", -np.inf
        no_answer_score = np.inf
        for window in windows:
            window_logits = logits[window.input_number]
            starts, ends = window_logits[window.first_token : window.first_token + len(window.offsets)].T
            gaps = np.arange(len(ends)) - np.arange(len(starts))[:, None]  # (starts, ends)
            scores = np.where((gaps >= 0) & (gaps < _MAX_ANSWER_TOKENS), starts[:, None] + ends, -np.inf)
            start, end = np.unravel_index(scores.argmax(), scores.shape)
            if scores[start, end] > best_score:
                best_score = scores[start, end]
                answer = context[window.offsets[start, 0] : window.offsets[end, 1]]
            no_answer_score = min(no_answer_score, window_logits[0].sum())
        return "" if self._may_abstain and no_answer_score > best_score else answer


def _answer_positions(question: Question, tokens: Tokens, window: Ints) -> Ints:
    """Return where the first answer's first and last token are in a window, or zeros if it is not all there."""
    if question.answers:
        start, text = question.answers[0]
        answer = np.flatnonzero((tokens.kinds == SECOND) & (tokens.ends > start) & (tokens.starts < start + len(text)))
        if len(answer) and np.isin(answer, window).all():
            return np.searchsorted(window, answer[[0, -1]])
    return np.zeros(2, np.int64)


def answer_scores(predicted: str, gold_answers: Sequence[str]) -> tuple[float, float]:
    """Return the word F1 and the exact match, as SQuAD's script does. Each takes its best over the gold answers."""
    predicted_words = _normalised_words(predicted)
    references = [words for words in map(_normalised_words, gold_answers) if words]
    if not references:  # only an empty answer is correct
        score = float(not predicted_words)
        return score, score
    f1_scores = []
    for words in references:
        shared = (Counter(predicted_words) & Counter(words)).total()
        f1_scores.append(2 * shared / (len(predicted_words) + len(words)))
    return max(f1_scores), float(predicted_words in references)


def _normalised_words(answer: str) -> list[str]:
    """Return an answer's words in lower case, without punctuation and articles."""
    return re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(_REMOVE_PUNCTUATION)).split()
