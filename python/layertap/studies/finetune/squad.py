"""Read questions in SQuAD's format."""

import json
from dataclasses import dataclass

from layertap_engine.corpus.readers.rows import Row
from layertap_engine.corpus.readers.source import Source
from layertap_engine.corpus.record import Fault
from layertap_engine.system.errors import InputError
from .examples import BadExample, Fields, Layout


@dataclass(frozen=True)
class Question:
    text: str
    context: str
    answers: tuple[tuple[int, str], ...]
    """Each one's start in the context, and its text. Empty if there is no answer."""


def _nested(source: Source) -> list[Row] | None:
    if source.name.endswith((".parquet", ".arrow", ".xlsx")):
        return None
    if not ((head := source.read(1 << 16)).lstrip().startswith("{") and '"paragraphs"' in head):
        return None
    try:
        paragraphs = [paragraph for article in json.loads(source.read())["data"] for paragraph in article["paragraphs"]]
        return [(0, asked | {"context": one.get("context")}) for one in paragraphs for asked in one["qas"]]
    except json.JSONDecodeError as error:
        raise Fault(error.lineno, f"is not valid JSON: {error.msg}. Check that the file is whole.") from None
    except (KeyError, TypeError, RecursionError) as error:
        raise InputError(
            f'{source.name} is not nested as SQuAD is. It needs "data", "paragraphs" and then "qas".'
        ) from error


def _question(fields: Fields) -> Question:
    """A question or a context may be blank."""
    text, context = (
        value if isinstance(value := fields.values.get(name), str) and not value.strip() else fields.text(name)
        for name in ("question", "context")
    )
    answers = fields.get("answers")
    try:
        if isinstance(answers, dict):  # as in the datasets library
            pairs = list(zip(answers["answer_start"], answers["text"], strict=True))
        else:
            pairs = [(one["answer_start"], one["text"]) for one in answers]
        pairs = [(int(start), answer) for start, answer in pairs if answer.strip()]
    except (TypeError, KeyError, AttributeError, ValueError, OverflowError):
        raise BadExample(f"has the answers {answers!r:.60}. Give each a text, and a number as answer_start.") from None
    for start, answer in pairs:
        if start < 0 or not context.startswith(answer, start):
            found = context[max(0, start) :][: len(answer)]
            raise BadExample(
                f"has the answer {answer!r:.40}, and {found!r:.40} at its answer_start. "
                "Mend it, or use --on-error skip."
            )
    return Question(text.strip(), context, tuple(pairs))


QUESTIONS = Layout(
    "question",
    ["question"],
    "Without --target or --task, the corpus must be in SQuAD's format: its nested JSON, or rows of question, context "
    "and answers. To classify or to tag, name the labels' column with --target. For anything else, give --task.",
    _question,
    _nested,
)
