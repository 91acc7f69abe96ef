"""Read questions in SQuAD's format, and score answers as its authors do."""

import json
import os
import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from layertap_engine.corpus.corpus import Inputs
from layertap_engine.corpus.fields import Columns, Row
from layertap_engine.corpus.formats import detect_format, read_rows
from layertap_engine.corpus.objects import read_objects
from layertap_engine.corpus.record import Fault
from layertap_engine.corpus.source import Source, check_text
from layertap_engine.errors import InputError

_SHAPE = (
    "Without --target, the corpus must be in SQuAD's format: its nested JSON, or rows of question, context and "
    "answers. To classify or to tag, name the labels' column with --target."
)
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


@dataclass(frozen=True)
class Question:
    text: str
    context: str
    answers: tuple[tuple[int, str], ...]
    """Each one's start in the context, and its text. Empty if there is no answer."""


def read_questions(inputs: Inputs, encoding: str | None) -> list[Question]:
    name = os.fspath(inputs) if isinstance(inputs, str | os.PathLike) else "The corpus"
    questions: list[Question] = []
    try:
        for fields in _rows(inputs, name, encoding):
            questions.append(_question(fields, f"{name}, question {fields.get('id', len(questions) + 1)!s:.40}"))
    except Fault as fault:
        raise InputError(f"{name}, line {fault.line} {fault.reason}") from None
    except InputError:
        raise
    except (TypeError, KeyError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot read question {len(questions) + 1} of {name}. {_SHAPE}") from error
    if not questions:
        raise InputError(f"{name} holds no question. {_SHAPE}")
    return questions


def answer_scores(said: str, truths: Sequence[str]) -> tuple[float, float]:
    """Word overlap (F1) and exact match, each with the best of the true answers."""
    ours, overlaps, matches = _words(said), [], []
    for theirs in [own for own in map(_words, truths) if own] or [[]]:
        shared = (Counter(ours) & Counter(theirs)).total()
        overlaps.append(2 * shared / (len(ours) + len(theirs)) if ours or theirs else 1.0)
        matches.append(float(ours == theirs))
    return max(overlaps), max(matches)


def _words(answer: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(_NO_PUNCTUATION)).split()


def _rows(inputs: Inputs, name: str, encoding: str | None) -> Iterator[Any]:
    rows: Iterator[Row]
    if not isinstance(inputs, str | os.PathLike):
        rows = read_objects(inputs)
    elif articles := _articles(source := Source(Path(name).expanduser(), name, encoding)):
        paragraphs = (paragraph for article in articles for paragraph in article["paragraphs"])
        rows = ((0, own | {"context": one["context"]}) for one in paragraphs for own in one["qas"])
    elif (file_format := detect_format(source, Columns(None, None))) in ("jsonl", "json", "parquet", "arrow"):
        rows = read_rows(source, file_format, Columns(None, None))
    else:
        raise InputError(f"{name} is read as {file_format}. {_SHAPE}")
    for row in filter(None, rows):
        if isinstance(row, Fault):
            raise row
        yield row[1]


def _articles(source: Source) -> Any:
    """Those of the nested format, or None for any other."""
    with source.text() as file:
        head = file.read(1 << 16)
        if not (head.lstrip().startswith("{") and '"paragraphs"' in head):
            return None
        try:
            return json.loads(head + file.read())["data"]
        except json.JSONDecodeError as error:
            raise Fault(error.lineno, f"is not valid JSON: {error.msg}. Check that the file is whole.") from None


def _question(fields: dict[str, Any], place: str) -> Question:
    text, context, answers = fields["question"].strip(), fields["context"], fields["answers"]
    if isinstance(answers, dict):  # as in the datasets library
        pairs = list(zip(answers["answer_start"], answers["text"], strict=True))
    else:
        pairs = [(one["answer_start"], one["text"]) for one in answers]
    if fault := check_text(text + context, 0, "UTF-8"):
        raise InputError(f"{place} {fault.reason}")
    for start, answer in pairs:
        if start < 0 or not answer.strip() or not context.startswith(answer, start):
            found = context[max(0, start) :][: len(answer)]
            raise InputError(f"{place} has the answer {answer!r:.40}, and {found!r:.40} at its answer_start. Mend it.")
    return Question(text, context, tuple(pairs))
